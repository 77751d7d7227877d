"""A compiled flow. The router stores it when a task opens, so later edits cannot change the task.

Steps are kept in one table and refer to each other by position. `steps.py` declares which of a
step's fields hold positions, agents and expressions.
"""

from typing import Annotated, Literal, TypeAlias, get_args

from msgspec import UNSET, UnsetType

from callboard.contracts.base import Frozen, Json
from callboard.contracts.durations import duration_of
from callboard.contracts.usage import Amount
from callboard.contracts.versions import IGNORABLE, Since

HUMAN = "human"
MODEL = "model"
"""Stands for an agent's model, in `max_wait`, and for its call of that model."""
DEFAULT_BATCH_WAIT_SECONDS = 300.0
UNDO_SUFFIX = ".undo"
"""After a tool's name, it names the tool that runs its `undo`."""
ToolEffect = Literal["read", "idempotent", "once"]


def strictest(*effects: ToolEffect) -> ToolEffect:
    return max(effects, key=get_args(ToolEffect).index)


def wait_for(service: str, max_wait: dict[str, float], *, batch: bool) -> float:
    """Return how long work may wait for `model` or a `tool:NAME` to come back."""
    return max_wait.get(service, DEFAULT_BATCH_WAIT_SECONDS if batch else 0)


class Join(Frozen, frozen=True):
    need: int | None = None
    """How many branches must succeed. None means all of them."""
    first: bool = False
    timeout_seconds: float | None = None
    vote: str | None = None
    agree_on: tuple[str, ...] = ()
    arbiter: str | None = None
    merge: str | None = None


class BaseStep(Frozen, frozen=True, kw_only=True):
    name: str | None = None
    """The name by which expressions refer to the step's output."""
    input: Json | UnsetType = UNSET

    @classmethod
    def kind(cls) -> str:
        return str(cls.__struct_config__.tag)

    def title(self) -> str:
        """Return the name to show for the step, or "" if it has none."""
        return self.name or ""

    def note(self) -> str:
        """Return a few words about the step's settings, to show under its title."""
        return ""


class AgentStep(BaseStep, frozen=True, tag="agent"):
    agent: str
    summary_tokens: int | None = None
    """If set, the agent's model only summarises the input."""

    def title(self) -> str:
        return self.name or self.agent

    def note(self) -> str:
        return "" if self.title() == self.agent else self.agent


class DoStep(BaseStep, frozen=True, tag="do"):
    steps: tuple[int, ...]


class ValueStep(BaseStep, frozen=True, tag="value"):
    value: Json


class ParallelStep(BaseStep, frozen=True, tag="parallel"):
    branches: dict[str, int]
    join: Join


class MapStep(BaseStep, frozen=True, tag="map"):
    items: str
    body: int
    concurrency: int
    join: Join

    def note(self) -> str:
        return self.items


class RouteStep(BaseStep, frozen=True, tag="route"):
    on: str
    cases: dict[str, int]
    otherwise: int | None = None

    def note(self) -> str:
        return self.on


class LoopStep(BaseStep, frozen=True, tag="loop"):
    body: int
    max_rounds: int
    until: str | None = None
    score: str | None = None
    patience: int | None = None
    otherwise: int | None = None

    def note(self) -> str:
        return f"until {self.until}" if self.until else f"up to {self.max_rounds} rounds"


class DebateStep(BaseStep, frozen=True, tag="debate"):
    peers: tuple[str, ...]
    max_rounds: int
    join: Join

    def note(self) -> str:
        return f"up to {self.max_rounds} rounds"


class GateStep(BaseStep, frozen=True, tag="gate"):
    blocking: bool
    question: str | None = None
    when: str | None = None
    rate: float | None = None
    timeout_seconds: float | None = None
    otherwise: int | None = None

    def note(self) -> str:
        return "" if self.blocking else "advisory"


