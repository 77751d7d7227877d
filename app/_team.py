"""A team, and the three ways to use one: connect to it, start it, or run one task."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self, TypedDict, TypeVar, Unpack

from callboard._client import Client, checked_id, new_id
from callboard._declare import Agent, Budget, Duration, Keys, Model, Step, Tool, team_data
from callboard._desk import Desk
from callboard._identities.credentials import with_credentials
from callboard._process import prepare_process
from callboard._runs import Runs
from callboard._shared import SharedActors
from callboard._teamfile import compile_plans, define, load
from callboard.actors.definition import Definition
from callboard.actors.runtime.keys import KeyFolder, founding_roles
from callboard.actors.runtime.post import Post
from callboard.bus.address import open_bus
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.plan import Plan
from callboard.contracts.roster import OPERATOR
from callboard.contracts.status import Result
from callboard.contracts.values import suggestion
from callboard.observability.settings import tracing_enabled

T = TypeVar("T")
BusAddress = str | os.PathLike[str] | None
DRAIN_SECONDS = 25.0
"""Under the 30 s that container runtimes allow between SIGTERM and SIGKILL."""
EXPORT_SECONDS = 10.0
log = logging.getLogger("callboard.team")


class TeamSettings(TypedDict, total=False):
    deadline: Duration
    bus: str
    screen: str
    limits: Keys
    webhook: Keys
    max_hops: int
    silence: Duration
    backoff: Keys
    breaker: Keys


class Team:
    """Takes the same keys as the team file. A mistake raises CallboardError."""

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
        self._definition = define(data, Path.cwd())

    @classmethod
    def load(cls, path: str | os.PathLike[str] = "team.yaml") -> Self:
        return cls._of(load(path))

    @classmethod
    def _of(cls, definition: Definition) -> Self:
        team = cls.__new__(cls)
        team._definition = definition
        return team

    @property
    def name(self) -> str:
        return self._definition.spec.team

    def __repr__(self) -> str:
        return f"Team({self.name!r})"

    @asynccontextmanager
    async def connect(
        self, bus: BusAddress = None, *, identity: str | None = None
    ) -> AsyncIterator[Client]:
        """A client for actors that run elsewhere."""
        identity = self._identity(identity)
        async with self._post(bus, identity, patient=False) as post:
            yield Client(Desk(post, identity), self._plans)

    @asynccontextmanager
    async def start(
        self,
        bus: BusAddress = None,
        *,
        deps: object = None,
        actors: Sequence[str] | None = None,
        identity: str | None = None,
    ) -> AsyncIterator[Client]:
        """Runs the actors, or only those named, in this process, and gives a client.

        On leaving, work in hand has 25 s to finish; after an exception, only calls that change the
        world do. Whatever is left carries on when the actors next run.
        """
        async with self._start(bus, deps, actors, identity, runs=None) as client:
            yield client

    async def run(
        self,
        input: Any,
        *,
        id: str | None = None,
        flow: str = "main",
        session: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        deadline: float | str | None = None,
        bus: BusAddress = None,
        deps: object = None,
    ) -> Result:
        """Runs one task here, until it ends or waits for a person. A failed task is not raised."""
        id = new_id() if id is None else checked_id(id, "A task's id")
        start = partial(self._start, bus, None, None, None)
        async with (
            self._shared.using(self._address(bus), start, id, deps) as (client, runs),
            nullcontext() if session is None else runs.in_session(client._desk, id, deps),
        ):
            task = await client.submit(
                input, id=id, flow=flow, session=session, metadata=metadata, deadline=deadline
            )
            return await task.result()

    def run_sync(
        self,
        input: Any,
        *,
        id: str | None = None,
        flow: str = "main",
        session: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        deadline: float | str | None = None,
        bus: BusAddress = None,
        deps: object = None,
    ) -> Result:
        """`run`, for code with no event loop."""
        with suppress(RuntimeError):
            asyncio.get_running_loop()
            raise CallboardError(
                "loop_running", "An event loop is running: use `await team.run(...)`."
            )
        return run_loop(
            self.run(
                input,
                id=id,
                flow=flow,
                session=session,
                metadata=metadata,
                deadline=deadline,
                bus=bus,
                deps=deps,
            )
        )

    @cached_property
    def _shared(self) -> SharedActors:
        return SharedActors()

    @cached_property
    def _plans(self) -> dict[str, Plan]:
        return compile_plans(self._definition)

    @property
    def _actors(self) -> list[str]:
        return [*SYSTEM_ACTORS, *self._definition.spec.agents]

    @property
    def _home(self) -> Path:
        return self._definition.home

    def _identity(self, identity: str | None) -> str:
        return identity or self._definition.env.get("CALLBOARD_IDENTITY") or OPERATOR

    def _address(self, bus: BusAddress) -> str:
        definition = self._definition
        if given := os.fspath(bus or "") or definition.env.get("CALLBOARD_BUS"):
            return given if "://" in given else str(Path(given).absolute())
        declared = definition.spec.bus
        if declared:
            return declared if "://" in declared else str(definition.base / declared)
        return str(self._home / "store.db")

    def _keys(self) -> KeyFolder:
        keys = KeyFolder(self.name, self._home)
        keys.enrol(founding_roles(self._definition.spec.agents))
        return keys

    @asynccontextmanager
    async def _post(self, bus: BusAddress, name: str, *, patient: bool) -> AsyncIterator[Post]:
        keys = await asyncio.to_thread(self._keys)
        if keys.is_export:
            keys.signer(name)  # The wrong folder is named here, and not by a refusal from NATS.
        address = self._address(bus)
        env = with_credentials(self._definition.env, address, keys)
        opened = await open_bus(address, self.name, name, patient=patient, env=env)
        try:
            yield Post(opened, keys)
        finally:
            await opened.close()

    @asynccontextmanager
    async def _start(
        self,
        bus: BusAddress,
        deps: object,
        actors: Sequence[str] | None,
        identity: str | None,
        runs: Runs | None,
    ) -> AsyncIterator[Client]:
        """With `runs`, the agents work only for those. Otherwise they are a service, for all."""
        from callboard.actors.host import Host

        if actors is not None and not actors:
            log.warning("`actors` is empty, so every actor runs. For none, use `connect`.")
        for name in actors or ():
            if name not in self._actors:
                hint = suggestion(name, self._actors)
                raise CallboardError("unknown_actor", f"There is no actor {name!r}. {hint}")
        names, identity = list(dict.fromkeys(actors or self._actors)), self._identity(identity)
        prepare_process()
        async with self._post(bus, names[0] if actors else identity, patient=True) as post:
            host = Host(self._definition, self._plans, post, names, deps)
            if runs:
                post.bus.focus, host.caller_of = runs.wants, runs.caller_of
                host.presence.holds = runs.session_holds
            async with host.running():
                try:
                    yield Client(Desk(post, identity, host), self._plans)
                except BaseException:
                    await host.drain(DRAIN_SECONDS, only_actions=True)
                    raise
                definition = self._definition
                if not actors and (definition.spec.webhook or tracing_enabled(definition.env)):
                    # What has to wait for its receiver stays in the watchdog's inbox for next time.
                    with suppress(TimeoutError):
                        await asyncio.wait_for(host.let_notices_out(), EXPORT_SECONDS)
                await host.drain(DRAIN_SECONDS)


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    import uvloop

    return uvloop.run(main)
