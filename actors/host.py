"""Runs some or all of a team's actors in this process."""

import asyncio
import logging
import secrets
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Collection,
    Coroutine,
    Mapping,
    Sequence,
)
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from callboard.actors import tool_data
from callboard.actors.agent.agent import AgentRules
from callboard.actors.agent.default_model import OpenedOnUse
from callboard.actors.agent.effect_runner import EffectRunner
from callboard.actors.agent.model_queue import ModelQueue
from callboard.actors.agent.offers import resolve_agent
from callboard.actors.agent.resolved import ResolvedAgent
from callboard.actors.definition import Definition
from callboard.actors.index.builder import keep_indexing
from callboard.actors.input_guard import input_guard
from callboard.actors.models.base import ModelClient
from callboard.actors.router.arrival import GuardOnArrival
from callboard.actors.router.erasure import requests as erasure_requests
from callboard.actors.router.erasure.retention import keep_expiring, keep_finishing
from callboard.actors.router.notices import BreakerLog
from callboard.actors.router.ordering import admit_in_order
from callboard.actors.router.quota import QuotaLedger
from callboard.actors.router.router import Router
from callboard.actors.router.schedule.reserved import ReservedIds
from callboard.actors.router.schedule.timer import Timer
from callboard.actors.router.schedule.timetable import Scheduler
from callboard.actors.router.session.behaviour import Session
from callboard.actors.runtime.callers import Caller, CallerOf, admit_all, admit_own
from callboard.actors.runtime.diversion import Diversion
from callboard.actors.runtime.inbox import Admission, Handler, Inbox
from callboard.actors.runtime.presence import HEARTBEAT_SECONDS, Presence
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.runtime.stand_in import StandIn
from callboard.actors.runtime.turn import Behaviour
from callboard.actors.runtime.worker import Worker
from callboard.actors.synthesizer import Synthesizer
from callboard.actors.toolbox import Toolbox
from callboard.actors.watchdog.readings import Reporter
from callboard.actors.watchdog.watchdog import Watchdog
from callboard.bus.base import BusError, waits_for_room
from callboard.bus.concurrency import Supervisor, is_chore
from callboard.contracts.entries import Entry
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import (
    BREAKERS,
    QUOTA,
    ROUTER,
    SESSION,
    SYNTHESIZER,
    WATCHDOG,
    Erase,
    Forget,
)
from callboard.contracts.plan import Plan
from callboard.contracts.routing import BREAKERS_TASK, LANES, QUOTAS_TOPIC
from callboard.contracts.schedules import SCHEDULE
from callboard.contracts.signals import Abort
from callboard.contracts.values import key_of
from callboard.observability.logs import log_entry
from callboard.observability.settings import metrics_settings, tracing_enabled

SYSTEM_SLOTS = 256
AGENT_SLOTS = 64
LOCAL_MODEL_SLOTS = 2
"""A local model writes one reply at a time, and waiting for it would count as working time."""
log = logging.getLogger("callboard.runtime")