class SleepStep(BaseStep, frozen=True, tag="sleep"):
    __format_version__ = 2

    when: float | str
    """Seconds, or an expression for the time at which it ends."""

    def note(self) -> str:
        return f"until {self.when}" if isinstance(self.when, str) else duration_of(self.when)


class WaitStep(BaseStep, frozen=True, tag="wait"):
    __format_version__ = 2

    signal: str
    timeout_seconds: float | None = None
    otherwise: int | None = None

    def title(self) -> str:
        return self.name or self.signal

    def note(self) -> str:
        return f"up to {duration_of(self.timeout_seconds)}" if self.timeout_seconds else ""


class FlowStep(BaseStep, frozen=True, tag="flow"):
    flow: str
    body: int
    names: tuple[str, ...] = ()
    """Every name that the flow's steps bind. Each is null until its step has run."""

    def note(self) -> str:
        return self.flow


Step: TypeAlias = (
    AgentStep
    | DoStep
    | ValueStep
    | ParallelStep
    | MapStep
    | RouteStep
    | LoopStep
    | DebateStep
    | GateStep
    | SleepStep
    | WaitStep
    | FlowStep
)


class ToolRule(Frozen, frozen=True):
    effect: ToolEffect
    approvers: tuple[str, ...] = ()
    when: str | None = None
    cache: bool = False
    timeout_seconds: Annotated[float | None, Since(2)] = None
    """How long a person has to approve."""
    undo: Annotated[bool, Since(2)] = False

    def demands_more_than(self, other: "ToolRule") -> bool:
        covered = other.when in (None, self.when) and set(self.approvers) <= set(other.approvers)
        asks_more = bool(self.approvers) and not covered
        return asks_more or strictest(self.effect, other.effect) != other.effect


class HistoryForm(Frozen, frozen=True):
    """A history that has failed and cancelled turns too."""

    tools: bool = False
    summary: bool = False


class SummaryRule(Frozen, frozen=True):
    """How a task keeps its session's summary up to date."""

    step: int
    turns: int
    """The fewest that a reader of the summary sees whole."""
    calls_of: str | None = None
    """The summary's only reader, if it has one that sees its calls. They go in the summary too."""


class AgentRule(Frozen, frozen=True):
    """What the router enforces for one agent."""

    step: int
    """Position of the step that runs the agent as a delegate, peer, arbiter, merger or reviewer."""
    timeout_seconds: float
    tools: tuple[str, ...] = ()
    delegates: tuple[str, ...] = ()
    fallback: tuple[str, ...] = ()
    budget: Amount | None = None
    history: int = 0
    output_schema: dict[str, Json] | None = None
    """The schema for a person's answer. Set only if it has `human` as a fallback, or handoffs."""
    max_wait: Annotated[dict[str, float], IGNORABLE] = {}
    """The seconds for which it waits for its `model`, and each `tool:NAME`, where that is set."""
    history_form: Annotated[HistoryForm | None, Since(2)] = None
    handoffs: Annotated[tuple[str, ...], Since(2)] = ()
    guarded: Annotated[bool, Since(2)] = False


class Plan(Frozen, frozen=True):
    steps: tuple[Step, ...]
    root: int
    agents: dict[str, AgentRule]
    max_hops: int
    silence_seconds: float
    tools: dict[str, ToolRule] = {}
    budget: Amount | None = None
    warn_at: float = 0.8
    deadline_seconds: float | None = None
    screen: str | None = None
    history: int = 0
    """How many completed turns a session must keep for this team."""
    decimals: Annotated[tuple[str, ...], IGNORABLE] = ()
    """Keys of the Decimal fields. JSON holds them as text, and expressions take them as numbers."""
    full_history: Annotated[int, Since(2)] = 0
    """How many turns it must keep, however they ended."""
    summarises: Annotated[bool, Since(2)] = False
    """An agent of the team reads a summary, though perhaps none of this flow."""
    summary: Annotated[SummaryRule | None, Since(2)] = None

    @property
    def reads_history(self) -> bool:
        return any(agent.history for agent in self.agents.values())
