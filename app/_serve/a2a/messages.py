"""What a message does: it starts a task, decides one of its questions, or sends it a signal.

A message's id is the key of whichever it did, so one that is sent again does nothing more.
"""

from collections.abc import Mapping

from a2a import types as a2a
from a2a.utils.errors import InvalidParamsError, UnsupportedOperationError
from msgspec import UNSET, UnsetType

from callboard._serve.a2a.request import Content, Options, arguments_of, converted
from callboard._serve.a2a.view import context_of, questions_of
from callboard._serve.auth import Bearer
from callboard._serve.exposed import ExposedFlow
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService, Verdict
from callboard._tasks.submissions import Submission, full_name
from callboard.contracts.base import Frozen, Json
from callboard.contracts.decisions import objection
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import Body, Decide, SendSignal
from callboard.contracts.status import ENDED, Question, Status
from callboard.contracts.values import digest, json_in, key_of

HOW_TO_DECIDE = 'Send a data part such as {"decision": "approve", "question": ID}.'


class Answer(Frozen, frozen=True, forbid_unknown_fields=True):
    """Unknown keys are refused, since a misspelt edit must not approve a call as it stands."""

    decision: Verdict
    value: Json | UnsetType = UNSET
    reason: str | None = None
    question: str | None = None


class Signal(Frozen, frozen=True, forbid_unknown_fields=True):
    signal: str
    value: Json = None


def _key_of(tasks: TaskService, message: a2a.Message) -> str:
    return f"a2a-{digest(tasks.access.identity, message.message_id)}"


async def start(
    caller: Bearer,
    flows: Mapping[str, ExposedFlow],
    request: a2a.SendMessageRequest,
    content: Content,
    traceparent: str,
) -> TaskHandle:
    caller.tasks.access.require("submit")
    metadata = dict(content.metadata)
    skill = metadata.pop("skill", None)
    flow = next(iter(flows.values())) if skill is None else flows.get(str(skill))
    if flow is None:
        cure = f"`metadata.skill` is one of {', '.join(flows)}."
        raise CallboardError("unknown_flow", f"There is no skill {skill!r:.80}. {cure}")
    options = converted(metadata.pop("callboard", None) or {}, Options, "metadata.callboard")
    id = _key_of(caller.tasks, request.message)
    submission = Submission(
        await flow.input_of(arguments_of(content, flow), content.files),
        id,
        flow.flow,
        request.message.context_id or id,
        metadata,
        deadline=options.deadline,
        traceparent=traceparent,
        tenant=request.tenant or None,
        priority=options.priority,
        budget=options.budget,
        if_busy=options.if_busy,
    )
    try:
        return await caller.submit(submission)
    except CallboardError as error:
        raise _reused_id() if error.code == "id_conflict" else error from None


class Reply:
    """A message to a task that exists."""

    def __init__(
        self, tasks: TaskService, task: TaskHandle, message: a2a.Message, content: Content
    ) -> None:
        self._tasks, self._task, self._content = tasks, task, content
        self._key, self._context = _key_of(tasks, message), message.context_id
        self._text = "\n".join(content.texts)

    async def deliver(self, status: Status) -> None:
        self._check_context(status)
        meant = self._meaning()
        named = meant.question if isinstance(meant, Answer) else None
        # A task shows the questions of one that it is queued behind.
        asker = (await self._tasks.asker_of(named) if named else None) or status
        if await self._is_repeat(asker.task, meant):
            return
        if (state := status.result.status) in ENDED:
            raise UnsupportedOperationError(
                f"The task is {state}, and takes no more messages. To go on with the "
                "conversation, send its `contextId` and no `taskId`."
            )
        if isinstance(meant, Signal):
            await self._task.signal(meant.signal, meant.value, self._key)
            return
        try:
            await self._decide(status, meant)
        except CallboardError:
            # A copy of this message may have got in first, through another gateway.
            if not await self._is_repeat(asker.task, meant):
                raise

    def _check_context(self, status: Status) -> None:
        bound = self._tasks.access.tenant
        given, own = (
            full_name(name or context_of(status), status.tenant, bound, "A `contextId`")
            for name in (self._context, "")
        )
        if given != own:
            raise InvalidParamsError("The task has another `contextId`. Leave it out.")

    def _meaning(self) -> Answer | Signal | None:
        """Return None for plain text."""
        data = self._content.data
        if self._content.files or len(data) > 1:
            cause = "A message to a task has one data part, or only text."
            raise CallboardError("bad_decision", f"{cause} Put a file in `value`, as a `$file`.")
        if not data:
            return None
        if isinstance(data[0], dict) and "signal" in data[0]:
            return converted(data[0], Signal, "The signal")
        answer = converted(data[0], Answer, "The answer", "bad_decision")
        if answer.decision == "approve":
            return answer
        if answer.value not in (UNSET, None):
            raise CallboardError("bad_decision", "A value goes only with the decision 'approve'.")
        return Answer(answer.decision, UNSET, answer.reason, answer.question)

    async def _is_repeat(self, task: str, meant: Answer | Signal | None) -> bool:
        earlier = await self._tasks.requests.sent_with(task, self._key)
        if earlier and not self._says(earlier, meant):
            raise _reused_id()
        return earlier is not None

    def _says(self, earlier: Body, meant: Answer | Signal | None) -> bool:
        """Values with files are not compared, since files are stored in another form."""
        match earlier, meant:
            case SendSignal(name, value, files=files), Signal():
                return name == meant.signal and (bool(files) or value == meant.value)
            case Decide(question, verdict, value, files=files), Answer():
                is_same = verdict == meant.decision and meant.question in (None, "", question)
                return is_same and (bool(files) or value == meant.value)
            case Decide(value=value, files=files), None:
                return bool(files) or value in (self._text, json_in(self._text))
        return False

    async def _decide(self, status: Status, answer: Answer | None) -> None:
        self._tasks.access.require("decide")
        question = _question_for(status, answer.question if answer else None)
        if answer and not answer.question and question.kind != "question":
            # Somebody may have decided meanwhile, and the sender has not seen this one.
            raise CallboardError("bad_decision", f"Name the question. {HOW_TO_DECIDE}")
        answer = answer or self._in_words(question)
        reason = answer.reason or ""
        await self._tasks.decide(question.id, answer.decision, answer.value, reason, self._key)

    def _in_words(self, question: Question) -> Answer:
        if question.kind != "question":
            cause = "This takes a decision, which text cannot give."
            raise CallboardError("bad_decision", f"{cause} {HOW_TO_DECIDE}")
        fits = not objection(question, Decide(question.id, "approve", self._text))
        return Answer("approve", self._text if fits else json_in(self._text))


def _question_for(status: Status, named: str | None) -> Question:
    asked = questions_of(status)
    if named:
        for question in (*asked, *status.reviews):
            if question.id == named:
                return question
        is_own = named.startswith(f"{key_of(status.task)}.")
        message = f"The task has no open question {named[:100]!r}. Get it to see how it stands."
        raise CallboardError("already_decided" if is_own else "unknown_question", message)
    if not asked or status.result.status != "waiting":
        raise CallboardError(
            "not_asked",
            "The task asks nothing now, so this message has no effect. For a new task in the "
            "conversation, send its `contextId` and no `taskId`.",
        )
    if len(asked) > 1 or asked[0].task != status.result.id:
        ids = ", ".join(question.id for question in asked)
        raise CallboardError("bad_decision", f"Name the question: {ids}. {HOW_TO_DECIDE}")
    return asked[0]


def _reused_id() -> CallboardError:
    message = "Another message has had this `messageId`. Give each message its own."
    return CallboardError("id_conflict", message)
