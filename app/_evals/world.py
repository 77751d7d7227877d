"""Runs a case on real models, with actors and a store of its own.

So no breaker, cache or fault of one run can reach another, or the team's own store.
"""

import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice, repeat
from tempfile import TemporaryDirectory

from msgspec import UNSET

from callboard._evals.cases import Case, CaseSpec, Decision, bad_eval
from callboard._evals.targets import Target
from callboard._hosting.connection import Connection
from callboard._hosting.deployment import DRAIN_SECONDS, Deployment, allow_many_connections
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission
from callboard._teamfile.problems import Problem
from callboard.actors.agent.effect_runner import performing
from callboard.actors.agent.resolved import resolve_agent
from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.host import Host
from callboard.actors.models.base import ModelClient
from callboard.actors.models.endpoint import Endpoint
from callboard.actors.runtime.keys import Keyring, founding_roles
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.base import BoundTool
from callboard.bus.address import open_bus
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest
from callboard.contracts.roster import OPERATOR
from callboard.contracts.status import Result
from callboard.contracts.values import as_text, suggestion
from callboard.observability.record import TaskRecord, open_record

STUB_RESULT = "Done."
MAX_DECISIONS = 100


@dataclass(frozen=True)
class Played:
    result: Result
    record: TaskRecord
    seconds: float
    stubbed: list[str]
    """The tools that were called and held back, because they can change the world."""
    refused: str | None
    """Why the case's `person` could not be applied."""


class World:
    """What runs share, since it is slow to open: the models' connections, and the tools."""

    def __init__(self, definition: Definition, *, allow_actions: bool) -> None:
        self.definition, spec = definition.muted(), definition.spec
        self.allow_actions = allow_actions
        self.toolbox = Toolbox(self.definition)
        self._keys = Keyring.for_tests(spec.team, founding_roles(spec.agents))
        self._models: dict[str, ModelClient] = {}

    @asynccontextmanager
    async def open(self, targets: Iterable[Target], cases: Sequence[Case]) -> AsyncIterator[None]:
        allow_many_connections()
        definition = self.definition
        agents = sorted({name for target in targets for name in target.plan.agents})
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.toolbox.close)
            resolved = [await resolve_agent(definition, name, self.toolbox) for name in agents]
            # Only now, since a server names its own tools.
            offered = {name for agent in resolved for name in agent.tools}
            declared = {name for agent in definition.spec.agents.values() for name in agent.tools}
            _check_tools(cases, offered | declared)
            for name in sorted({agent.model for agent in resolved if agent.model}):
                model = Endpoint(
                    name, definition.spec.models[name], definition.env, definition.base
                )
                stack.push_async_callback(model.close)
                try:
                    await model.warm()
                except CallboardError as error:
                    raise definition.blame(error, "models", name) from None
                self._models[name] = model
            yield

    async def play(self, target: Target, case: CaseSpec) -> Played:
        tools, plans = _Tools(self, case), {target.flow: target.plan}
        async with AsyncExitStack() as stack:
            folder = stack.enter_context(TemporaryDirectory(prefix="callboard-eval-"))
            team = self.definition.spec.team
            bus = await open_bus(f"{folder}/store.db", team, OPERATOR, patient=True)
            stack.push_async_callback(bus.close)
            signed = SignedBus(bus, self._keys)
            host = Host(
                self.definition,
                plans,
                signed,
                [*SYSTEM_ACTORS, *target.plan.agents],
                models={n: _Model(model, case.faults.models) for n, model in self._models.items()},
                toolbox=tools,
                observe=lambda entry, trace_id: None,
            )
            await stack.enter_async_context(host.running())
            stack.push_async_callback(host.drain, DRAIN_SECONDS, only_actions=True)
            tasks = TaskService(
                Deployment(self.definition, plans), Connection(signed, OPERATOR, host)
            )
            began = time.monotonic()
            task = await tasks.submit(
                Submission(case.input, None, target.flow, None, case.metadata)
            )
            result, refused = await _attend(tasks, task, _decisions(case))
            seconds = time.monotonic() - began
            record = open_record(await task.record())
        return Played(result, record, seconds, sorted(tools.stubbed), refused)


def _check_tools(cases: Sequence[Case], known: set[str]) -> None:
    for case in cases:
        for name in (*case.spec.tools, *case.spec.faults.tools):
            if name not in known:
                cause = f"No agent has a tool '{name}'. {suggestion(name, known)}"
                raise bad_eval(Problem(case.file, case.line, cause))


def _decisions(case: CaseSpec) -> Iterator[Decision]:
    if isinstance(case.person, list):
        return iter(case.person)
    return islice(repeat(case.person), MAX_DECISIONS) if case.person else iter(())


async def _attend(
    tasks: TaskService, task: TaskHandle, decisions: Iterator[Decision]
) -> tuple[Result, str | None]:
    while (result := await task.result()).waiting_for and (decision := next(decisions, None)):
        verdict, value = (
            (decision, UNSET) if isinstance(decision, str) else next(iter(decision.items()))
        )
        question = result.waiting_for[0].id
        try:
            if verdict == "approve":
                await tasks.decide(question, "approve", value)
            else:
                await tasks.decide(
                    question, "reject", UNSET, "" if value is UNSET else as_text(value)
                )
        except CallboardError as error:
            return result, error.message
    return result, None


class _Model:
    def __init__(self, real: ModelClient, down_for: Sequence[str]) -> None:
        self._real, self._down_for = real, down_for

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> ModelReply | ModelFault:
        if performing.get()[0] in self._down_for:
            return ModelFault("transient", "The model is down, as this case asks.")
        return await self._real.complete(request, on_text)

    async def close(self) -> None:
        pass


class _Tools(Toolbox):
    def __init__(self, world: World, case: CaseSpec) -> None:
        super().__init__(world.definition)
        self._world, self._case = world, case
        self.stubbed: set[str] = set()

    async def _bind(self, tool_name: str) -> list[BoundTool]:
        tools = await self._world.toolbox.open(tool_name)
        return [replace(tool, run=partial(self._run, tool_name, tool)) for tool in tools]

    async def _run(
        self, source: str, tool: BoundTool, arguments: dict[str, Json], context: Context
    ) -> object:
        if {source, tool.name} & {*self._case.faults.tools}:
            raise ConnectionRefusedError(f"{tool.name} is down, as this case asks.")
        for name in (tool.name, source):
            if name in self._case.tools:
                return self._case.tools[name]
        if self._world.allow_actions or self._definition.effect_of(source) == "read":
            return await tool.run(arguments, context)
        self.stubbed.add(tool.name)
        return STUB_RESULT
