"""What the outside world was asked in a recorded task, and what it answered."""

from collections import defaultdict, deque
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from callboard._operations.prompts import request_of
from callboard._simulation.blame import Steps
from callboard._simulation.recorded_remote import MESSAGES, RecordedRemote
from callboard._simulation.recorded_waits import RecordedWaits
from callboard.actors.agent.evolve import evolve
from callboard.actors.agent.remote_state import operation_of
from callboard.actors.agent.state import AssignmentState
from callboard.contracts import plan
from callboard.contracts.base import Json
from callboard.contracts.conversation import StoredFiles
from callboard.contracts.entries import Entry, Event
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as a
from callboard.contracts.events import task as t
from callboard.contracts.files import File, blob_of, file_in_blob, with_files
from callboard.contracts.messages import SYSTEM_ACTORS, AgentMessage, Decide
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest
from callboard.contracts.signing import read_envelope
from callboard.observability.record import TaskRecord, open_payload

_MESSAGES = msgspec.json.Decoder(AgentMessage)
QuestionKey = tuple[str, str, str | None]


@dataclass(eq=False)
class ModelCall:
    request: ModelRequest
    input_hash: str
    answer: ModelReply | ModelFault | None = None
    """None if the call was aborted."""
    seconds: float = 0
    repeats: bool = False
    """The fault outlasted the agent's `max_wait`, so it answers every further try."""


@dataclass
class ToolUse:
    name: str
    arguments: Json
    output: Json = None
    failure: Failure | None = None
    ended: bool = False
    in_doubt: bool = False
    seconds: float = 0


@dataclass
class RecordedStep:
    """A call of `context.step`."""

    name: str
    arguments: Json
    ended: a.CallEnded
    output: object


@dataclass
class RecordedQuestion:
    asked: t.QuestionAsked
    decision: Decide | None = None
    by: str = ""
    is_closed: bool = False


def question_key(asked: t.QuestionAsked) -> QuestionKey:
    return asked.step, asked.purpose, asked.call


@dataclass
class Recording:
    """The calls of each assignment. One repeated after a crash or an outage counts once."""

    model_calls: dict[str, deque[ModelCall]] = field(default_factory=lambda: defaultdict(deque))
    tool_uses: dict[str, list[ToolUse]] = field(default_factory=lambda: defaultdict(list))
    questions: dict[QuestionKey, RecordedQuestion] = field(default_factory=dict)
    function_steps: dict[str, list[RecordedStep]] = field(default_factory=lambda: defaultdict(list))
    waits: RecordedWaits = field(default_factory=RecordedWaits)
    remotes: dict[str, RecordedRemote] = field(default_factory=dict)
    endings: int = 0
    """How many steps and calls have ended, which says how far a waiting task had got."""
    offers: dict[str, dict[str, a.Offer]] = field(default_factory=lambda: defaultdict(dict))
    lacked: dict[str, list[Failure]] = field(default_factory=lambda: defaultdict(list))
    """What each assignment noted before any call, such as a server that was down."""
    agents: dict[str, str] = field(default_factory=dict)
    instructions: dict[str, str] = field(default_factory=dict)
    """By assignment, where a template or function gave them."""
    stops: dict[str, Failure] = field(default_factory=dict)
    """The assignments that a quota stopped. That depended on other tasks, so it is an answer."""
    admitted: t.TaskAdmitted = field(default_factory=t.TaskAdmitted)
    steps: Steps = field(default_factory=Steps)

    def is_ending(self, event: Event, journal: str) -> bool:
        """A remote agent's calls do not count, since their number depends on timing."""
        return isinstance(event, t.StepEnded | a.CallEnded) and journal not in self.remotes


def recording_of(record: TaskRecord) -> Recording:
    recording = Recording(steps=Steps(event for entry in record.router for event in entry.events))
    for (actor, assignment), entries in record.journals.items():
        if actor not in SYSTEM_ACTORS:
            recording.agents[assignment] = actor
            _read_assignment(recording, record, assignment, entries)
        events = (event for entry in entries for event in entry.events)
        recording.endings += sum(recording.is_ending(event, assignment) for event in events)
    by_id: dict[str, RecordedQuestion] = {}
    _read_waits(recording.waits, record)
    for entry in record.router:
        for event in entry.events:
            if isinstance(event, t.QuestionClosed):
                if event.question not in by_id:
                    continue  # It was a wait.
                by_id[event.question].is_closed = True
            if isinstance(event, t.TaskAdmitted):
                recording.admitted = event
            elif isinstance(event, t.LoanRefused) and event.failure.code == "quota_exhausted":
                recording.stops[event.assignment] = event.failure
            elif isinstance(event, t.QuestionAsked) and not event.question.signal:
                by_id[event.question.id] = question = RecordedQuestion(event)
                remote = recording.remotes.get(event.assignment or "")
                if not remote or event.purpose != "remote" or event.call in remote.asks:
                    recording.questions[question_key(event)] = question
            elif isinstance(event, t.QuestionClosed) and event.by and entry.heard:
                envelope = read_envelope((entry.heard.proof or "").encode())
                body = open_payload(envelope, record.blobs, _MESSAGES).body
                if isinstance(body, Decide):
                    body = replace(body, value=with_files(body.value, _loaded(body.files, record)))
                    by_id[event.question].decision, by_id[event.question].by = body, event.by
    return recording


