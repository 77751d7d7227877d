"""Expressions and templates in flows. The same names always give the same result.

Only the team's own text is evaluated, never a value. Every failure is a `bad_expression`.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import suggestion

if TYPE_CHECKING:
    from callboard.actors.expression_sandbox import Program


def evaluate(expression: str, names: Mapping[str, Json]) -> Json:
    """The value of an expression, which may be written inside `{{ }}`."""
    return _run(expression, names, is_expression=True)


def render(template: Json, names: Mapping[str, Json]) -> Json:
    """The template with every text in it filled in. A text that is one `{{ }}` keeps its type."""
    if isinstance(template, dict):
        return {key: render(part, names) for key, part in template.items()}
    if isinstance(template, list | tuple):
        return [render(part, names) for part in template]
    return _run(template, names, is_expression=False) if has_code(template) else template


def free_names(expression: str) -> frozenset[str]:
    return _compiled(expression, True).names


def template_names(template: Json) -> frozenset[str]:
    if isinstance(template, dict | list | tuple):
        parts = template.values() if isinstance(template, dict) else template
        return frozenset(name for part in parts for name in template_names(part))
    return _compiled(template, False).names if has_code(template) else frozenset()


def has_code(template: Json) -> bool:
    return isinstance(template, str) and ("{{" in template or "{%" in template)


@lru_cache(maxsize=4096)
def _compiled(source: str, is_expression: bool) -> "Program":
    from callboard.actors.expression_sandbox import compile_expression, compile_template

    with _blaming(source):
        return compile_expression(source) if is_expression else compile_template(source)


def _run(source: str, names: Mapping[str, Json], *, is_expression: bool) -> Json:
    program = _compiled(source, is_expression)
    values = {}
    for name in sorted(program.names):
        try:
            values[name] = names[name]
        except KeyError:
            raise _bad(source, f"there is no name '{name}'. {suggestion(name, names)}") from None
    with _blaming(source):
        return program.run(values)


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = getattr(error, "message", None) or str(error) or type(error).__name__
        if "NoneType" in cause:
            cause += ". A step that has not run is null: give it a value, as in (a.b or 0)"
        raise _bad(source, cause) from None


def _bad(source: str, cause: str) -> CallboardError:
    shown = " ".join(source.split())
    shown = shown if len(shown) <= 80 else shown[:77] + "..."
    return CallboardError("bad_expression", f"In `{shown}`: {cause[:600]}")
