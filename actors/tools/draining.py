"""Reads whatever is lazy in a function's result, so that storing it cannot block the event loop.

An iterator has done nothing until it is read, and a large table is slow to convert. Each is read
once, and the result is copied with what it gave in its place.
"""

import copy
import sqlite3
from collections import deque
from collections.abc import AsyncIterable, Iterable, Iterator
from contextlib import suppress
from enum import Enum
from threading import Event
from typing import Any

import msgspec
from pydantic import BaseModel

from callboard.actors.threads import in_thread
from callboard.contracts.stand_ins import TOO_MANY_ITEMS, Drained, fields_of, listed, stand_in

_SCALARS = frozenset({str, int, float, bool, type(None)})
_WRITTEN_AS_THEY_ARE = (str, bytes, bytearray, memoryview, Enum, set, frozenset)


class LazyResult:
    def __init__(self, value: object) -> None:
        self._value = value
        self._seen: dict[int, object] = {}
        """The parts that may hold something lazy. Holding each stops Python from reusing its id."""
        self._read: dict[int, object] = {}
        self._blocking: list[Any] = []
        self._streams: list[AsyncIterable[object]] = []
        self._search(value)

    def read_blocking(self) -> None:
        while self._blocking:
            self._read_part(self._blocking.pop())

    async def whole(self, cancelled: Event) -> object:
        while self._blocking or self._streams:
            if self._streams:
                await self._read_stream(self._streams.pop())
            elif isinstance(self._blocking[-1], sqlite3.Cursor):  # It refuses any other thread.
                self._read_part(self._blocking.pop())
            else:
                await in_thread(self.read_blocking, cancelled)
        with suppress(RecursionError):  # Storing it will say that it is too deep.
            return self._copied(self._value, {}) if self._read else self._value
        return self._value

    def _search(self, value: object) -> None:
        with suppress(Exception):
            msgspec.json.encode(value)  # Far quicker than a search, and it knows nothing lazy.
            return
        pending = [(value, False)]
        while pending:
            part, in_model = pending.pop()
            if type(part) in _SCALARS or id(part) in self._seen:
                continue
            self._seen[id(part)] = part
            if (members := _members(part)) is not None:
                # A model may have serializers of its own for what it holds.
                in_model = in_model or hasattr(type(part), "__pydantic_serializer__")
                pending += [(m, in_model) for m in members.values() if type(m) not in _SCALARS]
            elif isinstance(part, AsyncIterable) and not isinstance(part, Iterable):
                self._streams.append(part)
            elif isinstance(part, Iterator) or (
                isinstance(part, Iterable)
                and not (in_model or isinstance(part, _WRITTEN_AS_THEY_ARE))
            ):
                self._blocking.append(part)

    def _read_part(self, part: Any) -> None:
        try:
            read = listed(part) if isinstance(part, Iterator) else stand_in(part)
        except Exception as error:
            self._note_error(part, error)
        else:
            self._note(part, read)

    async def _read_stream(self, stream: AsyncIterable[object]) -> None:
        items = []
        try:
            async for item in stream:
                items.append(item)
                if len(items) == TOO_MANY_ITEMS:
                    break
        except Exception as error:
            self._note_error(stream, error)
        else:
            self._note(stream, items)

    def _note(self, part: object, read: Any) -> None:
        is_inner = isinstance(part, Iterator) and part is not self._value
        self._read[id(part)] = drained = Drained(read) if is_inner else read
        if is_inner:
            self._seen[id(drained)] = drained
        self._search(read)

    def _note_error(self, part: object, error: Exception) -> None:
        """A generator is its function's body. Otherwise the function has done its work."""
        if part is self._value and isinstance(part, Iterator | AsyncIterable):
            raise error
        self._read[id(part)] = Drained([], error)

    def _copied(self, part: Any, copies: dict[int, object]) -> object:
        part = self._read.get(id(part), part)
        if id(part) not in self._seen or id(part) in copies:
            return copies.get(id(part), part)
        copies[id(part)] = part
        members = _members(part) or {}
        new = {k: c for k, m in members.items() if (c := self._copied(m, copies)) is not m}
        if new and isinstance(part, dict):
            copies[id(part)] = members | new
        elif new and isinstance(part, list | tuple | deque):
            copies[id(part)] = list((members | new).values())
        elif new:
            copies[id(part)] = own = copy.copy(part)
            for name, member in new.items():
                object.__setattr__(own, name, member)
        return copies[id(part)]


def _members(value: object) -> dict[Any, object] | None:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, Drained):
        return {"items": value.items}
    return vars(value) if isinstance(value, BaseModel) else fields_of(value)
