"""The nodes of a task's timeline."""

from collections.abc import Iterator
from typing import Literal

import msgspec

from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.usage import Usage

Kind = Literal["task", "step", "assignment", "join", "model", "tool", "wait"]
State = Literal[
    "queued", "running", "waiting", "completed", "failed", "cancelled", "lost", "unknown"
]
CONTEXT_CALLS = ("step", "sleep", "wait")
"""The variants of a call that is a function agent's use of its `Context`, and of no tool."""


class Node(msgspec.Struct, kw_only=True):
    """One piece of a task's work. Every text in it may come from a user or a model."""

    id: str
    """Unique in the task, and the same however far the task has got."""
    span_id: str
    kind: Kind
    name: str
    actor: str
    start: float
    end: float | None = None
    status: State = "running"
    variant: str = ""
    """A step's kind, a model call's or a wait's purpose, or the kind of a call's offer."""
    failure: Failure | None = None
    input: Json = None
    """None for a model call: its prompt is not stored, but follows from what came before."""
    output: Json = None
    input_hash: str | None = None
    confidence: float | None = None
    model: str | None = None
    usage: Usage = Usage()
    """A model call's, or the sum of an assignment's own model calls."""
    total: Usage = Usage()
    """The usage of every model call at or below this node, including delegates' calls."""
    until: float | None = None
    """When a wait or a sleep is due to end, if it is."""
    attempt: int = 0
    """Above 0, an assignment is a fallback, and a model or tool call a retry."""
    fallback_for: str | None = None
    takeovers: list[float] = []
    """The times at which this work was taken over from a process that had died."""
    degraded: list[Failure] = []
    details: dict[str, Json] = {}
    """Fields of only some kinds, such as an assignment's `instructions` or a wait's `decision`."""
    children: list["Node"] = []

    def walk(self) -> Iterator["Node"]:
        """Yield this node and its descendants, each parent before its children."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack += reversed(node.children)

    def path_to(self, id: str) -> list["Node"]:
        """Return the nodes from this one down to the one with that id. If there is none, none."""
        stack = [[self]]
        while stack:
            path = stack.pop()
            if path[-1].id == id:
                return path
            stack += ([*path, child] for child in path[-1].children)
        return []

    def close(self, time: float, status: State, failure: Failure | None = None) -> None:
        # Machines' clocks differ, and nothing may end before it starts.
        self.end, self.status, self.failure = max(time, self.start), status, failure


def nonzero_parts(usage: Usage) -> dict[str, int]:
    """Return the figures that are shown only if they are not zero."""
    names = ("cached_tokens", "reasoning_tokens", "unreported_calls")
    return {name: figure for name in names if (figure := getattr(usage, name))}
