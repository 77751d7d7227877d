"""The report, which is also the JSON output and the baseline, and how it is summed up."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal

import msgspec

from callboard._evals.statistics import Calibration, calibration, pass_power, percentile, wilson
from callboard._text import BadFileError, read_utf8
from callboard.contracts.base import Frozen, Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.usage import Usage

MAX_BASELINE_MIB = 1024


class Trial(Frozen, frozen=True, kw_only=True, omit_defaults=False):
    """One run of one case."""

    passed: bool
    misses: list[str]
    status: str
    output: Json
    seconds: float
    usage: Usage
    schema: tuple[int, int, int]
    claims: list[tuple[float, bool]]
    person: bool
    fallback: bool
    stubbed: list[str]
    model_judged: bool | None = None
    """The judge's verdict, if it was asked and gave one."""
    judge_usage: Usage = Usage()


class Summary(Frozen, frozen=True, kw_only=True):
    cases: int
    accuracy: float
    interval: tuple[float, float]
    pass_k: list[float]
    """For k from 1 to the number of repeats."""
    schema_answers: int
    schema_first_try: float | None
    schema_finally: float | None
    calibration: Calibration | None
    usage: Usage
    p50_seconds: float
    p95_seconds: float
    person: float
    fallback: float
    model_judged: int
    model_judged_passed: int
    judge_usage: Usage
    stubbed: list[str]


class Run(Frozen, frozen=True):
    target: str
    summary: Summary
    cases: dict[str, list[Trial]]


class Regression(Frozen, frozen=True):
    target: str
    case: str
    before: float
    now: float


class EvalReport(Frozen, frozen=True, kw_only=True, omit_defaults=False):
    version: Literal[1] = 1
    team: str
    file: str
    repeats: int
    runs: list[Run]
    regressed: list[Regression] | None = None
    """None if there was no baseline."""
    notes: list[str] = []


def summarise(cases: Mapping[str, Sequence[Trial]], repeats: int) -> Summary:
    trials = [trial for each in cases.values() for trial in each]
    passes = [sum(trial.passed for trial in each) for each in cases.values()]
    answers, at_once, finally_ = (sum(trial.schema[n] for trial in trials) for n in range(3))
    seconds = [trial.seconds for trial in trials]
    verdicts = [trial.model_judged for trial in trials if trial.model_judged is not None]
    return Summary(
        cases=len(cases),
        accuracy=sum(passes) / len(trials),
        # Repeats of a case are not independent, so they do not narrow the interval.
        interval=wilson(sum(passes) / repeats, len(cases)),
        pass_k=[pass_power(passes, repeats, k) for k in range(1, repeats + 1)],
        schema_answers=answers,
        schema_first_try=at_once / answers if answers else None,
        schema_finally=finally_ / answers if answers else None,
        calibration=calibration([claim for trial in trials for claim in trial.claims]),
        usage=sum((trial.usage for trial in trials), Usage()),
        p50_seconds=percentile(seconds, 50),
        p95_seconds=percentile(seconds, 95),
        person=fmean(trial.person for trial in trials),
        fallback=fmean(trial.fallback for trial in trials),
        model_judged=len(verdicts),
        model_judged_passed=sum(verdicts),
        judge_usage=sum((trial.judge_usage for trial in trials), Usage()),
        stubbed=sorted({name for trial in trials for name in trial.stubbed}),
    )


def read_baseline(path: Path, targets: Sequence[str], cases: Sequence[str]) -> dict[str, Run]:
    """The earlier run for each target. One that would compare nothing is refused."""
    try:
        earlier = msgspec.json.decode(read_utf8(path, MAX_BASELINE_MIB), type=EvalReport).runs
    except BadFileError as error:
        raise CallboardError("bad_baseline", error.about(path)) from None
    except (msgspec.DecodeError, RecursionError) as error:
        fault = "it is nested too deeply" if isinstance(error, RecursionError) else error
        message = f"{path} is not a baseline ({fault}). Write one with --save."
        raise CallboardError("bad_baseline", message) from None
    runs = {run.target: run for run in earlier}
    if len(earlier) == 1:
        runs = dict.fromkeys(targets, earlier[0])
    for target in targets:
        if target not in runs or not any(runs[target].cases.get(name) for name in cases):
            message = f"{path} has none of these cases for {target}. Write a new one with --save."
            raise CallboardError("bad_baseline", message)
    return runs


def regressions(runs: Sequence[Run], baseline: Mapping[str, Run]) -> list[Regression]:
    """The cases that pass in a smaller share of their runs than they did."""
    compared = (
        Regression(run.target, name, share(before), share(trials))
        for run in runs
        for name, trials in run.cases.items()
        if (before := baseline[run.target].cases.get(name))
    )
    return [each for each in compared if each.now < each.before]


def share(trials: Sequence[Trial]) -> float:
    return fmean(trial.passed for trial in trials)
