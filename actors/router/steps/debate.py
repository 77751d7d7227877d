"""Peers answer, read each other's answers and answer again, until they agree."""

from callboard.actors.router.steps.joining import JoiningNode
from callboard.actors.router.turn import RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.join_messages import Joined
from callboard.contracts.plan import DebateStep


class DebateNode(JoiningNode[DebateStep]):
    def branch_name(self, index: int) -> str:
        return self.step.peers[index]

    def start(self, turn: RouterTurn, previous: Json) -> None:
        self._start_round(turn, {})

    def conclude(self, turn: RouterTurn, verdict: Joined) -> None:
        if verdict.unanimous or self.round + 1 >= self.step.max_rounds:
            super().conclude(turn, verdict)
        else:
            self._start_round(turn, self.results(verdict))

    def _start_round(self, turn: RouterTurn, posts: dict[str, Json]) -> None:
        self.open_join(turn, len(self.step.peers))
        for index, peer in enumerate(self.step.peers):
            # The first round is independent: each peer gets the input alone.
            input = {"input": self.input, "you": peer, "posts": posts} if posts else self.input
            turn.begin_agent(self, peer, index, input, id=f"{self.id}-r{self.round}p{index}")
