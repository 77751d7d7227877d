"""Guards a submission that its client did not guard, before the router takes a turn on it.

`decide` sees only the guarded request, so nothing that it records or sends can hold the raw value,
whatever happens to the task. Nothing is stored until then: after a crash, the guard runs again.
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
            async with task_group() as group:
                guarding: asyncio.Task[Submit] = group.create_task(
                    self._guarded(message.task, request, deps), context=variables.copy()
                )
            message = replace(message, body=guarding.result())
        await self._router.handle(delivery, message, caller)

    async def handle_broken(self, delivery: Delivery, address: Address, failure: Failure) -> None:
        await self._router.handle_broken(delivery, address, failure)

    async def _guarded(self, task: str, request: Submit, deps: object) -> Submit:
        signed, sent = self._signed, None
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
