"""What parallel, map and debate share: branches go to the synthesizer, and its verdict is used."""

from typing import Any, TypeVar

import msgspec

from callboard.actors.router.node import ARBITER, MERGER, Node
from callboard.actors.router.run import Run
from callboard.actors.router.state import TaskState, evolve
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import SYNTHESIZER, Branch, Branches, CloseJoin, Decide, Joined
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
        """Held until they can change the verdict, or fill a message."""
        self.closed = False
        self.verdict: Joined | None = None
        self.bound: dict[int, dict[str, Json]] = {}
        """Each branch's names, held back so that no branch sees another's."""

    def branch_name(self, index: int) -> str:
        raise NotImplementedError

    def results(self, verdict: Joined) -> Json:
        return {self.branch_name(index): each for index, each in enumerate(verdict.results)}

    def missing(self, verdict: Joined) -> list[Failure]:
        return [
            Failure(failure.code, failure.message, self.branch_name(index))
            for index, failure in verdict.missing.items()
        ]

    @property
    def collecting(self) -> bool:
        return not self.closed and self.verdict is None

    @property
    def has_enough(self) -> bool:
        return self.step.join.first and self.succeeded >= (self.step.join.need or self.total)

    def expects_news(self) -> bool:
        return self.verdict is None and (self.closed or self.has_enough or self.ended == self.total)

    def absorb(self, child: Node[Any], ended: e.StepEnded) -> None:
        if child.slot < 0:
            super().absorb(child, ended)
        elif self.collecting and ended.status != "cancelled":
            self.ended += 1
            self.unsent.append(Branch(child.slot, ended.output, ended.failure))
            if ended.status == "completed":
                self.succeeded += 1
                self.hold_names(child, ended.output)

    def hold_names(self, child: Node[Any], output: Json) -> None:
        self.bound[child.slot] = child.bindings(output)

    def release_names(self, verdict: Joined) -> None:
        """A missing branch is null, even if an earlier step or round had given its name a value."""
        self.names |= dict.fromkeys(map(self.branch_name, verdict.missing))
        for index in sorted(self.bound.keys() - verdict.missing.keys()):
            self.names |= self.bound[index]

    def open_join(self, run: Run, total: int) -> None:
        run.record(e.JoinOpened(self.id, f"{self.id}-j{self.round + 1}", total))
        if not total:
            self.timed_out(run)
        elif timeout := self.step.join.timeout_seconds:
            run.record(e.TimerSet(self.id, run.turn.now + timeout))

    def child_ended(self, run: Run, child: Node[Any], ended: e.StepEnded) -> None:
        if child.slot >= 0:
            if self.expects_news() or len(self.unsent) >= BRANCHES_PER_MESSAGE:
                self._send_branches(run)
            if self.has_enough:
                run.clear(self)  # Not left to the verdict: until then, a loser could still act.
        elif child.slot == ARBITER and ended.status == "completed":
            self._merge(run, ended.output, decided=True)
        else:
            run.pass_on(self, ended)

    def _send_branches(self, run: Run) -> None:
        if self.unsent:
            branches = Branches(self.step.join, self.total, tuple(self.unsent))
            run.turn.say(SYNTHESIZER, self.join_id, branches)
            run.record(e.BranchesSent(self.id))

    def timed_out(self, run: Run) -> None:
        run.record(e.JoinClosed(self.id))
        run.clear(self)
        self._send_branches(run)
        run.turn.say(SYNTHESIZER, self.join_id, CloseJoin(self.step.join, self.total, self.ended))

    def joined(self, run: Run, verdict: Joined) -> None:
        run.record(e.JoinDecided(self.id, verdict))
        run.clear(self)
        notes = self.missing(verdict)
        for note in notes:
            run.degrade(self, note)
        if failure := verdict.failure:
            step = failure.step or (notes[0].step if notes else self.label)
            run.fail(self, Failure(failure.code, failure.message, step))
        else:
            self.conclude(run, verdict)

    def conclude(self, run: Run, verdict: Joined) -> None:
        arbiter = self.step.join.arbiter
        if not verdict.conflicts:
            winner = verdict.winner
            decision = None if winner is None else verdict.results[winner]
            self._merge(run, decision, decided=winner is not None)
        elif arbiter == HUMAN:
            question = "These results conflict. What is the decision?"
            run.ask(
                self,
                "arbiter",
                "question",
                question,
                reason=self._dispute(verdict),
                input=self._briefing(verdict, None),
                alternatives=self.results(verdict),
            )
        elif arbiter:
            at = run.state.plan.agents[arbiter].step
            run.begin(self, at, ARBITER, self._briefing(verdict, None))
        else:
            message = f"{self._dispute(verdict)} Name an `arbiter` in the join to settle this."
            run.fail(self, self.failure("conflict", message))

    def decided(self, run: Run, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
        if decision.decision == "approve":
            self._merge(run, decision.value, decided=True)
        else:
            message = f"{by} would not settle the conflict. {decision.reason}".strip()
            run.fail(self, self.failure("conflict", message))

    def _merge(self, run: Run, decision: Json, *, decided: bool) -> None:
        assert self.verdict
        if merger := self.step.join.merge:
            at = run.state.plan.agents[merger].step
            run.begin(self, at, MERGER, self._briefing(self.verdict, decision))
        else:
            run.finish(self, decision if decided else self.results(self.verdict))

    def _conflicts(self, verdict: Joined) -> list[Json]:
        return [
            {"field": c.field, "values": {self.branch_name(i): v for i, v in c.values.items()}}
            for c in verdict.conflicts
        ]

    def _dispute(self, verdict: Joined) -> str:
        return " ".join(
            f"The branches differ on `{each['field']}`: {as_text(each['values'])[:300]}."
            if any(value is not None for value in each["values"].values())
            else f"No branch has a `{each['field']}`: is it in their `output` schemas?"
            for each in self._conflicts(verdict)
        )

    def _briefing(self, verdict: Joined, decision: Json) -> Json:
        return {
            "input": self.input,
            "results": self.results(verdict),
            "missing": msgspec.to_builtins(self.missing(verdict)),
            "conflicts": self._conflicts(verdict),
            "decision": decision,
        }


def awaiting(state: TaskState, join_id: str) -> JoiningNode[Any] | None:
    """The step that waits for this join's verdict, if one still does."""
    node = state.nodes.get(join_id.rpartition("-")[0])
    wanted = isinstance(node, JoiningNode) and node.join_id == join_id and node.verdict is None
    return _joining(state, node.id) if node and wanted else None


def _joining(state: TaskState, step: str) -> JoiningNode[Any]:
    node = state.nodes[step]
    assert isinstance(node, JoiningNode)
    return node


@evolve.on(e.JoinOpened)
def _opened(state: TaskState, event: e.JoinOpened, time: float) -> None:
    node = _joining(state, event.step)
    node.join_id, node.total, node.round = event.join, event.total, node.round + 1
    node.ended, node.succeeded, node.closed, node.verdict, node.bound = 0, 0, False, None, {}


@evolve.on(e.BranchesSent)
def _sent(state: TaskState, event: e.BranchesSent, time: float) -> None:
    _joining(state, event.step).unsent = []


@evolve.on(e.JoinClosed)
def _closed(state: TaskState, event: e.JoinClosed, time: float) -> None:
    _joining(state, event.step).closed = True


@evolve.on(e.JoinDecided)
def _decided(state: TaskState, event: e.JoinDecided, time: float) -> None:
    node = _joining(state, event.step)
    node.verdict, node.unsent = event.verdict, []
    state.timers.pop(node.id, None)
    node.release_names(event.verdict)
