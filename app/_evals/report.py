"""An eval's report: its data (also the JSON output and the baseline), summary and rendering."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from statistics import fmean
from typing import Literal

import msgspec
from jinja2 import Environment, StrictUndefined

from callboard import _words as words
from callboard._evals.gates import GateCurve, Guess, Measure, curve_of, main_points
from callboard._evals.statistics import Calibration, calibration, pass_power, percentile, wilson
from callboard.actors.text_files import BadFileError, read_utf8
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
    guess: bool | None = None
    """Whether the answer was right before any person changed it. None if that cannot be told."""
    measures: dict[str, float] = {}
    """The numbers that a gate could test, by their expressions."""
    escalated: bool = False
    """It needed a person other than at a gate, as for an approval or a fallback."""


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
    settled_accuracy: float | None = None
    """Of the runs that needed no person."""
    guess_accuracy: float | None = None
    """Of all runs, counting the best guess of each that stopped at a gate."""
    gates: list[GateCurve] = []


class TargetResults(Frozen, frozen=True):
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
    runs: list[TargetResults]
    regressed: list[Regression] | None = None
    """None if there was no baseline."""
    notes: list[str] = []


def summarise(
    cases: Mapping[str, Sequence[Trial]], repeats: int, measures: Sequence[Measure]
) -> Summary:
    trials = [trial for each in cases.values() for trial in each]
    passes = [sum(trial.passed for trial in each) for each in cases.values()]
    answers, at_once, finally_ = (sum(trial.schema[n] for trial in trials) for n in range(3))
    seconds = [trial.seconds for trial in trials]
    verdicts = [trial.model_judged for trial in trials if trial.model_judged is not None]
    settled = [trial.passed for trial in trials if not trial.person]
    curves = (curve_of(each, [_guess(t, each) for t in trials], repeats) for each in measures)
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
        settled_accuracy=fmean(settled) if settled else None,
        guess_accuracy=fmean(bool(trial.guess) for trial in trials),
        gates=list(filter(None, curves)),
    )


def _guess(trial: Trial, measure: Measure) -> Guess:
    value = trial.measures.get(measure.expression)
    is_left_to_a_person = trial.guess is None or (trial.person and value is None)
    return Guess(value, bool(trial.guess), trial.escalated or is_left_to_a_person)


def read_baseline(
    path: Path, targets: Sequence[str], cases: Sequence[str]
) -> dict[str, TargetResults]:
    """Return the baseline's results for each target. Raises if it shares no case with this eval."""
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


def regressions(
    runs: Sequence[TargetResults], baseline: Mapping[str, TargetResults]
) -> list[Regression]:
    """Return the cases that pass in a smaller share of their runs than in the baseline."""
    compared = (
        Regression(run.target, name, share(before), share(trials))
        for run in runs
        for name, trials in run.cases.items()
        if (before := baseline[run.target].cases.get(name))
    )
    return [each for each in compared if each.now < each.before]


def share(trials: Sequence[Trial]) -> float:
    return fmean(trial.passed for trial in trials)


def table_of(report: EvalReport) -> list[tuple[str, list[str]]]:
    """Return a row for each figure that some target has, with a cell for each target."""
    columns = [_figures(run.summary, report.repeats) for run in report.runs]
    return [
        (label, [column[label] or "-" for column in columns])
        for label in columns[0]
        if any(column[label] for column in columns)
    ]


def _figures(summary: Summary, repeats: int) -> dict[str, str | None]:
    s, runs, fit = summary, summary.cases * repeats, summary.calibration
    low, high = s.interval
    used, judged = s.usage, s.model_judged
    schema = f"{s.schema_first_try or 0:.1%} first try, {s.schema_finally or 0:.1%} finally"
    calibrated = f"ECE {fit.ece:.3f}, Brier {fit.brier:.3f}, of {fit.count:,}" if fit else None
    return {
        "Cases": f"{s.cases:,}" + f", {repeats} runs each" * (repeats > 1),
        "Accuracy (95% interval)": f"{s.accuracy:.1%} ({low:.1%} to {high:.1%})",
        f"pass^{repeats}": f"{s.pass_k[-1]:.1%}" if repeats > 1 else None,
        "Schema compliance": f"{schema}, of {s.schema_answers:,}" if s.schema_answers else None,
        "Calibration": calibrated,
        "Tokens per run": words.cell(words.tokens(used, runs, unit=""), used),
        "Cost in all": words.cost(used) if used.usd is None else words.cost_cell(used),
        "Unreported calls": f"{used.unreported_calls:,}" if used.unreported_calls else None,
        "Latency": f"p50 {words.duration(s.p50_seconds)}, p95 {words.duration(s.p95_seconds)}",
        "Needed a person": f"{s.person:.1%}",
        "Right, of the rest": _percent(s.settled_accuracy) if s.person else None,
        "Right, by best guess": _percent(s.guess_accuracy) if s.person else None,
        "Needed a fallback": f"{s.fallback:.1%}",
        "Model-judged": f"{s.model_judged_passed:,} of {judged:,} passed" if judged else None,
        "The judge used": words.usage(s.judge_usage) if s.judge_usage != Usage() else None,
    }


def _percent(share: float | None) -> str | None:
    return None if share is None else f"{share:.1%}"


def page_of(report: EvalReport) -> str:
    source = files("callboard._evals").joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    return template.render(
        report=report, table=table_of(report), brief=words.brief, main_points=main_points
    )
