"""What an agent knows about one assignment, and how each event changes it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import UNSET
from msgspec.structs import replace

from callboard.actors.agent.resolved import READ_REF
from callboard.actors.runtime.turn import Evolver
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import ActionOutcome, Assign, Outage
from callboard.contracts.models import Citation, ModelFault, ModelReply
from callboard.contracts.packing import encode
from callboard.contracts.plan import MODEL
from callboard.contracts.usage import NANO, NOTHING, Amount, Usage
from callboard.contracts.values import REF, as_text, blob_name, digest

Phase = Literal["new", "sent", "ready", "running", "ended"]
"""A call is `sent` while it waits for the router, and `ready` when it may be started."""


@dataclass(slots=True)
class Call:
    made: e.CallMade
    arguments: Json
    occurrence: int
    """Distinguishes its idempotency key from those of identical calls."""
    round: int
    checked: Json = None
    """The arguments after users' validators. None if there are none, or they have yet to run."""
    marks: dict[str, str] = field(default_factory=dict)
    """For this call alone: an identical later call is validated afresh."""
    phase: Phase = "new"
    grants: int = 0
    edited: bool = False
    failures: int = 0
    outcome: ActionOutcome = "skipped"
    result: e.CallEnded | None = None

    @property
    def id(self) -> str:
        return self.made.call


@dataclass(slots=True)
class Failing:
    """A tool call, or the model call, that has failed or been stopped and is not over yet."""

    since: float
    seconds: float = 0
    """The working time that its tries have used. It is given back if the call is parked."""
    retry_after_seconds: float = 0
    parked: e.Parked | None = None
    """The last time that it was parked."""
    parked_at: float = 0
    is_asleep: bool = False
    tries: int = 0
    """How often it has been parked after a failure."""


@dataclass(slots=True)
class Round:
    reply: ModelReply
    calls: list[Call] = field(default_factory=list)
    correction: str | None = None
    detached: bool = False
    """What came before it in the prompt has changed since, which voids signed reasoning."""
    messages: list[dict[str, Json]] | None = None
    """The round's messages, cached because every later prompt repeats them."""


@dataclass(slots=True)
class AssignmentState:
    assigned: e.Assigned | None = None
    halted: e.Halted | None = None
    ended: bool = False
    effects: dict[str, Any] = field(default_factory=dict)
    """The event that opened each effect that is still open."""
    worked_seconds: float = 0
    worked_until: float = 0
    longest_run_seconds: float = 0
    notes: dict[Failure, None] = field(default_factory=dict)
    refs: set[str] = field(default_factory=set)
    untrusted: bool = False
    last_said: str = ""
    citations: dict[Citation, None] = field(default_factory=dict)
    input_checked: bool = False
    input: Json = None
    """What users' validators made of the input, for the agent's function."""
    validated: dict[str, str] = field(default_factory=dict)

    rounds: list[Round] = field(default_factory=list)
    steps: int = 0
    corrections: int = 0
    model_failures: int = 0
    output_limit: int = 0
    measured: tuple[int, int] = (0, 0)
    """The bytes of the last prompt that the next one extends, and the tokens reported for it."""
    overflows: int = 0
    """How many calls in a row the server has found too long."""
    result_characters: int | None = None
    files_left_out: set[str] = field(default_factory=set)
    """Whose files the prompt only names: those of the `history`, or of the `results`."""
    summary: str = ""
    failed_summaries: int = 0
    summarised: list[Call] = field(default_factory=list)

    calls: dict[str, Call] = field(default_factory=dict)
    open_calls: dict[str, Call] = field(default_factory=dict)
    identical: dict[str, list[Call]] = field(default_factory=dict)
    """Every call, by the digest of its name and arguments."""
    in_doubt: dict[str, None] = field(default_factory=dict)
    """The `once` calls that failed with no proof that they did nothing."""
    given_up: dict[str, tuple[str, int]] = field(default_factory=dict)
    """For each start of a tool with an unknown outcome: its call, and which grant it used."""
    failing: dict[str, Failing] = field(default_factory=dict)

    usage: Usage = field(default_factory=Usage)
    charged: Amount = NOTHING
    lent: Amount = NOTHING
    returned: Amount = NOTHING
    borrowing: bool = False
    borrowed_at: float = 0
    loan_expires: float | None = None
    lost: dict[str, Amount] = field(default_factory=dict)

    @property
    def order(self) -> Assign:
        assert self.assigned
        return self.assigned.order

    @property
    def brief(self) -> e.Brief:
        assert self.assigned
        return self.assigned.brief

    @property
    def offers(self) -> tuple[e.Offer, ...]:
        """`read_ref` is offered as soon as there is something to read."""
        offers = self.brief.offers
        listed = any(offer.tool.name == READ_REF.tool.name for offer in offers)
        wanted = self.refs and not listed and not self.order.summary_tokens
        return (*offers, READ_REF) if wanted else offers

    def offer_for(self, call: Call) -> e.Offer | None:
        return next((offer for offer in self.offers if offer.tool.name == call.made.name), None)

    def calls_like(self, name: str, arguments: Json) -> list[Call]:
        return self.identical.get(digest(name, arguments), [])

    def unstored_results(self, longer_than: int) -> list[tuple[Call, e.CallEnded]]:
        """Return the results in the conversation that need a ref if they are cut to this length."""
        return [
            (call, call.result)
            for round in self.rounds
            for call in round.calls
            if call.result and not call.result.ref and call.made.name != READ_REF.tool.name
            if len(as_text(call.result.output)) > longer_than
        ]

    @property
    def holding(self) -> Amount:
        """The unspent part of its loans. Negative only if a server reported impossible usage."""
        return self.lent - self.returned - self.charged

    def can_reserve(self, amount: Amount, now: float) -> bool:
        expires = self.loan_expires
        # A loan that was asked for after its end is from a router whose clock is behind ours.
        has_expired = expires is not None and self.borrowed_at < expires <= now
        return self.holding.covers(amount) and not has_expired

    @property
    def outages(self) -> tuple[Outage, ...]:
        """What it waits for. A call counts until it succeeds, so also while it is tried again."""
        if not self.failing or self.halted:
            return ()
        parked = (each.parked for each in self.failing.values())
        return tuple({p.outage.service: p.outage for p in parked if p}.values())

    def is_asleep(self, call: str) -> bool:
        return call in self.failing and self.failing[call].is_asleep

    def close_failed(self, call: str, effect: str, seconds: float, time: float) -> Any:
        """Close a call's failed try, or the pause after it."""
        before, opened = self.worked_seconds, self.close(effect, seconds, time)
        self.failing.setdefault(call, Failing(time)).seconds += self.worked_seconds - before
        return opened

    def close(self, effect: str, seconds: float, time: float) -> Any:
        """Close an effect and return its opening event. Overlapping time is counted once."""
        self.worked_seconds += max(0.0, min(seconds, time - self.worked_until))
        self.worked_until = max(self.worked_until, time if seconds else 0)
        return self.effects.pop(effect)

    def charge(self, usage: Usage) -> None:
        self.usage += usage
        tokens = usage.input_tokens + usage.output_tokens
        self.charged += Amount(tokens, round((usage.usd or 0) * NANO))

    def files_to_leave_out(self, fault: ModelFault) -> str | None:
        """One earlier file must not fail every later task of a session, or overflow every call."""
        too_long = fault.kind == "overflow"
        found = {
            "history": (too_long or fault.about_a_file)
            and any(x.files for x in self.order.history),
            "results": too_long and any(c.result and c.result.files for c in self.calls.values()),
        }
        return next((k for k, v in found.items() if v and k not in self.files_left_out), None)

    def detach_rounds(self) -> None:
        for each in self.rounds:
            each.detached, each.messages = True, None


