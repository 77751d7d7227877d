"""Guards a submission that its client did not guard, before the router takes a turn on it.

`decide` sees only the guarded request, so nothing that it records or sends can hold the raw value,
whatever happens to the task. After a crash the guard runs again, up to `MAX_CRASHES` times.
The task has no journal yet in which to count those, and a delivery's count includes postponements.
So from its second delivery, a message leaves marks among its task's blobs, and a purge erases them.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from callboard.actors.input_guard import GUARD_ERRORS, InputGuard, refused
from callboard.actors.runtime.callers import LONGEST_RETRY_SECONDS, Caller
from callboard.actors.runtime.inbox import Handler
from callboard.actors.runtime.signed_bus import Address, SignedBus
from callboard.bus.base import BusError, Delivery
from callboard.bus.concurrency import task_group
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.messages import AgentMessage, Guarded, Submit
from callboard.contracts.status import request_digest
from callboard.contracts.values import blob_name, key_of

MAX_CRASHES = 5
_CRASHED = Failure(
    "guard_failed",
    f"Nothing was let through: the router's process stopped {MAX_CRASHES} times in a row during "
    "the input guard. Look for what kills it, or exhausts memory.",
)


class GuardOnArrival:
    """`caller_for` gives None if a task's `deps` may be in another process."""

    def __init__(
        self,
        router: Handler,
        guard: InputGuard,
        signed: SignedBus,
        caller_for: Callable[[str], Caller | None],
    ) -> None:
        self.name = router.name
        self._router, self._guard, self._signed = router, guard, signed
        self._caller_for = caller_for

    async def handle(self, delivery: Delivery, message: AgentMessage, caller: Caller) -> None:
        if isinstance(request := message.body, Submit) and request.guarded is None:
            own = self._caller_for(message.task)
            if own is None and self._guard.needs_deps:
                await self._signed.bus.postpone(delivery, LONGEST_RETRY_SECONDS)
                return
            deps, variables = own or caller
            work = self._guarded if delivery.count == 1 else self._guarded_again
            async with task_group() as group:
                guarding: asyncio.Task[Submit] = group.create_task(
                    work(message, request, deps), context=variables.copy()
                )
            message = replace(message, body=guarding.result())
        await self._router.handle(delivery, message, caller)

    async def handle_broken(self, delivery: Delivery, address: Address, failure: Failure) -> None:
        await self._router.handle_broken(delivery, address, failure)

    async def _guarded_again(self, message: AgentMessage, request: Submit, deps: object) -> Submit:
        if await self._has_mark(message, "survived"):
            return await self._guarded(message, request, deps)
        for attempt in range(2, MAX_CRASHES + 1):
            if not await self._has_mark(message, f"attempt {attempt}"):
                await self._mark(message, f"attempt {attempt}")
                guarded = await self._guarded(message, request, deps)
                await self._mark(message, "survived")
                return guarded
        return refused(request, Guarded(request_digest(request), _CRASHED))

    async def _has_mark(self, message: AgentMessage, what: str) -> bool:
        name = blob_name(_mark_of(message, what))
        return await self._signed.bus.get_blob(key_of(message.task), name) is not None

    async def _mark(self, message: AgentMessage, what: str) -> None:
        if not await self._signed.is_purged(message.task):
            mark = _mark_of(message, what)
            await self._signed.put_blobs(message.task, {blob_name(mark): mark})

    async def _guarded(self, message: AgentMessage, request: Submit, deps: object) -> Submit:
        signed, task, sent = self._signed, message.task, None
        try:
            sent = request_digest(request)
            read_blob = partial(signed.get_blob, task)
            guarded, files = await self._guard.apply(task, request, read_blob, deps)
        except BusError:
            raise
        except Exception as error:  # One client's message must not stop the router.
            if isinstance(error, CallboardError) and error.code in GUARD_ERRORS:
                refusal = Failure(error.code, error.message)
            else:
                cause = "It could not be read for the guard. Check its files, and its depth."
                refusal = Failure("bad_message", cause)
            return refused(request, Guarded(sent, refusal))
        if files.blobs and not await signed.is_purged(task):
            await signed.put_blobs(task, files.blobs)
        return replace(guarded, guarded=Guarded(None if sent == request_digest(guarded) else sent))


def _mark_of(message: AgentMessage, what: str) -> bytes:
    return f"input guard {message.id} {what}".encode()
