"""Passes a streamed reply on to listeners, a few tokens at a time."""

import asyncio
from contextlib import suppress
from functools import cached_property

from callboard.actors.runtime.presence import Presence
from callboard.bus.base import BusError
from callboard.bus.concurrency import cancel_and_wait, wait_until_set
from callboard.contracts.signals import Text
from callboard.contracts.values import key_of

BATCH_SECONDS = 0.04
"""The pause after a piece. The first is sent at once, and so is the last."""
TTL_SECONDS = 30.0
PIECE_CHARACTERS = 65536
SUBJECTS = 32
"""A signal replaces the last one with its subject, so pieces cycle through this many subjects."""


class Broadcast:
    def __init__(self, presence: Presence, agent: str, task: str, step: str, effect: str) -> None:
        self._presence, self._agent = presence, agent
        self._task, self._step, self._effect = task, step, effect
        self.text = ""
        self._sent = self._pieces = 0
        self._sender: asyncio.Task[None] | None = None

    @cached_property
    def _is_whole(self) -> asyncio.Event:
        return asyncio.Event()

    async def __aenter__(self) -> None:
        """The block owns the task that sends. It is no task group, since most calls have none."""

    async def __aexit__(self, failure: object, *_: object) -> None:
        """Wait, so that the text reaches listeners before the step's result does."""
        if self._sender and failure:
            await cancel_and_wait([self._sender])
        elif self._sender:
            self._is_whole.set()
            await self._sender

    def add(self, text: str) -> None:
        self.text += text
        if not self._sender:
            self._sender = asyncio.create_task(self._send())

    async def retract(self) -> None:
        """Tell listeners to drop the text of this call, which has failed."""
        if self._sent:
            await self._signal(f"{self._effect}-failed", 0, "")

    async def _send(self) -> None:
        while self._sent < len(self.text):
            # Each cycle of the subjects resends the whole text, for listeners that missed a piece.
            afresh = self._pieces % SUBJECTS == 0 and len(self.text) <= PIECE_CHARACTERS
            offset = 0 if afresh else self._sent
            text = self.text[offset : offset + PIECE_CHARACTERS]
            self._sent = offset + len(text)
            await self._signal(self._effect, offset, text)
            if len(self.text) - self._sent > PIECE_CHARACTERS:
                await asyncio.sleep(BATCH_SECONDS)
            else:
                await wait_until_set(self._is_whole, BATCH_SECONDS)
        self._sender = None

    async def _signal(self, effect: str, offset: int, text: str) -> None:
        subject = f"text.{key_of(self._task)}.{self._agent}.{self._step}.{self._pieces % SUBJECTS}"
        self._pieces += 1
        piece = Text(self._task, self._step, effect, offset, text)
        with suppress(BusError):  # A preview must not cost the answer, which has been paid for.
            await self._presence.signal(self._agent, subject, piece, TTL_SECONDS)
