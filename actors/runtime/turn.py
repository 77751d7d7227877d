"""The turn: how an actor handles one input. The rest of the runtime carries out this model.

An actor is a `Behaviour`, which does no I/O. Its state is kept in journals: append-only logs of
signed entries, one log for each task or step. An input is a message, the outcome of an effect, or
notice that an effect or a message was lost. A journal takes one input at a time, in six stages:

1. Decide. `Behaviour.decide` reads the state and the input, and notes on a `Turn` the events that
   have happened, the messages to send and the effects to start.
2. Evolve. `Behaviour.evolve` applies each event to the state as it is recorded, so one decision
   can build on another. Replaying a journal runs only `evolve`.
3. Append. The turn is stored as one entry, on condition that the journal has not grown since it
   was read. If it has, the runtime discards the turn and its state, reads the new entries and
   decides again. Nothing has left the process yet, so a turn happens completely or not at all.
4. Send. The messages and the task's status are published. A message's id comes from its place in
   the journal, so its receiver recognises a second copy.
5. Effects. A `Performer` does the I/O, such as a model or tool call, outside the journal's lock.
   Each outcome is the input of a later turn, which closes that effect and may open others.
6. Acknowledge. The delivered message owns the effects that its turns open, and is acknowledged
   only when all of them are closed.

Acknowledging last is what makes a crash safe, because the bus then delivers the message again:

- If the crash came before the append, the journal has no trace of the message, which is handled
  as new.
- If it came after, the new delivery takes over. It sends the stored messages again and, if effects
  are still open, takes a turn on `Interrupted`, in which the actor decides what to start again.

An owner that was only slow may finish an effect after a takeover. Its `Outcome` is then `late`:
the actor may record what it cost, but starts nothing, and that owner never acknowledges.
"""

from collections.abc import Awaitable, Callable
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

from msgspec import Struct

from callboard.actors.runtime.breakers import BreakerClient, Observation
from callboard.contracts.entries import Event, Said
from callboard.contracts.errors import Failure
from callboard.contracts.messages import AgentMessage, Body, Priority
from callboard.contracts.status import Status
from callboard.contracts.values import blob_name

S = TypeVar("S")
E = TypeVar("E")


class Outcome(Struct, frozen=True):
    """An effect has ended. It is `late` if it was already closed, and then nothing may start."""

    effect: str
    result: Any
    seconds: float
    late: bool


class Interrupted(Struct, frozen=True):
    """The owner of these effects is gone. Each may or may not have happened."""

    effects: tuple[str, ...]
    crashes: int
    """The number of takeovers since an effect last ended, including this one."""


class Broken(Struct, frozen=True):
    """The step must fail: an authentic message was unreadable, or our own code raised."""

    sender: str
    step: str
    failure: Failure
    effects: tuple[str, ...] = ()


Input: TypeAlias = AgentMessage | Outcome | Interrupted | Broken


class Turn(Struct, Generic[S]):
    """What `decide` reads and writes. Nothing in it is acted on until it has been stored."""

    state: S
    evolve: Callable[[S, Any, float], None]
    task: str
    instance: str
    seq: int
    now: float
    roles: Callable[[str], tuple[str, ...]]
    breakers: BreakerClient
    events: list[Event] = []
    said: list[Said] = []
    effects: dict[str, Any] = {}
    blobs: dict[str, bytes] = {}
    uses: list[str] = []
    """Blobs that someone else stored with this task, and that belong in its record."""
    copies: list[tuple[str, str]] = []
    """Blobs of this task that another needs: each blob's name, and the other task."""
    observed: list[Observation] = []
    """The results of calls, for the breakers that count them."""
    status_changed: bool = False
    abort: bool = False
    """Asks every replica to cancel those of this journal's effects that can be cancelled."""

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
        """Store JSON as a blob of the task, and return a reference to it."""
        name = blob_name(data)
        self.blobs[name] = data
        return f"ref:{name}"


class Behaviour(Generic[S]):
    """An actor's rules, for one kind of journal."""

    new_turn: Callable[..., Turn[Any]] = Turn
    """An actor may have a subclass of Turn, with its own ways of recording decisions."""
    opening_messages: tuple[type[Body], ...] = ()
    """The bodies that usually start a journal. For these, the runtime skips reading it first."""
    has_checkpoints = False
    """Whether a replay may start at an entry whose first event `is_checkpoint`.

    Such a journal forgets messages from before its last two checkpoints, and handles a second copy
    of one as new. It can have no effects.
    """
    follows_the_clock = False
    """Whether a message that changes nothing now may do so later. Each then gets an entry."""
    takes_batches = False
    """Whether one turn may be given several messages. The journal then records only the first."""
    is_erasable = False
    """Whether the journal outlasts its tasks, and a purge may cut or delete it while in use."""

    def initial(self) -> S:
        raise NotImplementedError

    def evolve(self, state: S, event: Any, time: float) -> None:
        """Apply an event to the state, in place."""
        raise NotImplementedError

    def decide(self, turn: Any, input: Input) -> None:
        raise NotImplementedError

    def task_to_check(self, task: str, input: Input, entries: int) -> str | None:
        """Return the task whose tombstone, if it has one, makes this input a late duplicate."""
        return None if entries else task

    def retraction(self, input: Input) -> AgentMessage | None:
        """Return a message that undoes this one, which a stall let in after its task's purge."""
        return None

    def has_forgotten(self, state: S) -> bool:
        """Whether an input is a late duplicate as soon as its `task_to_check` has ended."""
        return False

    def is_checkpoint(self, event: Any) -> bool:
        return False

    def is_over(self, state: S) -> bool:
        """Whether the state is unlikely to be needed again."""
        return False

    def is_waiting(self, state: S) -> bool:
        """Whether nothing will happen until a person acts."""
        return False

    def status(self, state: S, task: str, now: float) -> Status | None:
        return None

    def status_version(self, state: S, seq: int) -> int:
        """Return the number that orders statuses. The bus keeps the one with the highest."""
        return seq

    def trace_id(self, state: S) -> str | None:
        """Return the trace of outgoing messages. None means that of the incoming message."""
        return None

    def finish_message(self, message: AgentMessage) -> AgentMessage:
        """Return an outgoing message as it is to be sent. It must be the same each time."""
        return message

    def priority(self, state: S) -> Priority:
        """Return the priority of outgoing messages."""
        return "normal"


class Job(Struct, frozen=True):
    """Which effect is being performed, and with whose `deps`."""

    task: str
    step: str
    effect: str
    deps: object
    trace_id: str = ""
    variables: object = None
    """The caller's context variables. Each `run` has another object."""


class Performer(Protocol):
    """Performs an actor's effects. This is the only place where an actor does I/O."""

    async def perform(
        self, job: Job, effect: Any, report: Callable[[Any], Awaitable[None]]
    ) -> None:
        """Report the outcome. Report again if a call that was given up returns after all."""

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
