"""What an agent with `a2a` asks of the remote agent, and what it hears back.

Each request is a tool call of the assignment, named `AGENT.OPERATION`. So it is granted, recorded,
traced and replayed as any other is.
"""

from typing import Literal

from msgspec.structs import asdict

from callboard.contracts.base import Frozen, Json
from callboard.contracts.values import plain

Operation = Literal["card", "send", "check", "reply", "cancel"]
RemoteStatus = Literal["working", "asking", "completed", "failed", "rejected", "cancelled"]
SOURCE_SUFFIX = "-a2a"
"""After the agent's name, it names the source of those tools. No declared name has a dash."""
NOT_REACHED = "remote_unavailable"
"""The code of a request that did nothing, and may work later."""
NOT_CANCELLED = "remote_not_cancelled"


class RemoteQuestion(Frozen, frozen=True):
    """A remote agent's question. All of it is outside text."""

    key: str
    """The same for as long as it is the same question."""
    text: str
    kind: Literal["question", "tool", "gate", "unknown_outcome"] | None = None
    """Set if the remote agent is a callboard team, which takes a decision and not only text."""
    reason: str = ""
    tool: str | None = None
    arguments: dict[str, Json] | None = None
    input: Json = None


class RemoteReport(Frozen, frozen=True):
    """The result of every operation but `card`."""

    status: RemoteStatus
    task: str = ""
    """Empty if the remote agent answered at once, with no task."""
    context: str = ""
    output: Json = None
    message: str = ""
    question: RemoteQuestion | None = None
    degraded: tuple[str, ...] = ()
    actions: tuple[str, ...] = ()
    """In the result of a cancel, what the task had done by then."""

    @property
    def is_open(self) -> bool:
        return self.status in ("working", "asking")


def as_result(report: RemoteReport) -> dict[str, Json]:
    """The output is left as it is, since it may hold files."""
    fields = asdict(report) | {"question": plain(report.question, "The question")}
    # Secrets are masked in lists, and not in tuples.
    lists = {key: list(each) for key in ("degraded", "actions") if (each := fields.pop(key))}
    return fields | lists


def tool_name(agent: str, operation: Operation) -> str:
    return f"{agent}.{operation}"
