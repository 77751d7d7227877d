"""Names that scripts and dashboards rely on: variables, events, metrics and error codes."""

import ast
import re
from collections.abc import Iterator

from callboard._tasks import event, events
from callboard.observability import metrics
from support.error_codes import error_codes, source_trees
from support.surface.items import Item


def names() -> Iterator[Item]:
    yield from (Item(f"env {name}") for name in _variables())
    yield from _event_types()
    yield from _metrics()
    yield from (Item(f"error {code}") for code in error_codes())


def _variables() -> set[str]:
    """Any text in the source that is wholly the name of one."""
    return {
        node.value
        for tree in source_trees().values()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant)
        and isinstance(node.value, str)
        and re.fullmatch(r"(CALLBOARD|OTEL|OPENAI)(_[A-Z0-9]+)+|[A-Z]+_API_KEY", node.value)
    }


def _event_types() -> Iterator[Item]:
    for name, fields in [*events._PUBLIC_EVENTS.values(), *event.UNNUMBERED_EVENTS.items()]:
        yield Item(f"event {name}")
        yield from (Item(f"event {name} data.{field}") for field in fields)


def _metrics() -> Iterator[Item]:
    for metric in vars(metrics).values():
        if isinstance(metric, metrics.Metric):
            yield Item(f"metric {metric.name}", (metric.kind,))
            yield from (Item(f"metric {metric.name}{{{label}}}") for label in metric.labels)
