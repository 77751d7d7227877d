"""Runs a team's real actors on the simulated bus. An `Environment` plays everything outside."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar

from callboard._hosting.connection import Connection
from callboard._hosting.deployment import Deployment
from callboard._simulation.sending import PlannedSignal, SignalSender
from callboard._tasks.handle import TaskHandle
from callboard._tasks.outputs import typed_result
from callboard._tasks.service import TaskService
from callboard.actors.agent import recorded_steps
from callboard.actors.agent.effect_runner import performing
from callboard.actors.agent.effects import StepResult
from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.host import Host
from callboard.actors.router.session.behaviour import Session
from callboard.actors.runtime.keys import Keyring, founding_roles
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.a2a.kind import TERMS, bound_tools
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.type_shape import TypeShape
from callboard.bus.concurrency import background, first_of
from callboard.bus.simulated import Broker, SimulatedBus
from callboard.bus.virtual_time import VirtualLoop, within_limit
from callboard.contracts.base import Json
from callboard.contracts.entries import Entry, Event
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events.task import QuestionAsked
from callboard.contracts.files import Files
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest
from callboard.contracts.remote import SOURCE_SUFFIX
from callboard.contracts.roster import OPERATOR
from callboard.contracts.signals import Note
from callboard.contracts.status import ENDED, Result

T = TypeVar("T")
PATIENCE_SECONDS = 7 * 86400
"""How long a task may run. Time in which nothing happens does not count."""


class Environment(Protocol):
    """An exception from `model` or `person` ends the simulation. One from `tool` is the tool's."""

    async def model(
        self, agent: str, step: str, request: ModelRequest
    ) -> ModelReply | ModelFault: ...

    async def tool(
        self, step: str, tool: BoundTool, arguments: dict[str, Json], context: Context
    ) -> object: ...

    async def person(self, asked: QuestionAsked) -> bool:
        """Decides through `Simulation.tasks`, or returns False to leave the question open."""

    def times_out(self, asked: QuestionAsked) -> bool:
        """Whether time passes until this open question's timeout, if it has one."""

    def wakes(self) -> bool:
        """Whether time passes until a sleep ends, in a task that also has an open question."""

    def stand_ins(self, source: str) -> list[BoundTool] | None:
        """Return substitutes for this entry of `tools`, or None to open the real one."""

    def notes(self, source: str, step: str) -> list[Failure]:
        """Return what those substitutes lack for this assignment."""


