"""Asks a person to review the input, and outputs it with any edits."""

from msgspec import UNSET

from callboard.actors.router.step_ids import OTHERWISE
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.events import task as e
from callboard.contracts.messages import Decide
from callboard.contracts.plan import GateStep
from callboard.contracts.values import as_text, digest, field_of


class GateNode(Node[GateStep]):
    def start(self, turn: RouterTurn, previous: Json) -> None:
        step = self.step
        if step.when and turn.evaluate(self, step.when, previous):
            self._ask(turn, previous, f"`{step.when}` is true.", blocking=step.blocking)
        elif step.rate is not None and self._draw(turn) < step.rate:
            self._ask(turn, previous, f"Sampled, at a rate of {step.rate:g}.", blocking=False)
        elif not step.when and step.rate is None:
            self._ask(turn, previous, "This gate always needs a review.", blocking=step.blocking)
        else:
            turn.finish(self, self.input)

    def _draw(self, turn: RouterTurn) -> float:
        """Return a pseudo-random number from 0 to 1 that depends only on the task and step ids."""
        return int(digest(turn.task, self.id)[:8], 16) / 2**32

    def _ask(self, turn: RouterTurn, previous: Json, reason: str, *, blocking: bool) -> None:
        timeout = self.step.timeout_seconds
        due = turn.now + timeout if blocking and timeout else None
        question = self.step.question or ("May this go on?" if blocking else "Was this right?")
        ratings = (field_of(self.input, name) for name in ("confidence", "alternatives"))
        rated = self.input if any(each is not None for each in ratings) else previous
        confidence = field_of(rated, "confidence")
        turn.ask(
            self,
            "gate",
            "gate",
            as_text(turn.render(self, question, previous)),
            reason=reason,
            input=self.input,
            confidence=confidence if type(confidence) in (int, float) else None,
            alternatives=field_of(rated, "alternatives"),
            advisory=not blocking,
            expires_at=due,
        )
        if due:
            turn.record(e.TimerSet(self.id, due))
        if not blocking:
            turn.finish(self, self.input)

    def decided(self, turn: RouterTurn, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
        if decision.decision == "approve":
            turn.finish(self, self.input if decision.value is UNSET else decision.value)
        else:
            self._reject(turn, "rejected", decision.reason or f"Rejected by {by}.")

    def timed_out(self, turn: RouterTurn) -> None:
        for question in list(self.questions):
            turn.record(e.QuestionClosed(question, "timeout"))
        waited = self.step.timeout_seconds
        self._reject(turn, "timeout", f"Timeout: nobody decided within {waited:g} s.")

    def _reject(self, turn: RouterTurn, code: str, reason: str) -> None:
        if self.step.otherwise is None:
            turn.fail(self, self.failure(code, reason))
            return
        turn.record(e.TimerSet(self.id, None))
        turn.begin(self, self.step.otherwise, OTHERWISE, {"value": self.input, "reason": reason})