def _read_waits(waits: RecordedWaits, record: TaskRecord) -> None:
    events = [event for entry in record.router for event in entry.events]
    forbidden = {e.id for e in events if isinstance(e, t.SignalTaken) and e.question is None}
    for event in events:
        match event:
            case t.QuestionAsked(purpose="signal"):
                waits.asked(event)
            case t.QuestionClosed():
                waits.closed(event.question)
            case t.SignalReceived(signal=signal) if event.id not in forbidden:
                waits.received(event, with_files(signal.value, _loaded(signal.files, record)))


def _read_assignment(
    recording: Recording, record: TaskRecord, assignment: str, entries: list[Entry]
) -> None:
    """Read one assignment's calls. Prompts are not stored, so each is rebuilt from the state."""
    state, calls, uses = AssignmentState(), recording.model_calls[assignment], dict[str, ToolUse]()
    outage: list[ModelCall] = []
    by_effect: dict[str, ModelCall] = {}
    for entry in entries:
        for event in entry.events:
            match event:
                case a.Parked(call=plan.MODEL):
                    outage += _take_last_faults(calls)
                case a.Assigned(brief=brief) if brief.is_remote:
                    recording.remotes[assignment] = RecordedRemote()
                case a.Assigned(brief=brief):
                    for offer in brief.offers:
                        recording.offers[offer.source][offer.tool.name] = offer
                case a.Instructed():
                    recording.instructions[assignment] = event.instructions
                case a.Noted(note=note) if not state.calls:
                    recording.lacked[assignment].append(note)
                case a.ModelRequested():
                    calls.append(ModelCall(request_of(state, event), event.input_hash))
                    by_effect[event.effect] = calls[-1]
                case a.ModelAnswered(reply=answer) | a.ModelFailed(fault=answer):
                    tried = by_effect[event.effect]
                    tried.answer, tried.seconds = answer, event.seconds
                    outage = outage if isinstance(answer, ModelFault) else []
                case a.ModelLost(reason="crash"):
                    calls.remove(by_effect[event.effect])
                case a.ToolStarted(call=id) if _is_replayed_in_turn(state, id):
                    call = state.calls[id]
                    # A grant may hold validated arguments, but a tool is given the raw ones.
                    arguments = call.arguments if call.edited else call.made.arguments
                    uses.setdefault(id, ToolUse(call.made.name, arguments))
                case a.ToolStopped(call=id) if id in uses:
                    uses[id].seconds = event.seconds if event.outcome == "done" else 0
                    uses[id].failure = event.failure if event.outcome == "unknown" else None
                    uses[id].in_doubt = event.in_doubt
                case a.ToolSettled(call=id) if id in uses:
                    uses[id].in_doubt = event.in_doubt
                case a.CallEnded(call=id) if id in uses:
                    uses[id].output = _output_of(event, record)
                    uses[id].failure, uses[id].ended = event.failure, True
                case a.CallEnded(call=id) if (made := state.calls[id].made).kind == "step":
                    step = RecordedStep(made.name, made.arguments, event, _output_of(event, record))
                    recording.function_steps[assignment].append(step)
            if remote := recording.remotes.get(assignment):
                output = _output_of(event, record) if isinstance(event, a.CallEnded) else None
                remote.read(state, event, output)
            evolve(state, event, entry.time)
    recording.tool_uses[assignment] = list(uses.values())
    if outage:
        calls.append(last := [*outage, *_take_last_faults(calls)][-1])
        last.repeats = True


def _is_replayed_in_turn(state: AssignmentState, call: str) -> bool:
    made = state.calls[call].made
    return operation_of(made) in MESSAGES if state.remote else made.name != "read_ref"


def _output_of(ended: a.CallEnded, record: TaskRecord) -> Json:
    whole = ended.ref and record.blobs.get(ended.ref.removeprefix("ref:"))
    output = msgspec.json.decode(whole) if whole else ended.output
    return with_files(output, _loaded(ended.files, record))


def _take_last_faults(calls: deque[ModelCall]) -> list[ModelCall]:
    """Remove the failed tries of the last prompt, and return them in order."""
    faults: list[ModelCall] = []
    while calls and isinstance(calls[-1].answer, ModelFault):
        if faults and calls[-1].input_hash != faults[0].input_hash:
            break
        faults.insert(0, calls.pop())
    return faults


def _loaded(files: StoredFiles, record: TaskRecord) -> dict[str, File]:
    blobs = {file["ref"]: record.blobs.get(blob_of(file["ref"])) for file in files}
    return {ref: file for ref, blob in blobs.items() if blob and (file := file_in_blob(blob))}
