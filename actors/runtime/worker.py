"""Takes the turns of one actor, as turn.py describes them."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import Context
from functools import partial
from typing import Any

from msgspec import structs

from callboard.actors.runtime.callers import NOBODY, Caller, CallerOf
from callboard.actors.runtime.deciding import Decided, decide, decide_waiting
from callboard.actors.runtime.inbox import TOO_NEW_RETRY_SECONDS
from callboard.actors.runtime.journal import Journal, JournalCache, JournalError
from callboard.actors.runtime.late_writes import retract_if_purged
from callboard.actors.runtime.lease import Lease, Trigger
from callboard.actors.runtime.outbox import Outbox
from callboard.actors.runtime.presence import Presence
from callboard.actors.runtime.priority import LaneChooser
from callboard.actors.runtime.signed_bus import Address, SignedBus
from callboard.actors.runtime.turn import (
    Behaviour,
    Broken,
    Interrupted,
    Job,
    Outcome,
    Performer,
    Turn,
)
from callboard.bus.base import BusError, ConflictError, Delivery
from callboard.contracts.entries import Entry, Heard, Owner
from callboard.contracts.errors import CallboardError, Failure, describe
from callboard.contracts.messages import AgentMessage
from callboard.contracts.routing import instance_of
from callboard.contracts.status import ENDED
from callboard.contracts.versions import TooNewError

SLOW_APPEND_SECONDS = 1.0
READS_AFTER_A_PAUSE = 5
DAMAGED_RETRY_SECONDS = 30.0
log = logging.getLogger("callboard.runtime")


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
        self._presence, self._lanes = presence, LaneChooser(presence.breakers, signed.bus.monotonic)
        self._spawn = spawn
        self._observe = observe
        self._performer, self._caller_of = performer, caller_of
        self._shares_commits = signed.bus.commits_several and performer is None
        self._journals = JournalCache(
            lambda task, at: Journal(signed, behaviour_of(at), name, task, at)
        )
        self._leases: dict[tuple[Journal, str], Lease] = {}

    def handle(self, delivery: Delivery, message: AgentMessage, caller: Caller) -> Awaitable[None]:
        """Finish when the delivery has been acknowledged, postponed or taken over."""
        # An actor's message is in that actor's own journal. A client has none, so keep it here.
        from_client = self._signed.is_client(message.sender)
        heard = Heard(
            message.sender,
            str(message.body.__struct_config__.tag),
            message.step,
            message.trace_id,
            message.hops,
            message.head,
            proof=delivery.data.decode(errors="replace") if from_client else None,
        )
        return self._handle(delivery, message, Trigger(message, heard), caller)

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
        lease = Lease(delivery, owner, caller)
        journal = self._journals.acquire(about.task, instance_of(self.name, about.step))
        try:
            # A redelivery goes alone, since it may have to send its entry's messages again.
            if not (journal.batcher and delivery.count == 1 and isinstance(about, AgentMessage)):
                journal.waiting[lease] = trigger
                async with journal.lock:
                    journal.waiting.pop(lease, None)
                    if not lease.done:  # Or else its turn has followed another's.
                        await self._accept_in_lock(journal, lease, trigger)
            elif await journal.batcher.join(about):
                await self._finish(lease)
            else:
                async with journal.batcher.lead() as batch:
                    await self._accept_in_lock(
                        journal, lease, structs.replace(trigger, batch=batch)
                    )
            if not lease.done:
                lease.waiter = asyncio.get_running_loop().create_future()
                await lease.waiter
        except (JournalError, TooNewError) as error:
            await self._postpone(journal, lease, error)
        finally:
            journal.waiting.pop(lease, None)
            if self._leases.get((journal, about.id)) is lease:
                del self._leases[journal, about.id]
            self._journals.release(journal)

    async def _accept_in_lock(self, journal: Journal, lease: Lease, trigger: Trigger) -> None:
        # Reading first is only an optimisation: on a stale state, the append conflicts.
        if lease.delivery.count > 1 or journal.is_probably_stale(trigger.input):
            await journal.catch_up()
        try:
            while not await self._accept(journal, lease, trigger):
                pass
        except BusError:
            # The state may hold unstored turns, and the next in line runs before the host stops.
            journal.reset()
            raise

    async def _accept(self, journal: Journal, lease: Lease, trigger: Trigger) -> bool:
        """Handle a delivery. Return False if the journal has changed and it must be retried."""
        if lease.delivery.is_withdrawn:
            return self._give_up(lease)
        claim = journal.claims.get(lease.owner.message)
        if claim is None:
            lease.checked_at = self._bus.now()
            task = journal.behaviour.task_to_check(journal.task, trigger.input, journal.head.seq)
            if task is not None and await self._is_gone(journal, task):
                return await self._finish(lease)
            return await self._take_turn(journal, lease, trigger)
        if (claim.owner.lane, claim.owner.sequence) != (lease.owner.lane, lease.owner.sequence):
            # A second copy. The first is still in the inbox if there is anything left to do.
            return await self._finish(lease)
        if lease.owner.delivery <= claim.owner.delivery:
            return self._give_up(lease)
        earlier = self._leases.get((journal, lease.owner.message))
        if earlier and earlier.owner == claim.owner and not earlier.done:
            # The lease lapsed, but the work is still going on here and nobody has taken it over.
            self._bus.drop(earlier.delivery)
            earlier.delivery = lease.delivery
            lease.end()
            return True
        if earlier:
            self._give_up(earlier)
        return await self._take_over(journal, lease)

    async def _is_gone(self, journal: Journal, task: str) -> bool:
        if not journal.behaviour.has_forgotten(journal.state):
            return await self._signed.is_purged(task)
        status = await self._signed.status_unless_damaged(task)
        return bool(status and status.result.status in ENDED) or await self._signed.is_purged(task)

    async def _take_over(self, journal: Journal, lease: Lease) -> bool:
        message = lease.owner.message
        effects, outbox = journal.effects_of(message), Outbox(self._signed, self._lanes, journal)
        try:
            entries = await journal.entries_of(message)
        except JournalError:
            if journal.behaviour.is_erasable and await journal.catch_up():
                return False  # An erasure has cut those entries, and taken their blobs.
            raise
        for entry, head in entries:
            outbox.add_messages(entry, head, journal.claims[message].trace_id)
        outbox.add_status(journal.head, self._bus.now())
        if not await outbox.put_blobs_unless_purged():
            return await self._finish(lease)
        await self._bus.announce(outbox.messages, outbox.status, None)
        if not effects:
            return await self._finish(lease)
        trigger = Trigger(Interrupted(effects, journal.crashes + 1), closes=effects, takeover=True)
        return await self._take_turn(journal, lease, trigger)

    async def _take_turn(self, journal: Journal, lease: Lease, trigger: Trigger) -> bool:
        outbox, breakers = Outbox(self._signed, self._lanes, journal), self._presence.breakers
        followers: list[Decided] = []
        shares = False
        try:
            if own := decide(outbox, breakers, lease, trigger, journal.head):
                if shares := bool(self._shares_commits and journal.waiting and journal.head.seq):
                    followers = decide_waiting(outbox, breakers, own)
                final = followers[-1] if followers else own
                if outbox.status_changed:
                    outbox.add_status(final.head, final.turn.now)
        except Exception as error:
            if not shares:
                return await self._fail_step(journal, lease, trigger, error)
            journal.waiting.clear()  # Each goes alone, which shows whose step must fail.
            await journal.rewind()
            return False
        if not own:
            # Without an append there is no conflict to reveal a stale state, so read instead.
            if await journal.catch_up():
                return False
            trigger.mark_handled()
            return await self._finish(lease) if trigger.heard else True
        message, turn, owns = lease.owner.message, own.turn, not lease.done
        last = owns and not turn.effects and len(journal.effects_of(message)) == len(trigger.closes)
        if outbox.copies:
            await outbox.copy_blobs()
        if outbox.has_blobs:
            if journal.behaviour.is_erasable and await journal.is_behind():
                await journal.rewind()  # The blobs may be of an exchange that has been erased.
                return False
            if not await outbox.put_blobs_unless_purged():
                await journal.rewind()
                trigger.mark_handled()
                return await self._finish(lease)
        try:
            ack = lease.delivery if last else None
            more = [(each.sealed, each.lease.delivery) for each in followers]
            news = outbox.messages, outbox.status, ack, lease.delivery, more
            position = await self._bus.commit(journal.subject, journal.position, own.sealed, *news)
        except ConflictError:
            if journal.contested:
                await asyncio.sleep(random.random() / 200)
            await journal.rewind()
            return False
        # A purge empties the journal, so a first entry does not conflict with it.
        if own.entry.seq == 1 and await retract_if_purged(
            self._signed, journal, trigger.input, own.entry, position, lease.checked_at
        ):
            await journal.rewind()
            return await self._finish(lease)
        trigger.mark_handled()
        for each in (own, *followers):
            self._note_stored(journal, each, position if each is final else journal.position)
        for each in followers:
            journal.waiting.pop(each.lease, None)
            each.lease.end()
        if last:
            lease.end()
        elif owns:
            self._leases[journal, message] = lease
        if self._performer and (turn.effects or turn.abort):
            await self._start_effects(self._performer, journal, lease, turn)
        return True

    def _note_stored(self, journal: Journal, decided: Decided, position: int) -> None:
        journal.advance(decided.entry, decided.head, position)
        self._observe(decided.entry, decided.trace_id)
        for seen in decided.turn.observed:
            self._presence.breakers.record(self.name, journal.task, seen)

    async def _start_effects(
        self, performer: Performer, journal: Journal, lease: Lease, turn: Turn[Any]
    ) -> None:
        if turn.effects:
            await self._check_still_owner(journal, lease, turn.now)
        # Prefer the task's own caller, which may have returned since the delivery was admitted.
        lease.caller = self._caller_of(journal.task) or lease.caller
        for name, effect in turn.effects.items():
            if name in journal.open_effects:
                self._journals.acquire(journal.task, journal.instance)
                performing = self._perform(performer, journal, lease, name, effect)
                self._spawn(performing, lease.caller.variables.copy())
        if turn.abort:
            performer.abort(journal.task, journal.instance)
            await self._presence.hint_abort(self.name, journal.task, journal.instance)

    async def _check_still_owner(self, journal: Journal, lease: Lease, known_at: float) -> None:
        """Reread the journal after a slow append or read: a pause may have cost us the lease."""
        for _ in range(READS_AFTER_A_PAUSE):
            if abs(self._bus.now() - known_at) <= SLOW_APPEND_SECONDS:
                break
            known_at = self._bus.now()
            await journal.catch_up()
            if await self._signed.is_purged(journal.task):
                journal.open_effects.clear()  # The entries that closed them may have been erased.
                self._give_up(lease)
        if journal.claims[lease.owner.message].owner != lease.owner:
            self._give_up(lease)

    async def _perform(
        self, performer: Performer, journal: Journal, lease: Lease, name: str, effect: object
    ) -> None:
        trace_id = claim.trace_id if (claim := journal.claims.get(lease.owner.message)) else ""
        deps, variables = lease.caller
        job = Job(journal.task, journal.instance, name, deps, trace_id, variables)
        report = partial(self._report, journal, lease, name, self._bus.monotonic())
        try:
            try:
                await performer.perform(job, effect, report)
            except CallboardError:
                raise
            except Exception as error:
                # Only the type is logged: the text may come from user code, and is not masked.
                why = f"{self.name} could not finish an effect ({type(error).__name__})."
                log.error(why, extra={"task": journal.task})
                await report(None, Failure("internal_error", why))
        except (JournalError, TooNewError) as error:
            await self._postpone(journal, lease, error)
        finally:
            self._journals.release(journal)

    async def _report(
        self,
        journal: Journal,
        lease: Lease,
        effect: str,
        started: float,
        result: object,
        failure: Failure | None = None,
    ) -> None:
        """Take the turn that closes an effect. `failure` means that its performer raised."""
        seconds = 0 if failure else round(self._bus.monotonic() - started, 6)
        async with journal.lock:
            while claim := journal.claims.get(lease.owner.message):
                if claim.owner != lease.owner:
                    self._give_up(lease)
                closes = (effect,) if effect in journal.open_effects else ()
                input = (
                    Broken(self.name, journal.instance, failure, closes)
                    if failure and closes
                    else Outcome(effect, result, seconds, late=not closes)
                )
                try:
                    if await self._take_turn(journal, lease, Trigger(input, closes=closes)):
                        return
                except BusError:
                    journal.reset()  # Its state may hold this turn, which was not stored.
                    raise
            self._give_up(lease)  # The task has been purged, or the bus has failed.

    async def _fail_step(
        self, journal: Journal, lease: Lease, trigger: Trigger, error: Exception
    ) -> bool:
        """Fail the step whose `decide` raised, so that the process's other work goes on."""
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
        broken = Broken(sender, step, failure, trigger.closes)
        return await self._take_turn(
            journal, lease, structs.replace(trigger, input=broken, batch=None)
        )

    async def _postpone(self, journal: Journal, lease: Lease, error: CallboardError) -> None:
        """Leave the message for a newer replica, or until a backup has been restored."""
        if isinstance(error, TooNewError):
            self._presence.note_too_new(self.name, journal.task, error)
            seconds = TOO_NEW_RETRY_SECONDS
        elif await self._signed.is_purged(journal.task):
            await self._finish(lease)  # The journal is not damaged, but half erased.
            return
        else:
            self._presence.note_damaged(self.name, journal.task, error)
            seconds = DAMAGED_RETRY_SECONDS
        if not lease.done:
            lease.end()
            await self._bus.postpone(lease.delivery, seconds)

    async def _finish(self, lease: Lease) -> bool:
        await self._bus.ack(lease.delivery)
        lease.end()
        return True

    def _give_up(self, lease: Lease) -> bool:
        """A superseded owner never acknowledges: that would take the message from the new one."""
        self._bus.drop(lease.delivery)
        lease.end()
        return True
