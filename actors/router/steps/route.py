"""Runs one of several steps, chosen by an expression."""

from callboard.actors.router.step_ids import OTHERWISE
from callboard.actors.router.turn import Node, RouterTurn
from callboard.contracts.base import Json
from callboard.contracts.plan import RouteStep
from callboard.contracts.values import as_text


class RouteNode(Node[RouteStep]):
    def start(self, turn: RouterTurn, previous: Json) -> None:
        cases, value = self.step.cases, turn.evaluate(self, self.step.on, previous)
        if isinstance(value, float) and value.is_integer() and as_text(value) not in cases:
            value = int(value)
        # A model that answers with one word often adds a line break.
        choice = as_text(value) if as_text(value) in cases else as_text(value).strip()
        if choice in cases:
            turn.begin(self, cases[choice], list(cases).index(choice), self.input)
        elif self.step.otherwise is not None:
            turn.begin(self, self.step.otherwise, OTHERWISE, self.input)
        else:
            message = (
                f"`{self.step.on}` is {choice[:200]!r}, and the cases are {', '.join(cases)}. "
                "Add a case for it, or an `else`."
            )
            turn.fail(self, self.failure("no_route", message))
