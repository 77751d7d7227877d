"""A tool's settings that its kind leaves unused. Settings of another kind are errors instead."""

from collections.abc import Iterator

from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition


def ignored(definition: Definition) -> Iterator[Finding]:
    for name in definition.spec.tools:
        kind = definition.kind_of(name)
        for keys, cause in kind.ignored(definition.tool_spec(name)) if kind else ():
            yield Finding(("tools", name, *keys), cause)
