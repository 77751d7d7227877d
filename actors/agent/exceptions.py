"""What an exception from a user's function says about the world.

Only a ToolError proves that a call did nothing. A timeout or a broken connection means that it may
well have acted. Libraries share no base class for those, so they are known by words in the names
of their classes. No such list is complete, which is why any other exception proves nothing.
"""

import errno
from collections.abc import Iterator
from pathlib import Path
from traceback import extract_tb

from callboard.actors.agent.effects import Raised
from callboard.contracts.errors import CallboardError, Failure, ToolError, describe

_ABOUT_ONE_FILE = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_OUTAGE = ("Connect", "Network", "Transport", "Unavailable", "Operational", "RateLimit")
_LOST_BEHIND_A_GATEWAY = (502, 504)
_NO_ANSWER = (
    *("Timeout", "ConnectionReset", "ConnectionAborted", "BrokenPipe", "Disconnected"),
    *("RemoteProtocol", "IncompleteRead", "ReadError"),
)
_BROKEN = (
    *("ConnectionError", "ConnectionLost", "ConnectionClosed", "ConnectionFailure", "SSL"),
    *("NetworkError", "TransportError", "ProtocolError", "WriteError", "BadStatusLine"),
    *("OperationalError", "InterfaceError", "PayloadError", "ChunkedEncoding"),
    *("StreamReset", "StreamClosed", "EndOfStream", "BrokenResource", "ClosedResource"),
)
_BROKEN_ERRNOS = (errno.ENETDOWN, errno.ENETRESET, errno.ENOTCONN, errno.ETIMEDOUT)
_NEVER_CONNECTED = (
    *("ConnectionRefused", "ConnectError", "ConnectorError", "NewConnectionError"),
    *("gaierror", "CertVerification", "UnsupportedProtocol"),
)
_MAX_CAUSES = 10
_MAX_GROUPS = 5
"""Bounds the search, since a member of a group can have that group as its context."""


def raised_by(error: BaseException, code: str) -> Raised:
    message = describe(error)
    if isinstance(error, CallboardError):
        return Raised(Failure(error.code, message), did_nothing=isinstance(error, ToolError))
    if code == "tool_error" and _got_no_answer(error):
        return Raised(Failure("timeout", message), outage=True, unreachable=True)
    if code == "agent_error" and (frames := extract_tb(error.__traceback__)):
        message += f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})"
    broke = _connection_broke(error)
    outage, unreachable = broke or _is_outage(error), broke or _is_unreachable(error)
    return Raised(Failure(code, message), outage, unknown=broke, unreachable=unreachable)


def _got_no_answer(error: BaseException) -> bool:
    return any(
        _is_named(cause, _NO_ANSWER) or _http_status(cause) in _LOST_BEHIND_A_GATEWAY
        for cause in _causes(error)
    )


def _connection_broke(error: BaseException) -> bool:
    causes = list(_causes(error))
    # SQLite has no connection to break, and raises OperationalError for a missing table.
    if any(_is_named(c, _NEVER_CONNECTED) or type(c).__module__ == "sqlite3" for c in causes):
        return False
    return any(
        _is_named(cause, _BROKEN) or (isinstance(cause, OSError) and cause.errno in _BROKEN_ERRNOS)
        for cause in causes
    )


def _is_outage(error: BaseException) -> bool:
    """Whether a dependency is down. Other errors are not retried and count for no breaker."""
    if status := _http_status(error):
        return status >= 500 or status == 429
    return type(error) in (RuntimeError, Exception) or any(
        _is_named(cause, _OUTAGE + _NO_ANSWER)
        or (isinstance(cause, OSError) and not isinstance(cause, _ABOUT_ONE_FILE))
        for cause in _causes(error)
    )


def _is_unreachable(error: BaseException) -> bool:
    """Unlike a 500 or a RuntimeError, these are seldom caused by one input."""
    if status := _http_status(error):
        return status in (429, 502, 503, 504)
    return any(_is_named(cause, _OUTAGE + _NO_ANSWER) for cause in _causes(error))


def _is_named(error: BaseException, words: tuple[str, ...]) -> bool:
    return any(word in kind.__name__ for kind in type(error).__mro__ for word in words)


def _http_status(error: BaseException) -> int | None:
    """Read the status from where httpx, requests, openai, aiohttp and urllib keep it."""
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
