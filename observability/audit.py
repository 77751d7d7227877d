"""Builds a task's audit trail: its messages, calls, refusals and decisions, in time order."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import structs

from callboard.contracts.base import Frozen, Json
from callboard.contracts.entries import Entry, message_id
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as agent
from callboard.contracts.events import task as router
from callboard.contracts.messages import ROUTER, TASK, AgentMessage, Assign, Body, Decide, Submit
from callboard.contracts.routing import parent_of
from callboard.contracts.signing import read_envelope
from callboard.contracts.values import field_of
from callboard.observability.nodes import CONTEXT_CALLS, Node, nonzero_parts
from callboard.observability.record import MESSAGES, TaskRecord, open_payload
from callboard.observability.timeline import timeline
from callboard.observability.verify import Fault

VERSION = 1
"""The version of a line's format. Removing or redefining a field raises it; adding one does not."""
Kind = Literal[
    "message", "model_call", "tool_call", "refusal", "decision", "signal", "handoff", "damage"
]


class Line(Frozen, frozen=True, kw_only=True, omit_defaults=False):
    """Every line has every field, so that the trail loads as one table."""

    version: int = VERSION
    time: str | None
    task: str
    step: str | None = None
    step_id: str | None = None
    kind: Kind
    caller: str | None = None
    name: str
    arguments: Json = None
    outcome: str
    result: Json = None
    error: Failure | None = None
    duration_seconds: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = 0.0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    unreported_calls: int = 0
    details: dict[str, Json] = {}


def audit(record: TaskRecord) -> list[Line]:
    """Return the trail. Only model calls carry tokens and cost, so a column's sum is the total."""
    trail = _Trail(record)
    lines = [*trail.messages(), *trail.calls(), *trail.decisions(), *trail.handoffs()]
    return sorted(lines, key=lambda line: line.time or "")


def damage(task: str, faults: list[Fault]) -> list[Line]:
    """Return `verify`'s faults as audit lines, so that a damaged trail cannot look sound."""
    return [
        Line(
            time=None,
            task=task,
            kind="damage",
            name=fault.journal,
            outcome="damaged",
            error=Failure(fault.code, fault.message),
            details={"entry": fault.entry},
        )
        for fault in faults
    ]


