"""The OpenAI-compatible routes. A flow is a model, and a chat's messages are input and history."""

import re
import time
from collections.abc import Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Header, Request, Response
from msgspec import Raw

from callboard import _words as words
from callboard._serve.auth import Bearer, Caller, Unmetered, metered
from callboard._serve.bodies import body_of, described
from callboard._serve.errors import RefusalError, json_response, refusal_of
from callboard._serve.http.messages import ChatMessage, input_and_history
from callboard._serve.http.shapes import Share
from callboard._serve.paths import task_path
from callboard._serve.sse import EventStream, Write, disconnected, frame
from callboard._tasks.answer import LiveAnswer
from callboard._tasks.attempts import Attempt, AttemptLog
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
"""Without this header OpenAI's SDK retries the request, to no purpose or as a new task."""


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
    callboard: Share | None = None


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


async def _attempts(request: Request, caller: Bearer) -> AttemptLog | None:
    """OpenAI's SDK sends no key with a retry: only the same body, a count and its timeout."""
    retries = request.headers.get("x-stainless-retry-count", "")
    timeout = request.headers.get("x-stainless-read-timeout", "")
    if request.headers.get("idempotency-key") or not re.fullmatch(r"[0-9]{1,9}", retries):
        return None
    seconds = float(timeout) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", timeout) else None
    body = caller.unguessable(await request.body())
    return AttemptLog(caller.tasks, Attempt(body, int(retries), seconds))


async def _chatter(request: Request, caller: Unmetered) -> Bearer:
    """Apply the rate limit. The SDK retries a 429, and that retry must not join an earlier call."""
    try:
        return await metered(request, caller)
    except RefusalError:
        with suppress(CallboardError):
            if attempts := await _attempts(request, caller):
                await attempts.note_refusal()
        raise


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
    request: Request,
    caller: Annotated[Bearer, Depends(_chatter)],
    idempotency_key: Annotated[str, Header()] = "",
) -> Response:
    """Run a flow on the user's last message.

    The same `Idempotency-Key` gives the same task. Without one, a request whose
    `x-stainless-retry-count` is above 0 joins the task of the caller's earlier attempt.
    """
    caller.tasks.access.require("submit")
    chat, state = await body_of(request, ChatRequest), request.app.state
    plan, (input, history) = _plan_of(caller, chat.model), input_and_history(chat.messages)
    identity, trace = caller.tasks.access.identity, request.headers.get("traceparent", "")
    id = f"chat-{digest(identity, idempotency_key)}" if idempotency_key else None
    try:
        if attempts := await _attempts(request, caller):
            id = await attempts.claim()
        asked = Submission(input, id, chat.model, None, chat.metadata, history, None, trace)
        task = await caller.submit((chat.callboard or Share()).applied_to(asked))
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
        raise _interrupted(task, retry_joins=id is not None)
    caller.confirm()
    return json_response(whole)


@dataclass
class _Reply:
    tasks: TaskService
    task: TaskHandle
    chat: ChatRequest
    ignored: list[str]
    created: int = field(default_factory=lambda: int(time.time()))

    def __post_init__(self) -> None:
        self._live = LiveAnswer(self.tasks.deployment.definition)

    async def whole(self) -> dict[str, object]:
        result = await self._result()
        message = {"role": "assistant", "content": as_text(result.output)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return self._object(
            "chat.completion", [choice], usage=_usage(result), **self._notes(result)
        )

    async def stream(self, write: Write) -> None:
        await write(self._chunk({"role": "assistant", "content": ""}))
        async with background(self._preview(write)) as [preview]:
            await self._result()
            if self._live.has_begun:
                await preview  # Only the events say whether that text came before a call.
        await write(self._ending)

    async def _ending(self) -> bytes:
        """Return the frames that follow the preview."""
        result = await self._result()
        if (rest := self._live.rest(as_text(result.output))) is None:
            cause = "completed, but its agent had to start again, and the text so far is void."
            raise _task_refusal(self.task, 409, "answer_changed", cause)
        frames = [self._chunk({"content": rest})] if rest else []
        frames.append(self._chunk({}, "stop", **self._notes(result)))
        if self.chat.stream_options and self.chat.stream_options.include_usage:
            frames.append(frame(self._object("chat.completion.chunk", [], usage=_usage(result))))
        return b"".join([*frames, b"data: [DONE]\n\n"])

    async def _preview(self, write: Write) -> None:
        # A failed preview is harmless: the rest of the text comes with the result.
        with suppress(CallboardError):
            async with aclosing(self.tasks.answer_text(self.task.id, self._live)) as texts:
                async for text in texts:
                    await write(self._chunk({"content": text}))

    async def _result(self) -> Result:
        """Return the result if the task completed, and otherwise raise."""
        try:
            result = await self.task.result()
        except CallboardError as error:
            raise _not_retryable(error, task_id=self.task.id) from None
        if result.status == "waiting":
            cause = f"is waiting for {words.awaited(result)}, and carries on after that."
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
        notes: dict[str, object]
        notes = {"task_id": result.id, "trace_id": result.trace_id, "usd": result.usage.usd}
        notes |= {"unreported_calls": result.usage.unreported_calls, "citations": result.citations}
        return {"callboard": {**notes, "degraded": result.degraded, "ignored": self.ignored}}


def _model(caller: Caller, flow: str) -> dict[str, object]:
    return {"id": flow, "object": "model", "created": 0, "owned_by": caller.tasks.deployment.name}


def _plan_of(caller: Caller, flow: str) -> Plan:
    try:
        return caller.tasks.deployment.plan_of(flow)
    except CallboardError as error:
        raise RefusalError(404, error.code, error.message) from None


def _usage(result: Result) -> dict[str, object]:
    usage = result.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.input_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def _task_refusal(
    task: TaskHandle, status: int, code: str, cause: str, **facts: object
) -> RefusalError:
    message = f"Task {task.id} {cause} See GET {task_path(task.id)}."
    return RefusalError(status, code, message, _NO_RETRY, task_id=task.id, **facts)


def _interrupted(task: TaskHandle, *, retry_joins: bool = False) -> RefusalError:
    refusal = _task_refusal(task, 503, "shutting_down", "carries on, but this gateway is stopping.")
    if retry_joins:
        refusal.headers = None
    return refusal


def _not_retryable(error: CallboardError, **facts: object) -> RefusalError:
    refusal = refusal_of(error)
    return RefusalError(refusal.status_code, refusal.code, refusal.detail, _NO_RETRY, **facts)
