"""Turns away a client's submission under a schedule's id, before it can open that task."""

from collections.abc import Awaitable, Container

from callboard.actors.runtime.callers import Caller
from callboard.actors.runtime.inbox import Handler
from callboard.actors.runtime.signed_bus import Address, SignedBus
from callboard.bus.base import Delivery
from callboard.contracts.errors import Failure
from callboard.contracts.messages import ROUTER, AgentMessage, Submit
from callboard.contracts.schedules import reservation


class ReservedIds:
    def __init__(self, router: Handler, schedules: Container[str], signed: SignedBus) -> None:
        self.name = router.name
        self._router, self._schedules, self._signed = router, schedules, signed

    def handle(self, delivery: Delivery, message: AgentMessage, caller: Caller) -> Awaitable[None]:
        is_clients = isinstance(message.body, Submit) and message.sender != ROUTER
        if is_clients and (reason := reservation(message.task, self._schedules)):
            return self._refuse(delivery, reason)
        return self._router.handle(delivery, message, caller)

    async def handle_broken(self, delivery: Delivery, address: Address, failure: Failure) -> None:
        await self._router.handle_broken(delivery, address, failure)

    async def _refuse(self, delivery: Delivery, reason: str) -> None:
        await self._signed.dead_letter(delivery, "id_conflict", reason)
        await self._signed.bus.ack(delivery)
