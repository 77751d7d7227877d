"""Peers answer, read each other's last posts and answer again, until they agree."""

from callboard.actors.router.run import Run
from callboard.actors.router.steps.joining import JoiningNode
from callboard.contracts.base import Json
from callboard.contracts.messages import Joined
from callboard.contracts.plan import DebateStep


class DebateNode(JoiningNode[DebateStep]):
    def branch_name(self, index: int) -> str:
        return self.step.peers[index]

    def start(self, run: Run, previous: Json) -> None:
        self._hold_round(run, {})

    def conclude(self, run: Run, verdict: Joined) -> None:
        if verdict.unanimous or self.round + 1 >= self.step.max_rounds:
            super().conclude(run, verdict)
        else:
            self._hold_round(run, self.results(verdict))

    def _hold_round(self, run: Run, posts: dict[str, Json]) -> None:
        self.open_join(run, len(self.step.peers))
        for index, peer in enumerate(self.step.peers):
            # The first round is independent: each peer gets the input alone.
            floor = {"input": self.input, "you": peer, "posts": posts} if posts else self.input
            at = run.state.plan.agents[peer].step
            run.begin(self, at, index, floor, id=f"{self.id}-r{self.round}p{index}")
