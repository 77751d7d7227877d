"""Repeats a step until its condition is met, its score stops rising or its rounds run out."""

import sys
from typing import Any, Literal

from callboard.actors.router.state import StepState
from callboard.actors.router.step_ids import OTHERWISE
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import task as e
from callboard.contracts.plan import LoopStep
from callboard.contracts.values import plain


class LoopNode(Node[LoopStep]):
    def setup(self) -> None:
        self.output: Json = None
        self.best: tuple[float, Json, dict[str, Json]] | None = None
        """The score, output and names of the best round so far."""
        self.rounds_since_best = 0

    def apply(self, event: Any) -> None:
        match event:
            case e.RoundJudged(best=True, score=float(score)):
                self.best, self.rounds_since_best = (score, self.output, dict(self.names)), 0
            case e.RoundJudged():
                self.rounds_since_best += 1
            case e.LoopStopped() if event.reason != "met" and self.best:
                self.output, self.names = self.best[1], dict(self.best[2])

    def apply_child_ended(self, child: StepState[Any], ended: e.StepEnded) -> None:
        super().apply_child_ended(child, ended)
        self.output = ended.output

    def start(self, turn: RouterTurn, previous: Json) -> None:
        turn.begin(self, self.step.body, 0, self.input)

    def child_ended(self, turn: RouterTurn, child: Node[Any], ended: e.StepEnded) -> None:
        step, rounds = self.step, child.slot + 1
        if ended.status != "completed" or child.slot == OTHERWISE:
            turn.end_as(self, ended)
            return
        # A join in the body nests its input, so the output could grow too large or deep to store.
        plain(self.output, f"The output of round {rounds}")
        if step.until and turn.evaluate(self, step.until, self.output):
            self._stop(turn, "met", rounds)
            return
        if step.score:
            self._judge(turn, step.score)
        if step.patience and self.rounds_since_best >= step.patience:
            self._stop(turn, "plateau", rounds)
        elif rounds >= step.max_rounds:
            self._stop(turn, "max_rounds", rounds)
        else:
            turn.begin(self, step.body, rounds, self.output)

    def _judge(self, turn: RouterTurn, expression: str) -> None:
        score = turn.evaluate(self, expression, self.output)
        if not isinstance(score, int | float | None) or abs(score or 0) > sys.float_info.max:
            raise CallboardError(
                "bad_expression", f"The score `{expression}` must be a number, not {score!r:.80}."
            )
        best = score is not None and (self.best is None or score > self.best[0])
        turn.record(e.RoundJudged(self.id, None if score is None else float(score), best))

    def _stop(
        self, turn: RouterTurn, reason: Literal["met", "plateau", "max_rounds"], rounds: int
    ) -> None:
        turn.record(e.LoopStopped(self.id, reason))
        if reason == "met" or not self.step.until:
            turn.finish(self, self.output)
        elif self.step.otherwise is not None:
            turn.begin(self, self.step.otherwise, OTHERWISE, self.output)
        else:
            why = "the score stopped rising" if reason == "plateau" else "that is the limit"
            message = (
                f"`{self.step.until}` was not met in {rounds} rounds, and {why}. "
                f"The {'best' if self.best else 'last'} round was kept."
            )
            turn.degrade(self, self.failure("loop_exhausted", message))
            turn.finish(self, self.output)
