"""The trials so far."""

from collections.abc import Sequence

from callboard._evals.cases import Case
from callboard._evals.report import Run, Trial, summarise
from callboard._evals.targets import Target


class Scoresheet:
    def __init__(self, cases: Sequence[Case], targets: Sequence[Target], repeats: int) -> None:
        self._repeats = repeats
        self._labels = [target.label for target in targets]
        self._trials = {case.name: {at: list[Trial]() for at in self._labels} for case in cases}
        self.total = len(cases) * len(targets) * repeats
        self.done = self.passed = 0

    def add(self, target: Target, case: Case, trial: Trial) -> None:
        self._trials[case.name][target.label].append(trial)
        self.done, self.passed = self.done + 1, self.passed + trial.passed

    def runs(self) -> list[Run]:
        """Of the cases that every target has finished, so that their figures can be compared."""
        whole = {
            name: by_target
            for name, by_target in self._trials.items()
            if all(len(trials) == self._repeats for trials in by_target.values())
        }
        columns = {at: {name: each[at] for name, each in whole.items()} for at in self._labels}
        return [Run(at, summarise(c, self._repeats), c) for at, c in columns.items() if c]
