"""A task as its page shows it, cut to a size that a page can hold."""

from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from weakref import WeakKeyDictionary

import msgspec

from callboard._operations.watched import Snapshot
from callboard._serve.console.details import BRIEF_CHARACTERS, MAX_LISTED, files_of, own_details
from callboard._serve.console.graph import graph, summary_box
from callboard._serve.console.rows import Pages, items_on, rows
from callboard._tasks.access import Access
from callboard.contracts.status import Question
from callboard.contracts.usage import Usage
from callboard.observability.nodes import Node

MAX_ROWS = 5000

_latest = WeakKeyDictionary[Snapshot, tuple[object, dict[str, object]]]()
"""Each snapshot's last outline, with what it was made for. It goes when the snapshot does."""


def outline(task: Snapshot, pages: Pages, access: Access) -> dict[str, object]:
    """Making an outline visits every step, so a refresh that finds nothing new reuses the last."""
    wanted = (pages, access.tenant)
    made_for, view = _latest.get(task, (None, {}))
    if made_for != wanted:
        view = _outline(task, pages, access.own_name)
        _latest[task] = wanted, view
    return dict(view)


def _outline(task: Snapshot, pages: Pages, own_name: Callable[[str], str]) -> dict[str, object]:
    root, result = task.root, task.status.full_result
    nodes = list(root.walk())
    listed = list(islice(rows(root, pages), MAX_ROWS + 1))
    notes = [
        {"node": node.id, "step": note.step or node.name, "code": note.code}
        | {"message": note.message[:BRIEF_CHARACTERS]}
        for node in nodes
        for note in node.degraded
    ]
    cut_off = _calls_left_open(nodes) if root.end is not None else defaultdict(Usage)
    asked = [each for each in result.waiting_for if not each.signal]
    in_doubt = sum(action.outcome in ("running", "unknown") for action in result.actions)
    is_at_rest = task.status.is_at_rest and task.agents_ended and not task.status.is_undoing
    fork = task.record.opened.request.fork if task.record.opened else None
    return {
        "status": root.status,
        "is_final": is_at_rest and not (in_doubt or task.status.questions),
        "in_doubt": in_doubt,
        "is_undoing": task.status.is_undoing,
        "flow": root.name,
        "about": own_details(root, own_name),
        "fork_of": fork and own_name(fork.of),
        "trace_id": result.trace_id,
        "usage": sum(cut_off.values(), root.total),
        "error": root.failure,
        "failed_step": _failed_step(root),
        "questions": [each.question[:BRIEF_CHARACTERS] for each in asked[:MAX_LISTED]],
        "signals": _signals(result.waiting_for)[:MAX_LISTED],
        "kept_signals": task.kept_signals,
        "wakes_at": result.wakes_at,
        "steps": len(task.starts),
        "graph": graph(task, nodes),
        "summary": summary_box(task, nodes),
        "expires_at": min(filter(None, (each.expires_at for each in asked)), default=None),
        "rows": listed[:MAX_ROWS],
        "rows_cut": len(listed) > MAX_ROWS,
        "agents": {name: used + cut_off[name] for name, used in _usage_by_agent(nodes).items()},
        "degraded": {"count": len(notes), "items": notes[:MAX_LISTED]},
        "actions": {
            "count": len(result.actions),
            "items": [
                msgspec.structs.asdict(action)
                | {"arguments": msgspec.json.encode(action.arguments).decode()[:BRIEF_CHARACTERS]}
                | {"files": files_of(action.arguments)}
                for action in result.actions[:MAX_LISTED]
            ],
        },
        "citations": {"count": len(result.citations), "items": result.citations[:MAX_LISTED]},
    }


def _failed_step(root: Node) -> dict[str, object] | None:
    """Describe the step that the task's error came from. With no error, the first that failed."""
    if root.failure:
        path = _followed([root])
    else:
        failed = (node for node in root.walk() if node.kind == "step" and node.status == "failed")
        first = min(failed, key=lambda node: node.end or 0, default=None)
        path = _followed(root.path_to(first.id)) if first else [root]
    if (step := path[-1]) is root:
        return None
    return {"node": step.id, "name": step.name, "items": items_on(path), "why": step.failure}


def _followed(path: list[Node]) -> list[Node]:
    """Extend the path to where its last node's failure began, past failures that were survived."""
    while True:
        node = path[-1]
        failed = [each for each in node.children if each.kind == "step" and each.status == "failed"]
        if any(each.kind == "join" and each.failure for each in node.children):
            causes = sorted(failed, key=lambda each: each.end or 0)[:1]  # Too few branches came in.
        else:
            causes = [each for each in failed if each.failure == node.failure][-1:]
        if not causes:
            return path
        path = path + causes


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


def _calls_left_open(nodes: list[Node]) -> dict[str, Usage]:
    """By agent, the model calls that outlast the task. Their agents may never report them."""
    usage: dict[str, Usage] = defaultdict(Usage)
    for node in nodes:
        if node.kind == "model" and node.end is None:
            usage[node.actor] += Usage(unreported_calls=1)
    return usage


def _usage_by_agent(nodes: list[Node]) -> dict[str, Usage]:
    usage: dict[str, Usage] = defaultdict(Usage)
    for node in nodes:
        if node.kind == "assignment":
            usage[node.actor] += node.usage
    return dict(usage)
