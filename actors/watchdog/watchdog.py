"""The watchdog. It has no journal: its alarms wait in its inbox, postponed until they are due."""

import asyncio
import logging

from callboard.actors.definition import Definition
from callboard.actors.runtime.callers import Caller
from callboard.actors.runtime.presence import Presence
from callboard.actors.runtime.records import read_record
from callboard.actors.runtime.signed_bus import Address, SignedBus
from callboard.actors.threads import in_thread
from callboard.actors.watchdog.monitor import HeartbeatMonitor
from callboard.actors.watchdog.pacing import Pacer, postponement
from callboard.actors.watchdog.webhook import Webhook
from callboard.bus.base import BusError, Delivery
from callboard.bus.concurrency import wait_until_set
from callboard.contracts.entries import span_id
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.messages import (
    BREAKERS,
    ROUTER,
    WATCHDOG,
    AgentMessage,
    Alarm,
    BreakerOpened,
    Notify,
    Overdue,
)
from callboard.contracts.routing import BREAKERS_TASK, LANES
from callboard.contracts.signals import Breakers
from callboard.contracts.status import ENDED
from callboard.contracts.values import digest

CHECK_SECONDS = 0.5
VIEW_TTL_SECONDS = 10.0
SKEW_PAUSE_SECONDS = 1.0
EXPORT_TRIES = 8
PEEK_LIMIT = 1000
log = logging.getLogger("callboard.watchdog")