@dataclass
class Host:
    definition: Definition
    plans: Mapping[str, Plan]
    signed: SignedBus
    actors: Sequence[str]
    deps: object = None
    models: dict[str, ModelClient] = field(default_factory=dict)
    """Clients that tests supply. Any other model is opened as the team declares it."""
    observe: Callable[[Entry, str], None] = log_entry
    toolbox: Toolbox | None = None
    session: Session = field(default_factory=Session)
    """A replay gives one that starts with the recorded history."""
    replica: str = field(default_factory=lambda: secrets.token_hex(4))
    caller_of: CallerOf | None = None
    """If None, this is a service, which gives `deps` and its own context to every task."""
    team_deps: Callable[[], object] | None = None
    """Beside `caller_of`: the deps that it gives to every run that has none of its own."""
    keeps_schedules: bool = False
    expected: Collection[str] | None = None
    """If only these agents will get work, the others' models are not loaded or checked."""

    def __post_init__(self) -> None:
        beat_seconds = min(HEARTBEAT_SECONDS, self.definition.spec.silence / 4)
        self.presence = Presence(self.signed, self.replica, beat_seconds)
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        """Resolves to the exception that stopped the actors, if one does."""
        self._own_caller = Caller(self.deps, copy_context())
        self._own_caller.variables.run(waits_for_room.set, True)
        schedules = self.definition.spec.schedules if self.keeps_schedules else {}
        self._scheduler = Scheduler(schedules, self.signed.bus.now())
        self._timers: list[asyncio.Task[None]] = []
        self._inboxes: dict[str, Inbox] = {}
        self._runners: dict[str, EffectRunner] = {}
        self._model_queues = {
            name: ModelQueue(model.concurrency, self.signed.bus.monotonic)
            for name, model in self.definition.spec.models.items()
        }
        self._default_model: OpenedOnUse | None = None
        self._cold: dict[str, Callable[[], Awaitable[None]]] = {}
        self._tasks = Supervisor(self._fail)
        self._pulls: list[tuple[str, asyncio.Task[None]]] = []
        self._watchdog: Watchdog | None = None
        self._reporter: Reporter | None = None

    @asynccontextmanager
    async def running(self) -> AsyncIterator["Host"]:
        """Run the actors. On exit, unfinished work is dropped as in a crash, so `drain` first."""
        bus, spawn = self.signed.bus, self._tasks.spawn
        if wants := bus.focus:
            shared = key_of(BREAKERS_TASK), QUOTAS_TOPIC
            bus.focus = lambda actor, topic: topic in shared or wants(actor, topic)
        async with AsyncExitStack() as stack:
            toolbox = self.toolbox or Toolbox(self.definition)
            stack.push_async_callback(toolbox.close)
            await stack.enter_async_context(bus.listen("breakers", self.presence.on_breakers))
            stack.push_async_callback(self._tasks.stop)  # In case an actor fails to open.
            for name in self.actors:
                self.signed.keys.signer(name)
                handler, slots = await self._open(name, toolbox, stack)
                self._inboxes[name] = Inbox(
                    handler, self._admission(name), slots, self.signed, self.presence, spawn
                )
            stack.push_async_callback(self._stop)
            await stack.enter_async_context(StandIn(self.signed, self.presence).watching())
            self._loads = {name: inbox.load for name, inbox in self._inboxes.items()}
            self._start_chore(self.presence.send_heartbeats(self._loads))
            if ROUTER in self.actors:
                self._start_chore(keep_indexing(self.signed))
                self._timers = [
                    spawn(Timer(self.signed, self._scheduler, name).run(), self._context())
                    for name in self._scheduler.schedules
                ]
            self._pulls = [
                (lane, spawn(inbox.pull(lane), self._context()))
                for inbox in self._inboxes.values()
                for lane in LANES
            ]
            yield self

    async def drain(self, seconds: float, *, only_actions: bool = False) -> None:
        """Stop taking messages, and wait up to `seconds` for the running work to finish."""
        for inbox in self._inboxes.values():
            inbox.close()
        for timer in self._timers:
            timer.cancel()
        # A cancel must still get through to what is running.
        for lane, pull in self._pulls:
            if lane != "control":
                pull.cancel()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.failure.done() and (self.acting if only_actions else self.busy):
                    await asyncio.sleep(0.002)

    async def warm_models(self, agents: Collection[str]) -> None:
        """Load these agents' models, or raise if one cannot work, as with a missing key."""
        for name in map(self.definition.needed_model_of, agents if self._cold else ()):
            if name and (warm := self._cold.get(name)):
                try:
                    await warm()
                except CallboardError as error:
                    raise self.definition.blame(error, "models", name) from None
                self._cold.pop(name, None)

    async def announce_hold(self, key: str) -> None:
        """Send a heartbeat at once, to show that this process holds a session's task."""
        await self.presence.beat({ROUTER: self._loads[ROUTER]}, unless_held=key)

    async def flush_notices(self) -> None:
        """Wait until the watchdog has taken every trace and notice. It must run here."""
        if self._watchdog and self.definition.spec.webhook:
            await self.presence.beat(self._loads)
            await self._watchdog.catch_up()
        while (await self.signed.bus.depth(WATCHDOG, "resume")).ready:
            await asyncio.sleep(0.01)

    def caller_for(self, task: str) -> Caller | None:
        """Return the task's own caller, or else one with the deps that all runs here share."""
        if (caller := self._caller_of(task)) or (deps := self._shared_deps()) is None:
            return caller
        return self._own_caller._replace(deps=deps)

    @property
    def busy(self) -> int:
        return sum(inbox.busy for inbox in self._inboxes.values())

    @property
    def acting(self) -> int:
        return sum(runner.acting for runner in self._runners.values())

    async def _open(
        self, name: str, toolbox: Toolbox, stack: AsyncExitStack
    ) -> tuple[Handler, int]:
        if name == WATCHDOG:
            return await self._open_watchdog(stack), SYSTEM_SLOTS
        if name == ROUTER:
            router = Router(
                self.plans,
                quotas=self.definition.quotas(),
                tracing=tracing_enabled(self.definition.env),
                webhook=self.definition.spec.webhook is not None,
                on_ending=self.presence.tally.expect_end,
            )
            others: dict[str, Behaviour[Any]] = {
                SESSION: self.session,
                QUOTA: QuotaLedger(),
                BREAKERS: BreakerLog(),
                SCHEDULE: self._scheduler,
            }
            worker = self._worker(name, lambda instance: others.get(instance, router))
            await self._start_erasing()
            erase = partial(erasure_requests.on_request, self.signed, self.definition)
            routing: Handler = Diversion(worker, Erase, erase)
            if guard := input_guard(self.definition):
                routing = GuardOnArrival(routing, guard, self.signed, self.caller_for)
            if schedules := self.definition.spec.schedules:
                routing = ReservedIds(routing, schedules, self.signed)
            return routing, SYSTEM_SLOTS
        if name == SYNTHESIZER:
            synthesizer = Synthesizer()
            return self._worker(name, lambda _: synthesizer), SYSTEM_SLOTS
        agent = await resolve_agent(self.definition, name, toolbox)
        model, queue = await self._model(agent, stack), self._model_queues.get(agent.model or "")
        runner = EffectRunner(agent, model, self.signed, self.presence, queue, self._shared_deps)
        stack.push_async_callback(runner.close)
        self._runners[name], rules = runner, AgentRules(agent)
        await stack.enter_async_context(self.signed.bus.listen(f"abort.{name}", self._on_abort))
        is_local = self.definition.needed_model_of(name) and agent.model_spec.local
        slots = LOCAL_MODEL_SLOTS if is_local else AGENT_SLOTS
        forget = partial(tool_data.on_request, self.definition, self.signed.bus)
        handler = Diversion(self._worker(name, lambda _: rules, runner), Forget, forget)
        return handler, agent.spec.concurrency or slots

    async def _start_erasing(self) -> None:
        self.signed.has_retention = self.definition.spec.retention is not None
        self._start_chore(keep_finishing(self.signed, self.definition))
        # A `run` is too brief for this chore, and touches no task but its own.
        if (retention := self.definition.spec.retention) and not self.caller_of:
            await erasure_requests.require_rights(self.signed)
            self._start_chore(keep_expiring(self.signed, self.definition, retention))

    def _start_chore(self, work: Coroutine[Any, Any, None], context: Context | None = None) -> None:
        """Start periodic work, which virtual time may skip."""
        context = copy_context() if context is None else context
        context.run(is_chore.set, True)
        self._tasks.spawn(work, context)

    def _context(self) -> Context | None:
        """A service waits for room in a full store. A `run` raises, since its caller is waiting."""
        return None if self.caller_of else self._own_caller.variables.copy()

    def _caller_of(self, task: str) -> Caller | None:
        return self.caller_of(task) if self.caller_of else self._own_caller

    def _shared_deps(self) -> object:
        return self.team_deps() if self.team_deps else self.deps

    def _admission(self, name: str) -> Admission:
        if name in self._runners:
            return partial(admit_own, self._caller_of, self.presence.breakers)
        return partial(admit_in_order, self.signed) if name == ROUTER else admit_all

    def _worker(
        self,
        name: str,
        behaviour_of: Callable[[str], Behaviour[Any]],
        runner: EffectRunner | None = None,
    ) -> Worker:
        return Worker(
            name,
            behaviour_of,
            self.signed,
            self.presence,
            self._tasks.spawn,
            self._appended,
            runner,
            self._caller_of,
        )

    def _appended(self, entry: Entry, trace_id: str) -> None:
        self.presence.tally.add(entry)
        self.observe(entry, trace_id)

    async def _open_watchdog(self, stack: AsyncExitStack) -> Watchdog:
        watchdog = self._watchdog = Watchdog(self.definition, self.signed, self.presence)
        if settings := metrics_settings(self.definition.env):
            self._reporter = Reporter(settings, self.definition, self.plans, self.signed)
            self._start_chore(self._reporter.report_periodically())
        await stack.enter_async_context(self.signed.bus.listen("beat", watchdog.on_heartbeat))
        await watchdog.announce()  # Before any work, so that a breaker left open is still open.
        self._start_chore(watchdog.watch(), self._context())
        return watchdog

    async def _model(self, agent: ResolvedAgent, stack: AsyncExitStack) -> ModelClient | None:
        if agent.model and not self.definition.needed_model_of(agent.name):
            if not self._default_model:
                self._default_model = OpenedOnUse(agent.model, self.definition, self.models)
                stack.push_async_callback(self._default_model.close)
            return self._default_model
        if agent.model and agent.model not in self.models:
            from callboard.actors.models.endpoint import Endpoint

            definition = self.definition
            endpoint = Endpoint(agent.model, agent.model_spec, definition.env, definition.base)
            stack.push_async_callback(endpoint.close)
            self.models[agent.model], self._cold[agent.model] = endpoint, endpoint.warm
        if self.expected is None or agent.name in self.expected:
            await self.warm_models([agent.name])
        return self.models.get(agent.model or "")

    def _on_abort(self, sealed: bytes) -> None:
        signal = self.signed.open_signal(sealed)
        if signal and isinstance(signal.notice, Abort) and signal.sender in self._runners:
            self._runners[signal.sender].abort(signal.notice.task, signal.notice.step)

    def _fail(self, error: BaseException) -> None:
        """Cancel all work, which may depend on the failed task. Other replicas take it over."""
        if not self.failure.done():
            self.failure.set_result(error)
            self._tasks.cancel()

    async def _stop(self) -> None:
        await self._tasks.stop()
        if not self.failure.done():
            with suppress(BusError):
                await self.presence.beat(self._loads, leaving=True)
                if self._reporter:
                    await self._reporter.flush()
