"""One call of a tool: it starts or finds a task, follows it for a while, and says how it stands.

A call holds nothing that its task needs. It may end at any point, and be sent again to any replica.
"""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import anyio
import mcp_types as types
import msgspec
from mcp.shared.exceptions import MCPError

from callboard._serve.exposed import ExposedFlow
from callboard._serve.mcp import naming
from callboard._serve.mcp.forms import form_of
from callboard._serve.mcp.peer import Answered, Peer
from callboard._serve.mcp.results import EVENT_BYTES, refusal, tool_result
from callboard._serve.mcp.tools import KEY, Cancellation, Fetch, input_and_key, parsed
from callboard._serve.progress import progress_of
from callboard._tasks.handle import TaskHandle
from callboard._tasks.submissions import Submission
from callboard._teamfile.exposure import CANCEL_TASK, GET_TASK
from callboard.bus.concurrency import background, first_of, wait_until_set
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Question, Result
from callboard.contracts.values import plain

WAIT_SECONDS = 45.0
"""Under the 60 s after which most clients and proxies give up on a request."""
AFTER_FORM_SECONDS = 10.0
BEAT_SECONDS = 10.0
POLL_SECONDS = 0.5
MOST_FORMS = 10
"""In one result."""
FORM_BYTES = EVENT_BYTES // MOST_FORMS
MOST_TRIES = 3
CALL_KEY = "mcp_call"
"""The key in a task's metadata that names the request which submitted it."""
CANCELLED = "The MCP client cancelled its call."
DISCONNECTED = "The MCP client closed its connection."
_JOINED = (
    "An identical call had already started this task, so nothing was done twice. "
    f"To do the same again, give a new `{KEY}`."
)
Reply = types.CallToolResult | types.InputRequiredResult
Ask = Callable[[TaskHandle, Question, types.ElicitRequestFormParams], Awaitable[Answered]]
log = logging.getLogger("callboard.gateway")


@dataclass(frozen=True)
class Channel:
    """What a request's revision and transport let a call send before its result."""

    progress: Callable[[float, str], Awaitable[None]] | None
    shows_forms: bool
    ask: Ask | None = None
    """Sends a form and waits for it. Without this, forms go out in a result, as since 2026."""
    name: str | None = None
    """What a cancellation that reaches another replica will call this request."""


class _Round(msgspec.Struct):
    """The request state, which the client hands back with its answers."""

    task: str
    asked: dict[str, str] = {}
    """The question that each form is for."""
    tries: dict[str, int] = {}
    """How often each question has been asked. One that a person has passed by has had all."""


