"""What a user's function can know and do while it runs."""

import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, cast

from typing_extensions import TypeVar

from callboard.contracts.errors import CallboardError

Pending = Coroutine[Any, Any, Any]
Deps = TypeVar("Deps", default=Any, covariant=True)


class Requester(Protocol):
    def request(self, name: str, arguments: Any, *, delegate: bool) -> Pending: ...


class Refs(Protocol):
    async def open(self, ref: str) -> Any: ...

    async def keep(self, value: Any) -> str: ...

    def with_files(self, value: Any) -> Any: ...


class Validation(NamedTuple):
    """What is already known of a function's arguments or input, so that it is validated once."""

    marks: Mapping[str, str] = {}
    given: Any = None
    checked: Any = None
    """What the validators made of `given`, as JSON. None if they have not run."""


@dataclass(frozen=True)
class Context(Generic[Deps]):
    """Given to any of a team's functions that has a parameter of this type.

    In `Context[Shop]`, `deps` is a `Shop`.
    """

    task_id: str
    _: KW_ONLY
    agent: str = ""
    idempotency_key: str = ""
    """The same on every attempt at this one call."""
    metadata: Mapping[str, Any] = field(default_factory=dict)
    """Given when the task was submitted. Stored, and never shown to a model."""
    tenant: str | None = None
    """Whose task this is. Unlike `metadata`, a bound identity cannot choose it."""
    deps: Deps = cast("Any", None)  # noqa: RUF009
    """Given to this task's `run`, or to the service that took the work. Never stored."""
    history: Sequence[tuple[Any, Any]] = ()
    """Earlier inputs and outputs of the conversation, oldest first, if the agent has `history`."""
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Set when the work is no longer wanted. A sync function must poll it to stop."""
    _validation: Validation = field(default=Validation(), repr=False)
    _refs: Refs | None = None
    _requester: Requester | None = None
    _on_progress: Callable[[str], None] | None = field(default=None, repr=False)

    def progress(self, text: str) -> None:
        """Tell the task's listeners what is going on. It returns at once, and is not recorded."""
        if self._on_progress:
            self._on_progress(str(text))

    def ask(self, agent: str, input: Any) -> Pending:
        """Return a delegate's output, which is recorded. Raises ToolError if it fails."""
        return self._agents_requester().request(agent, input, delegate=True)

    def call(self, tool: str, /, **arguments: Any) -> Pending:
        """Return a tool's result, which is recorded. Raises ToolError on failure or rejection."""
        return self._agents_requester().request(tool, arguments, delegate=False)

    async def read_ref(self, ref: str) -> Any:
        """Return the whole value behind a reference that this assignment was given."""
        return await self._store().open(ref)

    async def make_ref(self, value: Any) -> str:
        """Store a value with the task, and return a reference to pass on in its place."""
        return await self._store().keep(value)

    def _agents_requester(self) -> Requester:
        if self._requester is None:
            raise CallboardError(
                "not_an_agent", "Only a function agent can use ask() and call(). A tool cannot."
            )
        return self._requester

    def _store(self) -> Refs:
        if self._refs is None:
            raise CallboardError("no_task", "References exist only inside a running task.")
        return self._refs
