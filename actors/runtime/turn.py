"""What an actor is: functions without I/O, and the turn in which they record what they decide."""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from msgspec import Struct

from callboard.contracts.entries import Event, Said
from callboard.contracts.errors import Failure
from callboard.contracts.messages import AgentMessage, Body
from callboard.contracts.signals import Health
from callboard.contracts.status import Status
from callboard.contracts.values import blob_name

S = TypeVar("S")
E = TypeVar("E")


class Outcome(Struct, frozen=True):
    """An effect has ended. It is `late` if it was given up meanwhile: then nothing may start."""

    effect: str
    result: Any
    seconds: float
    late: bool


class Interrupted(Struct, frozen=True):
    """The owner of these effects is gone. Each may or may not have happened."""

    effects: tuple[str, ...]
    crashes: int
    """Takeovers since an effect last ended, this one included."""


class Broken(Struct, frozen=True):
    """Something authentic about this step could not be used, so the step must fail."""

    sender: str
    step: str
    failure: Failure
    effects: tuple[str, ...] = ()


Input: TypeAlias = AgentMessage | Outcome | Interrupted | Broken


class Turn(Struct, Generic[S]):
    """Nothing recorded here is acted on until it has been stored as one entry.

    An event changes `state` at once, so that one decision can build on another. If the entry is
    not stored, the runtime throws that state away.
    """

    state: S
    evolve: Callable[[S, Any, float], None]
    task: str
    instance: str
    seq: int
    now: float
    roles: Callable[[str], tuple[str, ...]]
    admits: Callable[[str, str], bool]
    """Whether a breaker lets a task through, as this process last heard."""
    events: list[Event] = []
    said: list[Said] = []
    effects: dict[str, Any] = {}
    blobs: dict[str, bytes] = {}
    breaker_outcomes: list[tuple[str, Health]] = []
    """How things went, for the breakers with these names."""
    status_changed: bool = False
    abort: bool = False
    """Asks every replica to cut short what can be cut short of this journal's effects."""

    def record(self, event: Event) -> None:
        self.evolve(self.state, event, self.now)
        self.events.append(event)

    def say(
        self, receiver: str, step: str, body: Body, hops: int = 0, task: str | None = None
    ) -> None:
        self.said.append(Said(receiver, step, body, hops, task))

    def next_effect(self) -> str:
        return f"e{self.seq}n{len(self.effects)}"

    def keep(self, data: bytes) -> str:
        """Stores JSON with the task, and returns a reference to it."""
        name = blob_name(data)
        self.blobs[name] = data
        return f"ref:{name}"


class Behaviour(Generic[S]):
    """An actor's rules, for one kind of journal."""

    new_turn: Callable[..., Turn[Any]] = Turn
    """An actor may have a subclass of Turn, with its own ways of recording decisions."""

    def initial(self) -> S:
        raise NotImplementedError

    def evolve(self, state: S, event: Any, time: float) -> None:
        """Applies what has already happened, in place. Replay runs nothing else."""
        raise NotImplementedError

    def decide(self, turn: Any, input: Input) -> None:
        raise NotImplementedError

    def is_over(self, state: S) -> bool:
        """Whether the state is unlikely to be needed again."""
        return False

    def is_waiting(self, state: S) -> bool:
        """Whether nothing will happen until a person acts."""
        return False

    def status(self, state: S, task: str, now: float) -> Status | None:
        return None

    def trace_id(self, state: S) -> str | None:
        """For what it says, if not the trace of the message that it is answering."""
        return None


class Job(Struct, frozen=True):
    """Which effect is being performed, and with whose `deps`."""

    task: str
    step: str
    effect: str
    deps: object


class Performer(Protocol):
    """Does what an actor has decided. The only place where an actor touches the world."""

    async def perform(
        self, job: Job, effect: Any, report: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Reports the outcome. It may report again, if it learns better after giving up."""

    def abort(self, task: str, step: str) -> None: ...


class Evolver(Generic[S]):
    """An `evolve` made of one function per event, each beside the rules that record it."""

    def __init__(self) -> None:
        self._appliers: dict[type, Callable[[S, Any, float], None]] = {}

    def on(
        self, kind: type[E]
    ) -> Callable[[Callable[[S, E, float], None]], Callable[[S, E, float], None]]:
        def register(applier: Callable[[S, E, float], None]) -> Callable[[S, E, float], None]:
            self._appliers[kind] = applier
            return applier

        return register

    def __call__(self, state: S, event: Any, time: float) -> None:
        self._appliers[type(event)](state, event, time)
