"""Keeps a process's leases and heartbeats while something blocks its event loop.

Users' async code runs on the loop, because its clients and pools belong to that loop. If it blocks,
nothing on the loop can renew a lease, and another replica would run the same code again. So a
thread watches the loop. While the loop stands still, the thread renews the leases and repeats the
last heartbeats over a connection of its own, and names the code at fault.

It does not do so for ever: a deadlocked process must lose its work to another.
"""

import asyncio
import logging
import sys
import sysconfig
import threading
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from traceback import walk_stack

from callboard.actors.runtime.presence import Presence
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.concurrency import background
from callboard.contracts.errors import CallboardError

GRACE_SECONDS = 60.0
"""How long a blocked loop is covered for, beyond the time limit of the code that blocks it."""
WARN_SECONDS = 2.0
WARN_OF_ANY_SECONDS = 10.0
"""While no guest runs. An import on a busy machine can take several seconds."""
WARN_AGAIN_SECONDS = 60.0
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
log = logging.getLogger("callboard.runtime")


class StandIn:
    def __init__(self, signed: SignedBus, presence: Presence) -> None:
        self._signed, self._presence = signed, presence
        self._ticks = 0
        self._stopped, self._covering = threading.Event(), threading.Lock()
        self._given_up = False
        self._warned: dict[str, float] = {}

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        if getattr(self._loop, "virtual", False):
            yield  # No time passes while a simulation's loop is blocked.
            return
        self._check_seconds = max(self._presence.beat_seconds / 4, 0.05)
        self._tick()
        threading.Thread(target=self._watch, name="callboard-stand-in", daemon=True).start()
        try:
            yield
        finally:
            self._stopped.set()
            while self._covering.locked():
                await asyncio.sleep(0.01)

    def _tick(self) -> None:
        self._ticks += 1
        # In two steps, since a renewal takes several: a loop of slow rounds then counts as blocked.
        if not self._stopped.is_set():
            self._loop.call_later(self._check_seconds / 2, self._loop.call_soon, self._tick)

    def _watch(self) -> None:
        """Count missed checks rather than seconds, so that a paused process is not blamed."""
        seen, missed = 0, 0
        while not self._stopped.wait(self._check_seconds) and not self._loop.is_closed():
            seen, missed = self._ticks, missed + 1 if seen == self._ticks else 0
            if missed >= 2:
                with self._covering:
                    if not self._stopped.is_set():
                        asyncio.run(self._cover(seen))

    async def _cover(self, ticks: int) -> None:
        culprit, since = asyncio.current_task(self._loop), time.monotonic()
        blocked_seconds, self._given_up = 2 * self._check_seconds, False
        async with background(self._keep_alive()):
            while self._ticks == ticks and not (self._stopped.is_set() or self._loop.is_closed()):
                if (running := asyncio.current_task(self._loop)) is not culprit:
                    culprit, since, self._given_up = running, time.monotonic(), False
                self._judge(culprit, since, blocked_seconds)
                await asyncio.sleep(0.05)
                blocked_seconds += 0.05

    def _judge(self, culprit: asyncio.Task[object] | None, since: float, seconds: float) -> None:
        """Warn of the code that blocks the loop, and give up on it once it is out of time."""
        guests, now = self._presence.guests.copy(), time.monotonic()
        guest = guests.get(culprit.get_name()) if culprit else None
        # Any guest may have started a task that is not its own.
        suspects = [guest] if guest else guests.values()
        deadline = max([since, *(each.deadline for each in suspects)])
        overdue = now > deadline + GRACE_SECONDS and not self._given_up
        if not overdue and seconds < (WARN_SECONDS if guests else WARN_OF_ANY_SECONDS):
            return
        place, extra = self._place(culprit), {"task": guest and guest.task}
        who = f"{guest.name if guest else 'Code'}{f' at {place}' if place else ''}"
        key = guest.name if guest else place
        if overdue:
            self._given_up = True
            message = "%s has blocked the event loop for %.0f s. Other replicas may take its work."
            log.error(message, who, seconds, extra=extra)
        elif (guest or place or seconds >= WARN_OF_ANY_SECONDS) and self._warned.get(key, 0) < now:
            self._warned[key] = now + WARN_AGAIN_SECONDS
            log.warning(
                "%s is blocking the event loop, so all else in this process waits. Make it a "
                "plain `def`, which runs in a thread, or await whatever it waits for.",
                who,
                extra=extra,
            )

    def _place(self, culprit: asyncio.Task[object] | None) -> str:
        """Return the innermost line of the running task that is neither ours nor a library's."""
        frame = sys._current_frames().get(self._loop_thread)  # noqa: SLF001 (it is documented)
        outermost = getattr(culprit and culprit.get_coro(), "cr_frame", None)
        for each, line in walk_stack(frame) if frame and outermost else ():
            path, module = each.f_code.co_filename, str(each.f_globals.get("__name__"))
            if not (module.startswith("callboard.") or path.startswith((*_LIBRARIES, "<frozen"))):
                return f"{path}:{line}"
            if each is outermost:
                break
        return ""

    async def _keep_alive(self) -> None:
        bus, failed = self._signed.bus, False
        while True:
            try:
                async with AsyncExitStack() as stack:
                    stack.push_async_callback((spare := await bus.reopen()).close)
                    signed = SignedBus(spare, self._signed.keys)
                    while True:
                        if not self._given_up:
                            await spare.renew(bus.leased())
                            await self._presence.repeat_beats(signed)
                        await asyncio.sleep(2 * self._check_seconds)
            except CallboardError as error:
                if not failed:
                    log.warning("Cannot keep the leases of a blocked event loop. %s", error)
                failed = True
                await asyncio.sleep(self._check_seconds)
