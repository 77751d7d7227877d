"""The turn: hear a message, decide, append, send, perform, and acknowledge last.

A delivery owns the effects that its turns open, and stays unacknowledged until they are closed.
If its process dies, the redelivery takes over: it closes those effects in an entry of its own,
the actor decides what to open again, and whatever the earlier entries said is sent again.
"""

import asyncio
import logging
import random
from collections.abc import Callable, Coroutine
from contextvars import Context
from dataclasses import dataclass
from functools import partial
from typing import Any

from callboard.actors.runtime.callers import NOBODY, Caller, CallerOf
from callboard.actors.runtime.inbox import TOO_NEW_RETRY_SECONDS
from callboard.actors.runtime.journal import Journal, JournalCache, JournalError
from callboard.actors.runtime.outbox import Outbox
from callboard.actors.runtime.presence import Presence
from callboard.actors.runtime.signed_bus import Address, SignedBus
from callboard.actors.runtime.turn import (
    Behaviour,
    Broken,
    Input,
    Interrupted,
    Job,
    Outcome,
    Performer,
    Turn,
)
from callboard.bus.base import ConflictError, Delivery
from callboard.contracts.entries import Entry, Heard, Owner
from callboard.contracts.errors import CallboardError, Failure, describe
from callboard.contracts.messages import (
    ROUTER,
    AgentMessage,
    Assign,
    Cancel,
    Decide,
    Submit,
)
from callboard.contracts.routing import instance_of
from callboard.contracts.versions import TooNewError

SLOW_APPEND_SECONDS = 1.0
LOOKS_AFTER_A_PAUSE = 5
DAMAGED_RETRY_SECONDS = 30.0
_OPENERS = (Submit, Assign)
_REQUESTS = (Submit, Decide, Cancel)
log = logging.getLogger("callboard.runtime")


@dataclass(eq=False, slots=True)
class Lease:
    """A delivery in hand. `done` is set when it has been acknowledged or given up."""

    delivery: Delivery
    owner: Owner
    done: asyncio.Event
    caller: Caller


@dataclass(slots=True)
class Trigger:
    """What a turn is taken on, and how its entry will say so."""

    input: Input
    heard: Heard | None = None
    closes: tuple[str, ...] = ()
    takeover: bool = False