class Simulation:
    signed: SignedBus
    """Made anew for each run, since each has an event loop of its own."""

    def __init__(
        self,
        deployment: Deployment,
        environment: Environment,
        deps: object = None,
        roles: Mapping[str, tuple[str, ...]] | None = None,
    ) -> None:
        self.definition, spec = deployment.definition.muted(), deployment.definition.spec
        self.session = Session()
        self.silent: set[str] = set()
        self._environment = environment
        self._deps = _Unopened() if deps is None and spec.deps is not None else deps
        self._deployment = replace(deployment, definition=self.definition)
        self._keys = Keyring.for_tests(spec.team, {**(roles or {}), **founding_roles(spec.agents)})
        self._broker = Broker()
        self._asked: dict[str, QuestionAsked] = {}
        self._starts = 0
        self.seconds = 0.0
        self.notes: dict[Note, str] = {}
        """What was said through `context.progress`, in order, and by which agent."""
        self.on_event: Callable[[Event, Entry], None] = lambda event, entry: None
        self.on_step: Callable[[Any, Files], Awaitable[StepResult]] | None = None
        """If set, it answers `context.step`, whose functions then never run."""

    def start_at(self, date: float) -> None:
        self._broker.epoch = date

    def play(
        self,
        submit: Callable[[], Awaitable[TaskHandle]],
        shape: TypeShape | None = None,
        *,
        after: float = 0,
        beside: Sequence[str] = (),
        signals: Sequence[PlannedSignal] = (),
    ) -> Result:
        """Run until the task ends, or waits for a person or a signal in vain.

        The actors work for `after` seconds first. They stop only when the tasks `beside` this one
        have ended, wait or sleep, since stopping is a crash to any work that is under way.
        """

        async def attend() -> Result:
            await asyncio.sleep(after)
            task = await submit()
            for signal in signals:
                self.signals.add(signal)
            async with background(self.signals.keep_sending(task)):
                result = await self._attend(task, shape)
            await self._let_rest(beside)
            return result

        return self._run(lambda: self._with_actors(attend), takes_time=True)

    def advance(self, seconds: float, beside: Sequence[str]) -> None:
        """Let the actors work for that long, and until those tasks have ended, wait or sleep."""

        async def work() -> None:
            await asyncio.sleep(seconds)
            await self._let_rest(beside)

        self._run(lambda: self._with_actors(work), takes_time=True)

    async def _let_rest(self, ids: Sequence[str]) -> None:
        for id in ids:
            await self.tasks().task(id).result(or_asleep=True)

    def without_actors(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Read or write the store, while the clock stands still."""
        return self._run(work, takes_time=False)

    def _run(self, work: Callable[[], Coroutine[Any, Any, T]], *, takes_time: bool) -> T:
        async def connected() -> T:
            self.signed = SignedBus(SimulatedBus(self._broker), self._keys)
            return await work()

        def run() -> T:
            with asyncio.Runner(loop_factory=partial(VirtualLoop, self.seconds)) as runner:
                try:
                    return runner.run(connected())
                finally:
                    if takes_time:
                        self.seconds = runner.get_loop().time()

        # In a thread, so that it can be called while another event loop is running.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(run).result()

    def tasks(self, identity: str = OPERATOR) -> TaskService:
        return TaskService(self._deployment, Connection(self.signed, identity, deps=self._deps))

    def kill(self) -> None:
        """Kill every actor. They are then started again."""
        self._bus.kill()

    def abandon(self, error: Exception) -> None:
        if not self._abandoned.done():
            self._abandoned.set_exception(error)

    async def _with_actors(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, VirtualLoop)
        # The margin lets the actors hear from each other again, before anything is decided.
        loop.skip_idle_time(2 * self.definition.spec.silence)
        self._abandoned: asyncio.Future[Any] = loop.create_future()
        self.signals = SignalSender(self.signed.bus.now)
        parts = first_of(self._until_abandoned(), self._keep_alive(), work())
        result: T = (await within_limit(parts, PATIENCE_SECONDS))[1]
        return result

    async def _until_abandoned(self) -> None:
        async with self.signed.bus.listen("text", self._on_signal):
            await self._abandoned

    def _on_signal(self, sealed: bytes) -> None:
        if (signal := self.signed.open_signal(sealed)) and isinstance(signal.notice, Note):
            self.notes[signal.notice] = signal.sender

    async def _attend(self, task: TaskHandle, shape: TypeShape | None) -> Result:
        while True:
            sent = self.signals.sent
            if (result := await task.result()).status in ENDED:
                break
            if await self._is_decided(result) or self.signals.sent != sent:
                continue
            if (due := self._next_due(result)) is None:
                break
            await asyncio.sleep(max(due - self.signed.bus.now(), 0) + 0.001)
        return await typed_result(task, shape) if shape else result

    async def _is_decided(self, result: Result) -> bool:
        """Put the task's questions to the person, until one is decided."""
        for question in result.waiting_for:
            if question.id not in self._asked:
                await asyncio.sleep(0.001)  # A status can be read before its commit returns.
            if not question.signal and await self._environment.person(self._asked[question.id]):
                return True
        return False

    def _next_due(self, result: Result) -> float | None:
        """When a waiting task next goes on by itself, if it does."""
        environment, asked = self._environment, self._asked
        times = [q.expires_at for q in result.waiting_for if environment.times_out(asked[q.id])]
        times += [self.signals.next_at, result.wakes_at if environment.wakes() else None]
        return min(filter(None, times), default=None)

    async def _keep_alive(self) -> None:
        while True:
            async with background(self._live()) as [life]:
                await asyncio.wait([life])
            if not life.cancelled():
                raise life.result()

    async def _live(self) -> BaseException:
        """Run the actors until a kill cancels this, or return the error that stopped them."""
        life = asyncio.current_task()
        assert life
        recorded_steps.stand_in.set(self.on_step)
        self._bus = SimulatedBus(self._broker, on_crash=life.cancel)
        async with self._host().running() as host:
            return await asyncio.shield(host.failure)

    def _host(self) -> Host:
        spec = self.definition.spec
        self._starts += 1
        host = Host(
            self.definition,
            self._deployment.plans,
            SignedBus(self._bus, self._keys),
            [*SYSTEM_ACTORS, *(name for name in spec.agents if name not in self.silent)],
            self._deps,
            models=dict.fromkeys(spec.models, _Model(self._environment, self.abandon)),
            toolbox=_Tools(self.definition, self._environment),
            observe=self._observe,
            session=self.session,
            replica=f"r{self._starts}",
        )
        host.presence.beat_seconds = spec.silence / 4  # Signing heartbeats dominates a long wait.
        return host

    def _observe(self, entry: Entry, trace_id: str) -> None:
        for event in entry.events:
            self.on_event(event, entry)
            if isinstance(event, QuestionAsked):
                self._asked[event.question.id] = event


class _Unopened:
    """Stands for the team's own `deps`, whose real services could not work in virtual time."""

    def __repr__(self) -> str:
        return "<the team's deps, which a test or replay does not open>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("__") else self._refusal()

    def __getitem__(self, key: object) -> NoReturn:
        raise self._refusal()

    def _refusal(self) -> CallboardError:
        return CallboardError(
            "bad_deps",
            "A test or replay does not open the team's `deps`. Give a stand-in: "
            "Stage(team, deps=...) or callboard.testing.replay(record, team, deps=...).",
        )


class _Model:
    def __init__(self, environment: Environment, abandon: Callable[[Exception], None]) -> None:
        self._environment, self._abandon = environment, abandon

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> ModelReply | ModelFault:
        try:
            return await self._environment.model(*performing.get(), request)
        except Exception as error:
            self._abandon(error)
            return await asyncio.Future()

    async def close(self) -> None:
        pass


async def _never_remote(*_: object) -> NoReturn:
    raise AssertionError("The environment plays every remote agent.")


class _Tools(Toolbox):
    def __init__(self, definition: Definition, environment: Environment) -> None:
        super().__init__(definition)
        self._environment = environment

    async def _bind(self, tool_name: str) -> list[BoundTool]:
        tools = self._environment.stand_ins(tool_name)
        if tool_name.endswith(SOURCE_SUFFIX):
            tools = bound_tools(tool_name, dict.fromkeys(TERMS, _never_remote))
        tools = await super()._bind(tool_name) if tools is None else tools
        return [replace(tool, run=partial(self._run, tool)) for tool in tools]

    def notes(self, tool_name: str, assignment: str = "") -> list[Failure]:
        return self._environment.notes(tool_name, assignment)

    async def _run(self, tool: BoundTool, arguments: dict[str, Json], context: Context) -> object:
        return await self._environment.tool(performing.get()[1], tool, arguments, context)
