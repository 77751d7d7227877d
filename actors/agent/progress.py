"""`context.progress`: passes notes from users' code on to a task's listeners."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from callboard.actors.runtime.turn import Job
from callboard.actors.secrets import Secrets
from callboard.bus.base import BusError
from callboard.contracts.signals import Note
from callboard.contracts.values import key_of

BURST = 10
"""Notes past this many are sent PAUSE_SECONDS apart, and each replaces the one that is waiting."""
PAUSE_SECONDS = 0.2
NOTE_CHARACTERS = 1000
TTL_SECONDS = 600.0
SUBJECTS = 16
"""A signal replaces the last one with its subject, so a late listener finds this many."""
FLUSH_SECONDS = 1.0
Send = Callable[[str, Note, float], Awaitable[None]]


class Notes:
    """The notes of one effect. Nothing is started until there is one."""

    def __init__(self, send: Send, secrets: Secrets, agent: str, job: Job, call: str = "") -> None:
        self._secrets = secrets
        self._send, self._agent, self._job, self._call = send, agent, job, call
        self._loop, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._waiting: deque[str] = deque()
        self._accepted = self._serial = 0
        self._is_awake = self._is_closed = False
        self._sender: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()

    def add(self, text: str) -> None:
        """Any thread may call this."""
        # Masked before it is cut, since the start of a secret would not be recognised.
        text = self._secrets.hide_in_error(text)
        with self._lock:
            if self._is_closed:
                return
            if self._accepted > BURST and self._waiting:
                self._waiting.pop()
            self._accepted += 1
            self._waiting.append(text[:NOTE_CHARACTERS].encode(errors="replace").decode())
            if not self._is_awake:
                self._is_awake = True
                self._loop.call_soon_threadsafe(self._start)

    async def flush(self) -> None:
        """Send what is waiting, so that it reaches listeners before the effect's outcome does."""
        with self._lock:
            self._is_closed = True
        if self._is_awake:
            self._closing.set()
            self._start()
        if self._sender:
            await asyncio.wait([self._sender], timeout=FLUSH_SECONDS)
        self.close()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._waiting.clear()
        if self._sender:
            self._sender.cancel()

    def _start(self) -> None:
        # Not in a TaskGroup, which every effect would pay for. `close` ends it.
        if self._waiting and (self._sender is None or self._sender.done()):
            self._sender = asyncio.create_task(self._run())

    async def _run(self) -> None:
        job = self._job
        while (text := self._take()) is not None:
            place = f"{job.step}.{job.effect}-{self._serial % SUBJECTS}"
            note = Note(job.task, job.step, job.effect, self._serial, text, self._call)
            self._serial += 1
            with suppress(BusError):
                await self._send(
                    f"text.{key_of(job.task)}.{self._agent}.{place}", note, TTL_SECONDS
                )
            if self._serial >= BURST:
                with suppress(TimeoutError):
                    async with asyncio.timeout(PAUSE_SECONDS):
                        await self._closing.wait()

    def _take(self) -> str | None:
        with self._lock:
            self._is_awake = bool(self._waiting)
            return self._waiting.popleft() if self._waiting else None
