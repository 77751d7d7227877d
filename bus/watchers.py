"""A backend's record of who is following a log or listening for signals."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import asynccontextmanager, contextmanager


class Watchers:
    def __init__(self) -> None:
        self.followers: dict[Hashable, list[asyncio.Event]] = {}
        self._listeners: list[tuple[str, Callable[[bytes], None]]] = []

    @asynccontextmanager
    async def follow(self, key: Hashable) -> AsyncIterator[asyncio.Event]:
        self.followers.setdefault(key, []).append(changed := asyncio.Event())
        try:
            yield changed
        finally:
            self.followers[key].remove(changed)
            if not self.followers[key]:
                del self.followers[key]

    def wake(self, *keys: Hashable) -> None:
        for key in keys:
            for changed in self.followers.get(key, ()):
                changed.set()

    @contextmanager
    def listen(self, prefix: str, on_signal: Callable[[bytes], None]) -> Iterator[None]:
        self._listeners.append(listener := (f"{prefix}.", on_signal))
        try:
            yield
        finally:
            self._listeners.remove(listener)

    def listeners(self, subject: str) -> list[Callable[[bytes], None]]:
        return [on_signal for prefix, on_signal in self._listeners if subject.startswith(prefix)]
