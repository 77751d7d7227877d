"""What a drill leaves for the judge. Times are those of the machine's one clock."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Call:
    """A request, as the model saw it."""

    task: str
    place: tuple
    """The agent, its input and how far it had got. Two calls at one place ask the same thing."""
    process: str
    arrived: float
    fate: str
    """`answered`, `hung` or `refused`."""
    billed: int
    nonce: str | None = None


@dataclass(frozen=True)
class StoredAnswer:
    nonce: str
    time: float
    requests: int
    """How many calls its journal had announced for it."""


@dataclass(frozen=True)
class Stop:
    process: str
    began: float
    ended: float


@dataclass
class Evidence:
    budget: int
    quotas: dict = field(default_factory=dict)
    """Each month's tokens, by tenant. None stands for the team."""
    accepted: dict = field(default_factory=dict)
    """For each task, the output that it must have if it completes."""
    results: dict = field(default_factory=dict)
    trips: dict = field(default_factory=dict)
    """For each task that books, sleeps and awaits signals, the status that it must end with."""
    ticks: dict = field(default_factory=dict)
    """For each task that the schedule must start, its due time."""
    other_results: dict = field(default_factory=dict)
    """Those of the trips and ticks."""
    ledger: list = field(default_factory=list)
    unsettled: list = field(default_factory=list)
    """Tasks that ended, but left an assignment open."""
    calls: list = field(default_factory=list)
    answers: list = field(default_factory=list)
    payments: Counter = field(default_factory=Counter)
    tool_starts: Counter = field(default_factory=Counter)
    decisions: dict = field(default_factory=dict)
    """By question: the order, and `paid` or `retry`."""
    stops: list = field(default_factory=list)
    faults: Counter = field(default_factory=Counter)
    journal_faults: list = field(default_factory=list)
    exits: list = field(default_factory=list)
    """The last words of each running actor that ended without being killed."""
    journals: Counter = field(default_factory=Counter)
