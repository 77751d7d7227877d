"""Which streams there are, and the subjects in each.

The right to read a message by subject covers a whole stream, so each actor has its own
inbox and journal streams. Each kind of signal has one too, so that the right to read breakers does
not expose streamed text.
"""

from functools import cache
from typing import Any

Stream = dict[str, Any]
SIGNAL_AGE_SECONDS = 600


class Layout:
    def __init__(self, team: str) -> None:
        self.team = team

    def subject(self, tail: str) -> str:
        return f"callboard.{self.team}.{tail}"

    def stream(self, tail: str) -> Stream:
        """Return the configuration of the stream that holds this subject."""
        kind, second, *_ = tail.split(".", 2)
        family = f"{kind}.{second}" if kind in ("inbox", "journal", "signal") else kind
        return _configuration(self.team, kind, family)


@cache
def _configuration(team: str, kind: str, family: str) -> Stream:
    subjects = f"callboard.{team}.{family}.>"
    stream: Stream = {
        "name": f"callboard-{team}-{family.replace('.', '-')}",
        "subjects": [subjects],
        "storage": "file",
    }
    if kind == "inbox":
        stream["retention"] = "workqueue"
    if kind in ("status", "flagged", "blob", "signal"):
        stream["max_msgs_per_subject"] = 1
    if kind == "signal":
        stream |= {"storage": "memory", "max_age": SIGNAL_AGE_SECONDS * 10**9}
    if kind in ("status", "journal"):
        # Republishing notifies followers after a write is stored, not before.
        notice = f"callboard.{team}.changed.{family}.>"
        stream["republish"] = {"src": subjects, "dest": notice, "headers_only": True}
    return stream
