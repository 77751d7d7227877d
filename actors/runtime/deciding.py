"""Decides turns and seals their entries, without I/O.

Messages that are waiting for a journal can have their turns straight after the one that holds it,
each with an entry of its own, and all are stored in one commit. Otherwise the answers of a
`parallel` or `map` step would wait for the disk one after another.
"""

from typing import Any

from msgspec import Struct

from callboard.actors.runtime.breakers import BreakerClient
from callboard.actors.runtime.journal import Journal
from callboard.actors.runtime.lease import Lease, Trigger
from callboard.actors.runtime.outbox import Outbox
from callboard.actors.runtime.turn import Turn
from callboard.contracts.entries import Entry
from callboard.contracts.messages import AgentMessage, Head
from callboard.contracts.routing import is_plain_turn

MOST_TURNS_TO_A_COMMIT = 32


class Decided(Struct, gc=False):
    """A turn that has changed its journal's state, and has yet to be stored."""

    lease: Lease
    turn: Turn[Any]
    entry: Entry
    sealed: bytes
    head: Head
    trace_id: str


def decide(
    outbox: Outbox, breakers: BreakerClient, lease: Lease, trigger: Trigger, after: Head
) -> Decided | None:
    """Take a turn, and put what it sends in the outbox. Return None if it decides nothing."""
    journal, signed = outbox.journal, outbox.signed
    rules = journal.behaviour
    turn = rules.new_turn(
        journal.state,
        rules.evolve,
        journal.task,
        journal.instance,
        after.seq + 1,
        signed.bus.now(),
        signed.keys.roster.roles,
        breakers,
    )
    rules.decide(turn, trigger.input)
    for message in trigger.batch.others if trigger.batch else ():
        rules.decide(turn, message)
    if not (turn.events or turn.said or trigger.closes or _must_be_noted(journal, trigger, after)):
        return None
    entry = Entry(
        task=journal.task,
        actor=journal.actor,
        instance=journal.instance,
        seq=turn.seq,
        previous=after.hash,
        time=turn.now,
        owner=lease.owner,
        heard=trigger.heard,
        takeover=trigger.takeover,
        events=tuple(turn.events),
        said=tuple(turn.said),
        opens=tuple(turn.effects),
        closes=trigger.closes,
        refs=(*turn.blobs, *turn.uses),
        replay_from=journal.replay_from,
    )
    trace_id = (trigger.heard or journal.claims[lease.owner.message]).trace_id
    sealed, head = outbox.add_turn(turn, entry, trace_id)
    return Decided(lease, turn, entry, sealed, head, trace_id)


def _must_be_noted(journal: Journal, trigger: Trigger, after: Head) -> bool:
    """Whether a message needs an entry even if it changes nothing.

    A stalled process may hold it too, and find something to do at a later time. The message has
    been acknowledged by then, so nothing would finish that turn after a crash.
    """
    rules = journal.behaviour
    is_open = after.seq and not rules.is_over(journal.state)
    return bool(trigger.heard and rules.follows_the_clock and is_open)


def decide_waiting(outbox: Outbox, breakers: BreakerClient, first: Decided) -> list[Decided]:
    """Take the turns of the waiting messages in order, up to the first that must go alone.

    Only for an actor that has no effects, so that each message is done with once it is stored.
    """
    journal, last, followers = outbox.journal, first, list[Decided]()
    taken = {first.lease.owner.message}
    for lease, trigger in journal.waiting.items():
        if len(taken) == MOST_TURNS_TO_A_COMMIT or lease.owner.message in taken:
            break
        if not _can_follow(journal, lease, trigger, last.head):
            break
        if not (decided := decide(outbox, breakers, lease, trigger, last.head)):
            break
        followers.append(last := decided)
        taken.add(lease.owner.message)
    return followers


def _can_follow(journal: Journal, lease: Lease, trigger: Trigger, after: Head) -> bool:
    """Whether the message is new, and nothing need be read before its turn."""
    message, rules = trigger.input, journal.behaviour
    return (
        isinstance(message, AgentMessage)
        and is_plain_turn(message)
        and lease.delivery.count == 1
        and not lease.delivery.is_withdrawn
        and message.id not in journal.claims
        and not (rules.has_checkpoints or rules.is_erasable)
        and rules.task_to_check(journal.task, message, after.seq) is None
    )
