"""A turn of an assignment: the runtime's turn, with the operations that an agent adds."""

from msgspec.structs import replace

from callboard.actors.agent.effects import CallContext, Pause
from callboard.actors.agent.history import past_calls
from callboard.actors.agent.resolved import ResolvedAgent
from callboard.actors.agent.rules import stricter_than_ordered, under_rule
from callboard.actors.agent.state import AssignmentState
from callboard.actors.context import Validation
from callboard.actors.runtime.breakers import Observation
from callboard.actors.runtime.turn import Turn
from callboard.contracts.base import Json
from callboard.contracts.conversation import Ending, Handoff
from callboard.contracts.errors import Failure
from callboard.contracts.events import assignment as e
from callboard.contracts.files import marks_to_send
from callboard.contracts.messages import (
    ROUTER,
    AssignmentReport,
    Finished,
    FromAgent,
    Outage,
    Progress,
)
from callboard.contracts.routing import parent_of
from callboard.contracts.signals import Health
from callboard.contracts.usage import NOTHING
from callboard.contracts.values import digest

_AGENT_AT_FAULT = {"timeout", "crashed"}
"""Failures that count towards the agent's breaker. Others may be caused by one task's input."""


def _strictness(offer: e.Offer) -> tuple[str, bool, bool]:
    return offer.effect, offer.needs_grant, offer.untrusted


