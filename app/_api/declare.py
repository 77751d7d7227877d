"""Declares a team in Python, with the team file's keys. None leaves a setting at its default."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

from pydantic import ValidationError

from callboard._teamfile.problems import located, refusal
from callboard._teamfile.validation import findings_of
from callboard.actors.definition import TOOL_MARK
from callboard.contracts.errors import CallboardError
from callboard.contracts.plan import ToolEffect
from callboard.contracts.steps import CHILD_ROLES, KEY_ROLES, Role
from callboard.contracts.team import ToolSpec

F = TypeVar("F", bound=Callable[..., Any])
Duration: TypeAlias = float | str
"""Seconds, or text such as `30s`, `2m` or `3d`."""
Keys: TypeAlias = Mapping[str, Any]
"""A mapping with the same keys as in the team file."""
Function: TypeAlias = Callable[..., Any] | str
Schema: TypeAlias = type[Any] | Keys | str
Step: TypeAlias = "Agent | str | Sequence[Step] | Keys"
Approval: TypeAlias = "Agent | str | Sequence[Agent | str] | Keys"
_APPROVAL_MARK = "__callboard_approval__"
log = logging.getLogger("callboard.team")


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


@overload
def tool(function: F, /, **settings: Unpack[ToolSettings]) -> F: ...
@overload
def tool(**settings: Unpack[ToolSettings]) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **settings: Unpack[ToolSettings]) -> Any:
    """Attach tool settings to a function, and return the same function."""
    if function is None:
        return partial(tool, **settings)
    name = _name_of(function)
    try:
        spec = ToolSpec.model_validate(_Collector().tool_keys(settings))
        _warn_of_lost_marks(function, spec)
        setattr(function, TOOL_MARK, spec)
    except ValidationError as error:
        raise refusal(*located(findings_of(error, ("tools", name)), None, {})) from None
    except AttributeError:
        raise _bad(f"@tool cannot mark {function!r}. Use Tool(name, python=...).") from None
    setattr(function, _APPROVAL_MARK, settings.get("approval"))
    return function


def _warn_of_lost_marks(function: Callable[..., Any], spec: ToolSpec) -> None:
    earlier = getattr(function, TOOL_MARK, None)
    if isinstance(earlier, ToolSpec) and (lost := earlier.model_fields_set - spec.model_fields_set):
        log.warning(
            "A second @tool on %s replaces the first, and drops its %s. Give them all in one.",
            _name_of(function),
            ", ".join(sorted(lost)),
        )


def team_data(
    name: str,
    *,
    agents: Sequence[Agent] = (),
    flows: Mapping[str, Step] | None = None,
    models: Mapping[str, Model | Keys] | None = None,
    tools: Mapping[str, Callable[..., Any] | Keys]
    | Sequence[Callable[..., Any] | Tool]
    | None = None,
    budget: Budget | Keys | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Return the team as team-file data, including every agent, tool and model it refers to."""
    found = _Collector(models={key: _keys(each) for key, each in (models or {}).items()})
    if isinstance(tools, Mapping):
        tools = [
            Tool(k, **v) if isinstance(v, Mapping) else Tool(k, python=v) for k, v in tools.items()
        ]
    for declared in _listed(tools):
        found.tool(declared)
    for agent in _listed(agents):
        if not isinstance(agent, Agent):
            raise _bad(f"`agents` takes Agent objects, and {agent!r} is not one.")
        found.agent(agent)
    if not isinstance(flows, Mapping | None):
        raise _bad('`flows` maps names to steps. Write flows={"main": [...]}.')
    steps = {key: found.step(each) for key, each in (flows or {}).items()}
    parts = {"models": found.models, "tools": found.tools, "agents": found.agents, "flows": steps}
    return {"team": name, **parts, "budget": _keys(budget), **settings}


