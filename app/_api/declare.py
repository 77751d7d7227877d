"""Declares a team in Python, with the team file's keys. None leaves a setting at its default."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeAlias, TypedDict, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from callboard._api.sites import Declared
from callboard.contracts.conversation import IfBusy
from callboard.contracts.messages import Priority
from callboard.contracts.plan import ToolEffect
from callboard.contracts.status import Result

if TYPE_CHECKING:
    from callboard._api.team import Team

Output = TypeVar("Output", default=Any, covariant=True)
T = TypeVar("T")
Duration: TypeAlias = float | str
"""Seconds, or text such as `30s`, `2m` or `3d`."""
Keys: TypeAlias = Mapping[str, Any]
"""A mapping with the same keys as in the team file."""
Function: TypeAlias = Callable[..., Any] | str
Schema: TypeAlias = object
"""Any type that pydantic can validate, its `file.py:Name`, or a JSON Schema."""
Instructions: TypeAlias = str | os.PathLike[str] | Callable[..., Any] | Keys
"""Literal text, a file of it, a function that writes it, or {"template": ...}."""
AnyTool: TypeAlias = "Callable[..., Any] | Tool | str"
Step: TypeAlias = "Agent | str | Sequence[Step] | Keys"
Approval: TypeAlias = "Agent | str | Sequence[Agent | str] | Keys"


@dataclass(frozen=True, kw_only=True)
class Budget(Declared):
    """The most that may be spent. It is reserved before each model call."""

    tokens: int | None = None
    usd: float | None = None
    warn_at: float | None = None


@dataclass(frozen=True)
class Model(Declared):
    """A model behind an HTTP endpoint, or with `local`, one that runs here."""

    name: str | None = None
    _: KW_ONLY
    local: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    api: Literal["chat", "responses", "messages"] | None = None
    headers: Mapping[str, str] | None = None
    concurrency: int | None = None
    price: Mapping[str, float] | None = None
    max_output_tokens: int | None = None
    context_window: int | None = None
    stream: bool | None = None
    timeout: Duration | None = None
    options: Keys | None = None
    breaker: Keys | None = None


class ToolSettings(TypedDict, total=False):
    """The settings that every kind of tool accepts."""

    description: str
    effect: ToolEffect
    approval: Approval
    timeout: Duration
    retries: int
    cache: bool
    stale: bool
    poll: Duration
    undo: Function
    untrusted: bool
    breaker: Keys


class ToolKeys(ToolSettings, total=False):
    builtin: str
    python: Function
    roots: Sequence[str]
    encoding: str
    hosts: Sequence[str]
    provider: Literal["searxng", "brave"]
    url: str
    api_key_env: str
    max_bytes: int
    max_results: int
    max_rows: int
    max_memory_mb: int
    collection: str
    notes: str
    rows: str
    column: str
    search: Literal["meaning", "words", "both"]
    embeddings: Keys
    mcp: Sequence[str] | str
    allow: Sequence[str]
    prefix: str
    optional: bool
    env: Mapping[str, str]
    headers: Mapping[str, str]


class Tool(Declared):
    """A built-in tool with its settings, or a function under another name."""

    def __init__(self, name: str, **settings: Unpack[ToolKeys]) -> None:
        self.name = name
        self._settings = settings


class RunOptions(TypedDict, total=False):
    """The options of `run`. `Client.submit` explains those of the task."""

    id: str | None
    flow: str
    session: str | None
    metadata: Mapping[str, Any] | None
    history: Sequence[tuple[Any, Any]]
    deadline: Duration | None
    bus: str | os.PathLike[str] | None
    deps: object
    tenant: str | None
    priority: Priority | None
    if_busy: IfBusy | None
    budget: Budget | Keys | None


class AgentKeys(TypedDict, total=False):
    """The fields of `Agent`, apart from those that decide the type of its output."""

    description: str | None
    instructions: Instructions | None
    model: Model | str | None
    headers: Mapping[str, str] | None
    skill: str | None
    accepts: Schema | None
    tools: Sequence[AnyTool]
    delegates: Sequence["Agent | str"]
    handoffs: Sequence["Agent | str"]
    must_use: Sequence["AnyTool | Agent"]
    fallback: "Agent | Sequence[Agent | str]"
    max_children: int | None
    max_steps: int | None
    timeout: Duration | None
    retries: int | None
    concurrency: int | None
    budget: Budget | Keys | None
    breaker: Keys | None
    history: int | Keys | None
    guard: Keys | None
    max_result_chars: int | None
    keep_rounds: int | None
    keep: Sequence[str] | None


@dataclass(frozen=True, eq=False)
class Agent(Declared, Generic[Output]):
    """A model with instructions and tools; with `python`, a function; with `a2a`, a remote one."""

    name: str
    _: KW_ONLY
    description: str | None = None
    instructions: Instructions | None = None
    model: Model | str | None = None
    """A Model, or a key of the team's `models`. In a team that has none, a model's name."""
    python: Function | None = None
    a2a: str | None = None
    headers: Mapping[str, str] | None = None
    skill: str | None = None
    accepts: Schema | None = None
    output: Schema | None = None
    tools: Sequence[AnyTool] = ()
    delegates: Sequence["Agent | str"] = ()
    handoffs: Sequence["Agent | str"] = ()
    must_use: Sequence["AnyTool | Agent"] = ()
    fallback: "Agent | Sequence[Agent | str]" = ()
    max_children: int | None = None
    max_steps: int | None = None
    timeout: Duration | None = None
    retries: int | None = None
    concurrency: int | None = None
    budget: Budget | Keys | None = None
    breaker: Keys | None = None
    history: int | Keys | None = None
    guard: Keys | None = None
    max_result_chars: int | None = None
    keep_rounds: int | None = None
    keep: Sequence[str] | None = None

    if TYPE_CHECKING:

        @overload
        def __init__(
            self: "Agent[str]",
            name: str,
            *,
            output: None = None,
            python: None = None,
            a2a: None = None,
            **keys: Unpack[AgentKeys],
        ) -> None: ...
        @overload
        def __init__(
            self: "Agent[Any]",
            name: str,
            *,
            output: str | Keys | None = None,
            python: Function | None = None,
            a2a: str | None = None,
            **keys: Unpack[AgentKeys],
        ) -> None: ...
        @overload
        def __init__(
            self: "Agent[T]",
            name: str,
            *,
            output: TypeForm[T],
            python: Function | None = None,
            a2a: str | None = None,
            **keys: Unpack[AgentKeys],
        ) -> None: ...
        def __init__(self, name: str, **keys: Any) -> None: ...

    async def run(self, input: Any, **options: Unpack[RunOptions]) -> Result[Output]:
        """Run one task, as `Team.run` does, with a team that has this agent's name.

        The output has the agent's `output` type.
        """
        return await self.team.run(input, output=self._output_type, **options)

    def run_sync(self, input: Any, **options: Unpack[RunOptions]) -> Result[Output]:
        """Like `run`, for code that has no event loop."""
        return self.team.run_sync(input, output=self._output_type, **options)

    @property
    def _output_type(self) -> Any:
        return None if isinstance(self.output, str | Mapping) else self.output

    @cached_property
    def team(self) -> "Team":
        """The team of one that `run` uses. Its `start` and `connect` each give a client."""
        from callboard._api.team import Team  # A team is made of agents, so it imports this.

        return Team(self.name, agents=[self])


@dataclass(frozen=True, kw_only=True)
class Join(Declared):
    """How the branches of a parallel, map or debate become one output."""

    need: int | Literal["all"] | None = None
    first: bool | None = None
    timeout: Duration | None = None
    vote: str | None = None
    agree_on: Sequence[str] | None = None
    arbiter: Agent | str | None = None
    merge: Agent | str | None = None
