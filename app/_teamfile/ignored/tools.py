"""A tool's settings that its kind leaves unused. Settings of another kind are errors instead."""

from collections.abc import Iterator

from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.actors.tools.wrappers import marked_neighbours, marked_within, name_of, settings_of


def ignored(definition: Definition) -> Iterator[Finding]:
    for name in definition.spec.tools:
        kind, spec = definition.kind_of(name), definition.tool_spec(name)
        is_outside = spec.mcp is not None or spec.builtin in ("http_get", "web_search", "recall")
        if is_outside and "untrusted" in spec.model_fields_set and not spec.untrusted:
            cause = (
                f"`untrusted: false` has no effect: what '{name}' returns is always outside text."
            )
            yield Finding(("tools", name, "untrusted"), f"{cause} Remove it.")
        for keys, cause in kind.ignored(spec) if kind else ():
            yield Finding(("tools", name, *keys), cause)
        for cause in _lost_marks(definition, name):
            yield Finding(("tools", name, "python"), cause)


def _lost_marks(definition: Definition, name: str) -> Iterator[str]:
    """What `@tool` has set on a function that this tool uses, and that does not apply to it."""
    spec = definition.tool_spec(name)
    if spec.python is None:
        return
    function = definition.function(spec.python)
    for inner in () if spec.approval else marked_neighbours(function):
        if settings_of(inner).approval:
            yield (
                f"'{name}' calls {name_of(inner)} directly, so no approval is asked. Give "
                f"'{name}' an `approval`, or have both call a function that has no @tool."
            )
    held = (settings_of(inner).effect for inner in marked_within(function))
    if spec.effect is None and (effect := next(filter(None, held), "once")) != "once":
        yield (
            f"'{name}' wraps a function whose `effect` is `{effect}`, but may do more, so it "
            "counts as `once`. Give it an `effect`, or use functools.wraps."
        )
