"""Which streams there are, and the subjects in each.

The right to read a message by subject covers a whole stream, so each actor has its own two,
and each kind of signal has one: streamed text is not for everyone who hears a breaker.
"""

from typing import Any

Stream = dict[str, Any]
SIGNAL_AGE_SECONDS = 600


class Layout:
    def __init__(self, team: str) -> None:
        self.team = team
        self._streams: dict[str, Stream] = {}

    def subject(self, tail: str) -> str:
        return f"callboard.{self.team}.{tail}"

    def stream(self, tail: str) -> Stream:
        """The configuration of the stream that holds this subject."""
        kind, second, *_ = tail.split(".", 2)
        family = f"{kind}.{second}" if kind in ("inbox", "journal", "signal") else kind
        if family not in self._streams:
            self._streams[family] = self._configure(kind, family)
        return self._streams[family]

    def _configure(self, kind: str, family: str) -> Stream:
        subjects = self.subject(f"{family}.>")
        stream: Stream = {
            "name": f"callboard-{self.team}-{family.replace('.', '-')}",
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
            # Followers hear of a write once it is stored; its own subject would tell them sooner.
            notice = self.subject(f"changed.{family}.>")
            stream["republish"] = {"src": subjects, "dest": notice, "headers_only": True}
        return stream
