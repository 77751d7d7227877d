"""The base of parallel, map and debate: sends branches to the synthesizer and uses its verdict."""

from typing import Any, TypeVar

import msgspec

from callboard.actors.router.state import StepState, TaskState
from callboard.actors.router.step_ids import ARBITER, MERGER
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.join_messages import Branch, Branches, CloseJoin, Joined
from callboard.contracts.messages import SYNTHESIZER, Decide
from callboard.contracts.plan import HUMAN, DebateStep, MapStep, ParallelStep
from callboard.contracts.values import as_text

J = TypeVar("J", ParallelStep, MapStep, DebateStep)
BRANCHES_PER_MESSAGE = 32


class JoiningNode(Node[J]):
    def setup(self) -> None:
        self.join_id = ""
        self.round = -1
        self.total = self.ended = self.succeeded = 0
        self.unsent: list[Branch] = []
        """Ended branches, held back until they can change the verdict or fill a message."""
        self.closed = False
        self.verdict: Joined | None = None
        self.bound: dict[int, dict[str, Json]] = {}
        """Each branch's names, held back so that no branch sees another's."""

    def branch_name(self, index: int) -> str:
        """Return the name of a branch in the results and in messages."""
        raise NotImplementedError

    def results(self, verdict: Joined) -> Json:
        return {self.branch_name(index): each for index, each in enumerate(verdict.results)}

    def missing(self, verdict: Joined) -> list[Failure]:
        return [
            Failure(failure.code, failure.message, self.branch_name(index))
            for index, failure in verdict.missing.items()
        ]

    @property
    def has_enough(self) -> bool:
        """Whether a `first` join has all the successes that it needs."""
        return self.step.join.first and self.succeeded >= (self.step.join.need or self.total)

    def awaits_verdict(self) -> bool:
        return self.verdict is None and (self.closed or self.has_enough or self.ended == self.total)

    def apply(self, event: Any) -> None:
        match event:
            case e.JoinOpened():
                self.join_id, self.total, self.round = event.join, event.total, self.round + 1
                self.ended = self.succeeded = 0
                self.closed, self.verdict, self.bound = False, None, {}
            case e.BranchesSent():
                self.unsent = []
            case e.JoinClosed():
                self.closed = True
            case e.JoinDecided():
                self.verdict, self.unsent = event.verdict, []
                self.release_names(event.verdict)

    def apply_child_ended(self, child: StepState[Any], ended: e.StepEnded) -> None:
        if child.slot < 0:
            super().apply_child_ended(child, ended)
        elif not self.closed and self.verdict is None and ended.status != "cancelled":
            self.ended += 1
            self.unsent.append(Branch(child.slot, ended.output, ended.failure))
            if ended.status == "completed":
                self.succeeded += 1
                self.hold_names(child, ended.output)

    def hold_names(self, child: StepState[Any], output: Json) -> None:
        self.bound[child.slot] = child.bindings(output)

    def release_names(self, verdict: Joined) -> None:
        """A missing branch is null, even if an earlier step or round had given its name a value."""
        self.names |= dict.fromkeys(map(self.branch_name, verdict.missing))
        for index in sorted(self.bound.keys() - verdict.missing.keys()):
            self.names |= self.bound[index]

    def open_join(self, turn: RouterTurn, total: int) -> None:
        turn.record(e.JoinOpened(self.id, f"{self.id}-j{self.round + 1}", total))
        if not total:
            self.timed_out(turn)
        elif timeout := self.step.join.timeout_seconds:
            turn.record(e.TimerSet(self.id, turn.now + timeout))

    def child_ended(self, turn: RouterTurn, child: Node[Any], ended: e.StepEnded) -> None:
        if child.slot >= 0:
            if self.awaits_verdict() or len(self.unsent) >= BRANCHES_PER_MESSAGE:
                self._send_branches(turn)
            if self.has_enough:
                turn.clear(self)  # Cancel the losers before the verdict comes, so none can act.
        elif child.slot == ARBITER and ended.status == "completed":
            self._merge(turn, ended.output, decided=True)
        else:
            turn.end_as(self, ended)

    def _send_branches(self, turn: RouterTurn) -> None:
        if self.unsent:
            branches = Branches(self.step.join, self.total, tuple(self.unsent))
            turn.say(SYNTHESIZER, self.join_id, branches)
            turn.record(e.BranchesSent(self.id))

    def timed_out(self, turn: RouterTurn) -> None:
        turn.record(e.JoinClosed(self.id))
        turn.clear(self)
        self._send_branches(turn)
        turn.say(SYNTHESIZER, self.join_id, CloseJoin(self.step.join, self.total, self.ended))

    def joined(self, turn: RouterTurn, verdict: Joined) -> None:
        turn.record(e.JoinDecided(self.id, verdict))
        turn.clear(self)
        notes = self.missing(verdict)
        for note in notes:
            turn.degrade(self, note)
        if failure := verdict.failure:
            step = failure.step or (notes[0].step if notes else self.label)
            turn.fail(self, Failure(failure.code, failure.message, step))
        else:
            self.conclude(turn, verdict)

    def conclude(self, turn: RouterTurn, verdict: Joined) -> None:
        """Have any conflict settled, then merge or finish."""
        arbiter = self.step.join.arbiter
        if not verdict.conflicts:
            winner = verdict.winner
            decision = None if winner is None else verdict.results[winner]
            self._merge(turn, decision, decided=winner is not None)
        elif arbiter == HUMAN:
            turn.ask(
                self,
                "arbiter",
                "question",
                "These results conflict. What is the decision?",
                reason=self._describe_conflicts(verdict),
                input=self._summary(verdict, None),
                alternatives=self.results(verdict),
            )
        elif arbiter:
            turn.begin_agent(self, arbiter, ARBITER, self._summary(verdict, None))
        else:
            message = (
                f"{self._describe_conflicts(verdict)} Name an `arbiter` in the join to settle this."
            )
            turn.fail(self, self.failure("conflict", message))

    def decided(self, turn: RouterTurn, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
        if decision.decision == "approve":
            self._merge(turn, decision.value, decided=True)
        else:
            message = f"{by} would not settle the conflict. {decision.reason}".strip()
            turn.fail(self, self.failure("conflict", message))

    def _merge(self, turn: RouterTurn, decision: Json, *, decided: bool) -> None:
        assert self.verdict
        if merger := self.step.join.merge:
            turn.begin_agent(self, merger, MERGER, self._summary(self.verdict, decision))
        else:
            turn.finish(self, decision if decided else self.results(self.verdict))

    def _conflicts(self, verdict: Joined) -> list[Json]:
        return [
            {"field": c.field, "values": {self.branch_name(i): v for i, v in c.values.items()}}
            for c in verdict.conflicts
        ]

    def _describe_conflicts(self, verdict: Joined) -> str:
        return " ".join(
            f"The branches differ on `{each['field']}`: {as_text(each['values'])[:300]}."
            if any(value is not None for value in each["values"].values())
            else f"No branch has a `{each['field']}`: is it in their `output` schemas?"
            for each in self._conflicts(verdict)
        )

    def _summary(self, verdict: Joined, decision: Json) -> Json:
        """Return the input for an arbiter or a merger."""
        return {
            "input": self.input,
            "results": self.results(verdict),
            "missing": msgspec.to_builtins(self.missing(verdict)),
            "conflicts": self._conflicts(verdict),
            "decision": decision,
        }


def awaiting(state: TaskState, join_id: str) -> JoiningNode[Any] | None:
    """Return the step that still waits for this join's verdict, or None."""
    node = state.nodes.get(join_id.rpartition("-")[0])
    if isinstance(node, JoiningNode) and node.join_id == join_id and node.verdict is None:
        return node
    return None
