"""`eval`: runs a file of cases, and prints or saves the report."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from callboard import _words as words
from callboard._cli import gate_plot, terminal
from callboard._cli.exits import FAILED, OK
from callboard._cli.options import DEFAULTS, Flag, Shared, checked_encoding
from callboard._cli.stopping import run_until_stopped
from callboard._evals.cases import Case, Suite, add_case, case_of, read_suite
from callboard._evals.guarded_names import with_guarded_names
from callboard._evals.report import (
    EvalReport,
    TargetResults,
    page_of,
    read_baseline,
    regressions,
    table_of,
)
from callboard._evals.running import STUB_RESULT, Sandbox, Scoresheet, run_cases
from callboard._evals.targets import (
    Target,
    agent_target,
    check_cases,
    flow_target,
    ignored_in_cases,
    with_measures,
)
from callboard._tasks.service import TaskService
from callboard.actors.definition import Definition
from callboard.contracts.errors import CallboardError

MAX_LISTED = 20
Count = Annotated[int, Parameter(validator=validators.Number(gte=1, lte=1000))]
Share = Annotated[float, Parameter(validator=validators.Number(gte=0, lte=1))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    flow: list[str] | None = None
    """The flow to run, in place of the file's. Repeat it to compare flows side by side."""
    agent: list[str] | None = None
    """An agent to run alone. It can be repeated, and stand beside --flow."""
    input_column: str | None = None
    """The column that has the input. The default is `input`."""
    encoding: str | None = None
    """Of a CSV or JSON file of cases, such as cp1252 or utf-16. YAML is always UTF-8."""
    repeats: Count = 1
    """How many times to run each case."""
    concurrency: Count | None = None
    """How many runs at once. The default is 4, or 1 with a local model."""
    allow_actions: Flag = False
    """Really run the tools that are not `read`."""
    gate: list[str] | None = None
    """A number to try a gate on, such as classifier.score. The default is what the gates test."""
    save: Path | None = None
    """Write the report here as JSON, to use as a baseline."""
    baseline: Path | None = None
    """List the cases that do worse than in this saved report, and exit 1 if there are any."""
    min_accuracy: Share | None = None
    """Exit 1 if the accuracy is under this share, such as 0.9."""
    html: Path | None = None
    """Write the report here as one page with plots."""
    add: str | None = None
    """Run nothing, but add this finished task to the file as a case."""


NO_OPTIONS = EvalOptions()


def evaluate(file: Path, /, *, options: EvalOptions = NO_OPTIONS, shared: Shared = DEFAULTS) -> int:
    """Run cases on the team's real models, and report how often it is right and at what cost.

    The team's own store is not used, and tools that are not `read` are not run.

    Parameters
    ----------
    file
        The cases, in YAML, CSV or JSON Lines.
    """
    if options.add is not None:
        _warn_of_flags_beside_add(options)
        return _add(file, options.add, shared)
    definition = shared.load().definition
    suite = read_suite(
        file, definition.env, options.input_column, checked_encoding(options.encoding)
    )
    cases, targets = suite.cases, _targets(definition, suite, options)
    targets = with_measures(targets, cases, options.gate or [])
    check_cases(cases, targets, definition)
    for warning in (*suite.warnings, *ignored_in_cases(cases, targets, definition)):
        terminal.warn(str(warning))
    if shared.bus:
        terminal.warn("Each run has a temporary store, so --bus is used only with --add.")
    if definition.quotas().team:
        terminal.warn(
            "Each run has a temporary store, so the team's quota neither counts nor limits what "
            "this eval spends. A `budget` holds for each run."
        )
    _check_outputs(options, {file, Path(cases[0].file), Path(shared.team)})
    if any(target.is_guarded for target in targets):
        cases = run_until_stopped(with_guarded_names(definition, cases))
    labels, names = [target.label for target in targets], [case.name for case in cases]
    baseline = read_baseline(options.baseline, labels, names) if options.baseline else None

    sandbox = Sandbox(definition, allow_actions=options.allow_actions)
    sheet = Scoresheet(cases, targets, options.repeats)
    tick = terminal.say_occasionally(
        lambda: f"{sheet.done:,} of {sheet.total:,} run, {sheet.passed:,} passed"
    )

    def report_so_far() -> EvalReport:
        runs = sheet.runs()
        return EvalReport(
            team=definition.spec.team,
            file=file.name,
            repeats=options.repeats,
            runs=runs,
            regressed=None if baseline is None else regressions(runs, baseline),
            notes=[*_notes(cases, runs), *_notes_on_gates(options.gate or [], runs)],
        )

    run_until_stopped(
        run_cases(sandbox, sheet, options.concurrency, tick),
        lambda: _save_partial(report_so_far(), options, shared),
    )
    report = report_so_far()
    if shared.json:
        terminal.out_json(report)
    else:
        _print(report)
    _write(report, options)
    short = [
        run.target for run in report.runs if run.summary.accuracy < (options.min_accuracy or 0)
    ]
    if short:
        terminal.say(f"Under --min-accuracy {options.min_accuracy}: {', '.join(short)}.")
    return FAILED if report.regressed or short else OK


def _warn_of_flags_beside_add(options: EvalOptions) -> None:
    given = [f.name for f in fields(options) if getattr(options, f.name) != f.default]
    if flags := [f"--{name.replace('_', '-')}" for name in given if name != "add"]:
        terminal.warn(f"--add runs nothing, and ignores {', '.join(flags)}. Run again without it.")


