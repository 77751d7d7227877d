"""What an agent knows about one assignment. `evolve.py` applies events to it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from callboard.actors.agent.effects import Batch, Request
from callboard.actors.agent.remote_state import ASK, RemoteState, operation_of
from callboard.actors.agent.resolved import READ_REF
from callboard.actors.context import RequestKind
from callboard.actors.models.repeated import PromptHasher
from callboard.contracts.base import Json
from callboard.contracts.conversation import ActionOutcome, Exchange, Handoff, PastCall
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.messages import Assign, Outage
from callboard.contracts.models import Citation, ModelFault, ModelReply
from callboard.contracts.remote import NOT_CANCELLED
from callboard.contracts.usage import NANO, NOTHING, Amount, Usage
from callboard.contracts.values import as_text, digest

Phase = Literal["new", "sent", "ready", "running", "prompted", "ended"]
"""A call is `sent` while it waits for the router, and `ready` when it may be started. A function's
call of its model is `prompted` until it ends."""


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
    ended_at: float = 0
    is_sleeping: bool = False
    has_slept: bool = False
    sleep_seconds: float = 0
    has_undo: bool = False

    @property
    def id(self) -> str:
        return self.made.call

    @property
    def request(self) -> Request:
        """The call as a function agent asked for it."""
        made = self.made
        kind: RequestKind = made.kind or ("delegate" if made.delegate else "tool")
        return Request(made.name, made.arguments, kind)

    @property
    def is_timed(self) -> bool:
        return self.made.kind in ("sleep", "wait")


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
    notes: dict[Failure, None] = field(default_factory=dict)
    refs: set[str] = field(default_factory=set)
    untrusted: bool = False
    last_said: str = ""
    citations: dict[Citation, None] = field(default_factory=dict)
    input_checked: bool = False
    input: Json = None
    """What users' validators made of the input, for the agent's function."""
    validated: dict[str, str] = field(default_factory=dict)

    batches: list[Batch] = field(default_factory=list)
    answers: list[Call] = field(default_factory=list)
    """A function's calls that have ended since it last went on."""
    spare_signals: tuple[str, ...] = ()
    last_run: str = ""
    blocked_in: str = ""
    """The last effect in which the function got as far as it could."""
    longest_run_seconds: float = 0
    suspended_seconds: float = 0
    """How long its branches may have run on between effects."""
    stopped_at: float = 0

    remote: RemoteState | None = None

    adopted: e.ModelAdopted | None = None
    parts: list[Json] = field(default_factory=list)
    """Each message and tool that a function has sent to its model."""
    part_numbers: dict[bytes, int] = field(default_factory=dict)
    replies: dict[tuple[str, ...], ModelReply] = field(default_factory=dict)
    """The replies to a function that called tools, by the ids that it was given for the calls."""
    measured_call: Call | None = None
    """The function's call that `measured` is of."""

    rounds: list[Round] = field(default_factory=list)
    prompt_hasher: PromptHasher = field(default_factory=PromptHasher, compare=False, repr=False)
    steps: int = 0
    corrections: int = 0
    reminders: int = 0
    """How many answers have been sent back for `must_use`."""
    draft: e.OutputDrafted | None = None
    refusals: int = 0
    """How many drafts the guards have refused."""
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
    last_reserved: Amount = NOTHING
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
    def model_terms(self) -> e.Brief | e.ModelAdopted:
        """The model's names, limit and price, for either kind of agent."""
        return self.adopted or self.brief

    @property
    def is_calling_model(self) -> bool:
        return any(isinstance(opened, e.ModelRequested) for opened in self.effects.values())

    @property
    def offers(self) -> tuple[e.Offer, ...]:
        """`read_ref` is offered as soon as there is something to read."""
        offers = self.brief.offers
        listed = any(offer.tool.name == READ_REF.tool.name for offer in offers)
        wanted = self.refs and not listed and not self.order.summary_tokens
        return (*offers, READ_REF) if wanted else offers

    def offer_for(self, call: Call) -> e.Offer | None:
        offers = () if call.made.kind else self.offers
        return next((offer for offer in offers if offer.tool.name == call.made.name), None)

    @property
    def open_requests(self) -> tuple[Request, ...]:
        return tuple(call.request for call in self.open_calls.values())

    @property
    def unused_waits(self) -> tuple[str, ...]:
        unseen = (*self.open_calls.values(), *self.answers)
        return (*self.spare_signals, *(call.id for call in unseen if call.made.kind == "wait"))

    @property
    def relayed_question(self) -> Call | None:
        """The call that waits for a person's answer to a remote agent."""
        opened = self.open_calls.values() if self.remote else ()
        return next((call for call in opened if operation_of(call.made) == ASK), None)

    @property
    def warnings(self) -> tuple[Failure, ...]:
        return tuple(n for n in self.notes if n.code == NOT_CANCELLED) if self.remote else ()

    @property
    def next_call(self) -> str:
        return f"c{len(self.calls) + 1}"

    @property
    def past_calls(self) -> list[PastCall]:
        """The calls of earlier turns, and of earlier agents in this one, that the prompt shows."""
        earlier: list[Exchange | Handoff] = [*self.order.history, *self.order.handed]
        return [call for each in earlier for call in each.calls]

    def is_handoff(self, call: Call) -> bool:
        return (offer := self.offer_for(call)) is not None and offer.kind == "handoff"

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

    @property
    def holds_idle_quota(self) -> bool:
        """Whether a tool runs while others may be waiting for a loan that is too small to use."""
        is_useless = self.holding.tokens > 0 and not self.holding.covers(self.last_reserved)
        in_tool = (isinstance(opened, e.ToolStarted) for opened in self.effects.values())
        return self.loan_expires is not None and is_useless and any(in_tool)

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
        seconds = 0 if self.relayed_question else seconds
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
            and (any(x.files for x in self.order.history) or any(c.files for c in self.past_calls)),
            "results": too_long and any(c.result and c.result.files for c in self.calls.values()),
        }
        return next((k for k, v in found.items() if v and k not in self.files_left_out), None)

    def detach_rounds(self) -> None:
        for each in self.rounds:
            each.detached, each.messages = True, None


def is_usable_summary(reply: ModelReply) -> bool:
    return bool(reply.text.strip()) and not reply.cut_off
