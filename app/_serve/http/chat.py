"""The OpenAI-compatible routes. A flow is a model, and a chat's messages are input and history."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Request, Response
from msgspec import Raw

from callboard._serve.auth import Caller
from callboard._serve.errors import RefusalError, json_response, refusal_of
from callboard._serve.http.shapes import body_of, described
from callboard._serve.sse import EventStream, Write, disconnected, frame
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission
from callboard.bus.concurrency import background, first_of
from callboard.contracts.base import Frozen, Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.plan import Plan
from callboard.contracts.status import Result
from callboard.contracts.values import as_text, digest

router = APIRouter(prefix="/v1")
_NO_RETRY = {"x-should-retry": "false"}
"""Without this header OpenAI's SDK retries the request, and each retry would be a new task."""


class ContentPart(Frozen, frozen=True):
    type: str
    text: str | None = None
    refusal: str | None = None


class ChatMessage(Frozen, frozen=True):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None


class StreamOptions(Frozen, frozen=True):
    include_usage: bool | None = None


class ChatRequest(Frozen, frozen=True):
    """`model` is a flow. Settings such as `temperature` are the team's, and are not read here."""

    model: str
    messages: list[ChatMessage]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    metadata: dict[str, Json] | None = None
    n: Literal[1] | None = None
    tools: Json = None
    response_format: Json = None


def _input_and_history(messages: list[ChatMessage]) -> tuple[str, list[tuple[str, str]]]:
    """Return the user's last turn and earlier exchanges. A role's adjacent messages are joined."""
    dialogue = [each for each in messages if each.role in ("user", "assistant")]
    if not dialogue or dialogue[-1].role != "user":
        raise CallboardError("bad_request", "End with a user's message: it is the task's input.")
    turns = [
        "\n\n".join(filter(None, map(_text, run))) for _, run in groupby(dialogue, lambda m: m.role)
    ]
    if dialogue[0].role == "assistant":
        turns.insert(0, "")
    return turns[-1], list(zip(turns[:-1:2], turns[1::2], strict=True))


def _ignored_fields(
    chat: ChatRequest, body: Mapping[str, Raw], *, history_is_read: bool
) -> list[str]:
    """List the parts of the request that no agent will see."""
    roles = {each.role for each in chat.messages}
    unused = {
        "system": roles & {"system", "developer"},
        "history": "assistant" in roles and not history_is_read,
        "tools": chat.tools or roles & {"tool", "function"},
        "response_format": chat.response_format,
    }
    sent = {name for name, value in body.items() if bytes(value) != b"null"}
    unread = sorted(sent - {*ChatRequest.__struct_fields__})
    return list(dict.fromkeys([*(name for name, given in unused.items() if given), *unread]))


def _text(message: ChatMessage) -> str:
    if not isinstance(message.content, list):
        return message.content or ""
    for part in message.content:
        if part.text is None and part.refusal is None:
            raise CallboardError(
                "bad_request",
                f"A content part of type {part.type[:64]!r} has no text, and agents read only "
                "text. Send text, or the name of a file that a tool can read.",
            )
    return "\n".join(part.text or part.refusal or "" for part in message.content)


@router.get("/models", **described({200: ("The flows, as OpenAI lists models", dict[str, Any])}))
async def models(caller: Caller) -> Response:
    """List the flows."""
    listed = [_model(caller, flow) for flow in caller.tasks.deployment.plans]
    return json_response({"object": "list", "data": listed})


@router.get("/models/{flow}", **described({200: ("The flow, as a model", dict[str, Any])}))
async def model(caller: Caller, flow: str) -> Response:
    """Get one flow."""
    _plan_of(caller, flow)
    return json_response(_model(caller, flow))


@router.post(
    "/chat/completions",
    **described({200: ("OpenAI's chat completion, or its chunks", dict[str, Any])}, ChatRequest),
)
async def complete(
    request: Request, caller: Caller, idempotency_key: Annotated[str, Header()] = ""
) -> Response:
    """Run a flow on the user's last message. The same `Idempotency-Key` gives the same task."""
    caller.tasks.access.require("submit")
    chat, state = await body_of(request, ChatRequest), request.app.state
    plan, (input, history) = _plan_of(caller, chat.model), _input_and_history(chat.messages)
    identity, trace = caller.tasks.access.identity, request.headers.get("traceparent", "")
    id = f"chat-{digest(identity, idempotency_key)}" if idempotency_key else None
    try:
        task = await caller.submit(
            Submission(input, id, chat.model, None, chat.metadata, history, None, trace)
        )
    except CallboardError as error:
        raise _not_retryable(error) from None
    body = await body_of(request, dict[str, Raw])
    reply = _Reply(
        caller.tasks, task, chat, _ignored_fields(chat, body, history_is_read=plan.reads_history)
    )
    if chat.stream:
        return EventStream(
            reply.stream, caller.confirm, state.closed, frame(_interrupted(task).body)
        )
    first, whole = await first_of(reply.whole(), disconnected(request.receive), state.closed.wait())
    if first:
        raise _interrupted(task)
    caller.confirm()
    return json_response(whole)


