"""Turns one task's events into AG-UI's. It passes on no step's input, and only the last output."""

from collections.abc import Collection
from itertools import count
from typing import Any

from ag_ui import core as ui

from callboard._serve.agui.transcript import Events, Transcript
from callboard._tasks.events import Event
from callboard.actors.router.children import last_steps
from callboard.contracts.plan import Plan
from callboard.contracts.status import Result
from callboard.contracts.values import as_text, digest

MOST_CHARACTERS = 100_000
"""Of a call's arguments or result. The transcript keeps them, and clients send them back."""


def custom(name: str, value: object) -> ui.CustomEvent:
    return ui.CustomEvent(name=f"callboard.{name}", value=value)


class Translation:
    def __init__(self, task: str, transcript: Transcript, resumed: Collection[str]) -> None:
        self._answering: Collection[str] = ()
        """The steps whose text is shown."""
        self._withheld: Collection[str] = ()
        """The tools whose results are not."""
        self.asked: dict[str, str | None] = {}
        """Each question so far, with the call that it is about."""
        self._task, self._transcript, self._resumed = task, transcript, resumed
        self._is_replaying = bool(resumed)
        """An earlier run showed the steps up to the first decision on what is resumed."""
        self._steps: dict[str, str] = {}
        self._agents: dict[str, str] = {}
        self._open_calls: dict[str, tuple[str, str, str]] = {}
        self._waiting_calls: dict[str, str] = {}
        transcript.begin(task)

    def learn(self, plan: Plan | None) -> None:
        if plan is None:
            return
        self._answering = {id for id, step in last_steps(plan) if not step.summary_tokens}
        # A delegate's answer, like a handoff's note, is a model's text that no guard has seen.
        if any(rule.guarded for rule in plan.agents.values()):
            self._withheld = plan.agents.keys()

    def of(self, event: Event) -> Events:
        data = event.data
        if event.type.startswith("tool."):
            yield from self._tool(data, has_ended=event.type == "tool.ended")
        elif event.type == "text" and data["id"] in self._answering:
            yield from self._transcript.stream(self._task, self._agents[data["id"]], data["text"])
        elif event.type == "text.reset" and data["id"] in self._answering:
            yield from self._transcript.reset(is_preamble="preamble" in data)
        elif event.type == "step.dispatched":
            self._agents[data["id"]] = data["agent"]
        elif event.type == "question.asked":
            self._learn_question(data["id"], data["question"])
        elif self._is_replaying and data.get("question_id") in self._resumed:
            self._is_replaying = False
            yield from (ui.StepStartedEvent(step_name=name) for name in self._steps.values())
        notices = list(self._notices(event))
        if not self._is_replaying:
            yield from notices

    def ending(self, result: Result) -> Events:
        """Settle the text, and close the steps: a run cannot finish with either open."""
        if result.status == "completed":
            agent = next((a for id, a in self._agents.items() if id in self._answering), None)
            text = "" if result.output is None else as_text(result.output)
            yield from self._transcript.answer(self._task, agent, text)
        else:
            yield from self._transcript.withdraw()
        if not self._is_replaying:
            yield from (ui.StepFinishedEvent(step_name=n) for n in reversed(self._steps.values()))

    def _notices(self, event: Event) -> Events:
        data = event.data
        match event.type:
            case "step.started" if data["kind"] != "do":  # Every list of steps is one.
                name = self._steps[data["id"]] = self._free_name(event.step or data["kind"])
                yield ui.StepStartedEvent(step_name=name)
            case "step.ended" if data["id"] in self._steps:
                yield ui.StepFinishedEvent(step_name=self._steps.pop(data["id"]))
            case "step.degraded":
                yield custom("degraded", data["note"])
            case "task.queued":
                yield custom("queued", {"behind": data["behind"]})
            case "handoff":
                note = "" if self._withheld else data["note"]
                yield custom("handoff", {"from": data["from"], "to": data["to"], "note": note})
            case "progress":
                call = {"toolCallId": self._call_id(data)} if "call" in data else {}
                yield ui.ActivitySnapshotEvent(
                    message_id=f"{self._task}:progress:{data.get('call', data['id'])}",
                    activity_type="progress",
                    content={"text": data["text"], "step": event.step, **call},
                )
            case "question.closed":
                self._waiting_calls.pop(data["question_id"], None)
                facts = {key: data[key] for key in ("decision", "by", "reason")}
                yield custom("decided", {"interruptId": data["question_id"], **facts})

    def _free_name(self, name: str) -> str:
        """AG-UI tells open steps apart by their names alone."""
        taken = set(self._steps.values())
        names = (f"{name} ({number})" if number > 1 else name for number in count(1))
        return next(each for each in names if each not in taken)

    def _call_id(self, data: dict[str, Any]) -> str:
        return f"{self._task}:{data['call']}"

    def _tool(self, data: dict[str, Any], *, has_ended: bool) -> Events:
        id, arguments = self._call_id(data), data["arguments"]
        if len(text := as_text(arguments)) > MOST_CHARACTERS:
            text = as_text({"start": text[:1000], "characters": len(text)})  # It must stay JSON.
        yield from self._transcript.call(id, data["agent"], data["tool"], text)
        if not has_ended:
            self._open_calls[id] = data["id"], data["tool"], digest(arguments)
            return
        self._open_calls.pop(id, None)
        error = data.get("error")
        text = error["message"] if error else as_text(data["result"])
        if not error and data["tool"] in self._withheld:
            text = "[Left out, since this flow has an output guard.]"
        elif (size := data.get("characters", len(text))) > min(len(text), MOST_CHARACTERS):
            text = f"{text[:MOST_CHARACTERS]}\n[Cut short, from {size:,} characters.]"
        yield from self._transcript.result(id, text, error and error["code"])

    def _learn_question(self, step: str, question: dict[str, Any]) -> None:
        """Find its call. The arguments asked about may have gained defaults, or been edited."""
        subject = step, question.get("tool"), digest(question.get("arguments"))
        taken = set(self._waiting_calls.values())
        calls = {id: c for id, c in self._open_calls.items() if id not in taken}
        alike = [id for id, call in calls.items() if call[:2] == subject[:2]]
        same = [id for id in alike if calls[id] == subject]
        call = same[0] if same else alike[0] if len(alike) == 1 else None
        self.asked[question["id"]] = call
        if call:
            self._waiting_calls[question["id"]] = call