class _Trail:
    def __init__(self, record: TaskRecord) -> None:
        self._record = record
        self._nodes = {node.id: node for node in timeline(record, every_check=True).walk()}

    def messages(self) -> Iterator[Line]:
        for (actor, _), entries in self._record.journals.items():
            for entry in entries:
                yield from self._from_outside(entry)
                for index, said in enumerate(entry.said):
                    name, body = said.body.__struct_config__.tag, _fields_of(said.body)
                    details = {"id": message_id(entry, index), "receiver": said.receiver}
                    what = {"arguments": body, "outcome": "sent", "details": details}
                    yield self._line(entry.time, said.step, "message", actor, name, **what)

    def _from_outside(self, entry: Entry) -> Iterator[Line]:
        """Yield a message whose sender (a client, watchdog or session) has no journal here."""
        heard = entry.heard
        if heard is None or entry.actor != ROUTER:
            return
        if heard.sender != ROUTER and (heard.sender, heard.step) in self._record.journals:
            return
        message = self._signed_request(entry)
        body = _fields_of(self._as_guarded(message.body)) if message else None
        if (heard.sender, heard.kind) == (ROUTER, "submit") and self._record.opened:
            body = _fields_of(self._record.opened.request)  # A schedule's, which has no proof.
        details = {"id": entry.owner.message, "receiver": entry.actor}
        what = {"arguments": body, "outcome": "received", "details": details}
        yield self._line(entry.time, heard.step, "message", heard.sender, heard.kind, **what)

    def _as_guarded(self, body: Body) -> Body:
        """A submission that was guarded on arrival is shown as the guard left it."""
        kept = self._record.opened and self._record.opened.request
        if isinstance(body, Submit) and not body.guarded and kept and kept.guarded:
            return structs.replace(body, input=kept.input, history=kept.history, files=kept.files)
        return body

    def _signed_request(self, entry: Entry) -> AgentMessage | None:
        if not entry.heard or not entry.heard.proof:
            return None
        envelope = read_envelope(entry.heard.proof.encode())
        return open_payload(envelope, self._record.blobs, MESSAGES)

    def calls(self) -> Iterator[Line]:
        refused = set(self._refused_calls())
        for node in self._nodes.values():
            if node.kind not in ("model", "tool"):
                continue
            assignment = node.id.partition("/")[0]
            kind: Kind = "model_call" if node.kind == "model" else "tool_call"
            if (
                assignment,
                node.details.get("call"),
            ) in refused and node.variant not in CONTEXT_CALLS:
                kind = "refusal"
            yield self._line(
                node.start,
                assignment,
                kind,
                node.actor,
                node.name,
                arguments=node.input,
                outcome="refused" if kind == "refusal" else node.status,
                result=node.output,
                error=node.failure,
                duration_seconds=_duration(node),
                input_tokens=node.usage.input_tokens,
                output_tokens=node.usage.output_tokens,
                usd=node.usage.usd,
                details={"type": node.variant, "attempt": node.attempt, **node.details},
                **nonzero_parts(node.usage),
            )

    def _refused_calls(self) -> Iterator[tuple[str, str]]:
        """Yield the calls that the router refused, or that their agent neither sent nor started."""
        for (_, instance), entries in self._record.journals.items():
            under_way: set[str] = set()
            for event in (event for entry in entries for event in entry.events):
                match event:
                    case router.CallAnswered(refusal=Failure()):
                        yield event.assignment, event.call
                    case agent.CallSent() | agent.ToolStarted():
                        under_way.add(event.call)
                    case agent.CallEnded(failure=Failure()) if event.call not in under_way:
                        yield instance, event.call

    def decisions(self) -> Iterator[Line]:
        """Yield people's and reviewers' decisions, and the router's refusals except of calls."""
        reviews: set[str | None] = set()
        steps: dict[str, str] = {}
        for entry in self._record.router:
            reviews |= {
                parent_of(said.step)
                for said in entry.said
                if isinstance(said.body, Assign) and said.body.review
            }
            for event in entry.events:
                match event:
                    case router.QuestionAsked():
                        steps[event.question.id] = event.step
                    case router.QuestionClosed():
                        yield self._answer(entry, event, steps[event.question])
                    case router.StepEnded() if event.step in reviews:
                        yield self._verdict(entry, event)
                    case router.CancelRequested():
                        what = {"outcome": "cancel", "details": {"reason": event.reason}}
                        yield self._line(entry.time, TASK, "decision", event.by, "cancel", **what)
                    case router.LoanRefused(assignment=id, failure=failure):
                        yield self._refusal(entry, id, self._nodes[id].actor, "budget", failure)
                    case router.RequestApplied(refusal=Failure() as failure) if entry.heard:
                        heard = entry.heard
                        yield self._refusal(entry, TASK, heard.sender, heard.kind, failure)

    def handoffs(self) -> Iterator[Line]:
        """Yield each change of a step's agent, also one that an earlier turn left in force."""
        for entry in self._record.router:
            for event in entry.events:
                match event:
                    case router.HandedOff(step=step, handoff=made):
                        what = {"arguments": {"note": made.note}, "outcome": "handed_off"}
                        yield self._line(entry.time, step, "handoff", made.by, made.to, **what)
                    case router.HolderResumed(step=step, agent=name):
                        what = {"outcome": "resumed"}
                        yield self._line(entry.time, step, "handoff", ROUTER, name, **what)

    def _answer(self, entry: Entry, closed: router.QuestionClosed, step: str) -> Line:
        wait, message = self._nodes[f"question/{closed.question}"], self._signed_request(entry)
        question, value = wait.input, wait.output
        if closed.by and message and isinstance(message.body, Decide):
            value = None if message.body.value is msgspec.UNSET else message.body.value
        return self._line(
            entry.time,
            step,
            "signal" if wait.variant == "signal" else "decision",
            closed.by or ROUTER,
            wait.name,
            arguments=question.get("arguments", question.get("input")),
            outcome=wait.details["decision"],
            result=value,
            duration_seconds=_duration(wait),
            details={
                "type": wait.variant,
                "id": closed.question,
                "question": question["question"],
                "agent": question.get("agent"),
                "reason": closed.reason,
            },
        )

    def _verdict(self, entry: Entry, ended: router.StepEnded) -> Line:
        review = self._nodes[ended.step]
        verdict = "approve" if field_of(ended.output, "approve") is True else "reject"
        reason = field_of(ended.output, "reason") or ""
        return self._line(
            entry.time,
            parent_of(ended.step) or TASK,
            "decision",
            review.name,
            review.input["tool"],
            arguments=review.input["arguments"],
            outcome="withdrawn" if ended.status == "cancelled" else verdict,
            error=ended.failure,
            duration_seconds=_duration(review),
            details={"type": "review", "agent": review.input["agent"], "reason": reason},
        )

    def _refusal(self, entry: Entry, place: str, caller: str, name: str, why: Failure) -> Line:
        return self._line(entry.time, place, "refusal", caller, name, outcome="refused", error=why)

    def _line(
        self, time: float, place: str, kind: Kind, caller: str, name: Json, **rest: Json
    ) -> Line:
        at: str | None = place
        while at and not (at in self._nodes and self._nodes[at].kind == "step"):
            at = parent_of(at)
        step = self._nodes[at] if at else None
        moment = datetime.fromtimestamp(time, UTC).isoformat(timespec="microseconds")
        return Line(
            time=moment.replace("+00:00", "Z"),
            task=self._record.task,
            step=(step.name or step.variant) if step else None,
            step_id=at,
            kind=kind,
            caller=caller,
            name=name,
            **rest,
        )


def _fields_of(body: Body) -> Json:
    fields = msgspec.to_builtins(body, str_keys=True)
    del fields[body.__struct_config__.tag_field]
    return fields


def _duration(node: Node) -> float | None:
    return None if node.end is None else round(node.end - node.start, 6)