@dataclass
class _Reply:
    tasks: TaskService
    task: TaskHandle
    chat: ChatRequest
    ignored: list[str]
    created: int = field(default_factory=lambda: int(time.time()))
    sent: str = ""

    async def whole(self) -> dict[str, object]:
        result = await self._result()
        message = {"role": "assistant", "content": as_text(result.output)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return self._object(
            "chat.completion", [choice], usage=_usage(result), **self._notes(result)
        )

    async def stream(self, write: Write) -> None:
        await write(self._chunk({"role": "assistant", "content": ""}))
        async with background(self._preview(write, writing := asyncio.Lock())):
            result = await self._result()
            await writing.acquire()  # Do not cancel the preview in the middle of a write.
        output = as_text(result.output)
        if not output.startswith(self.sent):
            cause = "completed, but its agent had to start again, and the text so far is void."
            raise _task_refusal(self.task, 409, "answer_changed", cause)
        if rest := output[len(self.sent) :]:
            await write(self._chunk({"content": rest}))
        await write(self._chunk({}, "stop", **self._notes(result)))
        if self.chat.stream_options and self.chat.stream_options.include_usage:
            await write(frame(self._object("chat.completion.chunk", [], usage=_usage(result))))
        await write(b"data: [DONE]\n\n")

    async def _preview(self, write: Write, writing: asyncio.Lock) -> None:
        # A failed preview is harmless: the rest of the text comes with the result.
        with suppress(CallboardError):
            async with aclosing(self.tasks.answer_text(self.task.id)) as texts:
                async for text in texts:
                    async with writing:
                        await write(self._chunk({"content": text}))
                        self.sent += text

    async def _result(self) -> Result:
        """Return the result if the task completed, and otherwise raise."""
        try:
            result = await self.task.result()
        except CallboardError as error:
            raise _not_retryable(error, task_id=self.task.id) from None
        if result.status == "waiting":
            cause = "is waiting for a person, and carries on once they decide."
            raise _task_refusal(self.task, 409, "waiting", cause, waiting_for=result.waiting_for)
        if failure := result.error:
            cause = f"did not complete: {failure.message}"
            raise _task_refusal(self.task, 422, failure.code, cause, actions=result.actions)
        return result

    def _chunk(self, delta: dict[str, str], finish: str | None = None, **more: object) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return frame(self._object("chat.completion.chunk", [choice], **more))

    def _object(self, kind: str, choices: list[object], **more: object) -> dict[str, object]:
        head = {"id": self.task.id, "object": kind, "created": self.created}
        return {**head, "model": self.chat.model, "choices": choices, **more}

    def _notes(self, result: Result) -> dict[str, object]:
        notes = {"task_id": result.id, "trace_id": result.trace_id, "usd": result.usage.usd}
        return {"callboard": {**notes, "degraded": result.degraded, "ignored": self.ignored}}


def _model(caller: Caller, flow: str) -> dict[str, object]:
    return {"id": flow, "object": "model", "created": 0, "owned_by": caller.tasks.deployment.name}


def _plan_of(caller: Caller, flow: str) -> Plan:
    try:
        return caller.tasks.deployment.plan_of(flow)
    except CallboardError as error:
        raise RefusalError(404, error.code, error.message) from None


def _usage(result: Result) -> dict[str, int]:
    prompt, completion = result.usage.input_tokens, result.usage.output_tokens
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}


def _task_refusal(
    task: TaskHandle, status: int, code: str, cause: str, **facts: object
) -> RefusalError:
    message = f"Task {task.id} {cause} See GET /v1/tasks/{task.id}."
    return RefusalError(status, code, message, _NO_RETRY, task_id=task.id, **facts)


def _interrupted(task: TaskHandle) -> RefusalError:
    return _task_refusal(task, 503, "shutting_down", "carries on, but this gateway is stopping.")


def _not_retryable(error: CallboardError, **facts: object) -> RefusalError:
    refusal = refusal_of(error)
    return RefusalError(refusal.status_code, refusal.code, refusal.detail, _NO_RETRY, **facts)
