"""One turn of the router, and the interface between the router and the steps of a flow.

A task is a tree of running steps, each a `Node`. A turn handles one message, and moves the tree
on until every remaining step waits for something outside: an agent, the synthesizer, a person or
a timer. All that the turn records is stored as one journal entry, or not at all.

A step's life has three parts:

1. Its parent calls `turn.begin`, which records `StepStarted`. Applying that event creates the
   node, and then `node.start` is called.
2. The node reacts to `child_ended`, `timed_out` and `decided`, by beginning children, asking
   questions or sending messages.
3. It calls `turn.finish`, `turn.fail` or `turn.end_as`. That cancels its remaining children,
   withdraws its questions, records `StepEnded` and calls the parent's `child_ended`. When the
   root ends, the task is decided. `turn.cancel` does the same without calling the parent.

Two rules apply to every kind of step:

- A method that takes the turn decides, and changes state only by recording events. The `apply`
  methods of `StepState` change state and decide nothing. Replay runs only the latter.
- Steps never call each other. `start` and `child_ended` are queued with `turn.defer` and run in
  order, so a long flow needs no deep stack. A queued call is dropped if its step has ended, and
  a `CallboardError` in it, such as a bad expression, fails only that step.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from msgspec import UNSET, field, to_builtins

from callboard.actors.decimals import with_decimals
from callboard.actors.expressions import evaluate, render
from callboard.actors.router.state import StepState, T, TaskState
from callboard.actors.router.step_ids import ROOT, child_id
from callboard.actors.runtime.turn import Turn
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import task as e
from callboard.contracts.messages import Decide, Stop
from callboard.contracts.quotas import Account, Quotas
from callboard.contracts.status import Question, QuestionKind
from callboard.contracts.tenants import has_role
from callboard.contracts.values import digest, key_of


class Node(StepState[T]):
    """A running step with its decisions. Each kind of step is a subclass, in `steps/`."""

    def start(self, turn: RouterTurn, previous: Json) -> None:
        """Begin the work. `previous` is the value passed in, before `input` replaced it."""
        raise NotImplementedError

    def child_ended(self, turn: RouterTurn, child: Node[Any], ended: e.StepEnded) -> None:
        turn.end_as(self, ended)

    def before_end(self, turn: RouterTurn, ended: e.StepEnded) -> None:
        """Clean up, whether the step completed, failed or was cancelled."""

    def timed_out(self, turn: RouterTurn) -> None:
        """React to the timer that the step set with `TimerSet`."""
        raise NotImplementedError

    def decided(self, turn: RouterTurn, asked: e.QuestionAsked, decision: Decide, by: str) -> None:
        """React to a person's decision on a question that the step asked."""
        raise NotImplementedError

    def signalled(self, turn: RouterTurn, asked: e.QuestionAsked, value: Json) -> None:
        """React to the signal that the step waited for."""
        raise NotImplementedError

    def expired(self, turn: RouterTurn, asked: e.QuestionAsked, reason: str) -> None:
        """React to the timeout of a wait for a signal."""
        raise NotImplementedError


