import json
import logging
import signal

import pytest

from support.cli import Cli, finish
from support.files import PNG
from support.model_server import HANG, ModelServer, calls
from support.world import until

CODE = '''
from pathlib import Path

def same(input):
    return input

def rules(input):
    return {"intent": "other", "confidence": 0.1}

def short(names):
    return len(names["output"]) < 5

def refund(order: str) -> str:
    """Pay money back."""
    Path(__file__).with_name("paid").touch()
    return "paid"
'''
TEAM = """
team: desk
backoff: {first: 0.01}
models:
  default: {name: scripted, base_url: "URL", price: {input: 1000, output: 1000}}
tools:
  refund: {python: desk.py:refund, approval: human}
agents:
  classifier:
    instructions: classifier
    retries: 0
    fallback: [rules]
    output:
      type: object
      properties: {intent: {type: string}, confidence: {type: number}}
      required: [intent, confidence]
  clerk: {instructions: clerk, tools: [refund]}
  grader: {instructions: grader}
  rules: {python: desk.py:rules}
  same: {python: desk.py:same}
flows:
  main: [classifier, {agent: same, input: "{{ input }}"}]
  same: same
  rules: {agent: rules, as: classifier}
  refund: clerk
"""


@pytest.fixture
def asked():
    return []


@pytest.fixture
def cli(tmp_path, monkeypatch, asked):
    def script(request):
        asked.append(request)
        role, last = request["messages"][0]["content"], request["messages"][-1]
        if role.startswith("grader"):
            return "No, it is rude." if "idiot" in last["content"] else "Yes."
        if role.startswith("clerk"):
            return calls(("refund", {"order": "17"})) if last["role"] == "user" else last["content"]
        if last["content"] == "slow":
            return HANG
        if last["content"] == "garbled":
            return "{}"
        return json.dumps({"intent": "refund", "confidence": 0.8})

    for name in ("CALLBOARD_BUS", "CALLBOARD_HOME", "FORCE_COLOR", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    logger = logging.getLogger("callboard")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    level, cli = logger.level, Cli(tmp_path)
    with ModelServer(script) as server:
        cli.write("desk.py", CODE)
        cli.write("team.yaml", TEAM.replace("URL", server.url))
        yield cli
    logger.setLevel(level)


def run_of(cli, cases, *options):
    cli.write("e.yaml", cases)
    ran = cli("eval", "e.yaml", "--json", *options)
    assert ran.code == 0, ran.err
    return ran.json["runs"][0]


def passed(run):
    return [trials[0]["passed"] for trials in run["cases"].values()]


@pytest.mark.full
def test_the_figures_follow_from_the_runs_and_the_teams_store_is_untouched(cli, asked):
    cases = """
    defaults: {expect: {classifier.intent: refund}}
    cases:
      - {input: money, check: output == input}
      - {input: garbled}
      - {input: card, expect: {classifier.intent: card}}
      - {input: down, faults: {models: [classifier]}, expect: {classifier.intent: other}}
    """
    run = run_of(cli, cases, "--repeats", 2)

    summary = run["summary"]
    assert passed(run) == [True, True, False, True]
    assert run["cases"]["card"][0]["misses"] == ["classifier.intent is 'refund', not 'card'."]
    assert (summary["accuracy"], summary["pass_k"]) == (0.75, [0.75, 0.75])
    assert summary["interval"] == pytest.approx([0.3006, 0.9544], abs=1e-4)
    assert summary["schema_first_try"] == pytest.approx(2 / 3)
    assert (summary["schema_finally"], summary["fallback"], summary["person"]) == (1, 0.25, 0)
    assert summary["calibration"]["brier"] == pytest.approx((0.04 * 2 + 0.64 + 0.81) / 4)
    assert summary["usage"]["model_calls"] == len(asked) == 8
    assert not (cli.folder / ".callboard").exists()


@pytest.mark.full
def test_an_action_is_run_only_when_allowed(cli):
    cases = """
    flow: refund
    cases:
      - {input: a, person: approve, check: "'Done.' in output"}
      - {input: b, person: [approve], tools: {refund: sent}, check: "'sent' in output"}
      - {input: c, person: {reject: too late}, check: "'too late' in output"}
      - {input: d, person: approve, faults: {tools: [refund]}, check: "'is down' in output"}
      - {input: e, expect: {result.status: waiting}}
      - {input: f}
    """
    run = run_of(cli, cases)

    assert passed(run) == [True] * 5 + [False]
    assert (run["summary"]["stubbed"], run["summary"]["person"]) == (["refund"], 1)
    assert not (cli.folder / "paid").exists()
    run_of(cli, "{flow: refund, cases: [{input: a, person: approve}]}", "--allow-actions")
    assert (cli.folder / "paid").exists()


@pytest.mark.full
def test_a_judge_is_counted_apart_and_a_function_can_check(cli):
    cases = """
    agent: same
    cases:
      - {input: hello, judge: {agent: grader, question: Polite}}
      - {input: idiot, judge: {agent: grader, question: Polite}}
      - {input: hi, python: "desk.py:short"}
      - {input: too long, python: "desk.py:short"}
      - {input: 7, python: "desk.py:short"}
    """
    run = run_of(cli, cases)

    summary = run["summary"]
    assert passed(run) == [True, False, True, False, False]
    assert (summary["model_judged"], summary["model_judged_passed"]) == (2, 1)
    assert (summary["usage"]["model_calls"], summary["judge_usage"]["model_calls"]) == (0, 2)


@pytest.mark.full
def test_a_regression_is_listed_and_does_not_replace_the_baseline(cli):
    cli.write("e.csv", "\ufefftext;expect.classifier.intent\r\nmoney;refund\r\nhm;other\r\n")
    command = ("eval", "e.csv", "--input-column", "text")
    assert cli(*command, "--save", "b.json").code == 0
    saved = (cli.folder / "b.json").read_text()
    assert cli(*command, "--baseline", "b.json").code == 0
    assert cli(*command, "--min-accuracy", 0.6).code == 1

    ran = cli(*command, "--flow", "rules", "--baseline", "b.json", "--save", "b.json")

    assert ran.code == 1
    assert "1 case regressed.\n✗ money (rules): 100% before, 0% now" in ran.out
    assert (cli.folder / "b.json").read_text() == saved


@pytest.mark.full
def test_flows_stand_side_by_side_and_text_stays_text_in_the_page(cli):
    cli.write("t.csv", "text,label,sure\n<script>x</script>,refund,0.80\n")
    columns = "{classifier.intent: label, classifier.confidence: sure}"
    cli.write("e.yaml", f"{{cases: t.csv, input_column: text, expect_columns: {columns}}}")

    ran = cli("eval", "e.yaml", "--flow=main", "--flow=rules", "--repeats=2", "--html=r.html")

    accuracy = next(line for line in ran.out.splitlines() if line.startswith("Accuracy"))
    assert accuracy.endswith(" 0.0% (0.0% to 79.3%)")
    assert "100.0% (20.7% to 100.0%)" in accuracy
    page = (cli.folder / "r.html").read_text()
    assert page.count("<svg") == 3
    assert "<script" not in page
    assert "&lt;script&gt;x" in page


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("{input: b, expct: {}}", "Did you mean 'expect'?"),
        ("{name: b}", "needs an `input`"),
        ("just text", "must be a mapping"),
        ("{input: b, name: a}", "already on line 2"),
        ("{input: b, check: 'output =='}", "output =="),
        ("{input: b, check: clasifier.intent}", "Did you mean 'classifier'?"),
        ("{input: b, tools: {refnd: x}}", "Did you mean 'refund'?"),
        ("{input: b, faults: {models: [same]}}", "no agent 'same' has a model"),
        ("{input: b, judge: {agent: gradr, question: q}}", "Did you mean 'grader'?"),
        ("{input: b, python: 'desk.py:nope'}", "nope"),
        ("{input: b, person: maybe}", "In `person`"),
    ],
)
def test_a_mistake_has_its_line_and_costs_no_model_call(cli, asked, case, cause):
    cli.write("e.yaml", f"cases:\n  - input: a\n  - {case}\n")

    ran = cli("eval", "e.yaml")

    assert ran.code == 2
    assert "e.yaml:3: " in ran.err
    assert cause in ran.err
    assert not asked


