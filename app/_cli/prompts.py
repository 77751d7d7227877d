"""`show --prompts`: a task's model requests, for people.

Every line of a message is printed behind a bar, so that its text cannot pass for a heading.
"""

from collections.abc import Iterator

from callboard import _words as words
from callboard._cli import terminal
from callboard._operations.prompts import Prompt
from callboard.contracts.base import Json
from callboard.contracts.files import KEY
from callboard.contracts.values import as_text

_MISMATCH = (
    "This does not match the hash that was stored, so the model was sent something else. The task "
    "ran under a release that words prompts differently, or its record is damaged: "
    "`callboard verify` tells which."
)


def print_prompts(prompts: list[Prompt]) -> None:
    if not prompts:
        terminal.say("This task has made no model request.")
    for number, prompt in enumerate(prompts, 1):
        if number > 1:
            terminal.out()
        facts = [f"step {prompt.step_id}", words.brief(prompt.model), prompt.purpose]
        facts += [f"up to {words.count(prompt.max_output_tokens, 'token')} out"]
        terminal.out(
            (f"Request {number} of {len(prompts)}: {words.name(prompt.agent)}", "bold"),
            (f" ({', '.join(facts)})", "dim"),
        )
        if not prompt.matches:
            terminal.out(terminal.mark("failed"), (_MISMATCH, "red"))
        for heading, text in _sections(prompt):
            terminal.out((words.name(heading), "cyan"))
            if text:
                terminal.out("│ " + terminal.printable(text).replace("\n", "\n│ "))


def _sections(prompt: Prompt) -> Iterator[tuple[str, str]]:
    for tool in prompt.tools:
        yield f"offered tool {tool.name}", f"{tool.description}\n{as_text(tool.parameters)}".strip()
    if prompt.output_schema is not None:
        yield "output schema", as_text(prompt.output_schema)
    for message in prompt.messages:
        yield from _of_message(message)


def _of_message(message: dict[str, Json]) -> Iterator[tuple[str, str]]:
    role, calls = message["role"], message.get("tool_calls", ())
    if sealed := message.get("sealed"):
        yield f"{role}'s reasoning, as {words.brief(sealed['model'])} sealed it", ""
    if message["content"] or not calls:
        heading = f"result of {message['tool_call_id']}" if role == "tool" else role
        yield heading, as_text(message["content"])
    for file in message.get("files", ()):
        yield f"{role} attaches {words.file({KEY: file})}", ""
    for call in calls:
        function = call["function"]
        yield f"{role} calls {function['name']}, as {call['id']}", function["arguments"]
