"""A step repeated until it is good enough, stops improving or has had its rounds."""

import sys
from typing import Any, Literal

from callboard.actors.router.node import Node
from callboard.actors.router.state import TaskState, evolve
from callboard.actors.router.step_ids import OTHERWISE
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import task as e
from callboard.contracts.plan import LoopStep
from callboard.contracts.values import plain


class LoopNode(Node[LoopStep]):
    def setup(self) -> None:
        self.output: Json = None
        self.best: tuple[float, Json, dict[str, Json]] | None = None
        self.rounds_since_best = 0

    def absorb(self, child: Node[Any], ended: e.StepEnded) -> None:
        super().absorb(child, ended)
        self.output = ended.output

    def start(self, turn: RouterTurn, previous: Json) -> None:
        turn.begin(self, self.step.body, 0, self.input)

    def child_ended(self, turn: RouterTurn, child: Node[Any], ended: e.StepEnded) -> None:
        step, rounds = self.step, child.slot + 1
        if ended.status != "completed" or child.slot == OTHERWISE:
            turn.pass_on(self, ended)
            return
        # Joins wrap what they are given, so rounds could grow it past what can be stored.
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


def _loop(state: TaskState, step: str) -> LoopNode:
    node = state.nodes[step]
    assert isinstance(node, LoopNode)
    return node


@evolve.on(e.RoundJudged)
def _judged(state: TaskState, event: e.RoundJudged, time: float) -> None:
    loop = _loop(state, event.step)
    loop.rounds_since_best += 1
    if event.best and event.score is not None:
        loop.best, loop.rounds_since_best = (event.score, loop.output, dict(loop.names)), 0


@evolve.on(e.LoopStopped)
def _stopped(state: TaskState, event: e.LoopStopped, time: float) -> None:
    loop = _loop(state, event.step)
    if event.reason != "met" and loop.best:
        loop.output, loop.names = loop.best[1], dict(loop.best[2])
