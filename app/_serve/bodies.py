"""Parses a request's body, and describes a route's bodies for the OpenAPI document."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from fastapi import Request

from callboard.contracts.base import Frozen
from callboard.contracts.errors import CallboardError
from callboard.contracts.large import check_parsed_size
from callboard.contracts.values import MAX_VALUE_DEPTH, well_formed_json

T = TypeVar("T")
_REFERENCE = "#/components/schemas/{name}"
SCHEMAS: dict[str, Any] = {}
"""Every type that `described` has referred to."""


class Problem(Frozen, frozen=True):
    code: str
    message: str


class Refusal(Frozen, frozen=True):
    error: Problem


async def body_of(request: Request, kind: type[T]) -> T:
    """Parse the body as JSON, whatever its Content-Type. Call this after authentication."""
    check_parsed_size(body := await request.body(), "The body")
    try:
        body.decode()  # msgspec does not check the fields that it skips.
        return msgspec.json.decode(
            well_formed_json(body.removeprefix(BOM_UTF8)) or b"{}", type=kind
        )
    except msgspec.ValidationError as error:
        raise CallboardError(
            "bad_request", f"{str(error)[:300]}. /openapi.json describes the body."
        ) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise CallboardError("not_json", f"The body must be JSON, in UTF-8: {error}.") from None
    except RecursionError:
        raise CallboardError(
            "too_deep", f"The body is nested more than {MAX_VALUE_DEPTH} levels deep. Flatten it."
        ) from None


def described(
    answers: Mapping[int, tuple[str, object]],
    body: object = None,
    *,
    header: str | None = None,
    required: bool = True,
) -> dict[str, Any]:
    """Return a route's OpenAPI arguments.

    A response type of None means server-sent events, and a tuple lists the media types of bytes.
    """
    headers = {"headers": {header: {"schema": {"type": "string"}}}} if header else {}
    responses: dict[int | str, object] = {
        status: {"description": meaning, **headers, **_content(kind)}
        for status, (meaning, kind) in answers.items()
    }
    responses["default"] = {"description": "An error", **_content(Refusal)}
    extra = {"requestBody": {"required": required, **_content(body)}}
    return {"responses": responses, "openapi_extra": extra if body else None}


def _content(kind: object) -> dict[str, object]:
    if kind is None:
        return {"content": {"text/event-stream": {"schema": {"type": "string"}}}}
    if isinstance(kind, tuple):
        binary = {"schema": {"type": "string", "format": "binary"}}
        return {"content": dict.fromkeys(kind, binary)}
    (schema,), components = msgspec.json.schema_components([kind], ref_template=_REFERENCE)
    SCHEMAS.update(components)
    return {"content": {"application/json": {"schema": schema}}}
