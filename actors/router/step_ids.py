"""How steps get their ids. An id is the parent's id, a dash, and the step's slot in that parent."""

ROOT = "0"
UNDO_PREFIX = "undo"
"""An undo has no parent. Its id is this and a number."""
OTHERWISE, ARBITER, MERGER, DELEGATE, REVIEWER, SUMMARISER, UNDO = -1, -2, -3, -4, -5, -6, -7
"""The slots of children with a special role. Positions, branches, items and rounds count from 0."""
_SLOT_NAMES = {OTHERWISE: "else", ARBITER: "arbiter", MERGER: "merge", SUMMARISER: "summary"}


def child_id(parent: str, slot: int) -> str:
    return f"{parent}-{_SLOT_NAMES.get(slot, slot)}"


def is_in_summary(id: str) -> bool:
    """Whether this step or assignment writes its session's summary."""
    return id.startswith(child_id(ROOT, SUMMARISER))
