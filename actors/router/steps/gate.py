"""A person reviews the input, which passes on as they leave it."""

from msgspec import UNSET

from callboard.actors.router.node import OTHERWISE, Node
from callboard.actors.router.run import Run
from callboard.contracts.base import Json
from callboard.contracts.events import task as e
from callboard.contracts.messages import Decide
from callboard.contracts.plan import GateStep
from callboard.contracts.values import as_text, digest, field_of


class GateNode(Node[GateStep]):
    def start(self, run: Run, previous: Json) -> None:
        step = self.step
        if step.when and run.evaluate(self, step.when, previous):
            self._ask(run, previous, f"`{step.when}` is true.", hold=step.blocking)
        elif step.rate is not None and self._draw(run) < step.rate:
            self._ask(run, previous, f"Sampled, at a rate of {step.rate:g}.", hold=False)
        elif not step.when and step.rate is None:
            self._ask(run, previous, "Everything passes this gate.", hold=step.blocking)
        else:
            run.finish(self, self.input)

    def _draw(self, run: Run) -> float:
        """From 0 to 1, and the same whenever this step of this task is run."""
        return int(digest(run.turn.task, self.id)[:8], 16) / 2**32

    def _ask(self, run: Run, previous: Json, reason: str, *, hold: bool) -> None:
        timeout = self.step.timeout_seconds
        due = run.turn.now + timeout if hold and timeout else None
        question = self.step.question or ("May this go on?" if hold else "Was this right?")
        doubts = (field_of(self.input, name) for name in ("confidence", "alternatives"))
        judged = self.input if any(each is not None for each in doubts) else previous
        confidence = field_of(judged, "confidence")
        run.ask(
            self,
            "gate",
            "gate",
            as_text(run.render(self, question, previous)),
            reason=reason,
            input=self.input,
            confidence=confidence if type(confidence) in (int, float) else None,
            alternatives=field_of(judged, "alternatives"),
            advisory=not hold,
            expires_at=due,
        )
        if due:
            run.record(e.TimerSet(self.id, due))
        if not hold:
            run.finish(self, self.input)

    def decided(self, run: Run, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
        if decision.decision == "approve":
            run.finish(self, self.input if decision.value is UNSET else decision.value)
        else:
            self._turn_away(run, "rejected", decision.reason or f"Rejected by {by}.")

    def timed_out(self, run: Run) -> None:
        for question in list(self.questions):
            run.record(e.QuestionClosed(question, "timeout"))
        waited = self.step.timeout_seconds
        self._turn_away(run, "timeout", f"Timeout: nobody decided within {waited:g} s.")

    def _turn_away(self, run: Run, code: str, reason: str) -> None:
        if self.step.otherwise is None:
            run.fail(self, self.failure(code, reason))
            return
        run.record(e.TimerSet(self.id, None))
        run.begin(self, self.step.otherwise, OTHERWISE, {"value": self.input, "reason": reason})
