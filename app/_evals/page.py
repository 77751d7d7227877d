"""A report as one HTML page that loads nothing and runs no script."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from callboard._cli import words
from callboard._evals.figures import table_of
from callboard._evals.report import Report


def page_of(report: Report) -> str:
    source = files("callboard._evals").joinpath("page.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    return template.render(report=report, table=table_of(report), brief=words.brief)