class Call:
    def __init__(self, peer: Peer, params: types.CallToolRequestParams, channel: Channel) -> None:
        if params.name not in (*peer.flows, GET_TASK, CANCEL_TASK):
            names = ", ".join([*peer.flows, GET_TASK, CANCEL_TASK])
            message = f"There is no tool {params.name[:80]!r}. The tools are {names}."
            raise MCPError(types.INVALID_PARAMS, message)
        self._peer, self._params, self._channel = peer, params, channel
        self._flow = peer.flows.get(params.name)
        self._task: TaskHandle | None = None
        self._is_unkeyed = self._is_cancelled = False
        self._tries: dict[str, int] = {}
        self._faults: dict[str, str] = {}
        self._steps = count(1)
        self._deadline = _now() + WAIT_SECONDS
        self._opening = asyncio.Lock()

    async def run(self) -> Reply:
        try:
            # In tasks of its own, since the SDK's cancellation would interrupt each clean-up too.
            _, reply = await first_of(self._reply(), self._beat())
            self._peer.confirm()
        except Exception as error:
            if (failure := self._peer.explain(error)) is None:
                raise
            return refusal(failure)
        assert isinstance(reply, Reply)
        return reply

    async def cancel(self) -> None:
        """The client has said that it cancels this call."""
        self._is_cancelled = True
        async with self._opening:
            if self._flow and self._task:
                await cancel_unless_waiting(self._task, CANCELLED)

    async def disconnect(self) -> None:
        """The connection has closed, which may be a cancellation or a fault of the network.

        So the task is cancelled only if the same call can make up for that, by starting afresh.
        """
        if self._is_unkeyed and self._task and self._task.submission:
            with suppress(CallboardError):  # There is nobody left to tell.
                if not naming.has_acted(await self._task.status()):
                    await cancel_unless_waiting(self._task, DISCONNECTED)

    async def _reply(self) -> Reply:
        while True:
            task = await self._open_whole()
            result = await self._follow(task)
            is_joined = self._is_unkeyed and not task.submission
            if not (is_joined and _was_abandoned(result)):
                break
        if not self._channel.ask and (questions := self._to_ask(result)):
            return self._forms(task, questions[:MOST_FORMS])
        remarks, peer = [_JOINED] * is_joined, self._peer
        return await tool_result(task, result, remarks, peer.tasks.now(), peer.result_bytes)

    async def _open_whole(self) -> TaskHandle:
        """A cancellation waits for a submission that is under way, so that it finds the task."""

        async def opening() -> TaskHandle:
            async with self._opening:
                if self._is_cancelled:
                    raise CallboardError("cancelled", CANCELLED)
                self._task = await self._open()
                return self._task

        async with background(opening()) as [opened]:
            try:
                task: TaskHandle = await asyncio.shield(opened)
            finally:
                await asyncio.wait([opened])
        return task

    async def _open(self) -> TaskHandle:
        arguments = plain(self._params.arguments or {}, "The arguments")
        what = f"arguments for {self._params.name}"
        if self._params.request_state and not self._channel.ask:
            return await self._resume(msgspec.json.decode(self._params.request_state, type=_Round))
        if self._flow:
            return await self._submit(self._flow, arguments)
        if self._params.name == GET_TASK:
            fetch = parsed(arguments, Fetch, what)
            self._deadline = self._deadline if fetch.wait else _now()
            return await self._peer.task(fetch.id)
        cancellation = parsed(arguments, Cancellation, what)
        await (task := await self._peer.task(cancellation.id)).cancel(cancellation.reason)
        return task

    async def _submit(self, flow: ExposedFlow, arguments: dict[str, Any]) -> TaskHandle:
        peer, tasks = self._peer, self._peer.tasks
        tasks.access.require("submit")
        input, key = await input_and_key(flow, arguments)
        self._is_unkeyed = key is None
        if key is None:
            given = {name: value for name, value in arguments.items() if name != KEY}
            id = await naming.unkeyed_id(tasks, flow.name, given, peer.unguessable)
        else:
            id = naming.keyed_id(tasks, flow.name, key)
        trace = (self._params.meta or {}).get("traceparent")
        trace = trace if isinstance(trace, str) else peer.traceparent
        submission = Submission(input, id, flow.flow, traceparent=trace)
        if self._channel.name and not await tasks.exists(submission):
            submission = submission._replace(metadata={CALL_KEY: self._channel.name})
        try:
            return await peer.submit(submission)
        except CallboardError as error:
            if key is None and error.code == "purged":
                cause = "An identical call has just run, and its task has been purged."
                raise CallboardError(
                    "purged", f"{cause} To run it again, give a `{KEY}`."
                ) from None
            if key is None or error.code not in ("id_conflict", "purged"):
                raise
            which = "has been purged" if error.code == "purged" else "had other arguments"
            message = f"The task of this `{KEY}` {which}. For new work, give a new key."
            raise CallboardError(error.code, message) from None

    async def _resume(self, state: _Round) -> TaskHandle:
        task, self._tries = await self._peer.task(state.task), state.tries
        for key, reply in (self._params.input_responses or {}).items():
            if key in state.asked and isinstance(reply, types.ElicitResult):
                self._note(state.asked[key], await self._peer.answer(task, state.asked[key], reply))
        return task

    async def _follow(self, task: TaskHandle) -> Result:
        """Return once the task ends, or waits for what this call cannot get, or time is up."""
        done = asyncio.get_running_loop().create_future()
        async with background(self._relay(task, done)) as [relaying]:
            result = await self._settled(task)
            while self._channel.ask and (questions := self._to_ask(result)):
                await self._ask(self._channel.ask, task, questions[0])
                result = await self._settled(task)
            done.set_result(None)
            await asyncio.wait([relaying], timeout=AFTER_FORM_SECONDS)
        return result

    async def _settled(self, task: TaskHandle) -> Result:
        task.longest_sleep = left = self._deadline - _now()
        if left > 0:
            _, result = await first_of(task.result(), wait_until_set(self._peer.closing, left))
            if isinstance(result, Result):
                return result
        return await task.status()

    def _to_ask(self, result: Result) -> list[Question]:
        peer, channel = self._peer, self._channel
        if not (channel.shows_forms and peer.tasks.access.may("decide")):
            return []
        if channel.ask and (peer.closing.is_set() or (peer.is_http and _now() >= self._deadline)):
            return []
        if self._params.name == CANCEL_TASK:
            return []
        return [
            each
            for each in result.waiting_for
            if not each.signal
            and self._tries.get(each.id, 0) < MOST_TRIES
            and len(json.dumps(form_of(each).message)) <= FORM_BYTES
        ]

    def _form(self, question: Question) -> types.ElicitRequestFormParams:
        self._tries[question.id] = self._tries.get(question.id, 0) + 1
        return form_of(question, self._faults.get(question.id, ""))

    def _note(self, question: str, answered: Answered) -> None:
        self._faults[question] = answered.fault
        if not answered.fault:
            self._tries[question] = MOST_TRIES

    def _forms(self, task: TaskHandle, questions: list[Question]) -> types.InputRequiredResult:
        asked: dict[str, Question] = {}
        for question in questions:
            asked[question.id if question.step in asked else question.step] = question
        requests: types.InputRequests = {
            key: types.ElicitRequest(params=self._form(each)) for key, each in asked.items()
        }
        state = _Round(task.id, {key: each.id for key, each in asked.items()}, self._tries)
        encoded = msgspec.json.encode(state).decode()
        return types.InputRequiredResult(input_requests=requests, request_state=encoded)

    async def _ask(self, ask: Ask, task: TaskHandle, question: Question) -> None:
        async def asking() -> Answered:
            return await ask(task, question, self._form(question))

        async def closed_elsewhere() -> Answered:
            while question in (await task.status()).waiting_for:
                await asyncio.sleep(POLL_SECONDS)
            return Answered()

        # Over HTTP, a form outlasts its call, and another replica may hear that it was dismissed.
        patience = self._deadline - _now() if self._peer.is_http else None
        _, answered = await first_of(
            asking(), closed_elsewhere(), wait_until_set(self._peer.closing, patience)
        )
        if isinstance(answered, Answered):
            self._note(question.id, answered)
            self._deadline = max(self._deadline, _now() + AFTER_FORM_SECONDS)

    async def _relay(self, task: TaskHandle, until: asyncio.Future[None]) -> None:
        if not self._channel.progress:
            return
        await self._tell(f"Task {task.id} is under way.")
        with suppress(CallboardError):  # Progress is a courtesy, and the result does not need it.
            async with aclosing(task.event_batches(until=until)) as batches:
                async for batch in batches:
                    for line in filter(None, map(progress_of, await batch())):
                        await self._tell(line)

    async def _beat(self) -> None:
        """End a quiet call whose token is revoked, and keep its client's timeout from running."""
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            await self._tell("Still working.")

    async def _tell(self, line: str) -> None:
        self._peer.confirm()
        if self._channel.progress:
            await self._channel.progress(next(self._steps), line)


async def run_for_sdk(call: Call, peer: Peer) -> Reply:
    """The SDK cancels a handler for a cancellation, a closed connection and a shutdown alike."""
    try:
        return await call.run()
    except asyncio.CancelledError:
        if not peer.closing.is_set():
            with anyio.CancelScope(shield=True):
                await (call.disconnect() if peer.is_http else call.cancel())
        raise


async def cancel_unless_waiting(task: TaskHandle, reason: str) -> None:
    """A client also cancels a call when it times out, as it does while a person is thinking."""
    try:
        if (await task.status()).status != "waiting":
            await task.cancel(reason)
    except CallboardError as error:
        log.warning("Task %r was not cancelled with its MCP call: %s", task.id, error.message)


def _was_abandoned(result: Result) -> bool:
    """Whether an earlier call took the task with it, before it had done anything."""
    if result.status != "cancelled" or result.error is None or naming.has_acted(result):
        return False
    return result.error.message.endswith((CANCELLED, DISCONNECTED))


def _now() -> float:
    return asyncio.get_running_loop().time()
