"""Runs a second on each workload, as bars in an SVG that carries its own background."""

from collections.abc import Iterator
from html import escape

from benchmarks.report.markdown import NAMES, cell
from benchmarks.results import Results

PANELS = {"chain5": "five agents in turn", "fan8": "eight, then a merge", "tool1": "one tool call"}
KINDS = {"Signed and durable": "#0b6bcb", "Durable": "#57606a", "Stores nothing": "#c3cad2"}
SIGNED, DURABLE, VOLATILE = KINDS.values()
COLOURS = {
    "callboard": SIGNED,
    "langgraph": DURABLE,
    "dbos": DURABLE,
    "temporal": DURABLE,
    "openai_agents": VOLATILE,
    "pydantic_ai": VOLATILE,
    "sdk": VOLATILE,
}
MUTED = 'fill="#57606a"'
MARGIN, LABELS, PANEL, BAR, ROW, TOP = 20, 176, 228, 176, 28, 104
WIDTH, HEIGHT = LABELS + PANEL * len(PANELS), TOP + ROW * len(COLOURS) + 52


def chart(results: Results) -> str:
    title = "Runs a second, 64 at once"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-size="13" fill="#1f2328" '
        'font-family="system-ui, Helvetica, Arial, sans-serif">',
        f"<title>{title}</title>",
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="8" fill="#fff"/>',
        _text(MARGIN, 34, title, 'font-size="18" font-weight="600"'),
        _text(MARGIN, 55, "The model answers at once. Each panel has its own scale.", MUTED),
    ]
    for row, system in enumerate(COLOURS):
        lines.append(_text(MARGIN, TOP + ROW * row + 14, NAMES[system], _weight(system)))
    for column, workload in enumerate(PANELS):
        lines += _panel(results, workload, LABELS + PANEL * column)
    for column, (kind, colour) in enumerate(KINDS.items()):
        left = LABELS + PANEL * column
        lines += [_bar(left, HEIGHT - 34, 12, 12, colour), _text(left + 18, HEIGHT - 23, kind)]
    return "\n".join([*lines, "</svg>\n"])


def _panel(results: Results, workload: str, left: int) -> Iterator[str]:
    rates = {system: row["at_64"]["runs_per_s"] for system, _, row in results.rows(workload)}
    yield _text(left, TOP - 14, f"{workload}: {PANELS[workload]}", 'font-weight="600"')
    for row, (system, colour) in enumerate(COLOURS.items()):
        if system in rates:
            top, length = TOP + ROW * row, BAR * rates[system] / max(rates.values())
            yield _bar(left, top, length, 19, colour)
            yield _text(left + length + 6, top + 14, cell(rates[system]), _weight(system))


def _weight(system: str) -> str:
    return 'font-weight="600"' if system == "callboard" else ""


def _bar(x: float, y: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" rx="2" fill="{colour}"/>'


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(text)}</text>'