@pytest.mark.parametrize("option", ["--save=e.yaml", "--html=no/r.html", "--baseline=team.yaml"])
def test_a_bad_report_file_is_refused_before_any_model_call(cli, asked, option):
    cli.write("e.yaml", "cases: [{input: a}]")

    assert cli("eval", "e.yaml", option).code == 2
    assert not asked


@pytest.mark.full
def test_an_added_task_passes_and_leaves_the_rest_of_the_file_alone(cli):
    text = 'Pay ${HOME}, $${x} and ${{y}}: "é"\n# \x85 😀'
    cli("run", text, "--flow", "same", "--id", "t1")
    head, tail = b"\xef\xbb\xbf# mine\r\ncases:\r\n- input: a  # why\r\n", b"\r\nflow: same"
    (cli.folder / "e.yaml").write_bytes(head + tail)

    for name in ("e.yaml", "new.yaml", "new.jsonl"):
        assert cli("eval", name, "--add", "t1").code == 0
        assert "already has" in cli("eval", name, "--add", "t1").err
        [trial] = cli("eval", name, "--flow", "same", "--json").json["runs"][0]["cases"]["t1"]
        assert (trial["passed"], trial["output"]) == (True, text)

    now = (cli.folder / "e.yaml").read_bytes()
    assert now.startswith(head)
    assert now.endswith(tail)


