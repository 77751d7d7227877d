"""Submits tasks, lists them and decides their questions, as one identity."""

import logging
import re
import secrets
import sys
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from copy import copy
from functools import cache
from typing import Any, Literal, get_args

from msgspec import UNSET
from msgspec.structs import replace

from callboard._desk import Desk, is_pending, still_open
from callboard._task import Task, id_conflict, purged
from callboard.actors.runtime.post import Post
from callboard.bus.base import Outgoing
from callboard.contracts.decisions import objection
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER, TASK, AgentMessage, Decide, Exchange, Submit
from callboard.contracts.plan import Plan
from callboard.contracts.routing import instance_of, session_log_subject
from callboard.contracts.status import (
    Question,
    Result,
    Status,
    TaskState,
    labels_of,
    request_digest,
)
from callboard.contracts.team import seconds_of
from callboard.contracts.values import MAX_ID_CHARACTERS, plain, suggestion

PAGE = 200
_TRACEPARENT = re.compile(
    r"[0-9a-f]{2}-((?!0{32})[0-9a-f]{32})-((?!0{16})[0-9a-f]{16})-[0-9a-f]{2}"
)
log = logging.getLogger("callboard.team")


class Client:
    """Made by `Team.connect` and `Team.start`."""

    def __init__(self, desk: Desk, flows: Mapping[str, Plan]) -> None:
        self._desk = desk
        self._flows = flows

    async def submit(
        self,
        input: Any,
        *,
        id: str | None = None,
        flow: str = "main",
        session: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: Sequence[tuple[Any, Any]] = (),
        deadline: float | str | None = None,
        traceparent: str | None = None,
    ) -> Task:
        """Returns once the task is stored. A known id carries on with that task.

        `history` is earlier inputs and outputs, for agents that have `history`. Without a
        `traceparent`, the task joins the current OpenTelemetry span's trace, if there is one.
        """
        try:
            deadline_seconds = None if deadline is None else seconds_of(deadline)
        except ValueError as error:
            raise CallboardError("bad_request", f"The deadline {error}.") from None
        if not isinstance(metadata, Mapping | None):
            raise CallboardError("bad_request", 'Metadata is a JSON object, such as {"user": 17}.')
        request = Submit(
            plain(input, "The input"),
            flow,
            None if session is None else checked_id(session, "A session's name"),
            metadata=plain(dict(metadata), "The metadata") if metadata else {},
            history=tuple(Exchange(said, reply) for said, reply in plain(history, "The history"))
            if history
            else (),
            deadline_seconds=deadline_seconds,
        )
        plan = self._flows.get(flow)
        if history and plan and not any(agent.history for agent in plan.agents.values()):
            _warn_of_unread_history(self._desk.post.keys.team, flow)
        return await self._submit(id, request, traceparent)

    async def _submit(
        self, id: str | None, request: Submit, traceparent: str | None = None
    ) -> Task:
        desk = self._desk
        desk.require("submit")
        check_flow(request.flow, self._flows)
        if id is None:
            id = new_id()
        elif status := await desk.post.status(checked_id(id, "A task's id")):
            if status.purged or status.request_digest != request_digest(request):
                raise purged(id) if status.purged else id_conflict(id)
            if request.metadata or request.history or request.deadline_seconds:
                await self._warn_if_changed(id, request)
            return Task(desk, id)
        session_log = None if request.session is None else session_log_subject(request.session)
        if session_log and (last := await desk.bus.read_last(session_log)):
            request = _following(request, last.data.decode(errors="replace"), id)
        message, known = desk.message(id, request, *_trace(traceparent)), False

        def is_new(earlier: list[AgentMessage]) -> bool:
            nonlocal known
            first = next((m.body for m in earlier if isinstance(m.body, Submit)), None)
            if first and request_digest(first) != request_digest(request):
                raise id_conflict(id)
            known = first is not None
            return not known

        await desk.request(message, is_new, first=True)
        if known:
            await desk.pending(id, None, resend=True)
            return Task(desk, id)
        if session_log:
            await desk.bus.append(session_log, None, id.encode())
        return Task(desk, id, message)

    async def _warn_if_changed(self, id: str, request: Submit) -> None:
        earlier = (m.body for m in await self._desk.pending(id, None) if isinstance(m.body, Submit))
        first = next(earlier, request)
        for name in ("metadata", "history", "deadline_seconds"):
            if getattr(request, name) and getattr(request, name) != getattr(first, name):
                option = name.removesuffix("_seconds")
                log.warning("Task %r exists, and keeps its own `%s`. Use a new id.", id, option)

    def _acting_as(self, identity: str) -> "Client":
        """Signs as another identity, over this one's connection."""
        desk = copy(self._desk)  # Shallow, so that its waits hear of the actors' troubles too.
        desk.identity, desk.post = identity, _Relay(desk.post, self._desk.identity)
        return Client(desk, self._flows)

    def task(self, id: str) -> Task:
        return Task(self._desk, checked_id(id, "A task's id"))

    async def tasks(self, status: TaskState | None = None, limit: int = 100) -> list[Result]:
        """The most recently changed first, after any that no router has opened yet."""
        found: dict[str, Result] = {}
        if status in (None, "running"):
            for m in reversed(await self._desk.queued(limit)):
                if isinstance(m.body, Submit) and not await self._desk.post.status(m.task):
                    found[m.task] = Result(id=m.task, status="running", trace_id=m.trace_id)
        async for each in self._statuses(labels_of(status), limit):
            found[each.task] = each.result
        return list(found.values())[:limit]

    async def approvals(self, limit: int = 1000) -> list[Question]:
        """All that people are asked, oldest first: what tasks wait for, and advisory reviews."""
        found: list[Question] = []
        async for status in self._statuses([f"{state}+" for state in get_args(TaskState)], limit):
            pending = await self._desk.pending(status.task, status)
            found += still_open((*status.result.waiting_for, *status.reviews), pending)
        return sorted(found, key=lambda question: question.asked_at)

    async def approve(
        self, id: str, value: Any = UNSET, *, retry: bool = False, reason: str = ""
    ) -> Task:
        """`id` is a question's, or that of a task with only one. The first decision stands.

        `value` is the edited input or arguments, the answer, or the result of a call whose outcome
        is unknown. For such a call, `retry` runs it again.
        """
        if retry and value is not UNSET:
            log.warning("A value has no effect with `retry`, which runs the call as it was.")
        value = value if value is UNSET else plain(value, "The value")
        return await self._decide(id, "retry" if retry else "approve", value, reason)

    async def reject(self, id: str, reason: str = "") -> Task:
        return await self._decide(id, "reject", UNSET, reason)

    async def cancel(self, id: str, reason: str = "") -> Task:
        task = self.task(id)
        await task.cancel(plain(reason, "The reason"))
        return task

    async def _decide(
        self, id: str, verdict: Literal["approve", "reject", "retry"], value: Any, reason: str
    ) -> Task:
        desk = self._desk
        desk.require("approve")
        status, question = await self._question(checked_id(id, "A question's id"))
        decision = Decide(question.id, verdict, value, plain(reason, "The reason"))
        if refusal := objection(question, decision):
            raise CallboardError(refusal.code, refusal.message)

        if question.expires_at is not None and question.expires_at <= desk.bus.now():
            raise CallboardError("already_decided", "It is too late: this question has timed out.")

        def is_first(earlier: list[AgentMessage]) -> bool:
            if not still_open([question], [m for m in earlier if is_pending(m, status)]):
                raise _not_open(id)
            return True

        message = desk.message(status.task, decision, status.result.trace_id)
        await desk.request(message, is_first, status=status)
        return Task(desk, status.task)

    async def _question(self, id: str) -> tuple[Status, Question]:
        post, key = self._desk.post, id.rpartition(".")[0]
        sealed = (
            await post.bus.get_status(key) if re.fullmatch(r"[\w-]{1,64}", key, re.ASCII) else None
        )
        by_question = await post.open_status(sealed) if sealed else None
        for question in (
            (*by_question.result.waiting_for, *by_question.reviews) if by_question else ()
        ):
            if by_question and question.id == id:
                return by_question, question
        by_task = await post.status(id)
        questions = (by_task.result.waiting_for or by_task.reviews) if by_task else []
        if by_task and len(questions) == 1:
            return by_task, questions[0]
        if questions:
            ids = ", ".join(question.id for question in questions)
            raise CallboardError(
                "bad_decision", f"Task {id!r} has several questions. Name one: {ids}."
            )
        status = by_task or by_question
        if status and not status.asked_nothing:
            raise _not_open(id)
        if status or await self._desk.pending(id, None):
            raise CallboardError(
                "not_asked",
                f"Task {status.task if status else id!r} has asked nothing, so nothing was "
                "decided. Wait until it is `waiting`: `callboard approvals` lists what is open.",
            )
        raise CallboardError(
            "unknown_question",
            f"There is no question or task {id!r}. `callboard approvals` lists them.",
        )

    async def _statuses(self, labels: Sequence[str], limit: int) -> AsyncIterator[Status]:
        before = None
        while limit > 0 and (
            page := await self._desk.bus.list_status(labels, min(limit, PAGE), before)
        ):
            for record in page:
                yield await self._desk.post.open_status(record.data)
            if len(page) < min(limit, PAGE):
                return
            before, limit = page[-1].position, limit - len(page)

    async def _unfinished(self) -> list[str]:
        """The tasks that actors could carry on with now."""
        queued = await self._desk.queued(100_000)
        ids = {m.task: None for m in queued if instance_of(ROUTER, m.step) == TASK}
        async for status in self._statuses(["running", "running+", "waiting+"], sys.maxsize):
            overdue = status.due is not None and status.due <= self._desk.bus.now()
            if status.result.status == "running" or overdue:
                ids[status.task] = None
        return list(ids)


