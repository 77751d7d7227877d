"""A step that is under way. Each kind of step is a subclass, in `steps/`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from callboard.actors.decimals import with_decimals
from callboard.actors.router.step_ids import DELEGATE, REVIEWER
from callboard.contracts.base import Json
from callboard.contracts.errors import Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import Decide
from callboard.contracts.plan import BaseStep

if TYPE_CHECKING:
    from callboard.actors.router.state import TaskState
    from callboard.actors.router.turn import RouterTurn

T = TypeVar("T", bound=BaseStep, covariant=True)


class Node(Generic[T]):
    """Methods that take a `RouterTurn` decide, by recording events. The others apply events."""

    def __init__(self, started: e.StepStarted, step: T, parent: Node[Any] | None) -> None:
        self.id, self.slot, self.label = started.step, started.slot, started.name
        self.started = started
        self.step = step
        self.parent = parent
        self.hops: int = (parent.hops if parent else 0) + (started.slot in (DELEGATE, REVIEWER))
        self.children: dict[str, Node[Any]] = {}
        self.names: dict[str, Json] = {}
        """What this step's finished children have bound. Its parent takes them when it ends."""
        self.questions: dict[str, None] = {}
        self.setup()

    def setup(self) -> None:
        pass

    @property
    def input(self) -> Json:
        return self.started.input

    def adopt(self, child: Node[Any]) -> None:
        pass

    def absorb(self, child: Node[Any], ended: e.StepEnded) -> None:
        if ended.status == "completed":
            self.names |= child.bindings(ended.output)

    def retire(self, state: TaskState, ended: e.StepEnded) -> None:
        pass

    def bindings(self, output: Json) -> dict[str, Json]:
        return {**self.names, self.step.name: output} if self.step.name else self.names

    def expects_news(self) -> bool:
        """Whether the synthesizer owes this step an answer."""
        return False

    def start(self, turn: RouterTurn, previous: Json) -> None:
        raise NotImplementedError

    def child_ended(self, turn: RouterTurn, child: Node[Any], ended: e.StepEnded) -> None:
        turn.pass_on(self, ended)

    def ending(self, turn: RouterTurn, ended: e.StepEnded) -> None:
        """Its last chance to act, however it ends."""

    def timed_out(self, turn: RouterTurn) -> None:
        raise NotImplementedError

    def decided(self, turn: RouterTurn, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
        raise NotImplementedError

    def failure(self, code: str, message: str) -> Failure:
        return Failure(code, message, self.label)


class Scope(Mapping[str, Json]):
    """The names that an expression sees: those of the steps around it, out to its flow."""

    def __init__(self, turn: RouterTurn, node: Node[Any], extra: dict[str, Json]) -> None:
        self._turn = turn
        self._layers = [{"task_id": turn.task, **extra}]
        around: Node[Any] | None = node
        while around:
            self._layers.append(around.names)
            around = None if around.started.kind == "flow" else around.parent

    def __getitem__(self, name: str) -> Json:
        if name == "degraded":
            return msgspec.to_builtins([event.note for event in self._turn.state.degraded])
        for layer in self._layers:
            if name in layer:
                return with_decimals(layer[name], self._turn.state.plan.decimals)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter({"degraded"}.union(*self._layers))

    def __len__(self) -> int:
        return sum(1 for _ in self)