def is_usable_summary(reply: ModelReply) -> bool:
    return bool(reply.text.strip()) and not reply.cut_off


State = AssignmentState
evolve: Evolver[State] = Evolver()


@evolve.on(e.Assigned)
def _assigned(state: State, event: e.Assigned, time: float) -> None:
    state.assigned, state.output_limit = event, event.brief.max_output_tokens
    state.refs.update(REF.findall(as_text(event.order.input)))
    state.untrusted, state.validated = event.order.untrusted, dict(event.order.validated)


@evolve.on(e.OfferTightened)
def _tightened(state: State, event: e.OfferTightened, time: float) -> None:
    name = event.offer.tool.name
    offers = tuple(event.offer if o.tool.name == name else o for o in state.brief.offers)
    state.assigned = e.Assigned(state.order, replace(state.brief, offers=offers))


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


@evolve.on(e.ModelRequested)
def _model_requested(state: State, event: e.ModelRequested, time: float) -> None:
    state.effects[event.effect], state.input_checked = event, True


@evolve.on(e.FunctionStarted)
def _function_started(state: State, event: e.FunctionStarted, time: float) -> None:
    state.effects[event.effect] = event
    state.input_checked |= not event.validating


@evolve.on(e.ModelAnswered)
def _model_answered(state: State, event: e.ModelAnswered, time: float) -> None:
    requested: e.ModelRequested = state.close(event.effect, event.seconds, time)
    state.charge(event.usage)
    state.model_failures = 0
    state.failing.pop(MODEL, None)
    if requested.purpose == "answer":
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
    if source := state.files_to_leave_out(event.fault):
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
    state.corrections += 1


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


@evolve.on(e.FunctionStopped)
def _function_stopped(state: State, event: e.FunctionStopped, time: float) -> None:
    state.close(event.effect, event.seconds, time)
    state.longest_run_seconds = max(state.longest_run_seconds, event.seconds)
    state.refs.update(event.refs)
    if event.checked is not UNSET:
        state.input_checked, state.input = True, event.checked
        state.validated |= event.validated


@evolve.on(e.CallMade)
def _call_made(state: State, event: e.CallMade, time: float) -> None:
    identical = state.identical.setdefault(digest(event.name, event.arguments), [])
    occurrence = len(identical) if event.occurrence is None else event.occurrence
    identical.append(call := Call(event, event.arguments, occurrence, state.steps, event.checked))
    call.marks = event.validated
    state.calls[call.id] = state.open_calls[call.id] = call
    if state.rounds:
        state.rounds[-1].calls.append(call)


@evolve.on(e.CallSent)
def _call_sent(state: State, event: e.CallSent, time: float) -> None:
    state.calls[event.call].phase = "sent"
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
