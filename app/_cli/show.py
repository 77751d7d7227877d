"""`show`: a task's result, and its timeline as a tree with times, tokens and cost."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import msgspec

from callboard import _words as words
from callboard._cli import results, terminal
from callboard._cli.exits import exit_code
from callboard._cli.options import DEFAULTS, Flag, Shared
from callboard._cli.terminal import Part
from callboard._operations.health import absent_agents
from callboard._tasks.handle import TaskHandle
from callboard._tasks.service import TaskService
from callboard.contracts.base import Json
from callboard.contracts.decisions import precedes_undo
from callboard.contracts.status import Question, Result
from callboard.contracts.steps import has_role
from callboard.contracts.usage import Usage
from callboard.observability.nodes import CONTEXT_CALLS, Node
from callboard.observability.record import open_record
from callboard.observability.timeline import timeline

MAX_CHILDREN = 20
EDGE = 3
"""How many children are shown at each end of a long list."""
MAX_NOTABLE = 10
_DECIDED = {"approve": "approved", "reject": "rejected", "retry": "run again"}
_HEADINGS = ("START", "TOOK", "TOKENS", "COST")


def show(
    id: str,
    *,
    wait: Flag = False,
    prompts: Flag = False,
    shared: Shared = DEFAULTS,
) -> int:
    """Show a task's result and timeline.

    Parameters
    ----------
    id
        The task's id.
    wait
        First wait until the task ends or waits for a person or a signal.
    prompts
        Instead, print each model request as it was sent.
    """
    if prompts:
        return _show_prompts(id, shared, wait=wait)

    async def look(tasks: TaskService) -> tuple[Result, Node | None]:
        task = tasks.task(id)
        await _name_absent_agents(tasks, task)
        result = await results.fetch(tasks, task, shared, wait=wait)
        record = None if shared.json else open_record(await task.record())
        return result, timeline(record) if record and record.router else None

    result, root = shared.call(look)
    if shared.json:
        terminal.out_json(result)
    else:
        _print(result, root, shared)
    return exit_code(result.status)


def _show_prompts(id: str, shared: Shared, *, wait: bool) -> int:
    from callboard._cli.prompts import print_prompts
    from callboard._operations.prompts import Prompt, prompts_of_task

    async def look(tasks: TaskService) -> tuple[Result, list[Prompt]]:
        result = await results.fetch(tasks, tasks.task(id), shared, wait=wait)
        return result, await prompts_of_task(tasks, id)

    result, prompts = shared.call(look)
    if shared.json:
        terminal.out_json(prompts)
    else:
        print_prompts(prompts)
    if wrong := sum(not prompt.matches for prompt in prompts):
        terminal.warn(f"The stored hash differs for {words.count(wrong, 'rebuilt request')}.")
    return exit_code(result.status)


async def _name_absent_agents(tasks: TaskService, task: TaskHandle) -> None:
    """With no router either, `fetch` says how to start everything."""
    for problem in await absent_agents(tasks, task):
        if problem.kind == "agent_removed" or await task.router_state() != "absent":
            results.problem(problem, terminal.say)


def _print(result: Result, root: Node | None, shared: Shared) -> None:
    out = terminal.out
    results.headline(result, out)
    if root:
        began = words.clock(root.start)
        results.field(out, "Started", f"{began}, by {root.details.get('submitter')}")
        _print_share(root.details)
        results.field(out, "Input", words.brief(root.input, 300))
        results.list_files(out, "Given", root.input, result.id, shared)
    results.field(out, "Trace", result.trace_id)
    results.details(result, shared, out)
    if root:
        if not result.waiting_for:
            out()
        for line in _draw_tree(root, time.time(), terminal.out_console().width):
            out(*line)
    if result.status == "completed":
        out()
        out(results.shortened(words.files_named(result.output)))


def _print_share(details: Mapping[str, Json]) -> None:
    for name in ("tenant", "priority", "if_busy"):
        if name in details:
            results.field(
                terminal.out, name.capitalize().replace("_", " "), words.name(details[name])
            )
    if budget := details.get("budget"):
        limits = [f"{budget['tokens']:,} tokens"] if budget["tokens"] is not None else []
        limits += [f"${budget['usd']:g}"] if budget["usd"] is not None else []
        results.field(terminal.out, "Budget", " and ".join(limits))


@dataclass
class _Row:
    branch: str
    label: list[Part]
    figures: tuple[str, ...] = ()
    """A row without figures is a note on the one above."""

    @property
    def width(self) -> int:
        return len(self.branch) + sum(len(p if isinstance(p, str) else p[0]) for p in self.label)


def _draw_tree(root: Node, now: float, width: int) -> Iterator[list[Part]]:
    rows = [_Row("", [], _HEADINGS), *_Drawer(root, now, width).rows(root, "", "")]
    measured = [row for row in rows if row.figures]
    columns = [max(len(row.figures[n]) for row in measured) + 2 for n in range(len(_HEADINGS))]
    left = min(max(row.width for row in measured), width - sum(columns))
    for row in rows:
        figures = "".join(cell.rjust(n) for cell, n in zip(row.figures, columns, strict=False))
        padding = " " * (left - row.width) if figures else ""
        yield [(row.branch, "dim"), *row.label, (padding + figures.rstrip(), "dim")]


class _Drawer:
    def __init__(self, root: Node, now: float, width: int) -> None:
        self._start, self._now, self._width = root.start, now, width
        self._items = {
            branch.id: number
            for node in root.walk()
            if has_role(node.variant, "each")
            for number, branch in enumerate(_branches(node))
        }
        failed = [node for node in root.walk() if _is_cause(node)]
        self._first_failure = min(failed, key=lambda node: node.end or now, default=None)

    def rows(self, node: Node, branch: str, indent: str) -> Iterator[_Row]:
        merged = [node]
        # Show a step and its only assignment, or the task and its sequence, as one row.
        while len(merged[-1].children) == 1 and _adds_nothing(merged[-1].children[0], merged[-1]):
            merged += merged[-1].children
        children = self._kept([c for c in merged[-1].children if c.kind != "join" or c.failure])
        item = f" item {self._items[node.id]}" if node.id in self._items else ""
        label = [terminal.mark(node.status), *_label(node), (item, "dim")]
        yield _Row(branch, label, self._figures(node))
        for note, style in dict.fromkeys(note for each in merged for note in self._notes(each)):
            for line in terminal.wrapped(note, self._width - len(indent) - 2):
                yield _Row(indent + ("│ " if children else "  "), [(line, style)])
        for number, child in enumerate(children, 1):
            fork, rail = ("└─ ", "   ") if number == len(children) else ("├─ ", "│  ")
            if isinstance(child, Node):
                yield from self.rows(child, indent + fork, indent + rail)
            else:
                yield _folded(indent + fork, child)

    def _kept(self, children: list[Node]) -> list[Node | list[Node]]:
        """Keep a long list's ends and problems, and group the runs between them for folding."""
        if len(children) <= MAX_CHILDREN:
            return list(children)
        notable = [child for child in children if any(map(_is_notable, child.walk()))]
        first = [c for c in notable if any(n is self._first_failure for n in c.walk())]
        kept = {c.id for c in (*children[:EDGE], *children[-EDGE:], *notable[:MAX_NOTABLE], *first)}
        shown: list[Node | list[Node]] = []
        for child in children:
            if child.id in kept:
                shown.append(child)
            elif isinstance(shown[-1], list):
                shown[-1].append(child)
            else:
                shown.append([child])
        return shown

    def _figures(self, node: Node) -> tuple[str, ...]:
        took = words.duration((node.end or self._now) - node.start) + "…" * (node.end is None)
        return f"+{words.duration(node.start - self._start)}", took, *_spent(node.total)

    def _notes(self, node: Node) -> Iterator[tuple[str, str]]:
        if by := node.details.get("handed_by"):
            yield f"handed over by {by}", ""
        if node.details.get("overtaken"):
            yield "gave up its session's turn while it waited", ""
        if node.fallback_for:
            yield f"fallback for {node.fallback_for}", "yellow"
        for moment in node.takeovers:
            yield f"taken over after a crash, at +{words.duration(moment - self._start)}", "yellow"
        if node.failure and _is_cause(node):
            first = node is self._first_failure
            why = f"{node.failure.code}: {words.brief(node.failure.message, 300)}"
            yield "first failure: " * first + why, "bold red" if first else "red"
        for note in node.degraded:
            yield f"degraded: {note.code}", "yellow"
        for repair in node.details.get("repairs", ()):
            yield f"repaired: {words.brief(repair, 300)}", ""
        if node.variant == "outage" and node.end is None:
            yield words.brief(node.output, 300), "yellow"
        if node.until and node.end is None and node.variant in ("sleep", "signal"):
            yield f"until {words.due(node.until, self._now)}", ""
        if decision := node.details.get("decision"):
            by, reason = node.details.get("by"), node.details.get("reason")
            decided = _decided(node, decision) + (f" by {by}" if by else "")
            yield words.brief(f"{decided}: {reason}" if reason else decided, 300), ""


