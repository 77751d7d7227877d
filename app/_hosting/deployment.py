"""Locates a team's bus and keys, connects to it, and starts its actors."""

import asyncio
import logging
import os
import resource
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Mapping, Sequence, Set
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, Self, TypeVar

from callboard._hosting.connection import Connection
from callboard._hosting.deps import team_deps
from callboard._hosting.runs import Runs
from callboard._identities.credentials import with_credentials
from callboard._teamfile import compile_plans
from callboard.actors.definition import Definition
from callboard.actors.input_guard import InputGuard, input_guard
from callboard.actors.runtime.keys import KeyFolder, Keyring, founding_roles
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.address import is_nats, open_bus
from callboard.contracts.entries import Entry
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, SYSTEM_ACTORS
from callboard.contracts.plan import Plan
from callboard.contracts.roster import OPERATOR
from callboard.contracts.routing import LANES
from callboard.contracts.values import suggestion
from callboard.observability.settings import tracing_enabled

if TYPE_CHECKING:
    from callboard.actors.models.base import ModelClient
    from callboard.actors.toolbox import Toolbox

T = TypeVar("T")
BusAddress = str | os.PathLike[str] | None
DRAIN_SECONDS = 25.0
"""Under the 30 s that container runtimes allow between SIGTERM and SIGKILL."""
EXPORT_SECONDS = 10.0
OPEN_FILES = 10_000
log = logging.getLogger("callboard.team")


