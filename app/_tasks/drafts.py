"""Puts the pieces of a step's streamed text together."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from callboard.contracts.signals import Text


@dataclass
class Draft:
    """How much of one step's text the listener has. Pieces can repeat, overlap or be lost."""

    shown: bool = False
    length: int = 0
    call: tuple[str, str] | None = None
    since: float = 0
    calls: set[tuple[str, str]] = field(default_factory=set)
    preambles: set[tuple[str, str]] = field(default_factory=set)
    """The model calls whose replies went on to call tools."""

    def add(self, piece: Text, time: float) -> Iterator[tuple[str, dict[str, Any]]]:
        if (call := (piece.step, piece.effect)) != self.call:
            if call in self.calls or time < self.since:
                return
            self.calls.add(call)
            yield from self.clear()
            self.call, self.since = call, time
        if piece.offset <= self.length and (new := piece.text[self.length - piece.offset :]):
            self.shown, self.length = True, self.length + len(new)
            yield "text", {"text": new}

    def clear(self) -> Iterator[tuple[str, dict[str, Any]]]:
        if self.shown:
            yield "text.reset", {"preamble": True} if self.call in self.preambles else {}
        self.shown, self.length = False, 0
