"""Resolves and checks the team's `deps` key, without calling it, and finds who needs deps."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

from callboard._teamfile.problems import Finding
from callboard.actors.definition import Definition
from callboard.actors.tools.callee import Callee
from callboard.actors.tools.imports import resolve
from callboard.actors.tools.wrappers import read_signature
from callboard.contracts.errors import CallboardError


def opener_of(definition: Definition) -> Callable[[], Any] | None:
    """Return a function that gives the deps, or their context manager or generator."""
    if (given := definition.spec.deps) is None:
        return None
    found: object = resolve(given, definition.base) if isinstance(given, str) else given
    if inspect.isgenerator(source := getattr(found, "gen", found)) or inspect.isasyncgen(source):
        cure = "Give the function itself, without calling it."
        raise CallboardError("bad_function", f"This `deps` could be opened only once. {cure}")
    if isinstance(found, AbstractAsyncContextManager | AbstractContextManager):
        return lambda: found
    if not callable(found):
        raise CallboardError(
            "bad_reference",
            f"The team's `deps` is of type {type(found).__name__}. Give a function or a context "
            "manager that makes it, or pass the value to `run` or `start`.",
        )
    try:
        read_signature(found).bind()
    except TypeError as error:
        message = f"`deps` is called with no arguments, so it is {error}. Give that a default."
        raise CallboardError("bad_function", message) from None
    except ValueError:
        pass  # Some built-in types, such as dict, have no signature.
    return found


def check_deps(definition: Definition) -> Iterator[Finding]:
    try:
        opener_of(definition)
    except CallboardError as error:
        yield Finding(("deps",), error.message)


def needing_deps(definition: Definition) -> dict[str, str]:
    """Return each agent that cannot work without deps, with the function that asks for them."""
    found = {}
    for name, agent in definition.spec.agents.items():
        instructions = None if isinstance(agent.instructions, str) else agent.instructions.python
        specs = map(definition.tool_spec, agent.tools)
        tools = (function for spec in specs for function in (spec.python, spec.undo))
        for function in (agent.python, instructions, *tools):
            if (
                function is not None
                and (callee := Callee(definition.function(function))).needs_deps
            ):
                found[name] = callee.name
    return found
