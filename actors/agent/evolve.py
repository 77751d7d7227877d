"""How each event changes an assignment's state."""

from msgspec import UNSET
from msgspec.structs import replace

from callboard.actors.agent import guest_prompts
from callboard.actors.agent.effects import KEPT_SECONDS, Batch
from callboard.actors.agent.remote_state import RemoteState
from callboard.actors.agent.state import AssignmentState, Call, Failing, Round, is_usable_summary
from callboard.actors.runtime.turn import Evolver
from callboard.contracts.events import assignment as e
from callboard.contracts.packing import encode
from callboard.contracts.plan import MODEL
from callboard.contracts.usage import Usage
from callboard.contracts.values import REF, as_text, blob_name, digest

State = AssignmentState
evolve: Evolver[State] = Evolver()


@evolve.on(e.Assigned)
def _assigned(state: State, event: e.Assigned, time: float) -> None:
    state.assigned, state.output_limit = event, event.brief.max_output_tokens
    state.refs.update(REF.findall(as_text(event.order.input)))
    state.untrusted, state.validated = event.order.untrusted, dict(event.order.validated)
    state.remote = RemoteState() if event.brief.is_remote else None


@evolve.on(e.OfferTightened)
def _tightened(state: State, event: e.OfferTightened, time: float) -> None:
    name = event.offer.tool.name
    offers = tuple(event.offer if o.tool.name == name else o for o in state.brief.offers)
    state.assigned = e.Assigned(state.order, replace(state.brief, offers=offers))


@evolve.on(e.OutputDrafted)
def _drafted(state: State, event: e.OutputDrafted, time: float) -> None:
    state.draft = event


@evolve.on(e.InstructionsRequested)
def _instructions_requested(state: State, event: e.InstructionsRequested, time: float) -> None:
    state.effects[event.effect] = event


@evolve.on(e.GuardsStarted)
def _guards_started(state: State, event: e.GuardsStarted, time: float) -> None:
    state.effects[event.effect] = event


@evolve.on(e.Instructed)
def _instructed(state: State, event: e.Instructed, time: float) -> None:
    brief = replace(state.brief, instructions=event.instructions, awaits_instructions=False)
    state.assigned = e.Assigned(state.order, brief)
    state.refs.update(event.refs)


@evolve.on(e.Borrowed)
def _borrowed(state: State, event: e.Borrowed, time: float) -> None:
    state.borrowing, state.borrowed_at = True, time


@evolve.on(e.LoanReceived)
def _loan_received(state: State, event: e.LoanReceived, time: float) -> None:
    state.borrowing, state.lent = False, state.lent + event.amount
    state.loan_expires = event.expires


@evolve.on(e.LoanReturned)
def _loan_returned(state: State, event: e.LoanReturned, time: float) -> None:
    state.returned += event.amount


@evolve.on(e.ModelAdopted)
def _model_adopted(state: State, event: e.ModelAdopted, time: float) -> None:
    state.adopted = event


@evolve.on(e.Prompted)
def _prompted(state: State, event: e.Prompted, time: float) -> None:
    asked = guest_prompts.expanded(state, event)
    made = e.CallMade(event.call, guest_prompts.NAME, asked, kind="model")
    state.calls[event.call] = state.open_calls[event.call] = Call(
        made, asked, 0, 0, phase="prompted"
    )
    state.blocked_in = state.last_run


@evolve.on(e.ModelRequested)
def _model_requested(state: State, event: e.ModelRequested, time: float) -> None:
    state.effects[event.effect], state.input_checked = event, True
    state.last_reserved = event.reserved


@evolve.on(e.FunctionStarted)
def _function_started(state: State, event: e.FunctionStarted, time: float) -> None:
    state.effects[event.effect] = event
    if event.validating:
        return
    state.input_checked, state.last_run = True, event.effect
    if state.answers:
        in_order = sorted(state.answers, key=lambda call: int(call.id[1:]))
        answers = tuple((call.request, call.result) for call in in_order if call.result)
        state.batches.append(Batch(answers, state.open_requests))
        state.suspended_seconds += min(max(time - state.stopped_at, 0), KEPT_SECONDS)
        state.answers = []


@evolve.on(e.ModelAnswered)
def _model_answered(state: State, event: e.ModelAnswered, time: float) -> None:
    requested: e.ModelRequested = state.close(event.effect, event.seconds, time)
    state.charge(event.usage)
    state.model_failures = 0
    state.failing.pop(MODEL, None)
    if requested.call:
        _call_ended(state, guest_prompts.answered(state, requested, event.reply, time), time)
    elif requested.purpose == "answer":
        reply = event.reply
        state.steps += 1
        state.rounds.append(Round(reply))
        state.last_said = reply.text or state.last_said
        state.measured = (0, 0) if reply.estimated else (requested.input_bytes, reply.input_tokens)
        state.citations |= dict.fromkeys(reply.citations)
    elif not is_usable_summary(event.reply):
        state.failed_summaries += 1


