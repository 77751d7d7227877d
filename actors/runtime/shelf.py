"""The journals that one actor has in memory: those in use, and those last used."""

from collections import OrderedDict
from collections.abc import Callable

from callboard.actors.runtime.journal import Journal

CACHED_JOURNALS = 2048
QUICKLY_READ_ENTRIES = 64


class Shelf:
    def __init__(self, open_journal: Callable[[str, str], Journal]) -> None:
        self._open = open_journal
        self._journals: OrderedDict[tuple[str, str], Journal] = OrderedDict()

    def borrow(self, task: str, instance: str) -> Journal:
        """Until it is given back, everyone who borrows this journal gets the same object."""
        journal = self._journals.pop((task, instance), None) or self._open(task, instance)
        self._journals[task, instance] = journal
        journal.users += 1
        return journal

    def give_back(self, journal: Journal) -> None:
        journal.users -= 1
        if not journal.users and not _worth_keeping(journal):
            del self._journals[journal.task, journal.instance]
        if len(self._journals) > CACHED_JOURNALS:
            key, oldest = self._journals.popitem(last=False)
            if oldest.users:
                self._journals[key] = oldest


def _worth_keeping(journal: Journal) -> bool:
    """Tasks that wait for people would otherwise crowd out those under way."""
    rules, state, entries = journal.behaviour, journal.state, journal.head.seq
    if not entries or rules.is_over(state):
        return False
    return entries > QUICKLY_READ_ENTRIES or not rules.is_waiting(state)
