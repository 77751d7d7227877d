"""One turn of a task's flow: the few things that any step can do."""

from collections import deque
from collections.abc import Callable
from typing import Any

from msgspec import UNSET, field

from callboard.actors.expressions import evaluate, render
from callboard.actors.router.node import Node, Scope
from callboard.actors.router.state import TaskState
from callboard.actors.router.step_ids import ROOT, child_id
from callboard.actors.runtime.turn import Turn
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import task as e
from callboard.contracts.plan import AgentStep, Step
from callboard.contracts.status import Question, QuestionKind
from callboard.contracts.values import digest, key_of


def kind_of(step: Step) -> str:
    return str(step.__struct_config__.tag)


def label_of(step: Step) -> str:
    return step.name or (step.agent if isinstance(step, AgentStep) else kind_of(step))


class RouterTurn(Turn[TaskState]):
    """What one step sets off is queued, not called, so a long flow needs no deep stack."""

    _agenda: deque[tuple[Node[Any], Callable[[], None]]] = field(default_factory=deque)

    def soon(self, node: Node[Any], action: Callable[[], None]) -> None:
        """Skipped if the step has ended by then. A bad expression in it fails the step."""
        self._agenda.append((node, action))

    def settle(self) -> None:
        while self._agenda:
            node, action = self._agenda.popleft()
            if node.id in self.state.nodes:
                try:
                    action()
                except CallboardError as error:
                    self.fail(node, node.failure(error.code, error.message))

    def begin(
        self,
        parent: Node[Any] | None,
        at: int,
        slot: int,
        previous: Json,
        *,
        id: str | None = None,
        names: dict[str, Json] | None = None,
    ) -> Node[Any]:
        step, input, fault = self.state.plan.steps[at], previous, None
        if parent and step.input is not UNSET:
            try:
                input = render(
                    step.input, Scope(self, parent, {"previous": previous, **(names or {})})
                )
            except CallboardError as error:
                fault = Failure(error.code, error.message, label_of(step))
        id = id or (child_id(parent.id, slot) if parent else ROOT)
        label = label_of(step) if parent else self.state.opening.request.flow
        parent_id = parent.id if parent else None
        self.record(e.StepStarted(id, parent_id, at, slot, kind_of(step), label, input))
        node = self.state.nodes[id]
        self.soon(node, lambda: self.fail(node, fault) if fault else self._start(node, previous))
        return node

    def _start(self, node: Node[Any], previous: Json) -> None:
        fork = self.state.opening.request.fork
        kept = fork and fork.kept.get(node.id)
        if kept and (kept.name, kept.input_digest) == (node.label, digest(node.input)):
            for note in kept.degraded:
                self.degrade(node, note)
            self._end(node, e.StepEnded(node.id, "completed", kept.output, kept=True))
        else:
            node.start(self, previous)

    def finish(self, node: Node[Any], output: Json) -> None:
        self._end(node, e.StepEnded(node.id, "completed", output))

    def fail(self, node: Node[Any], failure: Failure) -> None:
        self._end(node, e.StepEnded(node.id, "failed", failure=failure))

    def pass_on(self, node: Node[Any], ended: e.StepEnded) -> None:
        """Ends the step as its child ended."""
        self._end(node, e.StepEnded(node.id, ended.status, ended.output, ended.failure))

    def cancel(self, node: Node[Any]) -> None:
        """Ends a step that is no longer wanted, with all below it. Its parent is not told."""
        self._close(node, e.StepEnded(node.id, "cancelled"))

    def _end(self, node: Node[Any], ended: e.StepEnded) -> None:
        self._close(node, ended)
        if parent := node.parent:
            self.soon(parent, lambda: parent.child_ended(self, node, ended))
        else:
            self.record(e.TaskDecided(ended.status, ended.output, ended.failure))

    def _close(self, node: Node[Any], ended: e.StepEnded) -> None:
        node.ending(self, ended)
        self.clear(node)
        self.record(ended)

    def clear(self, node: Node[Any]) -> None:
        """Cancels the step's children and withdraws its questions."""
        for child in list(node.children.values()):
            self.cancel(child)
        for question in list(node.questions):
            self.record(e.QuestionClosed(question, "withdrawn"))

    def evaluate(self, node: Node[Any], expression: str, previous: Json) -> Json:
        return evaluate(expression, Scope(self, node, {"previous": previous}))

    def render(self, node: Node[Any], template: Json, previous: Json) -> Json:
        return render(template, Scope(self, node, {"previous": previous}))

    def degrade(self, node: Node[Any], note: Failure) -> None:
        self.record(e.Degraded(node.id, note))

    def ask(
        self,
        node: Node[Any],
        purpose: e.Purpose,
        kind: QuestionKind,
        question: str,
        call: tuple[str, str] | tuple[None, None] = (None, None),
        **details: Any,
    ) -> None:
        # The id covers what is asked, so a decision that names it binds exactly that.
        mark = digest(node.id, call, question, details, self.seq, len(self.events))[:12]
        asked = Question(
            id=f"{key_of(self.task)}.{mark}",
            kind=kind,
            task=self.task,
            step=node.label,
            question=question,
            asked_at=self.now,
            **details,
        )
        self.record(e.QuestionAsked(asked, purpose, node.id, *call))
