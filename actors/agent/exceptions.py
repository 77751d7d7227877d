"""What an exception from a user's function says about the world."""

from collections.abc import Iterator
from pathlib import Path
from traceback import extract_tb

from callboard.actors.agent.effects import Raised
from callboard.contracts.errors import Failure, describe

_BAD_INPUT = (
    ValueError,
    LookupError,
    TypeError,
    ArithmeticError,
    AttributeError,
    AssertionError,
    FileNotFoundError,
)
"""Trying again would not cure these, and they say nothing about other tasks."""
_NO_ANSWER = (
    "Timeout",
    "ConnectionReset",
    "ConnectionAborted",
    "BrokenPipe",
    "Disconnected",
    "RemoteProtocol",
    "IncompleteRead",
    "ReadError",
)
"""Matched in class names, since HTTP libraries have their own and share no base class."""
_MAX_CAUSES = 10
_MAX_GROUPS = 5
"""A member can have its own group as its context, so the search needs an end."""


def raised_by(error: BaseException, code: str) -> Raised:
    message = describe(error)
    if code == "tool_error" and _got_no_answer(error):
        # The request may have arrived. For a `once` tool, that is an unknown outcome.
        return Raised(Failure("timeout", message), outage=True)
    if code == "agent_error" and (frames := extract_tb(error.__traceback__)):
        message += f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})"
    return Raised(Failure(code, message), outage=not isinstance(error, _BAD_INPUT))


def _got_no_answer(error: BaseException) -> bool:
    names = [kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__]
    return any(word in name for name in names for word in _NO_ANSWER)


def _causes(error: BaseException | None, depth: int = _MAX_GROUPS) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES if depth else 0):
        if error is None:
            return
        yield error
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _causes(member, depth - 1)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
