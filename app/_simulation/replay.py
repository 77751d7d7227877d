"""Runs today's team on a record's answers, and finds the first thing that it asks differently."""

import asyncio
import dataclasses
import difflib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import msgspec
from msgspec.structs import astuple, replace

from callboard._hosting.deployment import Deployment
from callboard._simulation.blame import Steps, cause_of
from callboard._simulation.record_file import read_record_file
from callboard._simulation.recorded_remote import MESSAGES
from callboard._simulation.recorded_waits import RecordedWait
from callboard._simulation.recording import QuestionKey, Recording, question_key, recording_of
from callboard._simulation.sending import PlannedSignal
from callboard._simulation.simulation import Simulation
from callboard._tasks.handle import TaskHandle
from callboard.actors.agent.effect_runner import performing
from callboard.actors.agent.effects import StepResult
from callboard.actors.context import Context, step_request
from callboard.actors.models.base import GuestRequest
from callboard.actors.router.session.behaviour import Session
from callboard.actors.router.session.state import SessionState
from callboard.actors.tools.base import BoundTool, is_note_on
from callboard.actors.tools.shapes import JsonShape
from callboard.contracts.base import Json
from callboard.contracts.entries import Entry, Event, span_id
from callboard.contracts.errors import CallboardError, Failure, ToolError
from callboard.contracts.events.task import QuestionAsked, QuestionClosed, TaskAdmitted
from callboard.contracts.files import Files
from callboard.contracts.messages import ROUTER, AgentMessage, Stop
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest
from callboard.contracts.packing import encode
from callboard.contracts.routing import parent_of
from callboard.contracts.status import Result
from callboard.contracts.team import InstructionsSpec
from callboard.contracts.values import as_text, digest, sha256
from callboard.observability.record import open_record
from callboard.observability.verify import verify

MAX_DIFF_LINES = 40
_CONNECTING = ("sql_query", "recall", "remember", "web_search")


class Difference(AssertionError):  # noqa: N818 - a finding, not a fault
    """Today's team does not do what the record shows."""

    def __init__(
        self, step: str, message: str, recorded: object = None, today: object = None
    ) -> None:
        lines = difflib.unified_diff(
            _lines(recorded), _lines(today), "recorded", "today", lineterm=""
        )
        self.step, self.message = step, message
        self.diff = "\n".join(line[:300] for line in list(lines)[:MAX_DIFF_LINES])
        super().__init__(f"{step}: {message}\n{self.diff}".rstrip())


def _lines(value: object) -> list[str]:
    if value is None or isinstance(value, str):
        return (value or "").splitlines()
    return msgspec.json.format(encode(value)).decode().replace("\\n", "\n").splitlines()


def replay_record(
    record: Path, deployment: Callable[[], Deployment], deps: object = None
) -> Result:
    """Replay the record, and raise Difference at the first thing that differs."""
    sealed, roster = read_record_file(record)
    if faults := verify(sealed, roster):
        cure = "Export it again, and do not reformat it."
        raise CallboardError("bad_record", f"{record} has been changed: {faults[0]} {cure}")
    opened = open_record(sealed)
    was = opened.status.result if opened.status else None
    if not opened.opened or not was or was.status in ("running", "cancelled"):
        message = "Only a task that has completed, failed or is waiting can be replayed."
        raise CallboardError("bad_record", message)
    past = _RecordedEnvironment(sealed.task, recording_of(opened), was)
    request = opened.opened.request
    roles = {name: identity.roles for name, identity in roster.identities.items()}
    past.simulation = simulation = Simulation(past.instructing(deployment()), past, deps, roles)
    simulation.on_event, simulation.on_step = past.on_event, past.step
    simulation.start_at(opened.router[0].time)  # A sleep may be until a date.
    simulation.session = _RecordedSession(past.recording.admitted)

    async def submit() -> TaskHandle:
        await simulation.signed.put_blobs(sealed.task, sealed.blobs)
        alone = replace(request, after=None, if_busy="queue", seen_ended=())
        return await simulation.tasks().submit_request(sealed.task, alone)

    result = simulation.play(submit, signals=past.recording.waits.early)
    past.require_all_asked()
    if _ending(result) != _ending(was):
        raise past.difference(None, "task", "It ends differently.", _ending(was), _ending(result))
    return result


def _ending(result: Result) -> Json:
    return {
        "status": result.status,
        "output": result.output,
        "error": result.error and result.error.code,
    }


class _RecordedSession(Session):
    """Admits a task with what the recorded one was given."""

    def __init__(self, admitted: TaskAdmitted) -> None:
        self._admitted = admitted

    def initial(self) -> SessionState:
        history, summary, holders = astuple(self._admitted)
        authors = ("",) * len(history)
        return SessionState(
            history=history, authors=authors, summary=summary, holders=dict(holders)
        )