@dataclass
class _Collector:
    """Replaces objects with their names, and collects their settings. `define` validates them."""

    models: dict[str, Any] = field(default_factory=dict)
    tools: dict[str, Any] = field(default_factory=dict)
    agents: dict[str, Any] = field(default_factory=dict)
    _seen: dict[str, Agent] = field(default_factory=dict)

    def agent(self, agent: Any) -> Any:
        if not isinstance(agent, Agent):
            return agent
        if self._seen.setdefault(agent.name, agent) is not agent:
            raise _bad(f"Two different agents are called '{agent.name}'. Rename one.")
        if agent.name not in self.agents:
            keys = self.agents[agent.name] = _keys(agent)
            del keys["name"]
            keys.update(
                model=self._model(agent.model),
                tools=[self.tool(each) for each in _listed(agent.tools)],
                delegates=self._agents(agent.delegates),
                fallback=self._agents(agent.fallback),
                budget=_keys(agent.budget),
            )
        return agent.name

    def _agents(self, agents: Any) -> list[Any]:
        return [self.agent(each) for each in _listed(agents)]

    def _model(self, model: Any) -> Any:
        if not isinstance(model, Model):
            return model
        keys = _keys(model)
        words = re.findall(r"[a-z0-9]+", str(model.name or model.local).rpartition("/")[2].lower())
        stem = name = re.sub(r"^(?![a-z])", "model_", "_".join(words))[:56]
        count = 1
        while self.models.get(name, keys) != keys or name == "default":
            count += 1
            name = f"{stem}_{count}"
        name = next((known for known, each in self.models.items() if each == keys), name)
        self.models[name] = keys
        return name

    def tool(self, given: Any) -> Any:
        if callable(given):
            if self.tools.get(_name_of(given), {}).get("python") == given:
                return _name_of(given)
            given = Tool(_name_of(given), python=given)
        if not isinstance(given, Tool):
            return given
        keys = self.tool_keys(given._settings)  # noqa: SLF001
        if self.tools.setdefault(given.name, keys) != keys:
            raise _bad(
                f"Two different tools are called '{given.name}'. "
                "Give one another name, with Tool(name, python=...) or Tool(name, builtin=...)."
            )
        if "approval" not in keys:
            self._approval(getattr(_unbound(keys.get("python")), _APPROVAL_MARK, None))
        return given.name

    def tool_keys(self, settings: Keys) -> dict[str, Any]:
        keys = {key: value for key, value in settings.items() if value is not None}
        return keys | ({"approval": self._approval(keys["approval"])} if "approval" in keys else {})

    def _approval(self, approval: Any) -> Any:
        if isinstance(approval, Mapping):
            return {k: self._agents(v) if k == "by" else v for k, v in approval.items()}
        return self._agents(approval)

    def step(self, step: Any) -> Any:
        if isinstance(step, list | tuple):
            return [self.step(each) for each in step]
        if isinstance(step, Mapping):
            return {key: self._part(KEY_ROLES.get(key), value) for key, value in step.items()}
        return self.agent(step)

    def _part(self, role: Role | None, value: Any) -> Any:
        if role == "cases" and isinstance(value, Mapping):
            return {case: self.step(each) for case, each in value.items()}
        if role in (*CHILD_ROLES, "agent", "peers"):
            return self.step(value)
        if role == "join" and isinstance(value, Join | Mapping):
            return {name: self.agent(each) for name, each in _keys(value).items()}
        return value


def _keys(given: Any) -> Any:
    if not isinstance(given, Agent | Budget | Join | Model):
        return given
    return {f.name: value for f in fields(given) if (value := getattr(given, f.name)) is not None}


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Sequence) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


def _unbound(function: Any) -> Any:
    return _unbound(function.func) if isinstance(function, partial) else function


def _name_of(function: Callable[..., Any]) -> str:
    return getattr(_unbound(function), "__name__", type(function).__name__)


def _bad(message: str) -> CallboardError:
    return CallboardError("bad_team", message)