@dataclass(frozen=True)
class Deployment:
    definition: Definition
    plans: Mapping[str, Plan]
    bus: BusAddress = None
    """Overrides CALLBOARD_BUS and the team's own `bus`."""

    @classmethod
    def of(cls, definition: Definition) -> Self:
        return cls(definition, compile_plans(definition))

    def on(self, bus: BusAddress) -> Self:
        return replace(self, bus=bus)

    @property
    def name(self) -> str:
        return self.definition.spec.team

    @property
    def actors(self) -> list[str]:
        return [*SYSTEM_ACTORS, *self.definition.spec.agents]

    @property
    def address(self) -> str:
        definition = self.definition
        if given := os.fspath(self.bus or "") or definition.env.get("CALLBOARD_BUS"):
            return given if "://" in given else str(Path(given).absolute())
        if declared := definition.spec.bus:
            return declared if "://" in declared else str(definition.base / declared)
        return str(definition.home / "store.db")

    @cached_property
    def input_guard(self) -> InputGuard | None:
        return input_guard(self.definition)

    def keys(self) -> KeyFolder:
        """Open the key folder, and create any missing actor keys."""
        keys = KeyFolder(self.name, self.definition.home)
        keys.enrol(founding_roles(self.definition.spec.agents))
        return keys

    def tenant(self) -> str | None:
        """Return the tenant that this process's default identity is bound to."""
        identity = self._identity(None)
        return None if identity == OPERATOR else self.keys().roster.tenant(identity)

    def plan_of(self, flow: str) -> Plan:
        if flow not in self.plans:
            hint = suggestion(flow, self.plans)
            raise CallboardError("unknown_flow", f"There is no flow {flow[:64]!r}. {hint}")
        return self.plans[flow]

    def agents_for(self, flow: str, session: str | None) -> Set[str]:
        """Return the agents that a run may need. In a session it may adopt any flow's task."""
        plan = self.plans.get(flow) if isinstance(flow, str) and session is None else None
        return (plan or self.definition.spec).agents.keys()

    @asynccontextmanager
    async def connect(self, identity: str | None = None) -> AsyncIterator[Connection]:
        """Connect to actors that run elsewhere."""
        identity = self._identity(identity)
        async with self.open_bus(identity, patient=False) as signed:
            yield Connection(signed, identity)

    @asynccontextmanager
    async def start(
        self,
        identity: str | None = None,
        *,
        deps: object = None,
        actors: Sequence[str] | None = None,
        runs: Runs | None = None,
        opens_deps: bool = True,
        keeps_schedules: bool = True,
        expected: Collection[str] | None = None,
    ) -> AsyncIterator[Connection]:
        """Run actors in this process: for every task, or only for those that `runs` holds.

        With `opens_deps`, agents that are handed no `deps` get the team's own. With `expected`,
        only those agents' models are loaded at the start.
        """
        from callboard.actors.host import Host

        names, identity = self._chosen(actors), self._identity(identity)
        allow_many_connections()
        guards = ROUTER in names and bool(self.input_guard and self.input_guard.needs_deps)
        has_agents = not self.definition.spec.agents.keys().isdisjoint(names)
        opens_deps &= deps is None and (has_agents or guards)
        async with (
            self.open_bus(names[0] if actors else identity, patient=True) as signed,
            team_deps(self.definition) if opens_deps else nullcontext(deps) as deps,
        ):
            host = Host(
                self.definition,
                self.plans,
                signed,
                names,
                deps,
                keeps_schedules=keeps_schedules and not runs,
                expected=expected,
            )
            if runs:
                signed.bus.focus, host.caller_of = runs.wants, runs.caller_of
                host.presence.holds = runs.session_holds
                host.team_deps = lambda: runs.team_deps
                if opens_deps:
                    runs.team_deps = deps
            async with host.running():
                try:
                    yield Connection(signed, identity, host)
                except BaseException:
                    await host.drain(DRAIN_SECONDS, only_actions=True)
                    raise
                definition = self.definition
                if not actors and (definition.spec.webhook or tracing_enabled(definition.env)):
                    # A webhook or trace that cannot be delivered stays in the watchdog's inbox.
                    with suppress(TimeoutError):
                        await asyncio.wait_for(host.flush_notices(), EXPORT_SECONDS)
                await host.drain(DRAIN_SECONDS)

    @asynccontextmanager
    async def start_for(
        self, task: str, flow: str, session: str | None
    ) -> AsyncIterator[Connection]:
        """Run actors here for one task, and for any abandoned task ahead of it in its session."""
        (runs := Runs()).hold(task)
        async with (
            self.start(runs=runs, expected=self.agents_for(flow, session)) as connection,
            runs.in_session(connection, task, session),
        ):
            yield connection

    @asynccontextmanager
    async def start_isolated(
        self,
        keys: Keyring,
        models: "dict[str, ModelClient]",
        toolbox: "Toolbox",
        deps: object,
        observe: Callable[[Entry, str], None],
    ) -> AsyncIterator[Connection]:
        """Run the plans' actors on a temporary store, unlogged, with these models and tools."""
        from callboard.actors.host import Host

        agents = [name for plan in self.plans.values() for name in plan.agents]
        with TemporaryDirectory(prefix="callboard-eval-") as folder:
            bus = await open_bus(f"{folder}/store.db", self.name, OPERATOR, patient=True)
            async with AsyncExitStack() as stack:
                stack.push_async_callback(bus.close)
                host = Host(
                    self.definition,
                    self.plans,
                    signed := SignedBus(bus, keys),
                    [*SYSTEM_ACTORS, *agents],
                    deps,
                    models=models,
                    toolbox=toolbox,
                    observe=observe,
                )
                await stack.enter_async_context(host.running())
                stack.push_async_callback(host.drain, DRAIN_SECONDS, only_actions=True)
                yield Connection(signed, OPERATOR, host)

    async def provision(self) -> tuple[list[str], int]:
        """Create the NATS streams and consumers. Return the former, and a count of the latter."""
        from callboard._identities.rights import every_subject
        from callboard.bus.nats import permissions

        address, keys = self.address, self.keys()
        if not is_nats(address):
            message = "Only NATS is provisioned. Give a nats:// or tls:// --bus."
            raise CallboardError("bad_bus", message)
        if keys.is_export:
            message = f"{keys.folder} is an exported copy. Run this where the keys were made."
            raise CallboardError("forbidden", message)
        env = with_credentials(self.definition.env, address, keys)
        lanes, subjects = list(product(self.actors, LANES)), every_subject(self.actors)
        return await permissions.provision(address, self.name, env, subjects, lanes), len(lanes)

    @asynccontextmanager
    async def open_bus(self, user: str, *, patient: bool) -> AsyncIterator[SignedBus]:
        keys, address = await asyncio.to_thread(self.keys), self.address
        if keys.is_export:
            # Raises a clear error for the wrong folder. NATS would only refuse to connect.
            keys.signer(user)
            if is_nats(address) and keys.roster.tenant(user) is not None:
                raise CallboardError(
                    "forbidden",
                    f"{user!r} is bound to a tenant, so it may read nothing on NATS, where tenants "
                    "share each stream. Use the gateway, with a token from `callboard keys token`.",
                )
        env = with_credentials(self.definition.env, address, keys)
        bus = await open_bus(address, self.name, user, patient=patient, env=env)
        try:
            yield SignedBus(bus, keys)
        finally:
            await bus.close()

    def _identity(self, identity: str | None) -> str:
        return identity or self.definition.env.get("CALLBOARD_IDENTITY") or OPERATOR

    def _chosen(self, actors: Sequence[str] | None) -> list[str]:
        if actors is not None and not actors:
            log.warning("`actors` is empty, so every actor runs. For none, use `connect`.")
        for name in actors or ():
            if name not in self.actors:
                hint = suggestion(name, self.actors)
                raise CallboardError("unknown_actor", f"There is no actor {name!r}. {hint}")
        return list(dict.fromkeys(actors or self.actors))


def allow_many_connections() -> None:
    """Raise the open-file limit. Each model call takes a socket, and some systems allow 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    import uvloop

    return uvloop.run(main)
