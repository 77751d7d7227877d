"""A team, and the three ways to use one: connect to it, start it, or run one task."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    suppress,
)
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack, overload

from typing_extensions import TypeForm

from callboard._api.client import Client
from callboard._api.collect import team_data
from callboard._api.declare import Agent, Budget, Duration, Keys, Model, RunOptions, Step, T, Tool
from callboard._hosting.deployment import BusAddress, Deployment, run_loop
from callboard._hosting.shared import SharedActors
from callboard._tasks.outputs import shape_of, typed_result
from callboard._tasks.service import TaskService
from callboard._tasks.submissions import Submission, task_id
from callboard._teamfile import define, load
from callboard._teamfile.deps import needing_deps
from callboard.contracts.conversation import IfBusy
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import Priority
from callboard.contracts.status import Result


class TeamSettings(TypedDict, total=False):
    deadline: Duration
    bus: str
    deps: Callable[..., Any] | AbstractContextManager[Any] | AbstractAsyncContextManager[Any] | str
    guard: Keys
    screen: Agent | str
    limits: Keys
    webhook: Keys
    retention: float | str
    max_hops: int
    silence: Duration
    backoff: Keys
    breaker: Keys
    quotas: Keys
    schedules: Mapping[str, Keys]
    expose: Mapping[str, Keys]


class Team:
    """A team of agents. Takes the team file's keys, and raises CallboardError for a mistake."""

    def __init__(
        self,
        name: str,
        *,
        agents: Sequence[Agent] = (),
        flows: Mapping[str, Step] | None = None,
        models: Mapping[str, Model | Keys] | None = None,
        tools: Sequence[Callable[..., Any] | Tool] | None = None,
        budget: Budget | Keys | None = None,
        **settings: Unpack[TeamSettings],
    ) -> None:
        data = team_data(
            name, agents=agents, flows=flows, models=models, tools=tools, budget=budget, **settings
        )
        self._deployment = Deployment.of(define(data, Path.cwd()))

    @classmethod
    def load(cls, path: str | os.PathLike[str] = "team.yaml") -> Self:
        team: Self = cls.__new__(cls)
        team._deployment = Deployment.of(load(path))
        return team

    @property
    def name(self) -> str:
        return self._deployment.name

    def __repr__(self) -> str:
        return f"Team({self.name!r})"

    @asynccontextmanager
    async def connect(
        self, bus: BusAddress = None, *, identity: str | None = None
    ) -> AsyncIterator[Client]:
        """Yield a client for actors that run in other processes."""
        deployment = self._deployment.on(bus)
        async with deployment.connect(identity) as connection:
            yield Client(TaskService(deployment, connection))

    @asynccontextmanager
    async def start(
        self,
        bus: BusAddress = None,
        *,
        deps: object = None,
        actors: Sequence[str] | None = None,
        identity: str | None = None,
    ) -> AsyncIterator[Client]:
        """Run the actors, or only those named, in this process, and yield a client.

        On leaving, work in progress has 25 s to finish. After an exception, only tool calls with
        side effects do. Unfinished work resumes when the actors next run.
        """
        deployment = self._deployment.on(bus)
        self._require_deps(deps, actors or deployment.actors)
        async with deployment.start(identity, deps=deps, actors=actors) as connection:
            yield Client(TaskService(deployment, connection))

    @overload
    async def run(
        self, input: Any, *, output: None = None, **options: Unpack[RunOptions]
    ) -> Result[Any]: ...
    @overload
    async def run(
        self, input: Any, *, output: TypeForm[T], **options: Unpack[RunOptions]
    ) -> Result[T]: ...
    async def run(
        self,
        input: Any,
        *,
        id: str | None = None,
        flow: str = "main",
        session: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: Sequence[tuple[Any, Any]] = (),
        deadline: float | str | None = None,
        bus: BusAddress = None,
        deps: object = None,
        tenant: str | None = None,
        priority: Priority | None = None,
        if_busy: IfBusy | None = None,
        budget: Budget | Keys | None = None,
        output: Any = None,
    ) -> Result:
        """Run one task in this process until it ends or waits for a person.

        A failed task is returned, not raised. The output is JSON, or else of the type `output`.
        """
        deployment, id = self._deployment.on(bus), task_id(id)
        shape = None if output is None else shape_of(output)
        submission = Submission(
            input,
            id,
            flow,
            session,
            metadata,
            history,
            deadline,
            None,
            tenant,
            priority,
            budget,
            if_busy,
        )
        if plan := deployment.plans.get(flow) if isinstance(flow, str) else None:
            self._require_deps(deps, plan.agents)
        held = submission.full_id(deployment.tenant())
        async with self._shared.using(deployment, held, flow, session, deps) as connection:
            task = await TaskService(deployment, connection).submit(submission)
            return await (typed_result(task, shape) if shape else task.result())

    @overload
    def run_sync(
        self, input: Any, *, output: None = None, **options: Unpack[RunOptions]
    ) -> Result[Any]: ...
    @overload
    def run_sync(
        self, input: Any, *, output: TypeForm[T], **options: Unpack[RunOptions]
    ) -> Result[T]: ...
    def run_sync(
        self,
        input: Any,
        *,
        id: str | None = None,
        flow: str = "main",
        session: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: Sequence[tuple[Any, Any]] = (),
        deadline: float | str | None = None,
        bus: BusAddress = None,
        deps: object = None,
        tenant: str | None = None,
        priority: Priority | None = None,
        if_busy: IfBusy | None = None,
        budget: Budget | Keys | None = None,
        output: Any = None,
    ) -> Result:
        """Like `run`, for code that has no event loop."""
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            cure = "Use `await team.run(...)` or `await agent.run(...)`."
            raise CallboardError("loop_running", f"An event loop is running. {cure}")
        result: Result = run_loop(
            self.run(
                input,
                id=id,
                flow=flow,
                session=session,
                metadata=metadata,
                history=history,
                deadline=deadline,
                bus=bus,
                deps=deps,
                tenant=tenant,
                priority=priority,
                if_busy=if_busy,
                budget=budget,
                output=output,
            )
        )
        return result

    def _require_deps(self, deps: object, agents: Iterable[str]) -> None:
        """Refuse now, or a model would be paid to answer around a tool that cannot work."""
        if deps is not None or self._deployment.definition.spec.deps is not None:
            return
        for name in agents:
            if function := self._needing_deps.get(name):
                raise CallboardError(
                    "bad_deps",
                    f"{function}, of the agent '{name}', takes a Context[...] with deps, and none "
                    "were given. Pass `deps=`, or let its type allow None.",
                )

    @cached_property
    def _needing_deps(self) -> dict[str, str]:
        return needing_deps(self._deployment.definition)

    @cached_property
    def _shared(self) -> SharedActors:
        return SharedActors()


def deployment_of(team: Team | Agent | str | os.PathLike[str]) -> Deployment:
    """Return the Deployment behind a Team or a team file, for the CLI and the test kit."""
    team = team.team if isinstance(team, Agent) else team
    return (team if isinstance(team, Team) else Team.load(team))._deployment  # noqa: SLF001