@pytest.mark.full
async def test_a_stopped_eval_keeps_the_finished_cases_apart_from_a_whole_report(cli, asked):
    cli.write("cases.csv", "input\none\ntwo\nslow\n")
    whole = cli.write("a.json", "an earlier report")

    with cli.spawn("eval", "cases.csv", "--concurrency", "1", "--save", "a.json") as process:
        await until(lambda: len(asked) == 3)
        process.send_signal(signal.SIGINT)
        ran = finish(process)

    assert (ran.code, whole.read_text()) == (130, "an earlier report")
    [run] = json.loads((cli.folder / "a.partial.json").read_text())["runs"]
    assert (len(run["cases"]), run["summary"]["accuracy"]) == (2, 1)


def test_what_a_case_sets_up_and_no_run_can_meet_is_warned_of(cli):
    team = (cli.folder / "team.yaml").read_text()
    cli.write("team.yaml", team.replace("[refund]", "[refund, ask_human]"))
    cases = """
    input_column: text
    cases:
      - {input: a, faults: {models: [clerk, classifier]}, tools: {refund: x, ask_human: y}}
    """
    cli.write("e.yaml", cases)
    ran = cli("eval", "e.yaml", "--json", "--input-column", "text", "--bus", "other.db")

    warnings = [line for line in ran.err.splitlines() if line.startswith("Warning: ")]
    about = ("`input_column`", "--input-column", "'clerk'", "'refund'", "'ask_human'", "--bus")
    assert all(word in line for word, line in zip(about, warnings, strict=True))
    assert (ran.code, ran.json["team"]) == (0, "desk")


def test_an_eval_says_that_it_is_outside_the_teams_quota(cli):
    team = (cli.folder / "team.yaml").read_text()
    cli.write("team.yaml", team + "quotas: {team: {tokens: 100000, per: day}}\n")
    cli.write("e.yaml", "cases: [{input: a}]")

    assert "quota neither counts nor limits" in cli("eval", "e.yaml").err