class _Relay(Post):
    """NATS lets a connection publish only under its own name, whoever signed the message."""

    def __init__(self, post: Post, carrier: str) -> None:
        super().__init__(post.bus, post.keys)
        self._carrier = carrier

    def outgoing(self, message: AgentMessage, blobs: dict[str, bytes]) -> Outgoing:
        return super().outgoing(message, blobs)._replace(sender=self._carrier)

    async def forward(self, message: AgentMessage, sealed: bytes, by: str) -> None:
        await super().forward(message, sealed, self._carrier)


@cache
def _warn_of_unread_history(team: str, flow: str) -> None:
    """Once, since a chat sends its history with every message."""
    log.warning("`history` has no effect: no agent of %s's flow %r has `history`.", team, flow)


def new_id() -> str:
    return secrets.token_hex(6)


def check_flow(flow: str, flows: Collection[str]) -> None:
    if flow not in flows:
        hint = suggestion(flow, flows)
        raise CallboardError("unknown_flow", f"There is no flow {flow[:64]!r}. {hint}")


def checked_id(text: str, what: str) -> str:
    if not isinstance(text, str) or not 0 < len(text) <= MAX_ID_CHARACTERS:
        raise CallboardError(
            "bad_request", f"{what} is text of 1 to {MAX_ID_CHARACTERS} characters."
        )
    return str(plain(text, what))


def _following(request: Submit, previous: str, id: str) -> Submit:
    return request if previous == id else replace(request, after=previous)


def _trace(traceparent: str | None) -> tuple[str, str | None]:
    """The trace's id and the caller's span. A header that is not valid starts a new trace."""
    if traceparent is None and (otel := sys.modules.get("opentelemetry.trace")):
        context = otel.get_current_span().get_span_context()
        traceparent = f"00-{context.trace_id:032x}-{context.span_id:016x}-01"
    match = _TRACEPARENT.match(traceparent or "")
    return (match[1], match[2]) if match else (secrets.token_hex(16), None)


def _not_open(id: str) -> CallboardError:
    return CallboardError(
        "already_decided",
        f"Nothing is open under {id!r}: what was asked is decided, or withdrawn by a cancel or a "
        "timeout. The first decision stands, and none is kept for a later question.",
    )
