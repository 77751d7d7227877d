"""What went into one node of a task's timeline, and what came out, as text for a page."""

from collections.abc import Callable

import msgspec

from callboard._operations.prompts import Prompt, prompt_of_call
from callboard._serve.console.rows import items_on, row, sole_assignment
from callboard._tasks.access import Access
from callboard._tasks.forks import CORRECTABLE
from callboard.contracts.base import Json
from callboard.contracts.files import KEY, stored_in
from callboard.observability.nodes import Node
from callboard.observability.record import TaskRecord

MAX_LISTED = 200
MAX_CHARACTERS = 50_000
BRIEF_CHARACTERS = 2000


def details(
    record: TaskRecord, path: list[Node], limit: int | None, access: Access
) -> dict[str, object]:
    """Describe the last node of the path, with each value as text of at most `limit` characters."""
    node = path[-1]
    worker = sole_assignment(node) or node
    facts = own_details(worker, access.own_name) | own_details(node, access.own_name)
    texts = {name: facts.pop(name, None) for name in ("instructions", "correction")}
    prompt = None
    if not access.may("see_prompts"):
        del texts["instructions"]
    elif node.kind == "model":
        prompt = prompt_of_call(record, node.actor, *node.id.rsplit("/", 1))
    values = _values(node) | {name: text for name, text in texts.items() if text is not None}
    is_step = node.kind == "step" and node.variant != "undo"
    return row(node) | {
        "items": items_on(path),
        "failure": node.failure,
        "model": worker.model,
        "confidence": node.confidence,
        "facts": {
            name: _shown(fact, BRIEF_CHARACTERS)["text"] for name, fact in facts.items() if fact
        },
        "values": {
            name: _shown(value, limit) | {"files": files_of(value)}
            for name, value in values.items()
        },
        "prompt": prompt and _prompt(prompt, limit),
        "forks": is_step,
        "is_correctable": is_step and node.variant in CORRECTABLE,
    }


def own_details(node: Node, own_name: Callable[[str], str]) -> dict[str, Json]:
    """Return the node's details, with the viewer's names for a session and a task."""
    named = [name for name in ("session", "behind") if node.details.get(name)]
    return node.details | {name: own_name(node.details[name]) for name in named}


def files_of(value: Json) -> list[Json]:
    """List a value's files apart from its text, which may be cut."""
    return list({file[KEY]["ref"]: file for file in stored_in(value)}.values())[:MAX_LISTED]


def _values(node: Node) -> dict[str, Json]:
    """Null is a value like any other, but a node also has None where it has no value at all."""
    has_input = node.kind in ("task", "step", "assignment", "tool")
    has_output = (has_input or node.variant == "signal") and node.status == "completed"
    values = {"input": node.input} if has_input or node.input is not None else {}
    if node.kind == "model" and node.output:
        # In JSON, a long text would be one line full of escapes.
        values["reply"] = node.output if node.output["calls"] else node.output["text"]
    elif has_output or node.output is not None:
        values["output"] = node.output
    return values


def _prompt(prompt: Prompt, limit: int | None) -> dict[str, object]:
    settings = {
        "tools": prompt.tools,
        "output_schema": prompt.output_schema,
        "max_output_tokens": prompt.max_output_tokens,
    }
    return {
        "matches": prompt.matches,
        "messages": [_message(message, limit) for message in prompt.messages],
        "settings": _shown(settings, limit),
        "whole": _shown(prompt, None) if limit is None else None,
    }


def _message(message: dict[str, Json], limit: int | None) -> dict[str, object]:
    """A message that is only text is shown as text."""
    rest = {name: part for name, part in message.items() if name != "role"}
    shown = rest["content"] if rest.keys() == {"content"} else rest
    return {"role": message["role"]} | _shown(shown, limit)


def _shown(value: Json, limit: int | None) -> dict[str, object]:
    # Formatted here, because a browser would round large integers.
    is_text = isinstance(value, str)
    text = value if is_text else msgspec.json.format(msgspec.json.encode(value)).decode()
    return {"text": text[:limit], "json": not is_text, "cut": len(text) > len(text[:limit])}
