"""Puts a task's questions to the person at the terminal."""

import asyncio
import os
import select
import sys
import termios
from typing import Any

from callboard._cli import report, terminal
from callboard._cli.request import parse_json
from callboard._tasks.service import TaskService
from callboard.bus.concurrency import first_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Question

POLL_SECONDS = 0.03
RECHECK_SECONDS = 0.5
_CHOICES = {
    "tool": ("approve", "edit", "reject", "later"),
    "gate": ("approve", "edit", "reject", "later"),
    "question": ("answer", "reject", "later"),
    "unknown_outcome": ("done", "try again", "reject", "later"),
}


async def ask(tasks: TaskService, question: Question) -> bool:
    """False if the question is left for later."""
    terminal.say()
    report.describe(question, terminal.say)
    # Keys pressed before the question could be read are not an answer to it.
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    return bool((await first_of(_until_decided(tasks, question), _until_gone(tasks, question)))[1])


async def _until_gone(tasks: TaskService, question: Question) -> bool:
    waiting = [question]
    while any(each.id == question.id for each in waiting):
        await asyncio.sleep(RECHECK_SECONDS)
        waiting = (await tasks.task(question.task).status()).waiting_for
    await asyncio.sleep(RECHECK_SECONDS)  # The decision may be our own, which is about to return.
    terminal.say("\nThat was decided elsewhere, or has been withdrawn.")
    return True


async def _until_decided(tasks: TaskService, question: Question) -> bool:
    while True:
        try:
            choice = await _choose(_CHOICES[question.kind])
            if choice != "later":
                await _decide(tasks, question, choice)
            return choice != "later"
        except EOFError:
            terminal.say()
            return False
        except CallboardError as error:
            terminal.say((error.message, "red"))
            if error.code not in ("bad_decision", "not_json", "too_deep"):
                return error.code == "already_decided"


async def _choose(choices: tuple[str, ...]) -> str:
    menu = ", ".join(f"[{choice[0]}]{choice[1:]}" for choice in choices)
    while True:
        typed = (await _line(f"{menu}?")).strip().lower()
        for choice in choices:
            if typed and choice.startswith(typed):
                return choice


async def _decide(tasks: TaskService, question: Question, choice: str) -> None:
    match choice:
        case "approve":
            await tasks.decide(question.id, "approve")
        case "try again":
            await tasks.decide(question.id, "retry")
        case "reject":
            await tasks.decide(question.id, "reject", reason=await _line("Reason:"))
        case "edit":
            await tasks.decide(question.id, "approve", await _edited(question))
        case _:
            prompt = "Answer" if choice == "answer" else "What the call returned"
            as_text = question.schema is None or question.schema.get("type") == "string"
            await tasks.decide(question.id, "approve", await _value(prompt, as_text=as_text))


async def _edited(question: Question) -> Any:
    before = question.arguments if question.kind == "tool" else question.input
    if not isinstance(before, dict):
        return await _value("New value", as_text=isinstance(before, str))
    changes = await _value("Fields to change", as_text=False)
    return before | changes if isinstance(changes, dict) else changes


async def _value(prompt: str, *, as_text: bool) -> Any:
    typed = await _line(f"{prompt}:" if as_text else f"{prompt}, as JSON:")
    if not typed.strip():
        raise CallboardError("bad_decision", "Nothing was typed, so nothing is decided.")
    return typed if as_text else parse_json(typed, "That")


async def _line(prompt: str) -> str:
    """Polls, because the actors share this loop, and a thread's read could not be cancelled."""
    terminal.err_console().print(terminal.text((f"{prompt} ", "bold cyan")), end="")
    while not select.select([sys.stdin], [], [], 0)[0]:
        await asyncio.sleep(POLL_SECONDS)
    typed = os.read(sys.stdin.fileno(), 65536)
    if not typed:
        raise EOFError
    return typed.decode(errors="replace").rstrip("\n")
