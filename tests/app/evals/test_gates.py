import json

import pytest

from callboard._evals.gates import Guess, Measure, curve_of, main_points
from support.cli import Cli

TEAM = """
team: desk
models:
  default: {local: ./missing}  # No function calls it, so no eval may load it.
agents:
  guesser: {python: desk.py:same}
  writer: {python: desk.py:same}
flows:
  main:
    - guesser
    - {gate: blocking, when: guesser.score < 0.5, as: reviewed}
    - writer
  risky: [guesser, {gate: blocking, when: "guesser.intent == 'x' or guesser.score >= 0.6"}]
  open: guesser
"""
# The first two stop at the gate of `main`. The right intent is always "a".
GUESSES = [("b", 0.2), ("a", 0.4), ("b", 0.6), ("a", 0.9), ("a", 0.9)]


@pytest.fixture
def evaluate(tmp_path, monkeypatch):
    for name in ("CALLBOARD_BUS", "CALLBOARD_HOME", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    cli = Cli(tmp_path)
    cli.write("desk.py", "def same(input):\n    return input\n")
    cli.write("team.yaml", TEAM)

    def run(*options, field="score", **defaults):
        cases = [{"input": {"intent": intent, field: score}} for intent, score in GUESSES]
        defaults = defaults or {"expect": {"intent": "a"}}
        cli.write("e.yaml", json.dumps({"defaults": defaults, "cases": cases}))
        return cli("eval", "e.yaml", *options)

    return run


def points_of(ran):
    assert ran.code == 0, ran.err
    [curve] = ran.json["runs"][0]["summary"]["gates"]
    return [(p["when"], round(p["person"], 2), p["right"], p["settled"]) for p in curve["points"]]


@pytest.mark.full
@pytest.mark.parametrize(
    "defaults",
    [
        {"expect": {"intent": "a"}},
        {"expect": {"reviewed.intent": "a"}, "person": {"approve": {"intent": "a"}}},
        {"expect": {"writer.intent": "a"}, "person": "approve"},
        {"check": "guesser.intent == 'a'", "person": "reject"},
    ],
    ids=["waiting", "corrected", "approved", "rejected"],
)
def test_each_threshold_is_graded_on_the_best_guess_whatever_the_person_did(evaluate, defaults):
    ran = evaluate("--json", **defaults)

    assert points_of(ran) == [
        ("guesser.score < 0.2", 0, 3, 5),
        ("guesser.score < 0.4", 0.2, 3, 4),
        ("guesser.score < 0.6", 0.4, 2, 3),
        ("guesser.score < 0.9", 0.6, 2, 2),
    ]
    summary = ran.json["runs"][0]["summary"]
    assert (summary["person"], summary["guess_accuracy"]) == (0.4, 0.6)
    assert summary["settled_accuracy"] == pytest.approx(2 / 3)


@pytest.mark.full
def test_a_case_with_no_guess_to_grade_stays_with_the_person_and_is_noted(evaluate):
    ran = evaluate("--json", expect={"writer.intent": "a"})

    assert points_of(ran) == [
        ("guesser.score < 0.6", 0.4, 2, 3),
        ("guesser.score < 0.9", 0.6, 2, 2),
    ]
    assert "No best guess could be graded in 2 runs" in ran.json["notes"][0]


@pytest.mark.full
def test_a_gate_on_high_values_is_tried_from_the_top(evaluate):
    assert points_of(evaluate("--json", "--flow=risky"))[:2] == [
        ("guesser.score > 0.9", 0, 3, 5),
        ("guesser.score > 0.6", 0.4, 1, 3),
    ]


@pytest.mark.full
def test_a_flow_with_no_gate_is_plotted_by_its_confidence_or_a_named_number(evaluate):
    by_default = evaluate("--json", "--flow=open", field="confidence")
    named = evaluate("--json", "--flow=open", "--gate=guesser.score", "--gate=guesser.intent")

    assert points_of(by_default)[1] == ("output.confidence < 0.4", 0.2, 3, 4)
    assert points_of(named)[1] == ("guesser.score < 0.4", 0.2, 3, 4)
    assert "guesser.intent is not plotted" in named.json["notes"][0]
    misspelt = evaluate("--gate=gueser.score")
    assert (misspelt.code, "Did you mean 'guesser'?" in misspelt.err) == (2, True)


@pytest.mark.full
def test_the_terminal_and_the_page_show_the_curve(evaluate, tmp_path):
    lines = [line.split() for line in evaluate("--html=r.html").out.splitlines()]

    assert ["<", "0.6", "40.0%", "66.7%", "of", "3", "-" * 14 + "o" + "-" * 8] in lines
    assert ["Right,", "by", "best", "guess", "60.0%"] in lines
    page = (tmp_path / "r.html").read_text()
    assert '<circle class="mark" cx="93.0" cy="135.0"' in page
    assert "<title>guesser.score &lt; 0.4</title>" in page


def test_a_run_that_needs_a_person_anyway_or_has_no_value_is_the_same_at_every_threshold():
    guesses = [Guess(0.9, True, True), Guess(None, False, False), Guess(1, True, False)]

    [point] = curve_of(Measure("x"), guesses, 1).points

    assert (point.person, point.accuracy) == (pytest.approx(1 / 3), 0.5)


def test_a_table_of_many_thresholds_keeps_those_nearest_to_round_shares():
    curve = curve_of(Measure("x"), [Guess(n, True, False) for n in range(200)], 1)

    assert len(curve.points) == 200
    assert [point.threshold for point in main_points(curve)][:5] == [0, 5, 10, 20, 30]
