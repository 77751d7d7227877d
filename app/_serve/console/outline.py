"""A task's timeline, cut to a size that a page can show. `detail` gives one node's values."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

import msgspec

from callboard._serve.console.graph import graph, summary_box
from callboard.actors.router.router import Router
from callboard.contracts.base import Json
from callboard.contracts.files import KEY, stored_in
from callboard.contracts.status import Question, Result
from callboard.contracts.steps import has_role
from callboard.contracts.usage import Usage
from callboard.observability.nodes import Node
from callboard.observability.record import TaskRecord
from callboard.observability.timeline import timeline

MAX_ROWS = 5000
MAX_LISTED = 200
MAX_CHARACTERS = 50_000
BRIEF_CHARACTERS = 2000
Rename = Callable[[str], str]
"""Gives the viewer's name for a task or a session."""


def outline(record: TaskRecord, width: int, own_name: Rename = str) -> dict[str, object]:
    """Describe the task. Each node lists `width` children, and `width` more not yet completed."""
    root = _timeline(record, own_name)
    rows = list(islice(_rows(root, 0, width), MAX_ROWS + 1))
    failed = first_failure(root)
    notes = [
        {"node": node.id, "step": note.step or node.name, "code": note.code}
        | {"message": note.message[:BRIEF_CHARACTERS]}
        for node in root.walk()
        for note in node.degraded
    ]
    result, cut_off = _result(record), _calls_left_open(root)
    actions = result.actions if result else []
    waiting_for = result.waiting_for if result else []
    asked = [each for each in waiting_for if not each.signal]
    citations = result.citations if result else []
    return {
        "status": root.status,
        "flow": root.name,
        "about": root.details,
        "trace_id": record.opened.trace_id if record.opened else "",
        "usage": sum(cut_off.values(), root.total),
        "error": root.failure,
        "first_failure": failed and {"node": failed.id, "name": failed.name, "why": failed.failure},
        "questions": [each.question[:BRIEF_CHARACTERS] for each in asked[:MAX_LISTED]],
        "signals": _signals(waiting_for)[:MAX_LISTED],
        "wakes_at": result and result.wakes_at,
        "graph": graph(record, root),
        "summary": summary_box(record, root),
        "expires_at": min(filter(None, (each.expires_at for each in asked)), default=None),
        "rows": rows[:MAX_ROWS],
        "rows_cut": len(rows) > MAX_ROWS,
        "agents": {name: used + cut_off[name] for name, used in _usage_by_agent(root).items()},
        "degraded": {"count": len(notes), "items": notes[:MAX_LISTED]},
        "actions": {
            "count": len(actions),
            "items": [
                msgspec.structs.asdict(action)
                | {"arguments": msgspec.json.encode(action.arguments).decode()[:BRIEF_CHARACTERS]}
                | {"files": _files(action.arguments)}
                for action in actions[:MAX_LISTED]
            ],
        },
        "citations": {"count": len(citations), "items": citations[:MAX_LISTED]},
    }


def detail(
    record: TaskRecord, id: str, limit: int | None, with_instructions: bool, own_name: Rename
) -> dict[str, object] | None:
    """Describe one node, with each value as text of at most `limit` characters."""
    node = next((node for node in _timeline(record, own_name).walk() if node.id == id), None)
    if node is None:
        return None
    worker = _sole_assignment(node) or node
    facts = worker.details | node.details
    values = {"input": node.input, "output": node.output}
    values |= {name: facts.pop(name, None) for name in ("instructions", "correction")}
    if not with_instructions:
        del values["instructions"]
    return _row(node, 0) | {
        "failure": node.failure,
        "model": worker.model,
        "confidence": node.confidence,
        "facts": {
            name: _shown(fact, BRIEF_CHARACTERS)["text"] for name, fact in facts.items() if fact
        },
        "values": {
            name: _shown(value, limit) | {"files": _files(value)}
            for name, value in values.items()
            if value is not None
        },
    }


def _timeline(record: TaskRecord, own_name: Rename) -> Node:
    root = timeline(record)
    for name in ("session", "behind"):
        if root.details.get(name):
            root.details[name] = own_name(root.details[name])
    return root


