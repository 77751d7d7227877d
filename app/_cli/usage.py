"""`usage`."""

from callboard import _words as words
from callboard._cli import terminal
from callboard._cli.options import DEFAULTS, Shared, seconds_in
from callboard._operations.usage import Grouping, UsageTotal, usage_by


def usage(
    *, by: Grouping | None = None, since: str | None = None, shared: Shared = DEFAULTS
) -> None:
    """Sum the tasks' model calls, tokens and cost. Purged tasks count too.

    Parameters
    ----------
    by
        Give a sum for each of these. Days are in UTC.
    since
        Only tasks that changed within this time, such as 30d.
    """
    age = None if since is None else seconds_in("--since", since)
    totals = shared.call(lambda tasks: usage_by(tasks, by, age))
    if shared.json:
        terminal.out_json(totals)
    elif totals:
        _table(totals, by)
    else:
        terminal.say("Nothing has been used" + (f" in the last {since}." if since else " yet."))


def _table(totals: list[UsageTotal], by: Grouping | None) -> None:
    absent = "(not recorded)" if by in ("agent", "model") else "(none)" if by else "all"
    rows = [((by or "").upper(), "TASKS", "CALLS", "TOKENS IN", "TOKENS OUT", "COST")]
    for total in totals:
        used = total.usage
        counts = (used.model_calls, used.input_tokens, used.output_tokens)
        cells = [words.cell(f"{count:,}", used) for count in counts]
        calls, tokens_in, tokens_out = cells
        key = words.name(total.key or absent)
        rows.append((key, f"{total.tasks:,}", calls, tokens_in, tokens_out, words.cost_cell(used)))
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for number, (key, *cells) in enumerate(rows):
        figures = "  ".join(map(str.rjust, cells, widths))
        terminal.out((f"{key:<{min(first, 40)}}  {figures}", "" if number else "bold"))