class _RecordedEnvironment:
    simulation: Simulation

    def __init__(self, task: str, recording: Recording, was: Result) -> None:
        self._task, self.recording, self.today = task, recording, Steps()
        self._was, self._endings = was, 0
        self._waits: dict[str, RecordedWait] = {}
        """By the id of today's question."""

    def on_event(self, event: Event, entry: Entry) -> None:
        self.today.add(event)
        self._endings += self.recording.is_ending(event, entry.instance)
        if isinstance(event, QuestionAsked) and (question := event.question).signal:
            if not (wait := self.recording.waits.take(event)):
                what = f"Its wait for the signal {question.signal} is not recorded."
                self.simulation.abandon(self.difference(event.step, question.step, what))
            self._waits[question.id] = wait = wait or RecordedWait(event)
            self._send(wait.at_start)
        elif isinstance(event, QuestionClosed) and event.question in self._waits:
            self._send(self._waits[event.question].at_end)

    def _send(self, signals: list[PlannedSignal]) -> None:
        for signal in signals:
            self.simulation.signals.add(signal)

    def instructing(self, deployment: Deployment) -> Deployment:
        """Take instructions that a function wrote from the record: it may read clocks and data."""

        def recorded() -> str:
            agent, step = performing.get()
            if step not in self.recording.instructions:
                what = "Its instructions come from a function, and none are recorded."
                self.simulation.abandon(self.difference(parent_of(step), agent, what))
            return self.recording.instructions.get(step, "")

        spec, from_record = deployment.definition.spec, InstructionsSpec(python=recorded)
        agents = spec.agents | {
            name: agent.model_copy(update={"instructions": from_record})
            for name, agent in spec.agents.items()
            if isinstance(agent.instructions, InstructionsSpec) and agent.instructions.python
        }
        spec = spec.model_copy(update={"agents": agents})
        definition = dataclasses.replace(deployment.definition, spec=spec)
        return dataclasses.replace(deployment, definition=definition)

    def difference(
        self, step: str | None, name: str, message: str, then: object = None, now: object = None
    ) -> Difference:
        """The difference seen at this step, or the earlier one that led to it."""
        if cause := cause_of(step, self.recording.steps, self.today):
            shows = f"{cause.message} That shows at {name}: {message}"
            return Difference(cause.step.name, shows, cause.recorded, cause.today)
        return Difference(name, message, then, now)

    async def model(self, agent: str, step: str, request: ModelRequest) -> ModelReply | ModelFault:
        calls, recorded_agent = (
            self.recording.model_calls[step],
            self.recording.agents.get(step, agent),
        )
        differs = partial(self.difference, parent_of(step), agent)
        if recorded_agent != agent:
            raise differs(f"It is called where {recorded_agent} was.")
        if not calls and (failure := self.recording.stops.get(step)):
            await self._stop(agent, step, failure)
        if not calls:
            raise differs("It makes a model call that is not recorded.", None, request.messages[-1])
        # A function's calls may be made at once, and so in any order.
        for call in calls if isinstance(request, GuestRequest) else [calls[0]]:
            if (
                sha256(encode(self._as_hashed(agent, request, call.request)))[:32]
                == call.input_hash
            ):
                break
        else:
            then = calls[0].request
            raise differs("Its prompt has changed.", then, self._as_hashed(agent, request, then))
        if not call.repeats:
            calls.remove(call)
        if call.answer is None:
            await _never()
        await asyncio.sleep(call.seconds)  # So that races and timeouts go the same way.
        return call.answer

    async def _stop(self, agent: str, step: str, failure: Failure) -> NoReturn:
        signed = self.simulation.signed
        stop = AgentMessage(
            id=f"{ROUTER}/{digest(step)}",
            task=self._task,
            step=step,
            sender=ROUTER,
            receiver=agent,
            body=Stop(failure),
            trace_id=digest(self._task),
            span_id=span_id(self._task, step),
            time=signed.bus.now(),
        )
        await signed.send(stop)
        await _never()

    def _as_hashed(self, agent: str, request: ModelRequest, recorded: ModelRequest) -> ModelRequest:
        """Leave out the files' data, and a default output limit, which depends on the release."""
        definition, messages = self.simulation.definition, list(request.messages)
        for at, message in enumerate(messages):
            if files := message.get("files"):
                stored = [{k: v for k, v in file.items() if k != "data"} for file in files]
                messages[at] = message | {"files": stored}
        is_set = definition.spec.models[definition.callable_model_of(agent) or ""].max_output_tokens
        limit = (request if is_set else recorded).max_output_tokens
        return replace(request, messages=messages, max_output_tokens=limit)

    async def tool(
        self, step: str, tool: BoundTool, arguments: dict[str, Json], context: Context
    ) -> object:
        remote, operation = self.recording.remotes.get(step), tool.name.rpartition(".")[2]
        if remote and self.simulation.definition.spec.agents[context.agent].a2a is not None:
            if operation not in MESSAGES:
                return await remote.answer(operation, arguments)
            remote.on_sent()
        uses = self.recording.tool_uses[step]
        use = next((u for u in uses if (u.name, u.arguments) == (tool.name, arguments)), None)
        if use is None:
            expected = {uses[0].name: uses[0].arguments} if uses else None
            what = f"Its call of {tool.name} is not recorded."
            made = {tool.name: arguments}
            self.simulation.abandon(
                self.difference(parent_of(step), context.agent, what, expected, made)
            )
            await _never()
        uses.remove(use)
        if not use.ended and not use.failure:
            await _never()
        await asyncio.sleep(use.seconds)
        if use.failure:
            # An outcome that nobody has yet supplied is unknown again, as after a timeout.
            code, message = use.failure.code if use.ended else "timeout", use.failure.message
            raise CallboardError(code, message) if use.in_doubt else ToolError(message, code=code)
        return use.output

    async def step(self, function: "partial[object]", files: Files) -> StepResult:
        (agent, assignment), asked = performing.get(), step_request(function)
        steps = self.recording.function_steps[assignment]
        step = next((each for each in steps if (each.name, each.arguments) == asked), None)
        if step is None:
            what = f"Its step {asked[0]} is not recorded, or not with these arguments."
            self.simulation.abandon(self.difference(parent_of(assignment), agent, what))
            await _never()
        steps.remove(step)
        output, ended = (own := Files()).take_from(step.output, "A recorded step"), step.ended
        files.blobs |= own.blobs
        return StepResult(
            output, ended.failure, ended.python_type, {**ended.validated, **own.marks}
        )

    async def person(self, asked: QuestionAsked) -> bool:
        question, past = asked.question, self.recording.questions.get(key := self._key(asked))
        differs = partial(self.difference, asked.step, question.step)
        if past is None and asked.purpose == "remote":
            return False  # It comes from the record, which ends before it was asked.
        if past is None:
            raise differs(f"A person is asked what is not recorded: {question.question}")
        then = {"arguments": past.asked.question.arguments, "input": past.asked.question.input}
        now = {"arguments": question.arguments, "input": question.input}
        if then != now:
            raise differs("A person is shown something else.", then, now)
        if decision := past.decision:
            del self.recording.questions[key]
            tasks = self.simulation.tasks(past.by)
            await tasks.decide(question.id, decision.decision, decision.value, decision.reason)
        return decision is not None

    def times_out(self, asked: QuestionAsked) -> bool:
        if asked.question.signal:
            return self._waits[asked.question.id].is_closed
        past = self.recording.questions.get(self._key(asked))
        return past is not None and past.is_closed

    def _key(self, asked: QuestionAsked) -> QuestionKey:
        """The ids of a remote agent's calls depend on how many checks came before."""
        remote = self.recording.remotes.get(asked.assignment or "")
        call = remote.recorded_call(asked.purpose) if remote else asked.call
        return question_key(replace(asked, call=call))

    def wakes(self) -> bool:
        return self._was.wakes_at is None or self._endings < self.recording.endings

    def stand_ins(self, source: str) -> list[BoundTool] | None:
        """Describe tools from the record, where opening them would connect to a server."""
        spec = self.simulation.definition.tool_spec(source)
        if spec.mcp is None and spec.builtin not in _CONNECTING:
            return None
        return [
            BoundTool(name, o.tool.description, JsonShape(o.tool.parameters), _never, o.untrusted)
            for name, o in self.recording.offers[source].items()
        ]

    def notes(self, source: str, step: str) -> list[Failure]:
        return [note for note in self.recording.lacked[step] if is_note_on(source, note)]

    def require_all_asked(self) -> None:
        recording = self.recording
        order = {step: place for place, step in enumerate(recording.steps.started)}
        for step in sorted(recording.agents, key=lambda step: order.get(parent_of(step) or "", 0)):
            differs = partial(self.difference, parent_of(step), recording.agents[step])
            if any(call.answer and not call.repeats for call in recording.model_calls[step]):
                raise differs("It no longer makes a model call that is recorded.")
            if use := next((use for use in recording.tool_uses[step] if use.ended), None):
                raise differs(f"It no longer calls {use.name}({as_text(use.arguments)[:200]}).")
            if left := recording.function_steps[step]:
                raise differs(f"It no longer has the step {left[0].name}.")
        if wait := recording.waits.first_unasked():
            message = f"It no longer waits for the signal {wait.question.signal}."
            raise self.difference(wait.step, wait.question.step, message)
        for past in recording.questions.values():
            question = past.asked.question
            if past.decision and not question.advisory and question.kind != "unknown_outcome":
                message = f"A person is no longer asked: {question.question}"
                raise self.difference(past.asked.step, question.step, message)


async def _never(*_: object) -> NoReturn:
    await asyncio.Event().wait()
    raise AssertionError
