"""What a conversation remembers: its turns, what was done in them, and a summary of the oldest."""

from typing import Annotated, Literal, TypeAlias

from callboard.contracts.base import Frozen, Json
from callboard.contracts.versions import Since

Ending = Literal["completed", "failed", "cancelled"]
ActionOutcome = Literal["requested", "running", "done", "failed", "unknown", "rejected", "skipped"]
UndoOutcome = Literal["done", "failed"]
StoredFiles: TypeAlias = Annotated[tuple[dict[str, Json], ...], Since(2)]
"""The fields of the stored files in a value, whose blobs are with the task: see `files`."""
IfBusy = Literal["queue", "reject", "interrupt", "overtake"]
MOST_CALLS = 32
"""How many of one turn's calls are remembered for an agent: the latest."""
MOST_CHARACTERS = 4000
"""Of a remembered call's arguments, and of its result."""


class PastCall(Frozen, frozen=True):
    agent: str
    name: str
    arguments: Json
    result: str
    untrusted: bool = False
    files: StoredFiles = ()


class PastAction(Frozen, frozen=True):
    """A call with side effects, as the router knew it when its task ended."""

    agent: str
    tool: str
    arguments: str
    outcome: ActionOutcome
    keys: tuple[str, ...] = ()
    """For a `once` call that may have taken effect, the digests by which a repeat is known."""
    undone: Annotated[bool, Since(2)] = False


class Exchange(Frozen, frozen=True):
    """One turn."""

    input: Json
    output: Json
    untrusted: Annotated[bool, Since(2)] = False
    """Its task had read untrusted text."""
    files: StoredFiles = ()
    """Those in the input and the output."""
    error: Annotated[str | None, Since(2)] = None
    """The error's code, if its task failed or was cancelled."""
    actions: Annotated[tuple[PastAction, ...], Since(2)] = ()
    calls: Annotated[tuple[PastCall, ...], Since(2)] = ()

    @property
    def all_files(self) -> list[Json]:
        return [*self.files, *(file for call in self.calls for file in call.files)]


class Summary(Frozen, frozen=True):
    """A session's running summary. It covers every turn but the newest `pending`."""

    text: str = ""
    untrusted: bool = False
    pending: int = 0
    serial: int = 0
    """Rises whenever it changes, or a turn that it was yet to cover is dropped."""


class Handoff(Frozen, frozen=True):
    """An agent gives its step to another, with what it has found so far."""

    by: str
    to: str
    note: str = ""
    calls: tuple[PastCall, ...] = ()


def transfer_tool(agent: str) -> str:
    return f"transfer_to_{agent}"


def cut(text: str, limit: int = MOST_CHARACTERS, length: int = 0) -> str:
    """`length` is that of the whole, if `text` is already only its start."""
    kept, length = text[:limit], max(length, len(text))
    return kept if len(kept) == length else f"{kept}\n{shortening(len(kept), length)}"


def shortening(kept: int, length: int, more: str = "") -> str:
    return f"[Shortened: these are the first {kept} of {length} characters.{more}]"


def answer_of(exchange: Exchange) -> Json:
    """Return the turn's output, or for one that has none, what became of it and what it did."""
    if exchange.error is None:
        return exchange.output
    ending = "was cancelled" if exchange.error == "cancelled" else f"failed ({exchange.error})"
    done = "\n".join(map(describe_action, exchange.actions))
    done = f"Do not repeat an action that was done.\n{done}" if done else "It took no action."
    return f"[This turn {ending} before it was answered. {done}]"


def describe_action(action: PastAction) -> str:
    unknown = "not known: it may have taken effect"
    outcome = {"unknown": unknown, "skipped": "not run"}.get(action.outcome, action.outcome)
    outcome = "done, and then undone" if action.undone else outcome
    return f"{action.agent} called {action.tool}({action.arguments}). Outcome: {outcome}."
