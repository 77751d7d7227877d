"""Checks each entry of `tools`. The rules for a kind's own settings come from its ToolKind."""

from collections.abc import Iterator

from callboard._teamfile.flow_checks import check_expression, check_known
from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.actors.models.address import check_key_name
from callboard.actors.tools.base import Issues, ToolKind
from callboard.actors.tools.builtin import BUILTINS
from callboard.actors.tools.mcp_settings import MCP
from callboard.actors.tools.python import bind_function, bind_undo
from callboard.contracts.errors import CallboardError
from callboard.contracts.plan import HUMAN
from callboard.contracts.team import ToolSpec
from callboard.contracts.values import suggestion

APPROVAL_NAMES = frozenset({"arguments", "tool", "agent", "task_id", "metadata", "untrusted"})


def check_tool(definition: Definition, name: str) -> Iterator[Finding]:
    where = ("tools", name)
    try:
        tool = definition.tool_spec(name)
        if tool.python is not None:
            bind_function(name, definition.function(tool.python))
    except CallboardError as error:
        yield Finding((*where, "python"), error.message)
        return
    kinds = [key for key in ("python", "builtin", "mcp") if getattr(tool, key) is not None]
    if len(kinds) > 1:
        cause = f"The tool '{name}' has both `{kinds[0]}` and `{kinds[1]}`. Keep one."
        yield Finding(where, cause)
    elif tool.builtin:
        yield from check_known((*where, "builtin"), "built-in tool", tool.builtin, BUILTINS)
    elif not kinds:
        cause = f"'{name}' is not built in, and has no `python`, `mcp` or `builtin`."
        yield Finding(where, f"{cause} {suggestion(name, BUILTINS)}")
    if tool.python is not None or tool.mcp is not None or tool.builtin in BUILTINS:
        for keys, cause in _check_settings(tool, definition.kind_of(name)):
            yield Finding((*where, *keys), cause)
        yield from _check_effect(definition, name, tool)
        for cause in _check_undo(definition, name, tool):
            yield Finding((*where, "undo"), cause)
    if tool.approval:
        for n, approver in enumerate(tool.approval.by):
            valid = [*definition.spec.agents, HUMAN]
            yield from check_known((*where, "approval", "by", n), "approver", approver, valid)
        yield from check_expression(
            (*where, "approval", "when"), tool.approval.when, APPROVAL_NAMES
        )


def _check_settings(tool: ToolSpec, kind: ToolKind | None) -> Issues:
    all_kinds = {**BUILTINS, "an `mcp` server": MCP}
    for key in sorted(tool.model_fields_set.difference(kind.keys if kind else ())):
        if takers := [name for name, each in all_kinds.items() if key in each.keys]:
            yield (key,), f"`{key}` is only for {', '.join(takers)}. Remove it."
    yield from check_key_name(tool.api_key_env)
    if kind:
        for key in kind.required:
            if not getattr(tool, key):
                yield (), f"{tool.builtin} needs `{key}`, which says what it may reach."
        yield from kind.check(tool)


def _check_undo(definition: Definition, name: str, tool: ToolSpec) -> Iterator[str]:
    if tool.undo is None:
        return
    if definition.effect_of(name) == "read":
        yield f"'{name}' has the effect `read`, so there is nothing to undo. Remove one of them."
    if tool.mcp is not None and len(tool.allow or ()) != 1:
        yield "An `undo` reverses one tool. Name that one in `allow`, and declare the rest apart."
    try:
        bind_undo(name, definition.function(tool.undo))
    except CallboardError as error:
        yield error.message


def _check_effect(definition: Definition, name: str, tool: ToolSpec) -> Iterator[Finding]:
    where, effect = ("tools", name), definition.effect_of(name)
    if effect == "once" and tool.retries:
        yield Finding(
            (*where, "retries"),
            f"'{name}' has the effect `once`, so it is never retried. Remove `retries`, or if it "
            "is safe to repeat, set `effect` to read or idempotent.",
        )
    for key in ("cache", "stale", "poll"):
        if getattr(tool, key) and effect != "read":
            yield Finding((*where, key), f"`{key}` needs `effect: read`, and this is `{effect}`.")
    if tool.poll and tool.cache:
        yield Finding((*where, "poll"), "With `cache`, a poll never sees a change. Remove one.")
    if effect == "once" and not tool.approval:
        yield Finding(
            where,
            f"'{name}' has the effect `once` and no approval, so a model can act alone. Add "
            "`approval: human`, or `effect: read` if it changes nothing.",
            "warning",
        )
