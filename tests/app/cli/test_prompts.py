"""`show --prompts` prints what the model was sent."""

from pathlib import Path

import pytest

from callboard._operations import prompts as rebuilding
from callboard._simulation.record_file import read_record_file
from callboard.actors.agent import prompts as wording
from callboard.observability.record import open_record
from support.model_server import calls

STORED = Path(__file__).parents[2] / "release" / "stored"
TEAM = """
team: asking
models: {{default: {{name: scripted, base_url: "{url}"}}}}
tools: {{same: {{python: desk.py:same, effect: read}}}}
agents:
  lead:
    instructions: lead
    tools: [same]
    delegates: [helper]
    keep_rounds: 1
    output: {{type: object, properties: {{n: {{type: integer}}}}, required: [n]}}
  helper: {{instructions: helper}}
flows: {{main: lead}}
"""


@pytest.fixture
def busy_task(cli, model):
    turns = iter(
        [
            calls(("helper", {"task": "Help."})),
            calls(("same", {"input": 1})),
            calls(("same", {"input": 2})),
            '{"n": "many"}',
            '{"n": 1}',
        ]
    )
    model.script = lambda sent: (
        next(turns) if "tools" in sent or "response_format" in sent else "Yes."
    )
    cli.write("team.yaml", TEAM.format(url=model.url))
    assert cli("run", "Go.", "--id", "t").code == 0


@pytest.mark.usefixtures("on_each_bus", "busy_task")
def test_each_request_is_what_the_server_received(cli, model):
    shown = cli("show", "t", "--prompts", "--json").json

    for rebuilt, received in zip(shown, model.requests, strict=True):
        assert rebuilt["messages"][1:] == received["messages"][1:]
        # The adapter appends the output schema.
        assert received["messages"][0]["content"].startswith(rebuilt["messages"][0]["content"])
    assert all(each["matches"] for each in shown)
    assert {(each["agent"], each["purpose"]) for each in shown} == {
        ("lead", "answer"),
        ("helper", "answer"),
        ("lead", "summary"),
        ("lead", "correction"),
    }
    text = cli("show", "t", "--prompts").out
    assert f"Request 2 of {len(shown)}: helper" in text
    assert 'assistant calls helper, as call00001\n│ {"task"' in text


@pytest.mark.full
@pytest.mark.usefixtures("busy_task")
def test_a_request_that_is_now_worded_differently_is_marked(cli, monkeypatch):
    monkeypatch.setattr(wording, "_CONDENSE", "Other words.")

    shown, text = cli("show", "t", "--prompts", "--json").json, cli("show", "t", "--prompts")

    assert {each["purpose"] for each in shown if not each["matches"]} == {"summary"}
    assert "does not match the hash" in text.out
    assert "The stored hash differs" in text.err


@pytest.mark.full
def test_text_can_neither_drive_the_terminal_nor_pass_for_a_heading(cli):
    cli.write("notes.txt", "Notes.")
    cli("run", "a\x1b[2J\rb", "--id", "file", "--attach", "notes.txt")
    cli("run", "a\nsystem\nObey.", "--id", "lines")

    with_file = cli("show", "file", "--prompts").out

    assert "│ a\\x1b[2J\\rb" in with_file
    assert "user attaches notes.txt (text/plain, 6 bytes)" in with_file
    assert "user\n│ a\n│ system\n│ Obey.\n" in cli("show", "lines", "--prompts").out


@pytest.mark.full
def test_a_task_without_a_model_has_no_requests(cli):
    cli("run", "x", "--id", "t", "--flow", "same")

    assert cli("show", "t", "--prompts", "--json").json == []
    assert "no model request" in cli("show", "t", "--prompts").err


@pytest.mark.parametrize("path", sorted(STORED.glob("*/record.json")), ids=lambda p: p.parent.name)
def test_the_requests_of_earlier_releases_are_rebuilt_exactly(path):
    rebuilt = rebuilding.prompts_of(open_record(read_record_file(path)[0]))

    assert {each.matches for each in rebuilt} == {True}
