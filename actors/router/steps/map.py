"""Runs one step for each item of a list, at most `concurrency` at a time."""

from typing import Any

from callboard.actors.router.state import StepState
from callboard.actors.router.steps.joining import JoiningNode
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import task as e
from callboard.contracts.join_messages import Joined
from callboard.contracts.plan import MapStep
from callboard.contracts.values import as_text

MAX_ITEMS = 100_000


class MapNode(JoiningNode[MapStep]):
    def setup(self) -> None:
        super().setup()
        self.items: list[Json] = []
        self.begun = 0

    def branch_name(self, index: int) -> str:
        return str(index)

    def results(self, verdict: Joined) -> Json:
        return verdict.results

    def missing(self, verdict: Joined) -> list[Failure]:
        notes = [
            Failure(failure.code, f"Item {index}: {failure.message}", failure.step or self.label)
            for index, failure in verdict.missing.items()
            if index < self.begun
        ]
        if not_started := verdict.missing.get(self.begun):
            message = f"Items {self.begun} to {self.total - 1} never began: {not_started.message}"
            notes.append(self.failure(not_started.code, message))
        return notes

    def apply(self, event: Any) -> None:
        if isinstance(event, e.ItemsListed):
            self.items = event.items
        else:
            super().apply(event)

    def apply_child_started(self, child: StepState[Any]) -> None:
        if child.slot >= 0:
            self.begun += 1
            if child.started.kind != "flow":
                child.names["item"] = self.items[child.slot]

    def hold_names(self, child: StepState[Any], output: Json) -> None:
        """The names bound inside a map are not visible outside it."""

    def release_names(self, verdict: Joined) -> None:
        """Items have no names, so there are none to release."""

    def start(self, turn: RouterTurn, previous: Json) -> None:
        items = turn.evaluate(self, self.step.items, previous)
        if not isinstance(items, list):
            message = (
                f"`{self.step.items}` must be a list to map over, not {as_text(items)[:80]!r}."
            )
            raise CallboardError("bad_expression", message)
        if len(items) > MAX_ITEMS:
            message = f"A map takes {MAX_ITEMS:,} items, not {len(items):,}. Use `run --each`."
            raise CallboardError("too_large", message)
        turn.record(e.ItemsListed(self.id, items))
        self.open_join(turn, len(items))
        self._fill_window(turn)

    def child_ended(self, turn: RouterTurn, child: Node[Any], ended: e.StepEnded) -> None:
        super().child_ended(turn, child, ended)
        if child.slot >= 0 and not self.awaits_verdict():
            self._fill_window(turn)

    def _fill_window(self, turn: RouterTurn) -> None:
        while self.begun < self.total and len(self.children) < self.step.concurrency:
            item = self.items[self.begun]
            turn.begin(self, self.step.body, self.begun, item, names={"item": item})
