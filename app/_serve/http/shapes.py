"""Request and response bodies. The same structs drive parsing and the OpenAPI document."""

from codecs import BOM_UTF8
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

import msgspec
from fastapi import Request
from msgspec import UNSET, UnsetType

from callboard._tasks.submissions import Limits, Submission
from callboard.contracts.base import Frozen, Json
from callboard.contracts.conversation import IfBusy
from callboard.contracts.errors import CallboardError
from callboard.contracts.large import check_parsed_size
from callboard.contracts.messages import Priority
from callboard.contracts.status import Result, Status
from callboard.contracts.values import MAX_VALUE_DEPTH, well_formed_json

T = TypeVar("T")
_REFERENCE = "#/components/schemas/{name}"
SCHEMAS: dict[str, Any] = {}
"""Every type that `described` has referred to."""


class Share(Frozen, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Whose task this is, how soon it runs and what it may spend."""

    tenant: str | None = None
    priority: Priority | None = None
    budget: Limits | None = None

    def applied_to(self, submission: Submission) -> Submission:
        return submission._replace(tenant=self.tenant, priority=self.priority, budget=self.budget)


class NewTask(Share, frozen=True):
    """A known `id` carries on with that task, and never starts it twice.

    `history` is earlier exchanges, each `[input, output]`. There and in `input`, a file is
    `{"$file": {"name", "media_type", "data"}}`, with base64 data.
    """

    input: Json
    flow: str | None = None
    id: str | None = None
    session: str | None = None
    metadata: dict[str, Json] | None = None
    deadline: float | str | None = None
    history: list[tuple[Json, Json]] | None = None
    if_busy: IfBusy | None = None


class Decision(Frozen, frozen=True, forbid_unknown_fields=True):
    """`value` is the edit or the answer. Null is a value: leave it out to give none."""

    decision: Literal["approve", "reject", "retry"]
    value: Json | UnsetType = UNSET
    reason: str | None = None


class Cancellation(Frozen, frozen=True, forbid_unknown_fields=True):
    reason: str | None = None


class ListedTask(Result, frozen=True, kw_only=True, omit_defaults=False):
    flow: str
    submitter: str
    session: str | None
    tenant: str | None
    opened_at: float
    updated_at: float

    @classmethod
    def of(cls, status: Status) -> "ListedTask":
        return cls(
            **msgspec.structs.asdict(status.result),
            flow=status.flow,
            submitter=status.submitter,
            session=status.session,
            tenant=status.tenant,
            opened_at=status.opened_at,
            updated_at=status.updated_at,
        )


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
    answers: Mapping[int, tuple[str, object]], body: object = None, *, header: str | None = None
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
    extra = {"requestBody": {"required": body is not Cancellation, **_content(body)}}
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
