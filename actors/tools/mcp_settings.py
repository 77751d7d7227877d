"""What follows from an MCP entry alone: the names that it offers, and the secrets that it holds."""

import re
from collections.abc import Iterator
from itertools import pairwise
from urllib.parse import unquote

from callboard.contracts.base import Json
from callboard.contracts.team import ToolSpec

HIDDEN = "***"
SHORTEST_SECRET = 6
"""Anything shorter would be found by chance in ordinary text."""
_SECRET_NAME = re.compile(r"(?i)key|token|secret|pass|auth|credential|cookie|(\b|_)pat\b")
_URL_PASSWORD = re.compile(r"://[^:/]*:(.+)@")
_PARAMETER = re.compile(r"([\w-]+)=([^&\s]+)")


def offered_name(name: str) -> str:
    """Providers take fewer characters in a tool's name than MCP does."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"


class Secrets:
    """Keeps a server's credentials out of whatever it says back."""

    def __init__(self, spec: ToolSpec) -> None:
        found = {form for secret in _secrets_of(spec) for form in (secret, unquote(secret))}
        long = (secret for secret in found if len(secret) >= SHORTEST_SECRET)
        self._longest_first = sorted(long, key=len, reverse=True)

    def hide(self, value: Json) -> Json:
        if isinstance(value, dict):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.hide(each) for each in value]
        for secret in self._longest_first if isinstance(value, str) else ():
            value = value.replace(secret, HIDDEN)
        return value


def _secrets_of(spec: ToolSpec) -> Iterator[str]:
    """Not every value: hiding a time zone or a folder would garble the server's results."""
    words = [spec.mcp] if isinstance(spec.mcp, str) else spec.mcp or []
    named = [*(spec.env or {}).items(), *(spec.headers or {}).items()]
    for text in [*words, *(value for _, value in named)]:
        yield from _URL_PASSWORD.findall(text)
        named += _PARAMETER.findall(text)
    flags = pairwise(words)
    named += [(flag, value) for flag, value in flags if flag.startswith("-") and "=" not in flag]
    for name, value in named:
        if _SECRET_NAME.search(name):
            yield from (value, value.rpartition(" ")[2])  # With and without a word like Bearer.
