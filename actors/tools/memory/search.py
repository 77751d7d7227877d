"""A collection, and the ways to search it: by meaning, by words, or by both."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Protocol

from callboard.actors.threads import in_thread
from callboard.actors.tools.memory.embeddings import Embedder
from callboard.actors.tools.memory.notes import Passage, split
from callboard.actors.tools.memory.store import Store
from callboard.actors.tools.memory.table import Match

_BATCH = 32
_KEPT_INDEXES = 4
_FUSED_DEPTH = 50
_RANK_OFFSET = 60
"""The usual constant of reciprocal rank fusion. It keeps one first place from deciding alone."""


class Search(Protocol):
    async def nearest(self, own: str, shared: str, query: str, count: int) -> list[Match]:
        """Search what was remembered in `own`, and what was loaded from files into `shared`."""


@dataclass(frozen=True)
class Memory:
    """Stores passages with their embeddings, and searches them by meaning."""

    store: Store
    embedder: Embedder

    async def exists(self, collection: str) -> bool:
        return await in_thread(partial(self.store.exists, collection, self.embedder.name))

    async def nearest(self, own: str, shared: str, query: str, count: int) -> list[Match]:
        if not any([await self.exists(each) for each in {own, shared}]):
            return []
        (vector,) = await self.embedder.embed([query], query=True)
        search = partial(self.store.nearest, own, shared, self.embedder.name, vector, count)
        return await in_thread(search)

    async def remember(self, collection: str, text: str) -> None:
        await self.exists(collection)
        passages = [Passage(each) for each in split(text)]
        if new := await in_thread(partial(self.store.missing, collection, passages)):
            await self._add(collection, new)

    async def load(self, collection: str, passages: list[Passage]) -> None:
        """Embed new passages, then remove old ones. An interrupted load keeps finished batches."""
        wanted = {passage.id: passage for passage in passages}
        held = await in_thread(partial(self.store.note_ids, collection))
        new = [passage for id, passage in wanted.items() if id not in held]
        if len(new) > _BATCH:  # A model pads each batch to its longest text.
            new.sort(key=lambda passage: len(passage.text))
        for start in range(0, len(new), _BATCH):
            await self._add(collection, new[start : start + _BATCH])
        if gone := held - wanted.keys():
            await in_thread(partial(self.store.remove, collection, gone))

    async def _add(self, collection: str, passages: list[Passage]) -> None:
        vectors = await self.embedder.embed([passage.text for passage in passages])
        await in_thread(partial(self.store.add, collection, self.embedder.name, passages, vectors))


class ByWords:
    """Needs no embeddings: it indexes the files' passages, with whatever has been remembered."""

    def __init__(self, store: Store, loaded: list[Passage]) -> None:
        """Blocks, to build the index."""
        from callboard.actors.tools.memory.words import WordIndex

        @lru_cache(_KEPT_INDEXES)
        def index_with(remembered: tuple[Passage, ...]) -> WordIndex:
            return WordIndex([*dict.fromkeys(loaded), *remembered])

        self._store, self._index_with = store, index_with
        index_with(())

    async def nearest(self, own: str, shared: str, query: str, count: int) -> list[Match]:
        return await in_thread(
            lambda: self._index_with(self._store.remembered(own)).nearest(query, count)
        )


@dataclass(frozen=True)
class Fused:
    searches: Sequence[Search]

    async def nearest(self, own: str, shared: str, query: str, count: int) -> list[Match]:
        depth = max(count, _FUSED_DEPTH)
        return fused([await each.nearest(own, shared, query, depth) for each in self.searches])


def fused(rankings: Sequence[Sequence[Match]]) -> list[Match]:
    """Merge by rank, as the searches' scores are not comparable. First in all of them scores 1."""
    scores: defaultdict[Passage, float] = defaultdict(float)
    for ranking in rankings:
        for rank, (passage, _) in enumerate(ranking, 1):
            scores[passage] += (_RANK_OFFSET + 1) / (_RANK_OFFSET + rank) / len(rankings)
    return sorted(scores.items(), key=lambda match: -match[1])