class Worker:
    """Runs one actor's journals in this process."""

    def __init__(
        self,
        name: str,
        behaviour_of: Callable[[str], Behaviour[Any]],
        signed: SignedBus,
        presence: Presence,
        spawn: Callable[[Coroutine[Any, Any, None], Context], object],
        observe: Callable[[Entry, str], None],
        performer: Performer | None,
        caller_of: CallerOf,
    ) -> None:
        self.name = name
        self._signed, self._bus = signed, signed.bus
        self._presence = presence
        self._spawn = spawn
        self._observe = observe
        self._performer, self._caller_of = performer, caller_of
        self._journals = JournalCache(
            lambda task, at: Journal(signed, behaviour_of(at), name, task, at)
        )
        self._leases: dict[tuple[Journal, str], Lease] = {}

    async def handle(self, delivery: Delivery, message: AgentMessage, caller: Caller) -> None:
        """Returns when the delivery has been acknowledged, or has become someone else's."""
        body, from_client = message.body, message.sender != ROUTER
        signed = from_client and isinstance(body, _REQUESTS)
        proof = delivery.data.decode(errors="replace") if signed else None
        heard = Heard(
            message.sender,
            str(body.__struct_config__.tag),
            message.step,
            message.trace_id,
            message.hops,
            message.head,
            proof,
        )
        await self._handle(delivery, message, Trigger(message, heard), caller)

    async def handle_broken(self, delivery: Delivery, address: Address, failure: Failure) -> None:
        heard = Heard(address.sender, "unreadable", address.step, address.trace_id)
        trigger = Trigger(Broken(address.sender, address.step, failure), heard)
        await self._handle(delivery, address, trigger, NOBODY)

    async def _handle(
        self, delivery: Delivery, about: AgentMessage | Address, trigger: Trigger, caller: Caller
    ) -> None:
        owner = Owner(
            about.id, delivery.lane, delivery.sequence, delivery.count, self._presence.replica
        )
        lease = Lease(delivery, owner, asyncio.Event(), caller)
        journal = self._journals.acquire(about.task, instance_of(self.name, about.step))
        try:
            async with journal.lock:
                if self._worth_reading_first(journal, delivery, trigger):
                    await journal.catch_up()
                while not await self._accept(journal, lease, trigger):
                    pass
            await lease.done.wait()
        except (JournalError, TooNewError) as error:
            await self._set_aside(journal, lease, error)
        finally:
            if self._leases.get((journal, about.id)) is lease:
                del self._leases[journal, about.id]
            self._journals.release(journal)

    @staticmethod
    def _worth_reading_first(journal: Journal, delivery: Delivery, trigger: Trigger) -> bool:
        """Otherwise the append is the check: if the cached state is stale, it conflicts."""
        opens_journal = isinstance(trigger.input, AgentMessage) and isinstance(
            trigger.input.body, _OPENERS
        )
        return delivery.count > 1 or journal.contested or not (journal.head.seq or opens_journal)

    async def _accept(self, journal: Journal, lease: Lease, trigger: Trigger) -> bool:
        """False if the journal has moved on, and the delivery must be looked at again."""
        claim = journal.claims.get(lease.owner.message)
        if claim is None:
            if not journal.head.seq and await self._signed.is_purged(journal.task):
                return await self._finish(lease)
            return await self._take_turn(journal, lease, trigger)
        if (claim.owner.lane, claim.owner.sequence) != (lease.owner.lane, lease.owner.sequence):
            # A second copy. The first is still in the inbox if there is anything left to do.
            return await self._finish(lease)
        if lease.owner.delivery <= claim.owner.delivery:
            return self._give_up(lease)
        earlier = self._leases.get((journal, lease.owner.message))
        if earlier and earlier.owner == claim.owner and not earlier.done.is_set():
            # The lease lapsed, but the work is still going on here and nobody has taken it over.
            self._bus.drop(earlier.delivery)
            earlier.delivery = lease.delivery
            lease.done.set()
            return True
        if earlier:
            self._give_up(earlier)
        return await self._take_over(journal, lease)

    async def _take_over(self, journal: Journal, lease: Lease) -> bool:
        message = lease.owner.message
        effects, outbox = journal.effects_of(message), Outbox(self._signed, journal)
        for entry, head in await journal.entries_of(message):
            outbox.add_messages(entry, head, journal.claims[message].trace_id)
        outbox.add_status(journal.head, self._bus.now())
        await outbox.put_blobs()
        await self._bus.announce(outbox.messages, outbox.status, None)
        if not effects:
            return await self._finish(lease)
        trigger = Trigger(Interrupted(effects, journal.crashes + 1), closes=effects, takeover=True)
        return await self._take_turn(journal, lease, trigger)

    async def _take_turn(self, journal: Journal, lease: Lease, trigger: Trigger) -> bool:
        message = lease.owner.message
        trace_id = trigger.heard.trace_id if trigger.heard else journal.claims[message].trace_id
        try:
            turn = self._decide(journal, trigger)
            if decided := bool(turn.events or turn.said or trigger.closes):
                entry = self._entry(journal, lease, trigger, turn)
                outbox = Outbox(self._signed, journal, {journal.task: turn.blobs})
                sealed, head = outbox.seal_entry(entry)
                outbox.add_messages(entry, head, trace_id)
                if turn.status_changed:
                    outbox.add_status(head, turn.now)
        except Exception as error:
            return await self._survive(journal, lease, trigger, error)
        if not decided:
            # With nothing to append, nothing would tell us that our state is stale.
            if await journal.catch_up():
                return False
            return await self._finish(lease) if trigger.heard else True
        owns = not lease.done.is_set()
        last = owns and not turn.effects and len(journal.effects_of(message)) == len(trigger.closes)
        await outbox.put_blobs()
        try:
            ack = lease.delivery if last else None
            position = await self._bus.commit(
                journal.subject, journal.position, sealed, outbox.messages, outbox.status, ack
            )
        except ConflictError:
            if journal.contested:
                await asyncio.sleep(random.random() / 200)
            await journal.rewind()
            return False
        journal.advance(entry, head, position)
        self._observe(entry, trace_id)
        for breaker, health in turn.breaker_outcomes:
            self._presence.record_outcome(self.name, breaker, journal.task, health)
        if last:
            lease.done.set()
        elif owns:
            self._leases[journal, message] = lease
        await self._set_going(journal, lease, turn)
        return True

    def _decide(self, journal: Journal, trigger: Trigger) -> Turn[Any]:
        turn = journal.behaviour.new_turn(
            journal.state,
            journal.behaviour.evolve,
            journal.task,
            journal.instance,
            journal.head.seq + 1,
            self._bus.now(),
            self._signed.keys.roster.roles,
            self._presence.admits,
        )
        journal.behaviour.decide(turn, trigger.input)
        return turn

    def _entry(self, journal: Journal, lease: Lease, trigger: Trigger, turn: Turn[Any]) -> Entry:
        return Entry(
            task=journal.task,
            actor=self.name,
            instance=journal.instance,
            seq=turn.seq,
            previous=journal.head.hash,
            time=turn.now,
            owner=lease.owner,
            heard=trigger.heard,
            takeover=trigger.takeover,
            events=tuple(turn.events),
            said=tuple(turn.said),
            opens=tuple(turn.effects),
            closes=trigger.closes,
            refs=tuple(turn.blobs),
        )

    async def _set_going(self, journal: Journal, lease: Lease, turn: Turn[Any]) -> None:
        if turn.effects:
            await self._check_still_owner(journal, lease, turn.now)
        if self._performer is None:
            return
        # The task's own run may have come back since another took on this delivery.
        lease.caller = self._caller_of(journal.task) or lease.caller
        for name, effect in turn.effects.items():
            if name in journal.open_effects:
                self._journals.acquire(journal.task, journal.instance)
                performing = self._perform(self._performer, journal, lease, name, effect)
                self._spawn(performing, lease.caller.variables.copy())
        if turn.abort:
            self._performer.abort(journal.task, journal.instance)
            await self._presence.hint_abort(self.name, journal.task, journal.instance)

    async def _check_still_owner(self, journal: Journal, lease: Lease, known_at: float) -> None:
        """If that took long, this process may have been paused past its lease. So may a look."""
        for _ in range(LOOKS_AFTER_A_PAUSE):
            if self._bus.now() - known_at <= SLOW_APPEND_SECONDS:
                break
            known_at = self._bus.now()
            await journal.catch_up()
        if journal.claims[lease.owner.message].owner != lease.owner:
            self._give_up(lease)

    async def _perform(
        self, performer: Performer, journal: Journal, lease: Lease, name: str, effect: object
    ) -> None:
        started = self._bus.now()

        async def close(input_for: Callable[[bool], Input]) -> None:
            async with journal.lock:
                while claim := journal.claims.get(lease.owner.message):
                    if claim.owner != lease.owner:
                        self._give_up(lease)
                    late = name not in journal.open_effects
                    trigger = Trigger(input_for(late), closes=() if late else (name,))
                    if await self._take_turn(journal, lease, trigger):
                        return
                self._give_up(lease)  # The task has been purged.

        async def report(result: object) -> None:
            seconds = round(self._bus.now() - started, 6)
            await close(lambda late: Outcome(name, result, seconds, late))

        try:
            try:
                job = Job(journal.task, journal.instance, name, lease.caller.deps)
                await performer.perform(job, effect, report)
            except CallboardError:
                raise
            except Exception as error:
                # Only its type is told, since its text may be a user's, and has not been masked.
                why = f"{self.name} could not finish an effect ({type(error).__name__})."
                log.error(why, extra={"task": journal.task})
                failure = Failure("internal_error", why)
                lost = partial(Broken, self.name, journal.instance, failure)
                await close(lambda late: Outcome(name, None, 0, late) if late else lost((name,)))
        except (JournalError, TooNewError) as error:
            await self._set_aside(journal, lease, error)
        finally:
            self._journals.release(journal)

    async def _survive(
        self, journal: Journal, lease: Lease, trigger: Trigger, error: Exception
    ) -> bool:
        """A fault in a decision fails its step, not the process with all its other work."""
        log.error("Could not decide", exc_info=error, extra={"task": journal.task})
        head = journal.head
        await journal.rewind()
        if journal.head != head:
            return False
        failure = Failure("internal_error", f"{self.name} could not go on: {describe(error)}")
        if isinstance(trigger.input, Broken):
            raise JournalError("bad_journal", failure.message)
        sender, step = (
            (trigger.heard.sender, trigger.heard.step)
            if trigger.heard
            else (self.name, journal.instance)
        )
        broken = Trigger(
            Broken(sender, step, failure, trigger.closes),
            trigger.heard,
            trigger.closes,
            trigger.takeover,
        )
        return await self._take_turn(journal, lease, broken)

    async def _set_aside(self, journal: Journal, lease: Lease, error: CallboardError) -> None:
        """Leaves the message for a newer replica, or for when a backup has been restored."""
        if isinstance(error, TooNewError):
            self._presence.note_too_new(self.name, journal.task, error)
            seconds = TOO_NEW_RETRY_SECONDS
        else:
            log.error(error.message, extra={"task": journal.task})
            self._presence.on_stuck(journal.task, error)
            seconds = DAMAGED_RETRY_SECONDS
        if not lease.done.is_set():
            lease.done.set()
            await self._bus.postpone(lease.delivery, seconds)

    async def _finish(self, lease: Lease) -> bool:
        await self._bus.ack(lease.delivery)
        lease.done.set()
        return True

    def _give_up(self, lease: Lease) -> bool:
        """A superseded owner never acknowledges: that would take the message from the new one."""
        self._bus.drop(lease.delivery)
        lease.done.set()
        return True