@pytest.mark.full
def test_flags_beside_add_are_said_to_be_ignored(cli):
    cli("run", "hi", "--flow", "same", "--id", "t1")
    ran = cli("eval", "new.yaml", "--add", "t1", "--flow", "same", "--repeats", 2)

    assert (ran.code, "ignores --flow, --repeats." in ran.err) == (0, True)


@pytest.mark.full
def test_a_case_can_attach_files_and_an_added_task_keeps_its_own(cli, asked):
    (cli.folder / "dot.png").write_bytes(PNG)
    cli.write("evals.yaml", "cases:\n  - {attach: dot.png, expect: {classifier.intent: refund}}\n")
    cli("run", "Look.", "--attach", "dot.png", "--id", "a")
    assert cli("eval", "evals.yaml", "--add", "a").code == 0
    asked.clear()

    assert "100.0%" in cli("eval", "evals.yaml").out
    assert ["data:image/png" in json.dumps(request) for request in asked] == [True, True]
    (cli.folder / "dot.png").unlink()
    assert "evals.yaml:2: In `attach`: Cannot read" in cli("eval", "evals.yaml").err


@pytest.mark.full
def test_a_case_can_be_the_last_turn_of_a_conversation(cli, asked):
    team = cli.folder / "team.yaml"
    team.write_text(team.read_text().replace("tools: [refund]}", "tools: [refund], history: 5}"))
    cases = """
    flow: refund
    cases:
      - {earlier: [one, two], input: three, person: approve}
      - {earlier: [one, two], input: three, name: stuck, person: [approve]}
    """
    run = run_of(cli, cases)

    assert passed(run) == [True, False]
    assert "Turn 2 of `earlier` did not complete." in run["cases"]["stuck"][0]["misses"]
    longest = max((request["messages"] for request in asked), key=len)
    assert [m["content"] for m in longest if m["role"] == "user"] == ["one", "two", "three"]


WAITING = """
team: desk
tools:
  refund: {python: desk.py:refund, undo: waits.py:take_back}
agents:
  payer: {python: waits.py:pay, tools: [refund]}
flows:
  main: [payer, {sleep: 365d}, {wait: go, timeout: 14d}]
  open: [{wait: go}]
"""
WAITS = """
from pathlib import Path
from callboard import Context

async def pay(input, context: Context):
    await context.sleep("3d")
    return await context.call("refund", order="17")

def take_back(arguments, result):
    with Path(__file__).with_name("undone").open("a") as file:
        file.write(result)
"""


@pytest.mark.full
def test_cases_send_signals_skip_days_and_undo_only_what_really_ran(cli):
    cli.write("team.yaml", WAITING)
    cli.write("waits.py", WAITS)
    cases = """
cases:
  - {input: early, signals: [{name: go, value: 1}], expect: {output: 1}}
  - {input: in time, signals: [{name: go, value: 2, after: 381d}], expect: {output: 2}}
  - input: late
    signals: [{name: go, after: 383d}]
    expect: {result.status: failed}
    check: result.actions[0].undo == 'done'
  - {input: scripted, tools: {refund: pretended}, expect: {result.status: failed}}
  - input: stuck
    faults: {tools: [refund.undo]}
    expect: {result.status: failed}
    check: result.actions[0].undo == 'failed'
"""
    assert passed(run_of(cli, cases)) == [True] * 5
    assert not (cli.folder / "undone").exists()
    assert passed(run_of(cli, cases, "--allow-actions")) == [True] * 5
    assert (cli.folder / "undone").read_text() == "paid"

    left = "cases: [{input: a, person: approve, expect: {result.status: waiting}}]"
    assert passed(run_of(cli, left, "--flow", "open")) == [True]
    cli.write("e.yaml", "cases: [{input: a, signals: [{name: go, after: soon}]}]")
    assert "In `signals`: 'soon' is not a duration" in cli("eval", "e.yaml").err
