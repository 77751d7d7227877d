"""The two ways in which a call fails, and a parser for servers' errors in any JSON shape."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Literal, TypeAlias

from callboard.contracts.base import Json
from callboard.contracts.models import ModelReply
from callboard.contracts.values import json_in

_LONGEST_TEXT = 8000
_DEEPEST = 8
_MESSAGE_KEYS = {"", "error", "message", "msg", "detail", "raw", "title"}
_LABEL_KEYS = {"code", "type", "status", "reason", "quotaId"}
# These keys echo the request or the model's output, which must not be read as the error's text.
_ECHO_KEYS = {"input", "failed_generation", "flagged_input", "choices", "body"}
_OVERLOADED = {"overloaded_error", "server_is_overloaded"}
_SECONDS = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}
_SPAN = re.compile(r"(\d{1,12}(?:\.\d+)?) ?(ms|milli|s|m|h)")
_WAIT_IN_WORDS = re.compile(r"(?:try again|retry) (?:in|after) ((?:[\d.]+ ?[a-z]+ ?)+)", re.I)


@dataclass(frozen=True)
class ErrorResponse:
    """An error that the server reported."""

    status: int
    """The HTTP status; or, for an error inside a 200, the status that the error gives itself."""
    text: str
    labels: str = ""
    """Every code and type in the error, in lower case."""
    param: str = ""
    categories: tuple[str, ...] = ()
    """What a content filter found."""
    retry_after_seconds: float | None = None
    maybe_billed: bool = False
    billed: ModelReply | None = None
    """The usage that came with it, if any."""


@dataclass(frozen=True)
class TransportFailure:
    """A call that ended with neither a readable reply nor an error from the server."""

    reason: Literal["unsendable", "unreachable", "timeout", "broken", "garbled", "not_an_api"]
    detail: str = ""


CallFailure: TypeAlias = ErrorResponse | TransportFailure


def read_error(status: int, body: Json, headers: Mapping[str, str], now: float) -> ErrorResponse:
    """`body` is raw or decoded, `headers` has lower-case names, and `now` is Unix time."""
    if isinstance(body, bytes):
        body = json_in(body.decode(errors="replace"))
    leaves = list(_leaves(body, "", "", 0))

    def values_of(keys: set[str]) -> list[str]:
        return [str(value) for _, key, value in leaves if key in keys and value is not None]

    text = " ".join(values_of(_MESSAGE_KEYS | {"loc"}))[:_LONGEST_TEXT]
    if 300 <= status < 400:
        text = f"moved to {headers.get('location', 'another address').partition('?')[0]}"
    labels = values_of(_LABEL_KEYS)
    inside_200 = status < 300
    if inside_200:
        usual = 529 if _OVERLOADED.intersection(labels) else 502
        status = next((int(label) for label in labels if re.fullmatch(r"[45]\d\d", label)), usual)
    return ErrorResponse(
        status,
        text,
        " ".join(labels).lower(),
        param=next(iter(values_of({"param"})), ""),
        categories=tuple(owner for owner, *leaf in leaves if leaf == ["filtered", True]),
        retry_after_seconds=_retry_after(
            headers, values_of({"retryDelay", "retry_after"}), text, now
        ),
        maybe_billed=inside_200 and status >= 500,
    )


def _leaves(value: Json, owner: str, key: str, depth: int) -> Iterator[tuple[str, str, Json]]:
    """Each plain value, with its key and the key of the object that holds it."""
    if depth > _DEEPEST or key in _ECHO_KEYS:
        return
    if key == "raw" and isinstance(value, str):
        value = json_in(value)  # A gateway passes on its upstream's error as text.
    if key == "loc" and isinstance(value, list):
        yield owner, key, repr(".".join(map(str, value)))
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, key, name, depth + 1)
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner, owner, key, depth + 1)
    else:
        yield owner, key, value


def _retry_after(
    headers: Mapping[str, str], fields: list[str], text: str, now: float
) -> float | None:
    """The longest wait that the server asks for in any form."""
    header = headers.get("retry-after", "")
    spans = [header, f"{headers.get('retry-after-ms', '')}ms", *fields]
    spans += _WAIT_IN_WORDS.findall(text)
    waits = [wait for span in spans if (wait := _seconds(span)) is not None]
    if (date := parsedate_tz(header)) and 1970 < date[0] < 9999:
        waits.append(max(0.0, mktime_tz(date) - now))
    return max(waits, default=None)


def _seconds(span: str) -> float | None:
    """Parse `2`, `250ms`, `1m30.5s` or `20 seconds`."""
    span = span.strip().lower()
    if re.fullmatch(r"\d{1,12}(\.\d+)?", span):
        return float(span)
    if not _SPAN.match(span):
        return None
    parts = _SPAN.findall(span)
    return sum(float(count) * _SECONDS[unit.replace("milli", "ms")] for count, unit in parts)
