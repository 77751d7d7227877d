"""Finds a task's text outside its record: in messages that still wait, and in dead letters."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from callboard.actors.runtime.signed_bus import ALL
from callboard.bus.base import Bus, Removal
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, SYNTHESIZER, WATCHDOG
from callboard.contracts.routing import LANES, dead_letters_subject
from callboard.contracts.signals import DeadLetter
from callboard.contracts.signing import read_envelope

HEAD_OF_WORK = 1000
_TASK = re.compile(r'"task":\s*("(?:[^"\\]|\\.)*")')


class Summary(msgspec.Struct):
    """The fields that say whose a message is. Nothing is verified, and no blob is read."""

    class Body(msgspec.Struct):
        type: str = ""
        task: str | None = None
        """The task that a message to a session is from."""
        session: str | None = None
        tenant: str | None = None

    task: str
    time: float | None = None
    body: Body = msgspec.field(default_factory=Body)

    def is_about(self, tasks: Collection[str]) -> bool:
        return self.task in tasks or self.body.task in tasks

    def submits_to(self, session: str | None, tenant: str | None) -> bool:
        """None stands for any."""
        body = self.body
        is_chosen = session in (None, body.session) and tenant in (None, body.tenant)
        return body.type == "submit" and is_chosen


class Waiting(NamedTuple):
    actor: str
    position: int
    summary: Summary
    sealed: bytes


def summary_of(sealed: bytes) -> Summary | None:
    with suppress(CallboardError, msgspec.MsgspecError, RecursionError):
        return msgspec.json.decode(read_envelope(sealed).payload, type=Summary)
    return None


async def waiting_in(
    bus: Bus, actor: str, lanes: Sequence[str] = LANES, limit: int = ALL
) -> list[Waiting]:
    records = [record for lane in lanes for record in await bus.queued(actor, lane, limit)]
    return [
        Waiting(actor, position, summary, sealed)
        for position, sealed in records
        if (summary := summary_of(sealed))
    ]


async def left_waiting(bus: Bus, actors: Sequence[str], stalled: Collection[str]) -> list[Waiting]:
    """Return the messages that can outlast their task, as when a process stops at its result.

    A backlog can be huge, so only the head of the lane `work` is read. That is where a message
    stays if it was handled and its acknowledgement was lost. The whole lane is read for the
    agents that have `stalled`.
    """
    found = []
    for actor in dict.fromkeys([*actors, *stalled]):
        if actor != WATCHDOG:  # Its messages hold no text of a task.
            found += await waiting_in(bus, actor, ("control", "resume"))
            limit = ALL if actor == SYNTHESIZER or actor in stalled else HEAD_OF_WORK
            found += await waiting_in(bus, actor, ["work"], limit)
    return found


async def unopened(bus: Bus) -> list[Summary]:
    """Return the submissions that wait for the router."""
    waiting = await waiting_in(bus, ROUTER)
    return [each.summary for each in waiting if each.summary.body.type == "submit"]


def mentions(letter: DeadLetter, tasks: Collection[str]) -> bool:
    if summary := summary_of(letter.message.encode()):
        return summary.is_about(tasks)
    # It is cut short or malformed, so search its text.
    for quoted in _TASK.findall(letter.message):
        with suppress(msgspec.DecodeError):
            if msgspec.json.decode(quoted) in tasks:
                return True
    return False


def is_submission_of(session: str | None, tenant: str | None, letter: DeadLetter) -> bool:
    """A refused submission has no status by which a purge would find it."""
    summary = summary_of(letter.message.encode())
    return summary is not None and summary.submits_to(session, tenant)


async def shred_dead_letters(
    bus: Bus, actors: Sequence[str], chosen: Callable[[DeadLetter], bool]
) -> int:
    records = []
    for subject in map(dead_letters_subject, actors):
        for position, data in await bus.read(subject):
            with suppress(msgspec.DecodeError):
                if chosen(msgspec.json.decode(data, type=DeadLetter)):
                    records.append((subject, position))
    if records:
        await bus.shred(Removal(records=records))
    return len(records)
