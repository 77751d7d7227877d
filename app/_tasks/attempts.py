"""Finds the task of a client's retry, when all that the retry carries is its count.

Each attempt is logged on the bus under a digest of its caller and its request, so that any server
can read it. A first attempt always gets a new task. A retry takes over the task of a recent attempt
with a lower count, so two calls that both retry keep a task each.
"""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from callboard._tasks.service import TaskService
from callboard._tasks.submissions import task_id
from callboard.bus.base import ConflictError, Record
from callboard.contracts.routing import requests_subject
from callboard.contracts.values import digest, sha256

LOG_SECONDS = 3600
"""Each log covers this long, so none grows without end. It is also the most a retry looks back."""
PAUSE_SECONDS = 120
"""The longest that OpenAI's SDK waits between attempts."""
MOST_LOGGED_WHEN_REFUSED = 200


class Attempt(NamedTuple):
    request: bytes
    """The same bytes in every attempt of a call."""
    retries: int
    """How many attempts came before this one."""
    timeout: float | None = None
    """How long the client waits for each attempt, if it says."""


class _Logged(msgspec.Struct):
    task: str
    retries: int
    time: float


class AttemptLog:
    """One caller's attempts at one request."""

    def __init__(self, tasks: TaskService, attempt: Attempt) -> None:
        self._tasks, self._bus, self._attempt = tasks, tasks.connection.bus, attempt
        self._key = digest(tasks.access.identity, sha256(attempt.request))

    async def claim(self) -> str:
        """Log the attempt, and return the id to submit it under. That task may not exist yet."""
        self._tasks.access.require("submit")
        while True:
            now, id, position = self._bus.now(), None, None
            if self._attempt.retries:
                records, position = await self._read(now)
                id = self._earlier_task(records, now)
            logged = _Logged(task_id(id), self._attempt.retries, now)
            with suppress(ConflictError):
                await self._bus.append(self._subject(now), position, msgspec.json.encode(logged))
                return logged.task

    async def note_refusal(self) -> None:
        """Log an attempt that was turned away, if its retry could be taken for another call's."""
        records, _ = await self._read(self._bus.now())
        if 0 < len(records) < MOST_LOGGED_WHEN_REFUSED:
            await self.claim()

    def _earlier_task(self, records: list[Record], now: float) -> str | None:
        latest: dict[str, _Logged] = {}
        for record in records:
            with suppress(msgspec.DecodeError):
                logged = msgspec.json.decode(record.data, type=_Logged)
                latest[logged.task] = logged
        retries, gap = self._attempt.retries, (self._attempt.timeout or LOG_SECONDS) + PAUSE_SECONDS
        possible = [
            each
            for each in latest.values()
            if each.retries < retries
            and now - each.time <= min((retries - each.retries) * gap, LOG_SECONDS)
        ]
        return max(possible, key=lambda each: (each.retries, each.time)).task if possible else None

    async def _read(self, now: float) -> tuple[list[Record], int]:
        """Return the records of the last two logs, and the position of the current one."""
        before = await self._bus.read(self._subject(now - LOG_SECONDS))
        current = await self._bus.read(self._subject(now))
        return before + current, current[-1].position if current else 0

    def _subject(self, time: float) -> str:
        # Under a reserved id among the logs of requests, which every submitter may already write.
        return requests_subject(f"\x1fattempts {self._key} {int(time // LOG_SECONDS)}")
