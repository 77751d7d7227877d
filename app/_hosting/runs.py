"""Tracks the calls of `run` in this process, and decides which tasks its actors may work on.

A run holds its own task, which gets the run's `deps` and context variables. In a session, a run
also adopts the task ahead of it, unless a live run in any process holds that one. The actors leave
all other tasks alone.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import AbstractContextManager, asynccontextmanager, contextmanager, suppress
from contextvars import copy_context
from typing import NamedTuple

from callboard._hosting.connection import Connection
from callboard.actors.runtime.callers import Caller
from callboard.actors.runtime.presence import ALIVE_SECONDS
from callboard.bus.concurrency import background
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, SYSTEM_ACTORS, WATCHDOG
from callboard.contracts.signals import Heartbeat
from callboard.contracts.values import key_of

RECHECK_SECONDS = 1.0


class _Holds(NamedTuple):
    """What another process's last heartbeat said that it holds."""

    keys: tuple[str, ...]
    sent: float
    until: float
    """On the monotonic clock, so that a jump of the wall clock abandons nothing."""


class Runs:
    def __init__(self) -> None:
        self._held: dict[str, list[Caller]] = {}
        self._adopted: dict[str, list[Caller]] = {}
        self._in_sessions: list[str] = []
        self.team_deps: object = None
        """What the team's `deps` key gave, for the runs that have none of their own."""

    def wants(self, actor: str, topic: str) -> bool:
        """Whether the actor should take a message, on a bus that lets a process choose."""
        if topic in self._held or topic in self._adopted:
            return True
        # The watchdog takes every message, or finished tasks' alarms would never be cleared. In a
        # session all system actors do, since any other task may turn out to be ahead.
        return actor == WATCHDOG or (actor in SYSTEM_ACTORS and bool(self._in_sessions))

    def caller_of(self, task: str) -> Caller | None:
        callers = self._held.get(key := key_of(task)) or self._adopted.get(key)
        if not callers:
            return None
        caller = callers[0]
        return caller._replace(deps=self.team_deps) if caller.deps is None else caller

    def session_holds(self) -> tuple[str, ...]:
        return tuple(self._in_sessions)

    def hold(self, task: str, deps: object = None) -> None:
        """Hold the task for as long as these actors run."""
        self._held.setdefault(key_of(task), []).append(Caller(deps, copy_context()))

    def holding(self, task: str, deps: object = None) -> AbstractContextManager[None]:
        return _registered(self._held, key_of(task), Caller(deps, copy_context()))

    @asynccontextmanager
    async def in_session(
        self, connection: Connection, task: str, session: str | None, deps: object = None
    ) -> AsyncIterator[None]:
        """Announce a hold on a session's task.

        Enter before submitting, or another process may adopt it.
        """
        if session is None or connection.host is None:
            yield
            return
        self._in_sessions.append(key := key_of(task))
        try:
            async with background(self._adopt(connection, task, Caller(deps, copy_context()))):
                await connection.host.announce_hold(key)
                yield
        finally:
            self._in_sessions.remove(key)

    async def _adopt(self, connection: Connection, task: str, caller: Caller) -> None:
        """Adopt whichever task is ahead of this one, for as long as no other process holds it."""
        assert connection.host
        bus, own_replica = connection.bus, connection.host.replica
        holds: dict[str, _Holds] = {}

        def on_heartbeat(sealed: bytes) -> None:
            signal = connection.signed.open_signal(sealed)
            if signal and signal.sender == ROUTER and signal.replica != own_replica:
                known = holds.get(signal.replica)
                late = known and 0 < known.sent - signal.time < ALIVE_SECONDS
                if isinstance(signal.notice, Heartbeat) and not late:
                    until = bus.monotonic() + ALIVE_SECONDS - abs(bus.now() - signal.time)
                    holds[signal.replica] = _Holds(signal.notice.holds, signal.time, until)
                changed.set()

        async with connection.following(f"status.{key_of(task)}") as changed:
            while not (ahead := await _task_ahead(connection, task, changed)):
                await changed.wait()
            async with connection.bus.listen(f"beat.{ROUTER}", on_heartbeat):
                while ahead or await changed.wait():
                    abandoned = ahead and not _is_held(ahead, holds.values(), bus.monotonic())
                    with _registered(self._adopted, ahead if abandoned else None, caller):
                        with suppress(TimeoutError):
                            async with asyncio.timeout(RECHECK_SECONDS):
                                await changed.wait()
                        ahead = await _task_ahead(connection, task, changed)


async def _task_ahead(connection: Connection, task: str, changed: asyncio.Event) -> str | None:
    changed.clear()
    with suppress(CallboardError):  # The run's own wait reads this status too, and reports it.
        status = await connection.signed.status(task)
        if status and (ahead := await connection.task_ahead_of(status)):
            return key_of(ahead.task)
    return None


def _is_held(key: str, holds: Iterable[_Holds], now: float) -> bool:
    return any(key in each.keys and now < each.until for each in holds)


@contextmanager
def _registered(table: dict[str, list[Caller]], key: str | None, caller: Caller) -> Iterator[None]:
    if key is None:
        yield
        return
    table.setdefault(key, []).append(caller)
    try:
        yield
    finally:
        # Compare by identity: `==` would compare users' deps.
        table[key] = [each for each in table[key] if each is not caller]
        if not table[key]:
            del table[key]