class Watchdog:
    name = WATCHDOG

    def __init__(self, definition: Definition, signed: SignedBus, presence: Presence) -> None:
        self._definition, self._signed, self._presence = definition, signed, presence
        self._bus = signed.bus
        self._monitor = HeartbeatMonitor(definition, self._bus.monotonic())
        self._webhook = Webhook(definition, signed)
        self._pacers: dict[str, Pacer] = {lane: Pacer(self._bus) for lane in LANES}
        """One for each lane, so that a short timer does not queue behind sleepers that wake."""
        self._reported: dict[str, float] = {}
        """For each breaker, the time of the last opening that was reported to the router."""
        self._new_outcomes = asyncio.Event()
        self._announced, self._announced_at = Breakers(), 0.0
        self._own_beat_at = self._bus.monotonic()

    def on_heartbeat(self, sealed: bytes) -> None:
        # A heartbeat that looks expired as it arrives is from a machine whose clock is behind.
        if signal := self._signed.open_signal(sealed, even_expired=True):
            now = self._bus.monotonic()
            if signal.replica == self._presence.replica and signal.sender == WATCHDOG:
                self._check_own_heartbeat(now)
                self._own_beat_at = now
            if self._monitor.record(signal, now):
                self._new_outcomes.set()

    def _check_own_heartbeat(self, now: float) -> None:
        """Ignore agents' silence while our own heartbeat is missing, as in an outage or pause."""
        if now - self._own_beat_at > 3 * self._presence.beat_seconds:
            self._monitor.listening_since = now

    async def watch(self) -> None:
        while True:
            await wait_until_set(self._new_outcomes, CHECK_SECONDS)
            self._new_outcomes.clear()
            await self.announce()

    async def announce(self) -> None:
        now = self._bus.monotonic()
        self._check_own_heartbeat(now)
        view, old = self._monitor.view(self._bus.now(), now), self._announced
        due = view != Breakers() and now - self._announced_at > VIEW_TTL_SECONDS / 4
        if view != old or due:
            for name in sorted(view.states.keys() | old.states.keys()):
                if (state := view.states.get(name)) != old.states.get(name):
                    log.warning("The breaker of %s is %s", name, state or "closed")
            self._announced, self._announced_at = view, now
            subject = f"breakers.{self._presence.replica}"
            await self._presence.signal(WATCHDOG, subject, view, VIEW_TTL_SECONDS)
        if self._definition.spec.webhook:
            for name in view.states:
                await self._report_opening(name, self._monitor.tripped_at(name))

    async def _report_opening(self, breaker: str, time: float) -> None:
        if self._reported.get(breaker) != time:
            opening = digest(breaker, time)
            report = AgentMessage(
                id=f"{WATCHDOG}/{opening}",
                task=BREAKERS_TASK,
                step=BREAKERS,
                sender=WATCHDOG,
                receiver=ROUTER,
                body=BreakerOpened(breaker),
                trace_id=opening,
                span_id=span_id(BREAKERS_TASK, BREAKERS),
                time=self._bus.now(),
            )
            await self._signed.send(report)
            self._reported[breaker] = time

    async def catch_up(self) -> None:
        """Process the heartbeats so far, and wait until the router has handled each opening."""
        async with self._bus.listen("beat", self.on_heartbeat):
            await self.announce()
        ids = [digest(*opening).encode() for opening in self._reported.items()]
        while ids:
            waiting = b"".join(await self._bus.peek(ROUTER, "control", PEEK_LIMIT))
            ids = [id for id in ids if id in waiting]
            await asyncio.sleep(0.01)

    async def handle(self, delivery: Delivery, message: AgentMessage, caller: Caller) -> None:
        if isinstance(message.body, Alarm):
            await self._fire_when_due(delivery, message, message.body)
        elif isinstance(message.body, Notify):
            await self._webhook.deliver(delivery, message, message.body)
        elif await self._export(message.task) or delivery.count >= EXPORT_TRIES:
            await self._bus.ack(delivery)
        else:
            await self._bus.postpone(delivery, 2.0**delivery.count)

    async def handle_broken(self, delivery: Delivery, address: Address, failure: Failure) -> None:
        await self._bus.ack(delivery)

    async def _fire_when_due(self, delivery: Delivery, message: AgentMessage, alarm: Alarm) -> None:
        now = self._bus.now()
        if alarm.due > now:
            if delivery.count > 1 and await self._has_ended(message.task):
                await self._bus.ack(delivery)
            else:
                await self._bus.postpone(delivery, postponement(message.time, alarm.due, now))
            return
        if delivery.count == 1 and alarm.due - message.time > SKEW_PAUSE_SECONDS:
            # If the router's clock is behind ours, each alarm is due at once and sets the next.
            await self._bus.postpone(delivery, SKEW_PAUSE_SECONDS)
            return
        if not await self._has_ended(message.task):
            await self._pacers[delivery.lane].wait_for_room()
            self._check_own_heartbeat(self._bus.monotonic())
            roster = self._signed.keys.roster.identities
            agents = [name for name, identity in roster.items() if "agent" in identity.roles]
            reply = AgentMessage(
                id=f"{WATCHDOG}/{digest(message.id)}",
                task=message.task,
                step=message.step,
                sender=WATCHDOG,
                receiver=ROUTER,
                body=Overdue(alarm.due, self._monitor.silent(self._bus.monotonic(), agents)),
                trace_id=message.trace_id,
                span_id=message.span_id,
                cause=message.id,
                time=now,
            )
            await self._signed.send(reply)
        await self._bus.ack(delivery)

    async def _has_ended(self, task: str) -> bool:
        """Check the status, to spare the router a replay: most alarms outlive their tasks."""
        try:
            status = await self._signed.status(task)
        except BusError:
            raise
        except CallboardError:
            return False
        return status is not None and status.result.status in ENDED

    async def _export(self, task: str) -> bool:
        """Export an ended task's trace from its stored record. Return False to be retried."""
        sealed = await read_record(self._signed, task)

        def export() -> bool:
            from callboard.observability.export import export_trace
            from callboard.observability.record import open_record

            return export_trace(open_record(sealed), self._definition.env)

        try:
            return await in_thread(export)
        except Exception as error:
            log.error("Cannot export the trace: %s", error, extra={"task": task})
            return True
