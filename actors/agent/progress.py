"""`context.progress`: passes notes from users' code on to a task's listeners."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cachetools import LRUCache

from callboard.actors.runtime.turn import Job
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
REMEMBERED_ASSIGNMENTS = 1024
REMEMBERED_NOTES = 256
Send = Callable[[str, Note, float], Awaitable[None]]


class Notes:
    """The notes of one effect. Nothing is started until there is one."""

    def __init__(self, send: Send, agent: str, job: Job, call: str = "") -> None:
        self._send, self._agent, self._job, self._call = send, agent, job, call
        self._loop, self._lock = asyncio.get_running_loop(), threading.Lock()
        self._waiting: deque[str] = deque()
        self._accepted = self._serial = 0
        self._is_awake = self._is_closed = False
        self._sender: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()

    def add(self, text: str) -> None:
        """Any thread may call this."""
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


class Repeats:
    """Drops the notes that a function agent makes again, each time that it is replayed.

    Until a run has been given all its recorded answers, it repeats itself. But of branches that run
    side by side, one may be past its last answer while another is not, so texts are compared too.
    """

    def __init__(self) -> None:
        self._said = LRUCache[tuple[str, str], Counter[int]](REMEMBERED_ASSIGNMENTS)

    def filter(
        self, job: Job, add: Callable[[str], None], is_behind: Callable[[], bool]
    ) -> Callable[[str], None]:
        """Call this in the asyncio task that runs the function."""
        key, main, lock = (job.task, job.step), asyncio.current_task(), threading.Lock()
        before, said = self._said.get(key), Counter[int]()
        self._said[key] = said

        def add_if_new(text: str) -> None:
            with lock:
                if len(said) < REMEMBERED_NOTES or hash(text) in said:
                    said[hash(text)] += 1
            if is_behind() and (
                before is None or len(before) >= REMEMBERED_NOTES or not _is_branch_of(main)
            ):
                return
            if not before or not 0 < said[hash(text)] <= before[hash(text)]:
                add(text)

        return add_if_new


def _is_branch_of(main: asyncio.Task[object] | None) -> bool:
    try:
        return asyncio.current_task() is not main
    except RuntimeError:  # In a thread.
        return False