def first_failure(root: Node) -> Node | None:
    """Return the earliest failed step that has no failed step inside it."""
    failed = [node for node in root.walk() if node.kind == "step" and node.status == "failed"]
    causes = [
        node
        for node in failed
        if not any(child.kind == "step" and child.status == "failed" for child in node.children)
    ]
    return min(causes, key=lambda node: node.end or 0, default=None)


def _result(record: TaskRecord) -> Result | None:
    """Replay the journal for the result, since a running task's status record can lag."""
    router = Router({})
    state = router.initial()
    for entry in record.router:
        for event in entry.events:
            router.evolve(state, event, entry.time)
    status = router.status(state, record.task, record.router[-1].time)
    return status.full_result if status else None


def _signals(waiting_for: list[Question]) -> list[dict[str, object]]:
    """List each signal that is awaited once, with the first of its waits' timeouts."""
    timeouts: dict[str, list[float | None]] = defaultdict(list)
    for each in waiting_for:
        if each.signal:
            timeouts[each.signal].append(each.expires_at)
    return [
        {"name": name, "expires_at": min(filter(None, times), default=None)}
        for name, times in timeouts.items()
    ]


def _shown(value: Json, limit: int | None) -> dict[str, object]:
    # Formatted here, because a browser would round large integers.
    is_text = isinstance(value, str)
    text = value if is_text else msgspec.json.format(msgspec.json.encode(value)).decode()
    return {"text": text[:limit], "json": not is_text, "cut": len(text) > len(text[:limit])}


def _files(value: Json) -> list[Json]:
    """List a value's files apart from its text, which may be cut."""
    return list({file[KEY]["ref"]: file for file in stored_in(value)}.values())[:MAX_LISTED]


def _rows(node: Node, depth: int, width: int) -> Iterator[dict[str, object]]:
    yield _row(node, depth)
    children = list(_children(node))
    notable = [child for child in children[width:] if child.status != "completed"]
    listed = children[:width] + notable[:width]
    for child in listed:
        yield from _rows(child, depth + 1, width)
    if len(children) > len(listed):
        yield {"id": f"{node.id}/more", "depth": depth + 1, "more": len(children) - len(listed)}


def _children(node: Node) -> Iterator[Node]:
    for child in node.children:
        yield from _children(child) if _adds_nothing(child, node) else [child]


def _adds_nothing(child: Node, parent: Node) -> bool:
    """Whether the child's row would repeat its parent's: a plain sequence or a sole assignment."""
    if child.kind == "assignment":
        return child is _sole_assignment(parent)
    if parent.kind == "task":
        return child.variant in ("do", "flow")
    # The row of a branch, an item or a round is needed to tell it from the others.
    is_one_of_many = has_role(parent.variant, "branches", "each", "round")
    return child.variant == child.name == "do" and not is_one_of_many


def _sole_assignment(node: Node) -> Node | None:
    assignments = [child for child in node.children if child.kind == "assignment"]
    return assignments[0] if len(assignments) == 1 and not assignments[0].fallback_for else None


def _row(node: Node, depth: int) -> dict[str, object]:
    fields = ("id", "kind", "variant", "status", "start", "end", "attempt", "total")
    return {field: getattr(node, field) for field in fields} | {
        "name": node.name[:200],
        "depth": depth,
        "handed_by": (_sole_assignment(node) or node).details.get("handed_by"),
        "until": node.until,
        "degraded": bool(node.degraded),
        "takeovers": len((_sole_assignment(node) or node).takeovers),
    }


def _calls_left_open(root: Node) -> dict[str, Usage]:
    """By agent, the model calls that outlast the task. A page does not refresh after its end."""
    usage: dict[str, Usage] = defaultdict(Usage)
    for node in root.walk() if root.end is not None else ():
        if node.kind == "model" and node.end is None:
            usage[node.actor] += Usage(unreported_calls=1)
    return usage


def _usage_by_agent(root: Node) -> dict[str, Usage]:
    usage: dict[str, Usage] = defaultdict(Usage)
    for node in root.walk():
        if node.kind == "assignment":
            usage[node.actor] += node.usage
    return dict(usage)
