"""Search by words: the cosine similarity of TF-IDF vectors over runs of letters within words.

Runs of letters match other forms of a word, and misspellings, with no rules for any one language.
The index is in memory, so it ranks alike whichever database holds the collection.
"""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import chain
from math import hypot, log

import numpy as np
import regex

from callboard.actors.tools.memory.notes import Passage
from callboard.actors.tools.memory.table import Match

RUN_LENGTHS = (3, 4, 5)
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = regex.compile(r"(?V1)[\p{Han}\p{Hiragana}]|[\w--[_\p{Han}\p{Hiragana}]]+")


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _runs(word: str) -> list[str]:
    padded = f" {word} "
    return [padded[at : at + n] for n in RUN_LENGTHS for at in range(len(padded) - n + 1)]


class WordIndex:
    """For each run of letters, the passages that have it and its weight in each."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages, count = passages, len(passages)
        self._numbers: dict[str, int] = {}

        @cache
        def numbers_of(word: str) -> list[int]:
            return [self._numbers.setdefault(run, len(self._numbers)) for run in _runs(word)]

        def pairs_of(position: int) -> "np.typing.NDArray[np.int64]":
            numbers = chain.from_iterable(map(numbers_of, _words(passages[position].text)))
            return np.fromiter(numbers, np.int64) * count + position

        # One number stands for a run and a passage, so that one sort groups and counts them.
        everything = np.concatenate([np.empty(0, np.int64), *map(pairs_of, range(count))])
        pairs, repeats = np.unique(everything, return_counts=True)
        runs, holders = np.divmod(pairs, count or 1)
        spread = np.bincount(runs)
        self._rarity = np.log((1 + count) / (1 + spread)) + 1
        weights = (1 + np.log(repeats)) * self._rarity[runs]
        lengths = np.sqrt(np.bincount(holders, weights**2))
        self._starts = np.concatenate([[0], np.cumsum(spread)])
        self._holders = holders.astype(np.int32)
        self._weights = (weights / lengths[holders]).astype(np.float32)

    def nearest(self, query: str, count: int) -> list[Match]:
        """The closest passages first. One that shares no run with the query is left out."""
        scores, weights = np.zeros(len(self._passages)), []
        unseen = log(1 + len(self._passages)) + 1
        for run, repeats in Counter(chain.from_iterable(map(_runs, _words(query)))).items():
            number = self._numbers.get(run)
            weights.append(
                (1 + log(repeats)) * (unseen if number is None else self._rarity[number])
            )
            if number is not None:
                span = slice(self._starts[number], self._starts[number + 1])
                scores[self._holders[span]] += weights[-1] * self._weights[span]
        best, length = np.argsort(-scores, kind="stable")[:count], hypot(*weights)
        return [(self._passages[at], float(scores[at] / length)) for at in best if scores[at]]