class RouterTurn(Turn[TaskState], kw_only=True):
    """The operations from which steps are built."""

    quotas: Quotas
    """As the team has them now, so that a change applies to tasks under way."""
    _deferred: deque[tuple[Node[Any], Callable[[], None]]] = field(default_factory=deque)

    def may_steer(self, sender: str) -> bool:
        """Whether this client may cancel or signal the task, which must be open."""
        opened = self.state.opening
        is_approver = has_role(self.roles(sender), "approve", opened.request.tenant)
        return is_approver or sender == opened.submitter

    def node(self, id: str) -> Node[Any]:
        return cast("Node[Any]", self.state.nodes[id])

    def accounts(self) -> list[Account]:
        return self.quotas.accounts(self.state.opening.request.tenant, self.now)

    def defer(self, node: Node[Any], action: Callable[[], None]) -> None:
        """Queue an action on behalf of a step."""
        self._deferred.append((node, action))

    def run_deferred(self) -> None:
        while self._deferred:
            node, action = self._deferred.popleft()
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
    ) -> None:
        """Start the plan's step at position `at`. Its `input` template can also use `names`."""
        step, input, fault = self.state.plan.steps[at], previous, None
        label = (step.title() or step.kind()) if parent else self.state.opening.request.flow
        if parent and step.input is not UNSET:
            try:
                input = render(
                    step.input, Scope(self, parent, {"previous": previous, **(names or {})})
                )
            except CallboardError as error:
                fault = Failure(error.code, error.message, label)
        id = id or (child_id(parent.id, slot) if parent else ROOT)
        parent_id = parent.id if parent else None
        self.record(e.StepStarted(id, parent_id, at, slot, step.kind(), label, input))
        node = self.node(id)
        self.defer(node, lambda: self.fail(node, fault) if fault else self._start(node, previous))

    def begin_agent(
        self, parent: Node[Any], agent: str, slot: int, input: Json, id: str | None = None
    ) -> None:
        """Start an agent that the flow has no step for: a delegate, peer, reviewer or the like."""
        self.begin(parent, self.state.plan.agents[agent].step, slot, input, id=id)

    def _start(self, node: Node[Any], previous: Json) -> None:
        """In a fork, reuse the original's output if the step has the same name and input."""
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

    def end_as(self, node: Node[Any], ended: e.StepEnded) -> None:
        """End the step with its child's status, output and failure."""
        self._end(node, e.StepEnded(node.id, ended.status, ended.output, ended.failure))

    def cancel(self, node: Node[Any]) -> None:
        """End an unwanted step and all inside it, without calling its parent's `child_ended`."""
        self._close(node, e.StepEnded(node.id, "cancelled"))

    def _end(self, node: Node[Any], ended: e.StepEnded) -> None:
        self._close(node, ended)
        if node.parent:
            parent = self.node(node.parent.id)
            self.defer(parent, lambda: parent.child_ended(self, node, ended))
        elif node.id == ROOT:
            self.record(e.TaskDecided(ended.status, ended.output, ended.failure))

    def _close(self, node: Node[Any], ended: e.StepEnded) -> None:
        node.before_end(self, ended)
        self.clear(node)
        self.record(ended)

    def clear(self, node: Node[Any]) -> None:
        """Cancel the step's children and withdraw its questions."""
        for child in list(node.children):
            self.cancel(self.node(child))
        for question in list(node.questions):
            self.record(e.QuestionClosed(question, "withdrawn"))

    def evaluate(self, node: Node[Any], expression: str, previous: Json) -> Json:
        return evaluate(expression, Scope(self, node, {"previous": previous}))

    def render(self, node: Node[Any], template: Json, previous: Json) -> Json:
        return render(template, Scope(self, node, {"previous": previous}))

    def refuse_loan(self, id: str, failure: Failure) -> None:
        assignment = self.state.assignments[id]
        self.record(e.LoanRefused(id, failure))
        self.say(assignment.agent, id, Stop(failure), assignment.hops)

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
    ) -> e.QuestionAsked:
        """Ask a person. `call` is the assignment and call that wait for the answer, if any."""
        # The id includes a digest of the content, so a decision applies only to what was shown.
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
        self.record(event := e.QuestionAsked(asked, purpose, node.id, *call))
        return event


class Scope(Mapping[str, Json]):
    """The names that an expression can use: those of the enclosing steps, up to its flow."""

    def __init__(self, turn: RouterTurn, node: StepState[Any], extra: dict[str, Json]) -> None:
        self._turn = turn
        self._layers = [{"task_id": turn.task, **extra}]
        around: StepState[Any] | None = node
        while around:
            self._layers.append(around.names)
            around = None if around.started.kind == "flow" else around.parent

    def __getitem__(self, name: str) -> Json:
        if name == "degraded":
            return to_builtins([event.note for event in self._turn.state.degraded])
        for layer in self._layers:
            if name in layer:
                return with_decimals(layer[name], self._turn.state.plan.decimals)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter({"degraded"}.union(*self._layers))

    def __len__(self) -> int:
        return sum(1 for _ in self)
