"""The routes that OpenAI's clients use. Each flow is a model."""

import asyncio
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, Response
from msgspec import Raw

from callboard._client import check_flow
from callboard._gateway.auth import Caller
from callboard._gateway.conversation import ChatRequest, conversation, ignored
from callboard._gateway.errors import RefusalError, json_response, refusal_of
from callboard._gateway.intake import take
from callboard._gateway.live_text import live_text
from callboard._gateway.shapes import NewTask, body_of, described
from callboard._gateway.sse import EventStream, departure, first_of, frame
from callboard._task import Task
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Result
from callboard.contracts.team import AgentSpec
from callboard.contracts.values import as_text, digest

router = APIRouter(prefix="/v1")
_NO_RETRY = {"x-should-retry": "false"}
"""Without this the SDK repeats the request, and each repeat would be a new task."""


@router.get("/models", **described({200: ("The flows, as OpenAI lists models", dict[str, Any])}))
async def models(request: Request, caller: Caller) -> Response:
    """List the flows."""
    listed = [_model(request, flow) for flow in caller.client._flows]
    return json_response({"object": "list", "data": listed})


@router.get("/models/{flow}", **described({200: ("The flow, as a model", dict[str, Any])}))
async def model(request: Request, caller: Caller, flow: str) -> Response:
    """Get one flow."""
    _check_model(caller, flow)
    return json_response(_model(request, flow))


@router.post(
    "/chat/completions",
    **described({200: ("OpenAI's chat completion, or its chunks", dict[str, Any])}, ChatRequest),
)
async def complete(
    request: Request, caller: Caller, idempotency_key: Annotated[str, Header()] = ""
) -> Response:
    """Run a flow on the user's last message. The same `Idempotency-Key` gives the same task."""
    caller.require("submit")
    chat, state = await body_of(request, ChatRequest), request.app.state
    _check_model(caller, chat.model)
    input, history = conversation(chat.messages)
    id = f"chat-{digest(caller.identity, idempotency_key)}" if idempotency_key else None
    try:
        new = NewTask(input, chat.model, id, metadata=chat.metadata)
        task, _ = await take(request, caller, new, history)
    except CallboardError as error:
        raise _final(error) from None
    agents = state.team._definition.spec.agents
    is_read = any(agents[name].history for name in state.team._plans[chat.model].agents)
    unused = ignored(chat, await body_of(request, dict[str, Raw]), history_is_read=is_read)
    reply = _Reply(task, chat, unused)
    if chat.stream:
        farewell = frame(_interrupted(task).body)
        return EventStream(reply.chunks(agents), caller.confirm, state.closed, farewell)
    whole = asyncio.ensure_future(reply.whole())
    if await first_of(whole, departure(request.receive), state.closed.wait()):
        raise _interrupted(task)
    caller.confirm()
    return json_response(whole.result())


@dataclass
class _Reply:
    task: Task
    chat: ChatRequest
    ignored: list[str]
    created: int = field(default_factory=lambda: int(time.time()))

    async def whole(self) -> dict[str, object]:
        result = await self._result()
        message = {"role": "assistant", "content": as_text(result.output)}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return self._object(
            "chat.completion", [choice], usage=_usage(result), **self._notes(result)
        )

    async def chunks(self, agents: Mapping[str, AgentSpec]) -> AsyncGenerator[bytes]:
        yield self._chunk({"role": "assistant", "content": ""})
        sent, ending = "", asyncio.ensure_future(self._result())
        async with aclosing(
            _until(ending, live_text(self.task._desk, self.task.id, agents))
        ) as live:
            async for text in live:
                sent += text
                yield self._chunk({"content": text})
        result = ending.result()
        output = as_text(result.output)
        if not output.startswith(sent):
            cause = "completed, but its agent had to start again, and the text so far is void."
            raise _about(self.task, 409, "answer_changed", cause)
        if rest := output[len(sent) :]:
            yield self._chunk({"content": rest})
        yield self._chunk({}, "stop", **self._notes(result))
        if self.chat.stream_options and self.chat.stream_options.include_usage:
            yield frame(self._object("chat.completion.chunk", [], usage=_usage(result)))
        yield b"data: [DONE]\n\n"

    async def _result(self) -> Result:
        """Of a completed task. Anything else is raised."""
        try:
            result = await self.task.result()
        except CallboardError as error:
            raise _final(error, task_id=self.task.id) from None
        if result.status == "waiting":
            cause = "is waiting for a person, and carries on once they decide."
            raise _about(self.task, 409, "waiting", cause, waiting_for=result.waiting_for)
        if failure := result.error:
            cause = f"did not complete: {failure.message}"
            raise _about(self.task, 422, failure.code, cause, actions=result.actions)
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


async def _until(ending: asyncio.Future[Result], texts: AsyncGenerator[str]) -> AsyncGenerator[str]:
    """The texts, until `ending` is done. They alone would never end for a task that waits."""
    heard = asyncio.Queue[str | None]()

    async def listen() -> None:
        async for text in texts:
            heard.put_nowait(text)

    listening = asyncio.create_task(listen())
    ending.add_done_callback(lambda _: heard.put_nowait(None))
    try:
        while (text := await heard.get()) is not None:
            yield text
    finally:
        listening.cancel()
        ending.cancel()
        # A preview that fails costs nothing: the rest of the text comes with the result.
        await asyncio.gather(listening, ending, return_exceptions=True)


def _model(request: Request, flow: str) -> dict[str, object]:
    return {"id": flow, "object": "model", "created": 0, "owned_by": request.app.state.team.name}


def _check_model(caller: Caller, flow: str) -> None:
    try:
        check_flow(flow, caller.client._flows)
    except CallboardError as error:
        raise RefusalError(404, error.code, error.message) from None


def _usage(result: Result) -> dict[str, int]:
    prompt, completion = result.usage.input_tokens, result.usage.output_tokens
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}


def _about(task: Task, status: int, code: str, cause: str, **facts: object) -> RefusalError:
    message = f"Task {task.id} {cause} See GET /v1/tasks/{task.id}."
    return RefusalError(status, code, message, _NO_RETRY, task_id=task.id, **facts)


def _interrupted(task: Task) -> RefusalError:
    return _about(task, 503, "shutting_down", "carries on, but this gateway is stopping.")


def _final(error: CallboardError, **facts: object) -> RefusalError:
    refusal = refusal_of(error)
    return RefusalError(refusal.status_code, refusal.code, refusal.detail, _NO_RETRY, **facts)
