"""`context.step`: runs a function inside the agent, and turns its result to JSON and back."""

import inspect
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial, reduce
from threading import Event
from typing import Any

from callboard.actors.agent.effects import StepResult
from callboard.actors.threads import in_thread
from callboard.actors.tools.callee import Callee
from callboard.actors.tools.draining import LazyResult
from callboard.actors.tools.type_shape import TypeShape, marks_of
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.assignment import CallEnded
from callboard.contracts.files import Files

_JSON_TYPES = (dict, list, str, int, float, bool, type(None))
_in_step = ContextVar("in_step", default=False)
stand_in = ContextVar[Callable[[Any, Files], Awaitable[StepResult]] | None](
    "stand_in", default=None
)
"""A replay sets this, to answer each step from its record."""
_shapes: Callable[[Any], TypeShape] = lru_cache(maxsize=256)(TypeShape)


def refuse_inside_a_step() -> None:
    if _in_step.get():
        message = "A step's function cannot make a request, since a replay skips it."
        raise CallboardError("not_an_agent", f"{message} Make it in the agent's own function.")


async def run(function: Callable[[], Any], files: Files) -> StepResult:
    """Call this in a task of its own."""
    if answer := stand_in.get():
        return await answer(function, files)
    _in_step.set(True)
    value = function() if inspect.iscoroutinefunction(function) else await in_thread(function)
    while inspect.isawaitable(value):
        value = await value
    kind = type(value := await LazyResult(value).whole(Event()))
    name = "" if kind in _JSON_TYPES else f"{kind.__module__}:{kind.__qualname__}"
    output = (own := Files()).take_from(value, "The result of a step")
    files.blobs |= own.blobs
    return StepResult(output, python_type=name, marks=own.marks | marks_of(value))


async def restored(function: Callable[[], Any], answer: CallEnded, output: Json) -> Any:
    """Return the output as the function's return type, or else its own, or else as JSON."""
    if not (answer.python_type or (isinstance(output, list | dict) and output)):
        return output
    for find in (partial(_declared_type, function), partial(_named_type, answer.python_type)):
        with suppress(CallboardError, LookupError, AttributeError, TypeError, ValueError):
            if (kind := find()) is not Any:
                rebuild = partial((shape := _shapes(kind)).rebuild, output, answer.validated)
                return await in_thread(rebuild) if shape.runs_users_code else rebuild()
    return output


def _declared_type(call: Any) -> Any:
    return Callee(call.func).returns()


def _named_type(name: str) -> Any:
    module, _, path = name.partition(":")
    return reduce(getattr, path.split("."), sys.modules[module])