class AgentTurn(Turn[AssignmentState], kw_only=True):
    agent: ResolvedAgent
    last_error: Observation | None = None
    """How this turn's failed call was counted. Its agent's breaker counts it in the same way."""
    _for_router: list[FromAgent] = []

    def to_router(self, body: FromAgent) -> None:
        self._for_router.append(body)

    def apply_own_rules(self) -> None:
        """Record each tool that this process defines more strictly than the assignment does."""
        for offer in self.state.brief.offers if self.state.assigned else ():
            own = self.agent.rules.get(offer.source) if offer.kind == "tool" else None
            strict = under_rule(offer, own)
            if (
                own
                and not offer.untrusted
                and self.agent.definition.tool_spec(offer.source).untrusted
            ):
                strict = replace(strict, untrusted=True)
            if _strictness(strict) != _strictness(offer):
                self.record(e.OfferTightened(strict))
                self.to_router(Progress())

    def observe(self, breaker: str, result: Health, doubted: str = "") -> None:
        if not self.state.order.undo:  # It says nothing about the agent's usual work.
            self.observed.append(Observation(breaker, result, self.state.order.tenant, doubted))

    def admits(self, breaker: str) -> bool:
        order = self.state.order
        return bool(order.undo) or self.breakers.admits(breaker, self.task, order.tenant)

    def note(self, code: str, message: str) -> None:
        if (note := Failure(code, message)) not in self.state.notes:
            self.record(e.Noted(note))

    def halt(self, code: str, message: str, status: Ending = "failed") -> None:
        if not self.state.halted and not self.state.ended:
            self.record(e.Halted(status, Failure(code, message)))
            self.abort = bool(self.state.effects or self.state.last_run)

    def complete(self, output: Json, marks: dict[str, str]) -> None:
        self.observe(f"agent:{self.agent.name}", "ok")
        self._end("completed", output, None, marks_to_send(output, self.state.validated | marks))

    def hand_off(self, handoff: Handoff) -> None:
        self.observe(f"agent:{self.agent.name}", "ok")
        self._end("completed", None, None, {}, handoff)

    def end_as_halted(self, halted: e.Halted) -> None:
        code, name = halted.failure.code, f"agent:{self.agent.name}"
        if code in _AGENT_AT_FAULT and self.state.assigned:
            self.observe(name, "failed")
        elif code == "model_unavailable" and self.last_error:
            self.observe(name, "failed", self.last_error.doubted)
        is_guarded = self.state.assigned and (self.state.brief.guards or self.state.order.quiet)
        said = None if is_guarded else self.state.last_said or None
        self._end(halted.status, said, halted.failure, {})

    def _end(
        self,
        status: Ending,
        output: Json,
        failure: Failure | None,
        marks: dict[str, str],
        handoff: Handoff | None = None,
    ) -> None:
        state = self.state
        self.record(e.AssignmentEnded(status, failure))
        actions = {id: call.outcome for id, call in state.calls.items() if call.grants}
        notes = tuple(note for note in state.notes if note not in state.warnings)
        cited = tuple(state.citations)
        remember = state.assigned and state.order.remember
        calls = past_calls(state, self.agent.name) if remember else ()
        result = status, output, failure, notes, actions, marks, cited, calls, handoff
        self.to_router(Finished(*result, state.unused_waits))

    @property
    def result_limit(self) -> int:
        """The most characters of one result that a prompt shows."""
        limit = self.agent.spec.max_result_chars
        return min(limit, self.state.result_characters or limit)

    @property
    def working_seconds_left(self) -> float:
        return self.state.order.timeout_seconds - self.state.worked_seconds

    @property
    def seconds_left(self) -> float:
        order, left = self.state.order, self.working_seconds_left
        return left if order.deadline is None else min(left, order.deadline - self.now)

    def run_out_of_time(self) -> None:
        order = self.state.order
        if self.seconds_left < self.working_seconds_left:
            self.halt("deadline", "The task passed its deadline.")
        else:
            message = f"{self.agent.name} used up its {order.timeout_seconds:g} s of working time."
            self.halt("timeout", f"{message} Raise its `timeout` if it needs longer.")

    def backoff_seconds(self, failures: int) -> float:
        """Return a wait that doubles with each failure. Its jitter is the same on a replay."""
        backoff = self.agent.definition.spec.backoff
        jitter = int(digest(self.task, self.instance, self.next_effect())[:4], 16) / 2**16
        longest = max(backoff.first, backoff.longest)
        base = min(backoff.first * 2.0 ** min(failures - 1, 30), max(backoff.first, longest / 1.5))
        return round(min(base * (1 + jitter / 2), longest), 3)

    def pause(self, seconds: float, call: str | None = None) -> None:
        name = self.next_effect()
        self.record(e.Paused(name, seconds, call))
        self.effects[name] = Pause(seconds, abortable=not self.state.halted)

    def call_context(self, validation: Validation, *what: Json) -> CallContext:
        order, refs, key = self.state.order, frozenset(self.state.refs), self.key_for(*what)
        return CallContext(key, order.metadata, refs, order.history, validation, order.tenant)

    def key_for(self, *what: Json) -> str:
        order = self.state.order
        # Keyed by step, not assignment, so that a fallback which repeats a call keeps its key.
        key = digest(order.origin or self.task, parent_of(self.instance), *what)
        while key in order.undone:
            key = digest(key)
        return key

    def report(self, outages_before: tuple[Outage, ...]) -> None:
        """Send this turn's messages with total usage, and return the unused part of the loan."""
        state = self.state
        outages = state.outages
        parked = not (state.effects or state.ended or state.halted or state.borrowing or outages)
        waits = tuple(id for id, call in state.open_calls.items() if call.phase == "sent")
        has_news = (parked and waits and self.events) or outages != outages_before
        if (has_news or state.holds_idle_quota) and not self._for_router:
            self.to_router(Progress())
        if not self._for_router:
            return
        if (asking := state.relayed_question) and not (state.halted or state.ended or outages):
            parked, waits = True, (asking.id,)  # Or the task would stop waiting at each check.
        if not state.is_calling_model and (spare := state.holding.at_least(NOTHING)) != NOTHING:
            self.record(e.LoanReturned(spare))
        is_cancelling = state.warnings and not state.ended
        report = AssignmentReport(
            self.seq,
            state.usage,
            state.charged,
            state.returned,
            waits if parked else (),
            state.untrusted,
            tuple(state.in_doubt),
            stricter_than_ordered(state.order, state.brief.offers, self.agent.rules)
            if state.assigned
            else {},
            outages,
            model=state.model_terms.model if state.assigned else None,
            withdrawn=state.remote.withdrawn if state.remote else (),
            warnings=state.warnings,
            failure=state.halted.failure if state.halted and is_cancelling else None,
        )
        for body in self._for_router:
            self.say(ROUTER, self.instance, replace(body, report=report))  # type: ignore[arg-type]
