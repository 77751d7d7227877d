"""What an exception from a user's function says about the world."""

from collections.abc import Iterator
from pathlib import Path
from traceback import extract_tb

from callboard.actors.agent.effects import Raised
from callboard.contracts.errors import Failure, describe

_ABOUT_ONE_FILE = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_OUTAGE = ("Connect", "Network", "Transport", "Unavailable", "Operational", "RateLimit")
_LOST_BEHIND_A_GATEWAY = (502, 504)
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
    return Raised(Failure(code, message), outage=_is_outage(error))


def _got_no_answer(error: BaseException) -> bool:
    return any(
        _is_named(cause, _NO_ANSWER) or _http_status(cause) in _LOST_BEHIND_A_GATEWAY
        for cause in _causes(error)
    )


def _is_outage(error: BaseException) -> bool:
    """Anything else is put down to this one input: not retried, and no concern of other tasks."""
    if status := _http_status(error):
        return status >= 500 or status == 429
    return type(error) in (RuntimeError, Exception) or any(
        _is_named(cause, _OUTAGE + _NO_ANSWER)
        or (isinstance(cause, OSError) and not isinstance(cause, _ABOUT_ONE_FILE))
        for cause in _causes(error)
    )


def _is_named(error: BaseException, words: tuple[str, ...]) -> bool:
    return any(word in kind.__name__ for kind in type(error).__mro__ for word in words)


def _http_status(error: BaseException) -> int | None:
    """Where httpx, requests and openai keep it; then aiohttp and urllib."""
    own = vars(error)
    status = getattr(own.get("response"), "status_code", None) or own.get("status", own.get("code"))
    return status if isinstance(status, int) and 400 <= status < 600 else None


def _causes(error: BaseException | None, depth: int = _MAX_GROUPS) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSES if depth else 0):
        if error is None:
            return
        yield error
        for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
            yield from _causes(member, depth - 1)
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
