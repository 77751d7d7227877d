"""Declares a team in Python, with the team file's keys. None leaves a setting at its default."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias, TypedDict, Unpack

from callboard.contracts.plan import ToolEffect

Duration: TypeAlias = float | str
"""Seconds, or text such as `30s`, `2m` or `3d`."""
Keys: TypeAlias = Mapping[str, Any]
"""A mapping with the same keys as in the team file."""
Function: TypeAlias = Callable[..., Any] | str
Schema: TypeAlias = type[Any] | Keys | str
Step: TypeAlias = "Agent | str | Sequence[Step] | Keys"
Approval: TypeAlias = "Agent | str | Sequence[Agent | str] | Keys"


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that may be spent. It is reserved before each model call."""

    tokens: int | None = None
    usd: float | None = None
    warn_at: float | None = None


@dataclass(frozen=True)
class Model:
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
    embeddings: Keys
    mcp: Sequence[str] | str
    allow: Sequence[str]
    prefix: str
    optional: bool
    env: Mapping[str, str]
    headers: Mapping[str, str]


class Tool:
    """A built-in tool with its settings, or a function under another name."""

    def __init__(self, name: str, **settings: Unpack[ToolKeys]) -> None:
        self.name = name
        self._settings = settings


@dataclass(frozen=True, eq=False)
class Agent:
    """A model with instructions and tools, or with `python`, a plain function."""

    name: str
    _: KW_ONLY
    description: str | None = None
    instructions: str | None = None
    model: Model | str | None = None
    """A Model, or a key of the team's `models`."""
    python: Function | None = None
    accepts: Schema | None = None
    output: Schema | None = None
    tools: Sequence[Callable[..., Any] | Tool | str] = ()
    delegates: Sequence["Agent | str"] = ()
    fallback: "Agent | Sequence[Agent | str]" = ()
    max_children: int | None = None
    max_steps: int | None = None
    timeout: Duration | None = None
    retries: int | None = None
    concurrency: int | None = None
    budget: Budget | Keys | None = None
    breaker: Keys | None = None
    history: int | None = None
    max_result_chars: int | None = None
    keep_rounds: int | None = None
    keep: Sequence[str] | None = None


@dataclass(frozen=True, kw_only=True)
class Join:
    """How the branches of a parallel, map or debate become one output."""

    need: int | Literal["all"] | None = None
    first: bool | None = None
    timeout: Duration | None = None
    vote: str | None = None
    agree_on: Sequence[str] | None = None
    arbiter: Agent | str | None = None
    merge: Agent | str | None = None
