"""The parts of reading a reply that are the same in every protocol.

Any field of a reply may be absent, null or of an unusual type.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from callboard.actors.models.failures import ErrorResponse
from callboard.actors.models.output import without_reasoning
from callboard.contracts.base import Json
from callboard.contracts.models import Citation, ModelReply, ToolCall
from callboard.contracts.values import well_formed_json

MAX_CITATIONS = 100
_BYTES_PER_TOKEN = 3  # English has more, so the token estimate errs on the high side.


class Counts(NamedTuple):
    """A call's usage as the server reported it. Zero is unknown."""

    input: int
    output: int
    cached: int
    reasoning: int
    other: dict[str, int]


def openai_counts(usage: dict[str, Json]) -> Counts:
    """Read usage under the names of either of OpenAI's protocols."""
    read = as_count(usage.get("prompt_tokens") or usage.get("input_tokens"))
    written = as_count(usage.get("completion_tokens") or usage.get("output_tokens"))
    inputs = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    outputs = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    reasoning = as_count(as_object(outputs).get("reasoning_tokens"))
    if reasoning > written:  # Some servers count reasoning separately.
        written += reasoning
    written = max(written, as_count(usage.get("total_tokens")) - read if read else 0)
    cached = inputs.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")
    cached = min(as_count(cached), read)
    stored = min(as_count(inputs.get("cache_write_tokens")), read - cached)
    return Counts(read, written, cached, reasoning, {"cache_write_tokens": stored})


def reply_of(
    content: str, counts: Counts, sizes: tuple[int, int], written: Json, **fields: Json
) -> ModelReply:
    """Make a reply. Unreported usage is estimated from `written` and from `sizes`, which are the
    request's bytes and output limit."""
    (request_bytes, limit), output = sizes, counts.output
    if not output:
        estimate = len(msgspec.json.encode(written)) // _BYTES_PER_TOKEN + 1
        output = limit if fields.get("cut_off") else min(limit, estimate)
    if (text := without_reasoning(content)) != content:
        fields["repairs"] = ("removed reasoning from the text", *fields.get("repairs", ()))
    return ModelReply(
        text,
        input_tokens=counts.input or math.ceil(request_bytes / _BYTES_PER_TOKEN),
        output_tokens=output,
        estimated=not (counts.input and counts.output),
        cached_tokens=counts.cached,
        reasoning_tokens=counts.reasoning,
        other_usage={name: count for name, count in counts.other.items() if count},
        **fields,
    )


def failed_reply(status: int, text: str, labels: str, counts: Counts) -> ErrorResponse:
    """A reply that cannot be used, such as a refusal, with its usage if that was reported."""
    billed = reply_of("", counts, (0, 0), None) if counts.input else None
    return ErrorResponse(status, text, labels, maybe_billed=True, billed=billed)


def tool_call(name: str, arguments: Json, cut_off: bool, extra: dict[str, Json]) -> ToolCall:
    if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
        # In a truncated reply, missing arguments must not pass for an empty object.
        arguments = "" if cut_off else {}
    return ToolCall(name, _arguments(arguments), extra)


def citations_in(annotations: Iterable[Json]) -> tuple[Citation, ...]:
    found: dict[str, str] = {}
    for each in map(as_object, annotations):
        source = as_object(each.get("url_citation")) or each
        if isinstance(url := source.get("url"), str) and len(found) < MAX_CITATIONS:
            found.setdefault(url, str(source.get("title") or ""))
    return tuple(Citation("", url, title) for url, title in found.items())


def objects_in(value: Json) -> list[dict[str, Json]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def as_object(value: Json) -> dict[str, Json]:
    return value if isinstance(value, dict) else {}


def as_count(value: Json) -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) < 10:
        return int(value)
    return int(value) if isinstance(value, int | float) and 0 < value < 1e9 else 0


def _arguments(written: Json) -> Json:
    value = written
    try:
        for _ in range(2):  # Some servers encode the arguments twice.
            if isinstance(value, str):
                value = msgspec.json.decode(well_formed_json(value.encode()))
    except (msgspec.DecodeError, RecursionError):
        return written
    if value is None or isinstance(value, dict):
        return value or {}
    return written if isinstance(written, str) else msgspec.json.encode(written).decode()
