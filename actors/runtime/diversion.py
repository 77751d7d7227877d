"""Takes one kind of message aside, for work that belongs to no journal."""

from collections.abc import Awaitable, Callable
from typing import Any

from callboard.actors.runtime.callers import Caller
from callboard.actors.runtime.inbox import Handler
from callboard.actors.runtime.signed_bus import Address
from callboard.bus.base import Delivery
from callboard.contracts.errors import Failure
from callboard.contracts.messages import AgentMessage


class Diversion:
    """`take` gets each message of this kind, and must acknowledge or postpone its delivery."""

    def __init__(
        self,
        others: Handler,
        kind: type,
        take: Callable[[Delivery, AgentMessage, Any], Awaitable[None]],
    ) -> None:
        self.name = others.name
        self._others, self._kind, self._take = others, kind, take

    def handle(self, delivery: Delivery, message: AgentMessage, caller: Caller) -> Awaitable[None]:
        if isinstance(message.body, self._kind):
            return self._take(delivery, message, message.body)
        return self._others.handle(delivery, message, caller)

    async def handle_broken(self, delivery: Delivery, address: Address, failure: Failure) -> None:
        await self._others.handle_broken(delivery, address, failure)