def _decided(wait: Node, decision: str) -> str:
    if decision == "retry" and precedes_undo(msgspec.convert(wait.input, Question)):
        return "found to have done nothing"
    return _DECIDED.get(decision, decision)


def _label(node: Node) -> list[Part]:
    name, detail = words.brief(node.name, 40), ""
    match node.kind:
        case "task":
            name = f"flow {name}"
        case "step" if node.variant == "undo":
            detail = words.brief(node.input["arguments"], 40)
        case "step" if node.variant not in ("agent", node.name):
            detail = node.variant
        case "model":
            name, detail = "model", words.brief(node.model or "", 40)
        case "tool" if node.variant == "sleep":
            detail = words.duration(node.input["seconds"])
        case "tool" if node.variant in CONTEXT_CALLS:
            detail = node.variant
        case "tool":
            detail = words.brief(node.input, 40)
        case "wait" if node.variant == "poll":
            name, detail = "pause", f"before polling {node.name} again"
        case "wait" if node.variant == "outage":
            name, detail = "outage", f"of {words.service(node.name)}"
        case "wait" if node.variant == "signal":
            name, detail = "signal", name
        case "wait":
            name, detail = "person", name
    remarks = [detail] if detail else []
    if node.attempt and node.kind in ("model", "tool"):
        remarks.append(f"retry {node.attempt}")
    if node.status not in ("completed", "failed"):
        remarks.append(node.status)
    if node.kind == "model":
        parts = {"cached": node.usage.cached_tokens, "reasoning": node.usage.reasoning_tokens}
        remarks += [f"{tokens:,} {what}" for what, tokens in parts.items() if tokens]
        remarks += ["unreported"] * node.usage.unreported_calls
    style = "bold" if node.kind in ("task", "step", "assignment") else ""
    return [(name, style), (f" {', '.join(remarks)}" if remarks else "", "dim")]


