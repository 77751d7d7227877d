"""Passes a streamed reply on to listeners, a few tokens at a time."""

import asyncio
from contextlib import suppress

from callboard.actors.runtime.presence import Presence
from callboard.bus.base import BusError
from callboard.contracts.signals import Text
from callboard.contracts.values import key_of

BATCH_SECONDS = 0.04
TTL_SECONDS = 30.0
PIECE_CHARACTERS = 65536
SUBJECTS = 32
"""A signal replaces the last with its subject, so pieces take turns among this many."""


class Broadcast:
    def __init__(self, presence: Presence, agent: str, task: str, step: str, effect: str) -> None:
        self._presence, self._agent = presence, agent
        self._task, self._step, self._effect = task, step, effect
        self.text = ""
        self._sent = self._pieces = 0
        self._sender: asyncio.Task[None] | None = None

    def add(self, text: str) -> None:
        self.text += text
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, error: type[BaseException] | None, *_: object) -> None:
        """Waits, so that the text reaches listeners before the news that the step has ended."""
        if self._sender and error:
            self._sender.cancel()
        elif self._sender:
            await self._sender

    async def retract(self) -> None:
        """The call has failed, so listeners must drop its text, whether or not any follows."""
        if self._sent:
            await self._signal(f"{self._effect}-failed", 0, "")

    async def _send(self) -> None:
        while self._sent < len(self.text):
            await asyncio.sleep(BATCH_SECONDS)
            # Each turn of the subjects starts from the top, for those who came late or missed one.
            afresh = self._pieces % SUBJECTS == 0 and len(self.text) <= PIECE_CHARACTERS
            offset = 0 if afresh else self._sent
            text = self.text[offset : offset + PIECE_CHARACTERS]
            self._sent = offset + len(text)
            await self._signal(self._effect, offset, text)

    async def _signal(self, effect: str, offset: int, text: str) -> None:
        subject = f"text.{key_of(self._task)}.{self._agent}.{self._step}.{self._pieces % SUBJECTS}"
        self._pieces += 1
        piece = Text(self._task, self._step, effect, offset, text)
        with suppress(BusError):  # A preview must not cost the answer, which has been paid for.
            await self._presence.signal(self._agent, subject, piece, TTL_SECONDS)
