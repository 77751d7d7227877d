"""Decides whether the agents of a task that has ended let it be erased.

An agent that was recalled may still be at work until it reports. One that is gone never reports, so
it counts as stopped once each replica has left, or has been silent for the team's `silence`.
Should one wake after all, it finds the tombstone and drops the work.
"""

from collections.abc import Iterable

from callboard.actors.definition import Definition
from callboard.actors.runtime.presence import ALIVE_SECONDS, latest_beats
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import BusError
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.task import AssignmentClosed, Dispatched
from callboard.contracts.messages import ROUTER, TASK
from callboard.contracts.routing import journal_subject
from callboard.contracts.signals import Signal
from callboard.contracts.status import Status


def last_at_work(signals: Iterable[Signal], agent: str, if_unheard: float) -> float:
    """Return when a replica that has not left was last heard from."""
    beats = [(signal, beat) for signal, beat in latest_beats(signals) if signal.sender == agent]
    return max((0 if beat.leaving else signal.time for signal, beat in beats), default=if_unheard)


class AgentCheck:
    """It keeps what it learns of each agent, so use a new one for each batch."""

    def __init__(self, signed: SignedBus, team: Definition) -> None:
        self._signed, self._bus, self._spec = signed, signed.bus, team.spec
        self._signals: list[Signal] | None = None
        self._reachable: dict[str, bool] = {}

    async def obstacle(self, status: Status) -> str | None:
        """Return why the task must stay and the cure, as words that follow its name."""
        if status.purged or not (status.open_assignments or self._bus.has_exported_permissions):
            return None
        agents, unreported = await self._assignments(status.task)
        for agent in sorted(agents - self._spec.agents.keys()):
            if not await self._is_reachable(agent):
                return (
                    f"used {agent}, which has left the team file, and NATS no longer lets the "
                    f"router at its data. Put an agent named {agent} back, run `callboard keys "
                    "export`, reload NATS, restart the router"
                )
        for assignment, agent in unreported.items():
            if await self._may_be_working(status, agent, assignment):
                return (
                    f"has ended, but {agent} has not reported and may still be working on it. Let "
                    f"it report, or stop it. If it was killed, wait {self._silence:g} s"
                )
        return None

    @property
    def _silence(self) -> float:
        return max(self._spec.silence, ALIVE_SECONDS)

    async def _assignments(self, task: str) -> tuple[set[str], dict[str, str]]:
        """Return every agent that was given work, and the agent of each open assignment."""
        agents, unreported = set(), {}
        for _, sealed in await self._bus.read(journal_subject(ROUTER, task, TASK)):
            try:
                entry = await self._signed.open_entry(sealed, ROUTER)
            except BusError:
                raise
            except CallboardError:
                continue  # A damaged entry must not make the task impossible to erase.
            for event in entry.events:
                if isinstance(event, Dispatched):
                    agents.add(event.agent)
                    unreported[event.assignment] = event.agent
                elif isinstance(event, AssignmentClosed):
                    unreported.pop(event.assignment, None)
        return agents, unreported

    async def _is_reachable(self, agent: str) -> bool:
        if agent not in self._reachable:
            try:
                await self._bus.peek(agent, "control", 1)
                self._reachable[agent] = True
            except BusError as error:
                if error.code not in ("bus_forbidden", "not_provisioned"):
                    raise
                self._reachable[agent] = False
        return self._reachable[agent]

    async def _may_be_working(self, status: Status, agent: str, assignment: str) -> bool:
        if self._signals is None:
            self._signals = await self._signed.current_signals("beat")
        # Heartbeats expire, and a restart of NATS loses them, so having none proves little.
        has_begun = await self._bus.read_last(journal_subject(agent, status.task, assignment))
        heard = last_at_work(self._signals, agent, status.updated_at if has_begun else 0)
        return heard > 0 and self._bus.now() - heard < self._silence
