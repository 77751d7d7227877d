"""What a run asks of a thread's tasks: decisions on those that wait, and one for its last message.

The task's id comes from the message's, since clients make a new `runId` when they try again.
"""

from itertools import count

from ag_ui import core as ui

from callboard._serve.agui.interrupts import check_passed_by, decision_of
from callboard._serve.agui.request import Options, Turn, input_of, turns_of
from callboard._serve.auth import Bearer
from callboard._tasks.handle import TaskHandle
from callboard._tasks.listing import TaskFilter
from callboard._tasks.submissions import Submission, full_name
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Status
from callboard.contracts.values import digest

RUN_KEY = "ag_ui_run"
"""The key in a task's metadata that names the run which submitted it."""


class Thread:
    def __init__(
        self, caller: Bearer, flow: str, run: ui.RunAgentInput, options: Options, trace: str
    ) -> None:
        self.lacks_messages = False
        """Whether the front end has turns that the session does not."""
        self._caller, self._tasks, self._run, self._options = caller, caller.tasks, run, options
        self._flow, self._turns, self._tenant = flow, turns_of(run), options.tenant
        self._trace = trace
        self._askers: dict[str, Status] = {}

    async def start(self) -> dict[TaskHandle, list[str]]:
        """Return the tasks to follow, in order, each with its interrupts that are resumed."""
        resume = self._run.resume or []
        for entry in resume:
            self._askers[entry.interrupt_id] = asker = await self._asker(entry.interrupt_id)
            self._tenant = self._tenant or asker.tenant
        if not resume and not self._turns:
            raise CallboardError("bad_request", "Send a user's message: it is the task's input.")
        id, is_new = await self._attempt() if self._turns else (None, False)
        if_busy, may_decide = self._options.if_busy, self._tasks.access.may("decide")
        # Clients must reply to every interrupt, so `cancelled` is also how they pass one by.
        passes = not may_decide or (is_new and if_busy in ("overtake", "interrupt"))
        await self._decide([each for each in resume if not passes or each.status == "resolved"])
        waits = {wait.id for asker in self._askers.values() for wait in asker.signals}
        passes = passes or any(each.interrupt_id in waits for each in resume)
        followed: dict[str, list[str]] = {}
        for question, asker in self._askers.items():
            followed.setdefault(asker.task, []).append(question)
        tasks = {self._tasks.handle(task): questions for task, questions in followed.items()}
        if id and self._handle(id).full_id not in followed:
            submission = self._submission(id, input_of(self._turns[-1].message))
            if is_new:
                submission = await self._in_full(submission, overtakes=bool(resume) and passes)
            tasks[await self._caller.submit(submission)] = []
        return tasks

    async def _decide(self, entries: list[ui.ResumeEntry]) -> None:
        """Decide what is still open. For the rest, the stream says which decision stands."""
        decisions = {}
        for entry in entries:
            asked = await self._tasks.handle(self._askers[entry.interrupt_id].task).status()
            for question in asked.waiting_for:
                if question.id != entry.interrupt_id:
                    continue
                if question.signal:
                    check_passed_by(question, entry)
                    continue
                if not self._tasks.access.may("decide"):
                    raise CallboardError(
                        "forbidden",
                        f"{self._tasks.access.identity!r} may not decide this: it takes the role "
                        "'approve'. Resume again once someone who has it has decided.",
                    )
                decisions[question.id] = decision_of(question, entry)
        for id, decision in decisions.items():
            try:
                await self._tasks.decide(id, *decision)
            except CallboardError as error:
                if error.code != "already_decided":
                    raise

    async def _asker(self, question: str) -> Status:
        asker, bound = await self._tasks.asker_of(question), self._tasks.access.tenant
        thread = self._run.thread_id
        if not asker or asker.session != full_name(thread, asker.tenant, bound, "A thread's id"):
            raise unknown_interrupt(question)
        return asker

    async def _attempt(self) -> tuple[str, bool]:
        """Return the id of the last message's task, and whether it has yet to be submitted.

        A new run starts a failed task afresh, unless that could repeat an action.
        """
        first, failed = self._id_of(self._turns[-1]), None
        ids = (f"{first}-{number}" if number > 1 else first for number in count(1))
        while status := await self._handle(id := next(ids)).lookup(search=False):
            result = status.result
            if result.status != "failed" or result.actions or not self._tasks.access.sees(status):
                return id, False
            opened = await self._handle(failed := id).opening()
            if not opened or opened.request.metadata.get(RUN_KEY) == self._run.run_id:
                return id, False
        return (failed, False) if failed and self._run.resume else (id, True)

    async def _in_full(self, submission: Submission, *, overtakes: bool) -> Submission:
        options = self._options
        return submission._replace(
            history=await self._history(),
            metadata={**(options.metadata or {}), RUN_KEY: self._run.run_id},
            if_busy=options.if_busy or ("overtake" if overtakes else None),
            priority=options.priority,
            budget=options.budget,
            deadline=options.deadline,
        )

    async def _history(self) -> list[tuple[object, object]]:
        """Return the earlier turns of a thread that began elsewhere, if the session has none.

        A message with no answer is left out, since a guard may have refused it.
        """
        earlier = self._turns[:-1]
        # Only the ends are looked up, so that a long thread costs no more than a short one.
        ends = {self._id_of(turn) for turn in earlier[:1] + earlier[-1:]}
        if all([await self._handle(id).lookup(search=False) for id in ends]):
            return []
        session = TaskFilter(session=self._run.thread_id, tenant=self._tenant)
        is_read = self._tasks.deployment.plan_of(self._flow).reads_history
        is_taken = is_read and not (await self._tasks.listing.page(session, 1, None))[0]
        kept = [turn for turn in earlier if turn.answers and is_taken]
        self.lacks_messages = len(kept) < len(earlier)
        return [(input_of(turn.message), turn.answers[-1]) for turn in kept]

    def _id_of(self, turn: Turn) -> str:
        return f"agui-{digest(self._run.thread_id, turn.message.id)}"

    def _submission(self, id: str, input: object = None) -> Submission:
        return Submission(
            input, id, self._flow, self._run.thread_id, traceparent=self._trace, tenant=self._tenant
        )

    def _handle(self, id: str) -> TaskHandle:
        return self._tasks.handle(self._submission(id).full_id(self._tasks.access.tenant))


def unknown_interrupt(id: str) -> CallboardError:
    message = f"This thread has no interrupt {id[:100]!r}. Give the `id` of one that it was sent."
    return CallboardError("unknown_question", message)