@evolve.on(e.ModelFailed)
def _model_failed(state: State, event: e.ModelFailed, time: float) -> None:
    requested: e.ModelRequested = state.close_failed(MODEL, event.effect, event.seconds, time)
    state.failing[MODEL].retry_after_seconds = event.fault.retry_after_seconds or 0
    if event.usage:
        state.charge(event.usage)
    elif event.fault.maybe_billed:
        state.charged += requested.reserved
        state.usage += Usage(unreported_calls=1)
    if requested.call:
        state.calls[requested.call].failures += 1
        if failure := guest_prompts.failure_to_pass_on(event.fault):
            del state.failing[MODEL]
            _call_ended(state, e.CallEnded(requested.call, failure=failure), time)
    elif source := state.files_to_leave_out(event.fault):
        state.files_left_out.add(source)
        state.measured = (0, 0)
        state.detach_rounds()
    elif event.fault.starved:
        state.failed_summaries += requested.purpose == "summary"
    elif event.fault.kind == "overflow":
        state.overflows += 1
    else:
        state.model_failures += 1


@evolve.on(e.ModelLost)
def _model_lost(state: State, event: e.ModelLost, time: float) -> None:
    state.lost[event.effect] = state.close(event.effect, event.seconds, time).reserved
    state.charged += state.lost[event.effect]
    state.usage += Usage(unreported_calls=1)
    state.last_said = event.partial or state.last_said


@evolve.on(e.ModelSettled)
def _model_settled(state: State, event: e.ModelSettled, time: float) -> None:
    before = state.charged
    state.charged -= state.lost.pop(event.effect)
    state.usage -= Usage(unreported_calls=1)
    state.charge(event.usage)
    if state.loan_expires is not None:
        # Under a quota, a refund could move money from one period into the next.
        state.charged = state.charged.at_least(before)


@evolve.on(e.ReplyRefused)
def _reply_refused(state: State, event: e.ReplyRefused, time: float) -> None:
    state.rounds[-1].correction = event.correction
    state.corrections += not (event.too_early or event.by_guard)
    state.refusals += event.by_guard
    state.draft = None
    state.reminders += event.too_early


@evolve.on(e.OutputLimitRaised)
def _limit_raised(state: State, event: e.OutputLimitRaised, time: float) -> None:
    state.output_limit = event.tokens
    if not event.after_fault:
        state.rounds.pop()


@evolve.on(e.ResultsShortened)
def _shortened(state: State, event: e.ResultsShortened, time: float) -> None:
    state.result_characters, state.overflows, state.measured = event.characters, 0, (0, 0)
    for call, result in state.unstored_results(event.characters):
        call.result = replace(result, ref=(ref := f"ref:{blob_name(encode(result.output))}"))
        state.refs.add(ref)
    state.detach_rounds()


@evolve.on(e.Compacted)
def _compacted(state: State, event: e.Compacted, time: float) -> None:
    state.summarised += [call for round in state.rounds[: event.rounds] for call in round.calls]
    del state.rounds[: event.rounds]
    state.summary, state.overflows, state.measured = event.note, 0, (0, 0)
    state.detach_rounds()


@evolve.on(e.Paused)
def _paused(state: State, event: e.Paused, time: float) -> None:
    state.effects[event.effect] = event
    if event.call:
        state.calls[event.call].phase = "running"


@evolve.on(e.Resumed)
def _resumed(state: State, event: e.Resumed, time: float) -> None:
    call = state.effects[event.effect].call
    state.close_failed(call or MODEL, event.effect, event.seconds, time)
    if call:
        state.calls[call].phase = "ready"


@evolve.on(e.Parked)
def _parked(state: State, event: e.Parked, time: float) -> None:
    failing = state.failing.setdefault(event.call, Failing(time))
    state.worked_seconds, failing.seconds = state.worked_seconds - failing.seconds, 0
    failing.parked, failing.is_asleep, failing.tries = event, True, failing.tries + event.tried
    failing.parked_at = time


@evolve.on(e.Woken)
def _woken(state: State, event: e.Woken, time: float) -> None:
    state.failing[event.call].is_asleep = False


@evolve.on(e.SleepStarted)
def _sleep_started(state: State, event: e.SleepStarted, time: float) -> None:
    call = state.calls[event.call]
    call.phase, call.is_sleeping, call.sleep_seconds = "sent", True, event.seconds


