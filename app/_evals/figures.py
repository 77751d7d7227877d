"""A report's figures in words, and the whole report as one HTML page with no script."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from callboard import _words as words
from callboard._evals.report import EvalReport, Summary


def table_of(report: EvalReport) -> list[tuple[str, list[str]]]:
    """A row for each figure that some target has, with a cell for each target."""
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
    tokens = f"{used.input_tokens / runs:,.0f} in, {used.output_tokens / runs:,.0f} out"
    calibrated = f"ECE {fit.ece:.3f}, Brier {fit.brier:.3f}, of {fit.count:,}" if fit else None
    return {
        "Cases": f"{s.cases:,}" + f", {repeats} runs each" * (repeats > 1),
        "Accuracy (95% interval)": f"{s.accuracy:.1%} ({low:.1%} to {high:.1%})",
        f"pass^{repeats}": f"{s.pass_k[-1]:.1%}" if repeats > 1 else None,
        "Schema compliance": f"{schema}, of {s.schema_answers:,}" if s.schema_answers else None,
        "Calibration": calibrated,
        "Tokens per run": tokens,
        "Cost in all": words.money(used.usd),
        "Latency": f"p50 {words.duration(s.p50_seconds)}, p95 {words.duration(s.p95_seconds)}",
        "Needed a person": f"{s.person:.1%}",
        "Needed a fallback": f"{s.fallback:.1%}",
        "Model-judged": f"{s.model_judged_passed:,} of {judged:,} passed" if judged else None,
        "The judge used": words.usage(s.judge_usage) if s.judge_usage.model_calls else None,
    }


def page_of(report: EvalReport) -> str:
    source = files("callboard._evals").joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    return template.render(report=report, table=table_of(report), brief=words.brief)
