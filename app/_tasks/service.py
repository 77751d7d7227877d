"""The operations on tasks. The Python API, the CLI, HTTP, evals and the test kit all call these."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import (
    AbstractAsyncContextManager,
    aclosing,
    asynccontextmanager,
    nullcontext,
    suppress,
)
from functools import cache
from typing import Any, Literal, Self

from msgspec import UNSET
from msgspec.structs import replace

from callboard._hosting.connection import Connection
from callboard._hosting.deployment import Deployment
from callboard._hosting.deps import team_deps
from callboard._identities.credentials import identity_of_token
from callboard._tasks.access import Access
from callboard._tasks.answer import LiveAnswer
from callboard._tasks.closings import Closing, already_decided, closing_of
from callboard._tasks.forks import fork_request
from callboard._tasks.handle import TaskHandle, id_conflict, purged, unknown_task
from callboard._tasks.listing import Listing
from callboard._tasks.requests import RequestLog, is_pending, still_open, submissions
from callboard._tasks.session_order import SessionOrder
from callboard._tasks.submissions import (
    Submission,
    checked_id,
    default_priority,
    full_name,
    task_id,
    trace_of,
)
from callboard._teamfile import unpriced_models
from callboard.actors.input_guard import GUARD_ERRORS
from callboard.contracts import routing
from callboard.contracts.decisions import objection
from callboard.contracts.errors import CallboardError
from callboard.contracts.events.session import SessionJoined, SessionRestated
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.files import Files, files_in
from callboard.contracts.messages import ROUTER, SESSION, TASK, AgentMessage, Decide, Submit
from callboard.contracts.roster import Roster
from callboard.contracts.schedules import reservation
from callboard.contracts.status import Question, Status, request_digest
from callboard.contracts.usage import UNLIMITED
from callboard.contracts.values import plain

Verdict = Literal["approve", "reject", "retry"]
_OPTIONS = ("metadata", "history", "deadline_seconds", "priority", "budget", "if_busy")
"""The fields of a submission that may differ when its id is repeated. The first ones stand."""
log = logging.getLogger("callboard.team")


class TaskService:
    """Acts as one identity: the connection's own, or a `caller` that a server has authenticated."""

    def __init__(
        self, deployment: Deployment, connection: Connection, caller: str | None = None
    ) -> None:
        self.deployment, self.connection = deployment, connection
        self._signed, self._bus = connection.signed, connection.bus
        self.access = Access(self._signed.keys, caller or connection.identity, bool(caller))
        self.requests = RequestLog(self._signed, self.access.identity, connection.identity)
        self.listing = Listing(self._signed, self.requests, self.access)

    @classmethod
    @asynccontextmanager
    async def over(
        cls, deployment: Deployment, opening: AbstractAsyncContextManager[Connection] | None = None
    ) -> AsyncIterator[Self]:
        """Yield a service on the connection that `opening` gives, by default `connect()`."""
        async with opening or deployment.connect() as connection:
            yield cls(deployment, connection)

    def for_caller(self, identity: str) -> "TaskService":
        return TaskService(self.deployment, self.connection, identity)

    def identity_of(self, token: str) -> str | None:
        """Return the identity that a bearer token belongs to, or None if unknown or revoked."""
        self._signed.keys.refresh(now=True)  # One `stat`, so a revocation takes effect at once.
        return identity_of_token(self.roster, token)

    def secret_for(self, use: str) -> bytes:
        """Return a key that is the same in every process which can act as this identity."""
        return self._signed.keys.signer(self.access.identity).secret_for(use)

    @property
    def roster(self) -> Roster:
        return self._signed.keys.roster

    @property
    def actors_failure(self) -> asyncio.Future[BaseException]:
        """Resolves with the error that stops this process's actors. With none, it never does."""
        return self.connection.host.failure if self.connection.host else asyncio.Future()

    def now(self) -> float:
        return self._bus.now()

    async def queue_depth(self) -> int:
        """Count the new work that the router and the agents have not taken yet."""
        actors = [ROUTER, *self.deployment.definition.spec.agents]
        depths = await asyncio.gather(*(self._bus.depth(name, "work") for name in actors))
        return sum(depth.ready for depth in depths)

    async def exists(self, submission: Submission) -> bool:
        """Whether the submission repeats the id of a task."""
        id = submission.id and submission.full_id(self.access.tenant)
        return bool(id and await self.handle(id).lookup(search=False))

    def task(self, id: str) -> TaskHandle:
        """Return the task that this identity calls `id`."""
        return self.handle(self.access.full_name(checked_id(id)))

    def handle(self, full_id: str, submission: AgentMessage | None = None) -> TaskHandle:
        """Return the task that the team calls `full_id`, as a status or a message does."""
        return TaskHandle(self.connection, self.requests, self.access, full_id, submission)

    async def own_ids(self, full_ids: list[str]) -> list[str]:
        """Return a bound identity's names for those of these tasks that are its tenant's."""
        if self.access.tenant is None:
            return full_ids
        named = [self.handle(id) for id in full_ids if id.startswith(self.access.full_name(""))]
        return [task.id for task in named if self._if_seen(await task.lookup())]

    async def submit(self, submission: Submission) -> TaskHandle:
        """Return once the task is stored. A known id returns the existing task."""
        request = submission.request(files := Files(), self.access.tenant)
        plan = self.deployment.plans.get(request.flow)
        if request.history and plan and not plan.reads_history:
            _warn_of_unread_history(self.deployment.name, request.flow)
        id = None if submission.id is None else submission.full_id(self.access.tenant)
        return await self.submit_request(id, request, submission.traceparent, files)

    async def fork(
        self, of: str, id: str | None = None, from_step: str | None = None, output: Any = UNSET
    ) -> TaskHandle:
        """Submit a task that keeps what came before `from_step`, or else all that was finished."""
        self.access.require("fork")
        source = await self._signed.status(self.task(of).full_id)
        if source is None or not self.access.sees(source):
            raise unknown_task(of)
        id = full_name(task_id(id), source.tenant, self.access.tenant)
        self._check_unreserved(id)
        request = await fork_request(self._signed, source.task, id, from_step, output)
        return await self.submit_request(id, request)

    async def submit_request(
        self,
        id: str | None,
        request: Submit,
        traceparent: str | None = None,
        files: Files | None = None,
    ) -> TaskHandle:
        self.access.require("submit")
        await self._check_session(request)
        self._check_flow(request)
        may_exist, id = id is not None, id or full_name(task_id(None), request.tenant, None)
        self._check_unreserved(id)
        request, files = await self.guarded(id, request, files or Files())
        if may_exist and (status := await self._signed.status(id)):
            if status.purged and self.access.covers(status.tenant):
                raise purged(self.access.own_name(id))
            if status.purged or not status.is_for(request_digest(request)):
                raise id_conflict(self.access.own_name(id))
            return await self._rejoin(id, request, status)
        order = SessionOrder(self._signed, request, self.handle)
        request = await order.place(id)
        await self._signed.put_blobs(id, files.blobs)
        message = self.requests.message(id, request, *trace_of(traceparent))
        if not await self.requests.send(message, None, lambda earlier: not submissions(earlier)):
            return await self._rejoin(id, request, None)
        await order.confirm(id)
        return self.handle(id, message)

    async def guarded(self, id: str, request: Submit, files: Files) -> tuple[Submit, Files]:
        """Run the team's input guard, unless it has run. Files not in `files` are the task's."""
        if request.guarded or not (guard := self.deployment.input_guard):
            return request, files

        async def read_blob(name: str) -> bytes:
            return files.blobs.get(name) or await self._signed.get_blob(id, name)

        given, definition = self.connection.deps_for(id), self.deployment.definition
        lacks = given is None and guard.needs_deps
        async with team_deps(definition) if lacks else nullcontext(given) as deps:
            return await guard.apply(id, request, read_blob, deps)

    async def decide(
        self, id: str, verdict: Verdict, value: Any = UNSET, reason: str = "", key: str = ""
    ) -> TaskHandle:
        """Decide a question, named by its own id or by that of a task with only one.

        Of this identity's decisions on one task with the same `key`, only the first is accepted.
        """
        files = Files()
        value = value if value is UNSET else files.take_from(value, "The value")
        self.access.require("decide")
        status, question = await self._find_question(checked_id(id, "A question's id"))
        decision = Decide(
            question.id,
            verdict,
            value,
            plain(reason, "The reason"),
            tuple(files_in(value, files.marks)),
        )
        if refusal := objection(question, decision):
            raise CallboardError(refusal.code, refusal.message)
        if question.expires_at is not None and question.expires_at <= self._bus.now():
            raise CallboardError("already_decided", "It is too late: this question has timed out.")

        def is_open(earlier: list[AgentMessage]) -> bool:
            if key and any(each.id == message.id for each in earlier):
                return False
            return bool(still_open([question], [m for m in earlier if is_pending(m, status)]))

        await self._signed.put_blobs(status.task, files.blobs)
        message = self.requests.message(status.task, decision, status.result.trace_id)
        if key:
            message = replace(message, id=self.requests.keyed_id(status.task, key))
        if not await self.requests.send(message, status, is_open):
            raise already_decided(id, await self._closing(question.id, status))
        task = self.handle(status.task)
        if question.kind == "tool" and value is not UNSET and question.schema is None:
            # An earlier release's router does not say who has approved, and may refuse the edit.
            await task.is_taken_up(message)
        return task

    async def closing_of(self, question: str) -> Closing | None:
        """Return how a question was closed, or None if it is open.

        A running router gets a moment to apply a decision that is on its way, or to refuse it.
        """
        self.access.require_if_remote("see_all")
        status = await self.asker_of(question)
        if status and (pending := await self.requests.pending(status.task, status)):
            with suppress(CallboardError):
                await self.handle(status.task).is_taken_up(pending[-1])
            status = await self.asker_of(question)
        return await self._closing(question, status) if status else Closing("withdrawn")

    async def _closing(self, question: str | None, status: Status) -> Closing | None:
        """With no question named, it is the one that was decided last."""
        requests = await self.requests.pending(status.task, None)
        decided = [each.body.question for each in requests if isinstance(each.body, Decide)]
        return closing_of(question or "".join(decided[-1:]), status, requests)

    async def answer_text(self, id: str, answer: LiveAnswer) -> AsyncGenerator[str]:
        """Yield the text that `answer` lets through, until the task ends."""
        async with aclosing((task := self.task(id)).events()) as events:
            async for event in events:
                if event.type == "task.opened":
                    # Use the router's plan, which in a rolling restart may differ from ours.
                    opened = await self._signed.first_event(task.full_id, TASK, TaskOpened)
                    if not (opened and opened.plan and answer.expects_text(opened.plan)):
                        return
                elif text := answer.add(event):
                    yield text

    async def _rejoin(self, id: str, request: Submit, status: Status | None) -> TaskHandle:
        """Return the existing task for a submission that repeats its id."""
        task = self.handle(id)
        unset = Submit(None, priority=default_priority(request.batch))
        given = [field for field in _OPTIONS if getattr(request, field) != getattr(unset, field)]
        if status is None or given:
            logged = await self.requests.pending(id, None, resend=status is None)
            first = next((m.body for m in logged if isinstance(m.body, Submit)), request)
            try:
                first, _ = await self.guarded(id, first, Files())
            except CallboardError as error:  # The reason is about somebody else's input.
                raise id_conflict(task.id) if error.code in GUARD_ERRORS else error from None
            if request_digest(first) != request_digest(request):
                raise id_conflict(task.id)
            for field in given:
                if getattr(request, field) != getattr(first, field):
                    option = field.removesuffix("_seconds")
                    log.warning("Task %r exists, and keeps its own `%s`. Use a new id.", id, option)
        if self.access.remote and not ((known := await task.lookup()) and self.access.sees(known)):
            # Raise the same error as for a different input, so that a caller cannot confirm a guess
            # at someone else's input.
            raise id_conflict(task.id)
        return task

    async def asker_of(self, question: str) -> Status | None:
        """Return the task that a question's id names, whether or not the question is open."""
        key = question.rpartition(".")[0]  # A question's id starts with its task's key.
        is_key = re.fullmatch(r"[\w-]{1,64}", key, re.ASCII)
        sealed = await self._bus.get_status(key) if is_key else None
        return self._if_seen(await self._signed.open_status(sealed) if sealed else None)

    async def _find_question(self, id: str) -> tuple[Status, Question]:
        if asker := await self.asker_of(id):
            for question in (*asker.questions, *asker.signals):
                if question.id == id:
                    return asker, question
        task = self._if_seen(await self.task(id).lookup(search=False))
        if task and (questions := task.result.waiting_for or task.reviews or task.signals[:1]):
            if len(questions) == 1:
                return task, questions[0]
            ids = ", ".join(question.id for question in questions)
            message = f"Task {id!r} has several questions. Name one: {ids}."
            raise CallboardError("bad_decision", message)
        if not (status := task or asker):
            message = f"There is no question or task {id!r}. `callboard approvals` lists them."
            raise CallboardError("unknown_question", message)
        if not status.asked_nothing:
            raise already_decided(id, await self._closing(None if task else id, status))
        name = self.access.own_name(status.task)
        raise CallboardError(
            "not_asked",
            f"Task {name!r} has asked nothing, so nothing was decided. "
            "Wait until it is `waiting`: `callboard approvals` lists what is open.",
        )

    def _if_seen(self, status: Status | None) -> Status | None:
        return status if status and self.access.sees(status) else None

    def _check_unreserved(self, id: str) -> None:
        if reason := reservation(id, self.deployment.definition.spec.schedules):
            raise CallboardError("id_conflict", reason)

    def _check_flow(self, request: Submit) -> None:
        plan = self.deployment.plan_of(request.flow)
        if request.budget and request.budget.nano_usd < UNLIMITED:
            for finding in unpriced_models(self.deployment.definition, plan.agents):
                raise CallboardError("bad_request", finding.cause)

    async def _check_session(self, request: Submit) -> None:
        """Refuse a remote caller another's session now, since the router would fail the task."""
        access, session, tenant = self.access, request.session, request.tenant
        if session is None or not access.remote or access.may("join_any_session"):
            return
        last = await self._bus.read_last(routing.session_log_subject(session, tenant))
        is_own = last and await self._submitter_of(last.data) == access.identity
        if not is_own and await self._owner_of(session, tenant) not in (None, access.identity):
            message = "That session belongs to someone else. Use another name."
            raise CallboardError("forbidden", message)

    async def _owner_of(self, session: str, tenant: str | None) -> str | None:
        journal = routing.session_task(session, tenant)
        kinds: Any = SessionJoined | SessionRestated
        if first := await self._signed.first_event(journal, SESSION, kinds):
            return first.owner if isinstance(first, SessionRestated) else first.request.submitter
        submitted = await self._bus.read(routing.session_log_subject(session, tenant))
        return await self._submitter_of(submitted[0].data) if submitted else None

    async def _submitter_of(self, id: bytes) -> str | None:
        status = await self.handle(id.decode(errors="replace")).lookup(search=False)
        return status.submitter if status else None


@cache
def _warn_of_unread_history(team: str, flow: str) -> None:
    """Warn only once, since a chat client sends its history with every message."""
    log.warning("`history` has no effect: no agent of %s's flow %r has `history`.", team, flow)
