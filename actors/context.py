"""What a user's function can know and do while it runs."""

import threading
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import timedelta
from functools import partial
from typing import (
    TYPE_CHECKING,
    Any,
    Generic,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    cast,
    overload,
)

from typing_extensions import TypeVar

from callboard.contracts.durations import seconds_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import sha256
from callboard.contracts.waits import signal_fault

if TYPE_CHECKING:
    from openai import AsyncOpenAI

Pending = Coroutine[Any, Any, Any]
RequestKind = Literal["tool", "delegate", "step", "sleep", "wait", "model"]
P = ParamSpec("P")
R = TypeVar("R")
Deps = TypeVar("Deps", default=Any, covariant=True)


class Requester(Protocol):
    def request(
        self, kind: RequestKind, name: str, arguments: Any, function: Any = None
    ) -> Pending: ...

    def openai(self) -> "AsyncOpenAI": ...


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
        return self._agents_requester().request("delegate", agent, input)

    def call(self, tool: str, /, **arguments: Any) -> Pending:
        """Return a tool's result, which is recorded. Raises ToolError on failure or rejection."""
        return self._agents_requester().request("tool", tool, arguments)

    @overload
    def step(
        self, function: Callable[P, Awaitable[R]], /, *arguments: P.args, **keywords: P.kwargs
    ) -> Coroutine[Any, Any, R]: ...
    @overload
    def step(
        self, function: Callable[P, R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> Coroutine[Any, Any, R]: ...
    def step(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Pending:
        """Run the function once, and record its result. For clocks, chance and reads."""
        bound = partial(function, *arguments, **keywords)
        return self._agents_requester().request("step", *step_request(bound), bound)

    def sleep(self, seconds: float | str | timedelta) -> Coroutine[Any, Any, None]:
        """Wait for this long, through any restart. It holds no process."""
        return self._agents_requester().request("sleep", "sleep", {"seconds": _seconds(seconds)})

    def wait(self, name: str, timeout: float | str | timedelta | None = None) -> Pending:
        """Return the value of the next signal of this name. Raises TimeoutError at the timeout."""
        if fault := signal_fault(name):
            raise CallboardError("bad_request", fault)
        seconds = None if timeout is None else _seconds(timeout)
        return self._agents_requester().request("wait", name, {"timeout": seconds})

    def openai(self) -> "AsyncOpenAI":
        """Return a client whose calls go to this agent's `model`, and are budgeted and recorded."""
        return self._agents_requester().openai()

    async def read_ref(self, ref: str) -> Any:
        """Return the whole value behind a reference that this assignment was given."""
        return await self._store().open(ref)

    async def make_ref(self, value: Any) -> str:
        """Store a value with the task, and return a reference to pass on in its place."""
        return await self._store().keep(value)

    def _agents_requester(self) -> Requester:
        if self._requester is None:
            raise CallboardError(
                "not_an_agent",
                "Only a function agent can use ask, call, step, sleep, wait or openai.",
            )
        return self._requester

    def _store(self) -> Refs:
        if self._refs is None:
            raise CallboardError("no_task", "References exist only inside a running task.")
        return self._refs


def step_request(call: "partial[Any]") -> tuple[str, dict[str, str]]:
    """Return the name and arguments under which a step is recorded."""
    name = getattr(call.func, "__name__", type(call.func).__name__)
    return name, {"digest": sha256(ascii(_outline([call.args, call.keywords])).encode())[:16]}


def _seconds(duration: float | str | timedelta) -> float:
    """A time that has passed is no wait at all."""
    given = duration.total_seconds() if isinstance(duration, timedelta) else duration
    try:
        return seconds_of(max(given, 0) if isinstance(given, int | float) else given)
    except ValueError as error:
        raise CallboardError("bad_request", f"{error}.") from None


def _outline(value: object, depth: int = 8) -> object:
    """Tell a step's arguments apart by their plain data. A pool or client differs each time."""
    if depth and isinstance(value, list | tuple):
        return [_outline(each, depth - 1) for each in value]
    if depth and isinstance(value, dict):
        return sorted(ascii(_outline(item, depth - 1)) for item in value.items())
    return value if type(value) in (str, int, float, bool, bytes) else type(value).__name__
