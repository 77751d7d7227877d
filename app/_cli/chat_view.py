"""Shows one turn of a chat: its answer, and what its agents do on the way."""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from callboard import _words as words
from callboard._cli import results, terminal
from callboard._cli.chat_screen import BAR, Screen
from callboard._cli.options import Shared
from callboard._cli.progress import Sleeps
from callboard._cli.terminal import Part
from callboard._tasks.events import Event
from callboard.actors.router.step_ids import is_in_summary
from callboard.contracts.base import Json
from callboard.contracts.status import Question, Result
from callboard.contracts.usage import Usage

_DECISIONS = {
    "approve": "Approved",
    "reject": "Rejected",
    "retry": "Ordered again",
    "signalled": "Signalled",
    "withdrawn": "The question was withdrawn",
    "timeout": "No answer came in time",
}


@dataclass(eq=False)
class _Step:
    agent: str
    draft: str = ""
    shown: int = 0
    """How much of the draft is on the screen. It waits while another step's is being written."""


class TurnView:
    def __init__(self, input: Json, screen: Screen, shared: Shared) -> None:
        self._input, self._screen, self._shared = input, screen, shared
        self.needs_heading = False
        """Something else has been shown since, so the next line must say which turn it is of."""
        self.usage = Usage()
        self._steps: dict[str, _Step] = {}
        self._last_answer: tuple[str, Json] | None = None
        """The agent and output of the last step to complete."""
        self._streamed: str | None = None
        """The last output that was shown in full as it was written."""
        self._outages: set[str] = set()
        self._sleeps = Sleeps("", self._line)
        self._waits_for: list[Question] = []

    def apply(self, event: Event) -> None:
        data, id = event.data, event.data.get("id", "")
        if is_in_summary(id):
            return
        match event.type, self._steps.get(id):
            case "step.dispatched", None:
                self._steps[id] = _Step(data["agent"])
            case "step.dispatched", _Step() as step if step.agent != data["agent"]:
                self._row((f"  ↳ {data['agent']} stands in for {step.agent}", "yellow"))
                step.agent = data["agent"]
            case "handoff", _Step() as step:
                step.agent, note = data["to"], f": {words.brief(data['note'], 200)}"
                handed = f"  → {data['from']} hands over to {data['to']}"
                self._row((handed, "cyan"), (note if data["note"] else "", "dim"))
            case "text", _Step() as step if self._screen.shows_answers:
                step.draft += data["text"]
                if self._screen.writer in (None, step):
                    self._write(step)
            case "text.reset", _Step() as step:
                self._withdraw(step, silently=data.get("preamble", False))
            case "step.ended", _Step():
                self._step_ended(self._steps.pop(id), data)
            case _:
                if line := _activity(event):
                    self._row(*line)

    def note(self, result: Result) -> None:
        self._sleeps.note(result)
        for outage in result.outages:
            if outage.service not in self._outages:
                self._row((f"  ! {words.outage(outage, time.time())}", "yellow"))
        self._outages = {outage.service for outage in result.outages}

    def asks(self, question: Question) -> None:
        is_known = question.kind != "gate" and question.input == self._input
        results.describe(replace(question, input=None) if is_known else question, self._line)
        files = [question.arguments, question.input]
        results.list_files(self._line, "File", files, question.task, self._shared)

    def leaves_open(self, question: Question) -> None:
        without_files = replace(question, arguments=None, input=None)
        results.offer_commands(without_files, self._shared, self._line)

    def waits(self, result: Result, *, is_queued: bool) -> None:
        if result.waiting_for != self._waits_for:
            self._waits_for = result.waiting_for
            if is_queued:
                what = words.awaited(result)
                self._row((f"  It is queued behind a turn that waits for {what}.", "dim"))
            if self._shared.json:
                terminal.out_json(result)

    def ends(self, result: Result) -> None:
        if self._shared.json:
            terminal.out_json(result)
        elif result.status == "completed":
            self._answer(result.output)
        if result.status == "cancelled":
            self._line(terminal.mark("cancelled"), "Cancelled")
        elif result.status == "failed":
            self._line(terminal.mark("failed"), ("Failed", "red"))
        # A turn that has no answer must still say what it did.
        actions = [] if result.status == "completed" else result.actions
        error = None if result.error and result.error.code == "cancelled" else result.error
        results.findings(replace(result, actions=actions, error=error), self._shared, self._line)
        self._line((f"  {words.usage(result.usage)} · task {words.name(result.id)}", "dim"))
        if terminal.is_interactive():
            self._line()

    def _answer(self, output: Json) -> None:
        if not self._screen.shows_answers:
            terminal.out_exact(words.in_full(output))
        elif not isinstance(output, str) or output.strip() != self._streamed:
            agent, last = self._last_answer or ("", None)
            self._head()
            text = words.in_full(words.files_named(output))
            self._screen.write(self, agent if agent and last == output else "answer", text)
            self._screen.end_answer()
            if not text.strip():
                self._row(("  The answer is empty.", "dim"))

    def _step_ended(self, step: _Step, data: dict[str, Json]) -> None:
        output, shown = data["output"], step.draft[: step.shown].lstrip()
        if data["status"] != "completed":
            self._withdraw(step, silently=True)
            return
        self._last_answer = step.agent, output
        # Streamed text can be lost, so the output brings the rest.
        if shown and isinstance(output, str) and output.lstrip().startswith(shown.rstrip()):
            step.draft, step.shown, self._streamed = output.lstrip(), len(shown), output.strip()
            self._write(step)
        self._withdraw(step, silently=True)

    def _write(self, step: _Step) -> None:
        self._head()
        self._screen.write(step, step.agent, step.draft[step.shown :])
        step.shown = len(step.draft)

    def _withdraw(self, step: _Step, *, silently: bool) -> None:
        if self._screen.writer is step:
            self._screen.end_answer()
        if step.shown and not silently:
            self._row((f"  ! {step.agent} takes that back", "yellow"))
        step.draft, step.shown = "", 0

    def _row(self, *parts: Part) -> None:
        self._head()
        self._screen.row(*parts)

    def _line(self, *parts: Part) -> None:
        self._head()
        self._screen.line(*parts)

    def _head(self) -> None:
        if self.needs_heading:
            self.needs_heading = False
            self._screen.row(("↩ About: ", "bold"), _in_brief(self._input))