@evolve.on(e.SleepEnded)
def _sleep_ended(state: State, event: e.SleepEnded, time: float) -> None:
    call = state.calls[event.call]
    call.phase, call.is_sleeping, call.has_slept = "new", False, True


@evolve.on(e.FunctionStopped)
def _function_stopped(state: State, event: e.FunctionStopped, time: float) -> None:
    state.close(event.effect, event.seconds, time)
    state.longest_run_seconds = max(state.longest_run_seconds, event.seconds)
    state.refs.update(event.refs)
    state.stopped_at = time
    if event.spare_signals is not UNSET:
        state.spare_signals = event.spare_signals
    if event.waits_on:
        state.blocked_in = state.last_run
    if event.checked is not UNSET:
        state.input_checked, state.input = True, event.checked
        state.validated |= event.validated


@evolve.on(e.CallMade)
def _call_made(state: State, event: e.CallMade, time: float) -> None:
    state.blocked_in, key = state.last_run, digest(event.name, event.arguments)
    identical = [] if event.kind else state.identical.setdefault(key, [])
    occurrence = len(identical) if event.occurrence is None else event.occurrence
    identical.append(call := Call(event, event.arguments, occurrence, state.steps, event.checked))
    call.marks = event.validated
    state.calls[call.id] = state.open_calls[call.id] = call
    if state.rounds:
        state.rounds[-1].calls.append(call)


@evolve.on(e.CallSent)
def _call_sent(state: State, event: e.CallSent, time: float) -> None:
    call = state.calls[event.call]
    call.phase, call.has_undo = "sent", event.has_undo
    state.failing.pop(event.call, None)


@evolve.on(e.CallGranted)
def _call_granted(state: State, event: e.CallGranted, time: float) -> None:
    call = state.calls[event.call]
    call.phase, call.arguments, call.grants = "ready", event.arguments, call.grants + 1
    call.edited, call.marks = call.edited or event.edited, call.marks | event.validated
    call.checked = None if event.edited else event.checked or call.made.checked
    call.outcome = "skipped" if call.grants == 1 else "unknown"


@evolve.on(e.ToolStarted)
def _tool_started(state: State, event: e.ToolStarted, time: float) -> None:
    state.effects[event.effect] = event
    state.calls[event.call].phase = "running"


@evolve.on(e.ToolStopped)
def _tool_stopped(state: State, event: e.ToolStopped, time: float) -> None:
    if event.outcome == "failed":
        state.close_failed(event.call, event.effect, event.seconds, time)
    else:  # A hung call uses no working time, or none would be left to use a person's answer.
        state.close(event.effect, 0 if event.outcome == "unknown" else event.seconds, time)
    call = state.calls[event.call]
    call.phase = "sent" if event.outcome == "unknown" else "ready"
    call.failures += event.outcome == "failed"
    timed_out = event.failure and event.failure.code == "timeout"
    call.outcome = "unknown" if event.outcome == "lost" or timed_out else event.outcome
    if event.in_doubt:
        state.in_doubt[call.id] = None
    if event.outcome == "unknown":
        state.given_up[event.effect] = (call.id, call.grants)


@evolve.on(e.ToolSettled)
def _tool_settled(state: State, event: e.ToolSettled, time: float) -> None:
    _, grant = state.given_up.pop(event.effect)
    state.validated |= event.validated
    if (call := state.calls[event.call]).grants == grant:
        call.outcome = event.outcome
    if event.in_doubt:
        state.in_doubt[call.id] = None


@evolve.on(e.CallEnded)
def _call_ended(state: State, event: e.CallEnded, time: float) -> None:
    call = state.open_calls.pop(event.call)
    state.failing.pop(event.call, None)
    call.phase, call.result, offered = "ended", event, len(state.offers)
    call.ended_at = time
    if remote := state.remote:
        remote.apply(call.made, event, time)
        if event.output and remote.open_task and not state.relayed_question:
            state.worked_seconds += call.sleep_seconds  # The remote agent was at work meanwhile.
    elif state.brief.model is None:
        state.answers.append(call)
    state.refs.update(event.refs, [event.ref] if event.ref else ())
    if len(state.offers) != offered:
        state.detach_rounds()
    state.untrusted |= event.untrusted
    state.validated |= event.validated


@evolve.on(e.Noted)
def _noted(state: State, event: e.Noted, time: float) -> None:
    state.notes[event.note] = None


@evolve.on(e.Halted)
def _halted(state: State, event: e.Halted, time: float) -> None:
    state.halted = event


@evolve.on(e.AssignmentEnded)
def _ended(state: State, event: e.AssignmentEnded, time: float) -> None:
    state.ended = True
