"""Passes a streamed reply on to listeners, a few tokens at a time."""

import asyncio

from callboard.actors.runtime.presence import Presence
from callboard.contracts.signals import Text
from callboard.contracts.values import key_of

BATCH_SECONDS = 0.04
TTL_SECONDS = 30.0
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

    async def finish(self) -> None:
        """So that the text reaches listeners before the news that the step has ended."""
        if self._sender:
            await self._sender

    async def _send(self) -> None:
        while self._sent < len(self.text):
            await asyncio.sleep(BATCH_SECONDS)
            text = self.text[self._sent : self._sent + 65536]
            piece = Text(self._task, self._step, self._effect, self._sent, text)
            self._sent, self._pieces = self._sent + len(text), self._pieces + 1
            subject = (
                f"text.{key_of(self._task)}.{self._agent}.{self._step}.{self._pieces % SUBJECTS}"
            )
            await self._presence.signal(self._agent, subject, piece, TTL_SECONDS)
