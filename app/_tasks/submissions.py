"""Validates a submission's options, and builds the router's request from them."""

import re
import secrets
import sys
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from typing import Annotated, Any, NamedTuple, get_args

import msgspec

from callboard.contracts.conversation import Exchange, IfBusy
from callboard.contracts.durations import seconds_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import Files, files_in
from callboard.contracts.messages import Priority, Submit
from callboard.contracts.tenants import MAX_TENANT_CHARACTERS, is_tenant_name, prefix_of
from callboard.contracts.usage import Amount
from callboard.contracts.values import MAX_ID_CHARACTERS, checked_name, plain

_TRACEPARENT = re.compile(
    r"[0-9a-f]{2}-((?!0{32})[0-9a-f]{32})-((?!0{16})[0-9a-f]{16})-[0-9a-f]{2}"
)


class Limits(msgspec.Struct, forbid_unknown_fields=True):
    """A task's own budget. It can only lower the team's."""

    tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    usd: Annotated[float, msgspec.Meta(gt=0)] | None = None


class Submission(NamedTuple):
    """The options of a new task, from any interface. `Client.submit` documents the fields."""

    input: Any
    id: str | None = None
    flow: str = "main"
    session: str | None = None
    metadata: Mapping[str, Any] | None = None
    history: Sequence[tuple[Any, Any]] = ()
    deadline: float | str | None = None
    traceparent: str | None = None
    tenant: str | None = None
    priority: Priority | None = None
    budget: object = None
    if_busy: IfBusy | None = None
    batch: bool = False

    def full_id(self, bound: str | None) -> str:
        """Return the team's name for the task. `bound` is the submitter's tenant, if it has one."""
        return full_name(task_id(self.id), self._tenant(bound), bound)

    def request(self, files: Files, bound: str | None = None) -> Submit:
        """Return the router's request, and add to `files` those that must be stored with it."""
        tenant, session = self._tenant(bound), self.session
        if self.priority not in (None, "high", "normal", "low"):
            message = f"The priority is high, normal or low, not {self.priority!r:.70}."
            raise CallboardError("bad_request", message)
        try:
            deadline_seconds = None if self.deadline is None else seconds_of(self.deadline)
        except ValueError as error:
            raise CallboardError("bad_request", f"The deadline {error}.") from None
        if not isinstance(self.metadata, Mapping | None):
            raise CallboardError("bad_request", 'Metadata is a JSON object, such as {"user": 17}.')
        history = files.take_from(self.history, "The history") if self.history else ()
        input = files.take_from(self.input, "The input")
        return Submit(
            input,
            self.flow,
            None if session is None else full_name(session, tenant, bound, "A session's name"),
            metadata=plain(dict(self.metadata), "The metadata") if self.metadata else {},
            history=tuple(
                Exchange(said, answer, files=tuple(files_in([said, answer], files.marks)))
                for said, answer in history
            ),
            files=tuple(files_in(input, files.marks)),
            deadline_seconds=deadline_seconds,
            tenant=tenant,
            priority=self.priority or default_priority(self.batch),
            budget=_amount(self.budget),
            batch=self.batch,
            if_busy=self._if_busy(),
        )

    def _if_busy(self) -> IfBusy:
        if self.if_busy not in (None, *get_args(IfBusy)):
            message = (
                f"`if_busy` is one of {', '.join(get_args(IfBusy))}, not {self.if_busy!r:.70}."
            )
            raise CallboardError("bad_request", message)
        if self.session is None and self.if_busy not in (None, "queue"):
            raise CallboardError(
                "bad_request", "`if_busy` is about a session. Give a `session` too."
            )
        return self.if_busy or "queue"

    def _tenant(self, bound: str | None) -> str | None:
        if self.tenant is None:
            return bound
        if bound is not None and self.tenant != bound:
            message = f"This identity submits only as the tenant {bound!r}. Leave `tenant` out."
            raise CallboardError("forbidden", message)
        return checked_tenant(self.tenant)


def default_priority(batch: bool) -> Priority:
    return "low" if batch else "normal"


def _amount(budget: object) -> Amount | None:
    if budget is None:
        return None
    if is_dataclass(budget):  # A `Budget` has every key, given or not.
        budget = {key: value for key, value in vars(budget).items() if value is not None}
    try:
        limits = msgspec.convert(budget, Limits)
    except msgspec.ValidationError as error:
        cure = 'Give either limit or both, as in {"tokens": 20000, "usd": 0.5}.'
        raise CallboardError(
            "bad_request", f"The budget is wrong: {error!s:.200}. {cure}"
        ) from None
    return Amount.limit(limits.tokens, limits.usd)


def full_name(name: str, tenant: str | None, bound: str | None, what: str = "A task's id") -> str:
    """Return the team's name for one of a tenant's tasks or sessions.

    An identity that is not `bound` is shown these names in full, so it may give one back.
    """
    prefix = prefix_of(tenant)
    if bound is None and checked_id(name, what).startswith(prefix):
        return checked_id(name, what)
    return prefix + checked_id(name, what, MAX_ID_CHARACTERS - len(prefix))


def checked_tenant(text: str) -> str:
    if not is_tenant_name(text):
        message = f"A tenant is text of 1 to {MAX_TENANT_CHARACTERS} characters, without / or @."
        raise CallboardError("bad_request", message)
    return checked_name(text, "The tenant")


def task_id(given: str | None) -> str:
    """Return the given id, checked, or else a new one."""
    return secrets.token_hex(6) if given is None else checked_id(given)


def checked_id(text: str, what: str = "A task's id", longest: int = MAX_ID_CHARACTERS) -> str:
    if not isinstance(text, str) or not 0 < len(text) <= longest:
        message = f"{what} is text of 1 to {longest} characters."
        raise CallboardError("bad_request", message)
    return checked_name(text, what)


def trace_of(traceparent: str | None) -> tuple[str, str | None]:
    """Return the trace's id and the caller's span. An invalid header starts a new trace."""
    if traceparent is None and (otel := sys.modules.get("opentelemetry.trace")):
        context = otel.get_current_span().get_span_context()
        traceparent = f"00-{context.trace_id:032x}-{context.span_id:016x}-01"
    match = _TRACEPARENT.match(traceparent or "")
    return (match[1], match[2]) if match else (secrets.token_hex(16), None)
