"""A schema's `pattern`, which is a regular expression of JavaScript (ECMA-262), not of Python.

Syntax that only Python, Go or Rust has, such as `(?P<name>`, `\\z` or `[[:alpha:]]`, is an error
or nonsense in JavaScript, so it keeps its own meaning.
"""

import re
from functools import lru_cache

import regex

_ESCAPE = (
    r"\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|\\u\{\w+\}|\\[pPN]\{[^}]*\}|\\k<\w+>|\\c[A-Za-z]|\\."
)
_CLASS = r"\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*+\]"
_TOKEN = re.compile(rf"{_ESCAPE}|\[\^\](?!\])|{_CLASS}|\{{\d*,?\d*\}}|[.${{]", re.DOTALL)
_FLAGS = re.compile(r"\(\?([a-zA-Z]+)[):]")
# Each starts with a property and ends with a range, so that a hyphen beside it makes no range.
_IN_A_CLASS = {
    r"\d": r"\p{posix_digit}",
    r"\D": r"\P{posix_digit}",
    r"\w": r"\p{posix_digit}_A-Za-z",
    r"\W": r"\P{ASCII}\x00-/:-@\[-\^`\{-\x7f",
}
_OUTSIDE = {
    **{escape: f"[{members}]" for escape, members in _IN_A_CLASS.items()},
    r"\b": r"(?a:\b)",
    r"\B": r"(?a:\B)",
    r"\z": r"\Z",
    "[^]": r"[\s\S]",
    "{": r"\{",
}


@lru_cache(1024)
def compiled(pattern: str) -> "regex.Pattern[str]":
    """Raises ValueError. Unlike one from `re`, the result can search with a time limit."""
    flags = "".join(_FLAGS.findall(pattern))
    outside = _OUTSIDE | ({} if "m" in flags else {"$": r"\Z"})
    outside |= {} if "s" in flags else {".": r"[^\n\r\u2028\u2029]"}

    def translated(token: str) -> str:
        if token in outside:
            return outside[token]
        if token.startswith("["):
            return re.sub(
                _ESCAPE, lambda found: _IN_A_CLASS.get(found[0]) or _escape(found[0]), token
            )
        return _escape(token)

    try:
        return regex.compile(_TOKEN.sub(lambda found: translated(found[0]), pattern), regex.V0)
    except (regex.error, ValueError, OverflowError) as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None


def _escape(token: str) -> str:
    if token.startswith(r"\u{"):
        return rf"\U{int(token[3:-1], 16):08x}"
    if token.startswith(r"\u") and len(token) > 2:
        pair = bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
        return rf"\U{ord(pair):08x}"
    if token.startswith(r"\k<"):
        return f"(?P={token[3:-1]})"
    if token.startswith(r"\c") and len(token) > 2:
        return rf"\x{ord(token[2]) % 32:02x}"
    return token