def recap(input: Json, result: Result, screen: Screen) -> None:
    """Show a turn of an earlier sitting, in two rows."""
    answer = result.output if result.status == "completed" else f"({result.status})"
    screen.row((f"you> {_in_brief(input)}", "dim"))
    screen.row((f"{BAR}{words.brief(answer, 300)}", "dim"))


def _in_brief(input: Json) -> str:
    match input:
        case {"text": str(text), "files": list(files)}:
            return f"{words.brief(text, 200)} ({words.count(len(files), 'file')})".lstrip()
    return words.brief(input, 200)


def _activity(event: Event) -> list[Part]:
    data = event.data
    match event.type:
        case "tool.started" | "tool.ended" if data.get("kind") in ("sleep", "wait"):
            return []  # The turn's status says what it waits for, and until when.
        case "tool.started":
            arguments = words.brief(data["arguments"], 200)
            return [f"  • {data['agent']} calls {words.brief(data['tool'])} ", (arguments, "dim")]
        case "tool.ended":
            error, tool = data.get("error"), words.brief(data["tool"])
            if error and error["code"] == "cancelled":
                return []  # The turn's end says what became of each action.
            outcome = words.brief(error["message"] if error else data["result"], 200)
            return [
                "  ",
                terminal.mark("failed" if error else "completed"),
                f"{tool} ",
                (outcome, "dim"),
            ]
        case "progress":
            return [(f"  … {words.brief(data['text'], 200)}", "italic")]
        case "question.closed":
            by = f" by {words.name(data['by'])}" if data["by"] else ""
            reason = f": {words.brief(data['reason'], 200)}" if data["reason"] else ""
            return [(f"  {_DECISIONS[data['decision']]}{by}{reason}", "yellow")]
        case "question.asked" if data["question"].get("advisory"):
            return [(f"  ? {event.step} is set aside for review", "yellow")]
        case "budget.warning":
            return [("  ! The budget is nearly spent", "yellow")]
    return []