def _add(file: Path, id: str, shared: Shared) -> int:
    async def add(tasks: TaskService) -> None:
        add_case(file, *await case_of(tasks.task(id)), tasks.deployment.definition.env)

    shared.call(add)
    line = f"Added {words.name(id)} to {file}. Edit its `expect` to the right answer."
    shared.emit({"added": id, "file": str(file)}, line)
    return OK


def _targets(definition: Definition, suite: Suite, options: EvalOptions) -> list[Target]:
    flows, agents = options.flow or [], options.agent or []
    if not flows and not agents:
        flows, agents = ([], [suite.agent]) if suite.agent else ([suite.flow or "main"], [])
    return [
        *(flow_target(definition, name) for name in dict.fromkeys(flows)),
        *(agent_target(definition, name) for name in dict.fromkeys(agents)),
    ]


def _check_outputs(options: EvalOptions, inputs: set[Path]) -> None:
    """Check the report's paths before any money is spent on models."""
    taken = {path.resolve() for path in inputs}
    for path in filter(None, (options.save, options.html)):
        if path.resolve() in taken:
            raise CallboardError("usage", f"The report would overwrite {path}. Name another file.")
        if path.is_dir() or not path.parent.is_dir():
            raise CallboardError(
                "usage", f"Cannot write {path}. Name a file in a folder that exists."
            )
        taken.add(path.resolve())


def _write(report: EvalReport, options: EvalOptions) -> None:
    save, baseline = options.save, options.baseline
    if save and baseline and report.regressed and save.resolve() == baseline.resolve():
        terminal.say(f"{save} is kept. To accept what regressed, use --save without --baseline.")
    elif save:
        _save(report, save)
    if options.html:
        options.html.write_text(page_of(report), encoding="utf-8")


def _save_partial(report: EvalReport, options: EvalOptions, shared: Shared) -> str:
    """Report the cases that finished before an interruption, without overwriting a full report."""
    if not report.runs:
        return "No case was finished."
    if not shared.json:
        _print(report)
    finished = f"{words.count(report.runs[0].summary.cases, 'case')} finished"
    if not options.save:
        return f"{finished}."
    path = options.save.with_suffix(".partial.json")
    _save(report, path)
    return f"{finished}, and {path} has the report."


def _save(report: EvalReport, path: Path) -> None:
    path.write_text(terminal.json_text(report, indent=2) + "\n", encoding="utf-8")


def _notes(cases: Sequence[Case], runs: Sequence[TargetResults]) -> list[str]:
    notes = []
    if stubbed := sorted({name for run in runs for name in run.summary.stubbed}):
        notes.append(
            f"Not run, and answered with '{STUB_RESULT}': {', '.join(stubbed)}. "
            "Give a result under `tools`, or really run them with --allow-actions."
        )
    specs = [case.spec for case in cases]
    if bare := sum(not (s.expect or s.check or s.python or s.judge) for s in specs):
        notes.append(f"Nothing is expected of {words.count(bare, 'case')}, except to complete.")
    if judged := sum(spec.judge is not None for spec in specs):
        notes.append(f"The accuracy includes {words.count(judged, 'model-judged case')}.")
    return notes


def _notes_on_gates(expressions: Sequence[str], runs: Sequence[TargetResults]) -> list[str]:
    plotted = {curve.measure for run in runs for curve in run.summary.gates}
    notes = [
        f"--gate {each} is not plotted: it was a number in no run that a gate could have settled."
        for each in expressions
        if each not in plotted
    ]
    trials = (trial for run in runs for each in run.cases.values() for trial in each)
    if ungraded := sum(trial.guess is None for trial in trials):
        notes.append(
            f"No best guess could be graded in {words.count(ungraded, 'run')}. Expect something of "
            "a step before the gate, or go on past it with `person: approve`."
        )
    return notes


def _print(report: EvalReport) -> None:
    for run in report.runs:
        failed = {name: [t for t in trials if not t.passed] for name, trials in run.cases.items()}
        failures = [(name, trials) for name, trials in failed.items() if trials]
        for name, trials in failures[:MAX_LISTED]:
            how_often = f", {len(trials)} of {report.repeats} runs" * (report.repeats > 1)
            title = (words.brief(name), "bold")
            terminal.out(terminal.mark("failed"), title, (f" ({run.target}{how_often})", "dim"))
            for miss in trials[0].misses:
                terminal.out(f"    {words.brief(miss, 400)}")
        if len(failures) > MAX_LISTED:
            terminal.out(f"... and {len(failures) - MAX_LISTED:,} more, in --json and --html.")
        if failures:
            terminal.out()
    rows = [["", *(run.target for run in report.runs)]]
    rows += [[label, *cells] for label, cells in table_of(report)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        terminal.out((line.rstrip(), "" if row[0] else "bold"))
    for run in report.runs:
        for curve in run.summary.gates:
            terminal.out()
            terminal.out((f"A gate on {curve.measure} ({run.target})", "bold"))
            for line in gate_plot.lines_of(curve):
                terminal.out(line)
    for note in report.notes:
        terminal.out((note, "yellow"))
    if report.regressed is not None:
        terminal.out()
        terminal.out((f"{words.count(len(report.regressed), 'case')} regressed.", "bold"))
        for each in report.regressed:
            change = f"{each.before:.0%} before, {each.now:.0%} now"
            terminal.out(
                terminal.mark("failed"), f"{words.brief(each.case)} ({each.target}): {change}"
            )
