"""What the agent needs of a model."""

from collections.abc import Callable
from typing import Protocol

from callboard.contracts.models import ModelFault, ModelReply, ModelRequest


class ModelClient(Protocol):
    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> ModelReply | ModelFault:
        """Buys at most one reply, and raises only if cancelled. A stream feeds `on_text`."""

    async def close(self) -> None: ...
