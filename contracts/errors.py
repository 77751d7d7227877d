"""Errors that are raised, and failures that are stored."""

import re
from contextlib import suppress

from callboard.contracts.base import Frozen


class CallboardError(Exception):
    """An error that a person can fix. The message gives the cause and the remedy."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class ToolError(CallboardError):
    """A tool or delegate could not do what was asked, and asking again will not help.

    Raise it in a tool to tell the model why. `Context.ask` and `Context.call` raise it too.
    """

    def __init__(self, message: str, *, code: str = "tool_error") -> None:
        super().__init__(code, message)


class WaitTimeoutError(ToolError, TimeoutError):
    """The signal that `Context.wait` waited for did not come in time."""


class Failure(Frozen, frozen=True, omit_defaults=False):
    """Why something failed, or how a result is degraded."""

    code: str
    message: str
    step: str | None = None


def missing_extra(extra: str, needed_for: str) -> CallboardError:
    return CallboardError(
        "missing_extra",
        f"{needed_for} needs the '{extra}' extra. "
        f'With the path of your clone, run: pip install "/path/to/callboard[{extra}]"',
    )


def describe(error: BaseException) -> str:
    """Return an exception as a short line that can be stored."""
    text = type(error).__name__
    with suppress(Exception):  # A user's __str__ may itself raise.
        text = str(error) if isinstance(error, CallboardError) else f"{text}: {error}"
    return shortened(text, 2000).encode(errors="replace").decode()


def shortened(text: str, limit: int) -> str:
    """Cut the text between words, since half of a secret could no longer be found and masked."""
    if len(text) <= limit:
        return text
    word = re.match(r"[\w.~+/=%-]*", text[limit - 1 :: -1][: limit // 2])
    return text[: limit - (word.end() if word else 0)]