def _branches(map: Node) -> list[Node]:
    """Return a map's branches in item order, without the arbiter and merge steps after them."""
    total = next((c.details["branches"] for c in map.children if c.kind == "join"), None)
    return [child for child in map.children if child.kind == "step"][:total]


def _adds_nothing(child: Node, parent: Node) -> bool:
    if parent.variant == "undo":
        return child.kind == "assignment"
    if child.variant == "signal":
        return child.name == parent.name
    if parent.kind == "task" or parent.variant == "flow":
        return child.variant == "do" or (parent.kind, child.variant) == ("task", "flow")
    return child.kind in ("step", "assignment") and child.name == parent.name


def _is_cause(node: Node) -> bool:
    """Whether the node failed by itself, and did not just pass on a child's failure."""
    if node.failure is None or node.status == "cancelled":
        return False
    below = (child.failure for child in node.children if child.failure)
    return all(failure.message not in node.failure.message for failure in below)


def _is_notable(node: Node) -> bool:
    troubled = node.status in ("failed", "lost", "unknown", "waiting")
    return troubled or bool(node.takeovers or node.fallback_for or node.degraded)


def _folded(branch: str, nodes: list[Node]) -> _Row:
    states = Counter(node.status for node in nodes)
    tally = ", ".join(f"{number:,} {state}" for state, number in states.items())
    total = sum((node.total for node in nodes), Usage())
    return _Row(branch, [(f"… {len(nodes):,} more: {tally}", "dim")], ("", "", *_spent(total)))


def _spent(used: Usage) -> tuple[str, str]:
    if not (used.model_calls or used.unreported_calls):
        return "", ""
    return words.cell(f"{used.input_tokens:,}→{used.output_tokens:,}", used), words.cost_cell(used)
