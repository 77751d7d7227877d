"""The rows of a task's timeline. A long list of children is given a page at a time."""

from collections.abc import Iterator, Mapping

from callboard.contracts.steps import has_role
from callboard.observability.nodes import Node

PAGE = 40
Pages = Mapping[str, int]
"""By a node's id, the first of its children to list."""


def rows(node: Node, pages: Pages, depth: int = 0) -> Iterator[dict[str, object]]:
    """Yield the node, a page of its children, and as many others that have not completed."""
    yield row(node) | {"depth": depth}
    children, beside = list(_children(node)), []
    if is_map := has_role(node.variant, "each"):
        numbers = {child.id: item_number(child, node) for child in children}
        beside = [child for child in children if numbers[child.id] is None]
        children = [child for child in children if numbers[child.id] is not None]
        children.sort(key=lambda child: numbers[child.id] or 0)
    first = max(min(pages.get(node.id, 0), len(children) - 1), 0) // PAGE * PAGE
    page, others = children[first : first + PAGE], children[:first] + children[first + PAGE :]
    notable = [child for child in others if child.status != "completed"][:PAGE]
    if others:
        pager = {"of": node.id, "first": first, "size": PAGE, "count": len(children)}
        yield {"id": f"{node.id}/pages", "depth": depth + 1, "pager": pager | {"is_map": is_map}}
    for child in page + notable + beside:
        below = rows(child, pages, depth + 1)
        yield next(below) | {"item": item_number(child, node)}
        yield from below


def row(node: Node) -> dict[str, object]:
    fields = ("id", "kind", "variant", "status", "start", "end", "attempt", "total", "until")
    worker = sole_assignment(node) or node
    return {field: getattr(node, field) for field in fields} | {
        "name": node.name[:200],
        "handed_by": worker.details.get("handed_by"),
        "degraded": bool(node.degraded),
        "kept": "kept" in node.details,
        "takeovers": len(worker.takeovers),
    }


def item_number(child: Node, parent: Node) -> int | None:
    """Return the child's index in its map's list, if it is a map's item."""
    slot = child.id.rpartition("-")[2]
    is_item = child.kind == "step" and slot.isdecimal() and has_role(parent.variant, "each")
    return int(slot) if is_item else None


def items_on(path: list[Node]) -> list[int]:
    """Return the numbers of the maps' items on a path from the root, outermost first."""
    return [n for n in map(item_number, path[1:], path) if n is not None]


def sole_assignment(node: Node) -> Node | None:
    assignments = [child for child in node.children if child.kind == "assignment"]
    return assignments[0] if len(assignments) == 1 and not assignments[0].fallback_for else None


def _children(node: Node) -> Iterator[Node]:
    for child in node.children:
        yield from _children(child) if _adds_nothing(child, node) else [child]


def _adds_nothing(child: Node, parent: Node) -> bool:
    """Whether the child's row would repeat its parent's: a plain sequence or a sole assignment."""
    if child.kind == "assignment":
        return child is sole_assignment(parent)
    if parent.kind == "task":
        return child.variant in ("do", "flow")
    # The row of a branch, an item or a round is needed to tell it from the others.
    is_one_of_many = has_role(parent.variant, "branches", "each", "round")
    return child.variant == child.name == "do" and not is_one_of_many
