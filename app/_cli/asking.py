"""Has the person at the terminal decide a question."""

from collections.abc import Awaitable, Callable
from typing import Any

from callboard._cli import terminal
from callboard._cli.options import parse_json
from callboard._tasks.service import TaskService
from callboard.contracts.decisions import precedes_undo
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Question

ReadLine = Callable[[str], Awaitable[str]]
"""Shows a prompt, and returns what is typed."""
_CHOICES = {
    "tool": ("approve", "edit", "reject", "later"),
    "gate": ("approve", "edit", "reject", "later"),
    "question": ("answer", "reject", "later"),
    "unknown_outcome": ("done", "try again", "reject", "later"),
}
_BEFORE_UNDO = ("done", "not done", "reject", "later")


async def until_decided(tasks: TaskService, question: Question, read: ReadLine) -> bool:
    """Offer the question's choices. Return False if it stays open."""
    while True:
        try:
            choices = _BEFORE_UNDO if precedes_undo(question) else _CHOICES[question.kind]
            choice = await _choose(choices, read)
            if choice != "later":
                await _decide(tasks, question, choice, read)
            return choice != "later"
        except CallboardError as error:
            terminal.say((error.message, "red"))
            if error.code not in ("bad_decision", "not_json", "too_deep"):
                return error.code == "already_decided"


async def _choose(choices: tuple[str, ...], read: ReadLine) -> str:
    menu = ", ".join(f"[{choice[0]}]{choice[1:]}" for choice in choices)
    while True:
        typed = (await read(f"{menu}?")).strip().lower()
        for choice in choices:
            if typed and choice.startswith(typed):
                return choice


async def _decide(tasks: TaskService, question: Question, choice: str, read: ReadLine) -> None:
    match choice:
        case "approve":
            await tasks.decide(question.id, "approve")
        case "try again" | "not done":
            await tasks.decide(question.id, "retry")
        case "reject":
            await tasks.decide(question.id, "reject", reason=await read("Reason:"))
        case "edit":
            await tasks.decide(question.id, "approve", await _edited(question, read))
        case _:
            prompt = "Answer" if choice == "answer" else "What the call returned"
            as_text = question.schema is None or question.schema.get("type") == "string"
            await tasks.decide(
                question.id, "approve", await _read_value(prompt, read, as_text=as_text)
            )


async def _edited(question: Question, read: ReadLine) -> Any:
    before = question.arguments if question.kind == "tool" else question.input
    if not isinstance(before, dict):
        return await _read_value("New value", read, as_text=isinstance(before, str))
    changes = await _read_value("Fields to change", read, as_text=False)
    return before | changes if isinstance(changes, dict) else changes


async def _read_value(prompt: str, read: ReadLine, *, as_text: bool) -> Any:
    typed = await read(f"{prompt}:" if as_text else f"{prompt}, as JSON:")
    if not typed.strip():
        raise CallboardError("bad_decision", "Nothing was typed, so nothing is decided.")
    return typed if as_text else parse_json(typed, "That")
