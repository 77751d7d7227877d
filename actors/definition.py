"""A team as it was declared, and the answers that follow from the declaration."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from callboard.actors.secrets import Secrets, team_secrets
from callboard.actors.tools.base import Shape
from callboard.actors.tools.imports import resolve
from callboard.actors.tools.shapes import REPORT, JsonShape, ReportOutput
from callboard.actors.tools.toolbox import BUILTINS
from callboard.actors.tools.type_shape import TypeShape
from callboard.contracts.errors import CallboardError
from callboard.contracts.plan import ToolEffect, ToolRule
from callboard.contracts.team import ApprovalSpec, Function, Schema, TeamSpec, ToolSpec
from callboard.contracts.values import suggestion

DEFAULT_MODEL = "default"
TOOL_MARK = "__callboard_tool__"
"""The attribute in which `@tool` leaves a ToolSpec on a function."""


@dataclass(frozen=True)
class Definition:
    spec: TeamSpec = field(repr=False)
    base: Path
    """The folder that the team's paths are relative to."""
    env: Mapping[str, str] = field(repr=False)
    """The process's environment, over the `.env` beside the team file."""
    file: Path | None = None
    """None for a team written in Python."""
    lines: Mapping[tuple[object, ...], int] = field(default_factory=dict, repr=False)
    """The line of each value in the file, by the keys that lead to it."""
    expanded: frozenset[str] = field(default=frozenset(), repr=False)
    """The values of the variables that the file puts into a URL, `headers` or `env`."""
    _shapes: dict[object, tuple[Schema, Shape]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _tools: dict[str, ToolSpec] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def home(self) -> Path:
        """Where the keys and the default stores are."""
        home = self.env.get("CALLBOARD_HOME")
        return Path(home).absolute() if home else self.base / ".callboard"

    @cached_property
    def secrets(self) -> Secrets:
        return team_secrets(self.spec, self.env, self.expanded)

    def muted(self) -> "Definition":
        """The same team for a trial run: it sends no trace, metric or webhook."""
        env = {name: value for name, value in self.env.items() if not name.startswith("OTEL_")}
        return replace(self, spec=self.spec.model_copy(update={"webhook": None}), env=env)

    def function(self, ref: Function) -> Callable[..., Any]:
        """What `file.py:name` or `module:name` refers to. A function stands for itself."""
        found = resolve(ref, self.base) if isinstance(ref, str) else ref
        if not callable(found):
            raise CallboardError(
                "bad_reference", f"'{ref}' is of type {type(found).__name__}. Name a function."
            )
        return found

    def shape(self, schema: Schema) -> Shape:
        key = schema if isinstance(schema, str) else id(schema)
        if key not in self._shapes:
            # The schema is kept too, so that no other object can be given its id.
            self._shapes[key] = schema, self._new_shape(schema)
        return self._shapes[key][1]

    def _new_shape(self, schema: Schema) -> Shape:
        if schema == REPORT:
            return TypeShape(ReportOutput)
        found = resolve(schema, self.base) if isinstance(schema, str) else schema
        return JsonShape(found) if isinstance(found, dict) else TypeShape(found)

    def tool_spec(self, tool_name: str) -> ToolSpec:
        """The team's settings over those of `@tool`, with `builtin` filled in for a built-in."""
        if tool_name not in self._tools:
            self._tools[tool_name] = self._merged_spec(tool_name)
        return self._tools[tool_name]

    def _merged_spec(self, tool_name: str) -> ToolSpec:
        if tool_name not in self.spec.tools and tool_name not in BUILTINS:
            hint = suggestion(tool_name, {*self.spec.tools, *BUILTINS})
            raise CallboardError("unknown_tool", f"There is no tool '{tool_name}'. {hint}")
        declared = self.spec.tools.get(tool_name) or ToolSpec()
        if declared.python is None:
            if declared.builtin is None and declared.mcp is None and tool_name in BUILTINS:
                return declared.model_copy(update={"builtin": tool_name})
            return declared
        given = {k: v for k, v in declared if k in declared.model_fields_set and v is not None}
        return _mark_of(self.function(declared.python)).model_copy(update=given)

    def effect_of(self, tool_name: str) -> ToolEffect:
        spec = self.tool_spec(tool_name)
        builtin = BUILTINS.get(spec.builtin or "")
        return spec.effect or (builtin.effect if builtin else "once")

    def approval_of(self, tool_name: str) -> ApprovalSpec | None:
        return self.tool_spec(tool_name).approval

    def rule_of(self, tool_name: str) -> ToolRule:
        approval = self.approval_of(tool_name)
        return ToolRule(
            effect=self.effect_of(tool_name),
            approvers=tuple(approval.by) if approval else (),
            when=approval.when if approval else None,
            cache=self.tool_spec(tool_name).cache,
        )

    def helpers_of(self, agent_name: str) -> dict[str, tuple[str, ...]]:
        """Each agent that can end up working for this one, with the shortest way there.

        Those are its delegates, and their delegates and fallbacks in turn.
        """
        agents = self.spec.agents
        ways: dict[str, tuple[str, ...]] = {}
        frontier: list[tuple[str, ...]] = [(name,) for name in agents[agent_name].delegates]
        for way in frontier:
            if (name := way[-1]) in agents and name not in ways:
                ways[name] = way
                frontier += [(*way, n) for n in (*agents[name].delegates, *agents[name].fallback)]
        return ways

    def blame(self, error: CallboardError, *keys: str) -> CallboardError:
        """The error, starting with the file and line of the entry that caused it."""
        line = self.lines.get(keys)
        return CallboardError(error.code, f"{self.file}:{line}: {error}") if line else error

    def model_of(self, agent_name: str) -> str | None:
        """The agent's key in `models`, or None for a function agent."""
        agent = self.spec.agents[agent_name]
        return None if agent.python is not None else agent.model or DEFAULT_MODEL


def _mark_of(function: Callable[..., Any]) -> ToolSpec:
    mark = getattr(function, TOOL_MARK, None)
    if isinstance(mark, ToolSpec):
        return mark
    # Binding an argument must not strip a function of its need for approval.
    return _mark_of(function.func) if isinstance(function, partial) else ToolSpec()
