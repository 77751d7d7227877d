import json

import pytest

from support.model_server import HANG, raw

USAGE = {
    "prompt_tokens": 100,
    "completion_tokens": 50,
    "prompt_tokens_details": {"cached_tokens": 80},
    "completion_tokens_details": {"reasoning_tokens": 30},
}


def replying(**message):
    choice = {"message": {"role": "assistant", **message}, "finish_reason": "stop"}
    return lambda request: raw(200, {"choices": [choice], "usage": USAGE})


def audited(cli, usage):
    lines = [json.loads(line) for line in cli("export", "a").out.splitlines()]
    columns = usage.keys() - {"model_calls", "partial_usd"}
    sums = {name: sum(line[name] for line in lines) for name in columns}
    return usage | sums


def spans(cli, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    lines = cli("export", "a", "--format", "otlp").err.splitlines()
    return {span["name"]: span["attributes"] for span in map(json.loads, lines)}


@pytest.mark.full
def test_a_refusal_counts_everywhere_with_its_cached_and_reasoning_tokens(cli, model, monkeypatch):
    model.script = replying(content=None, refusal="No.")
    monkeypatch.setenv("CALLBOARD_LOG_LEVEL", "INFO")

    ran = cli("run", "hi", "--id", "a", "--json")

    assert "1 model call, 100 tokens in (80 cached), 50 out (30 reasoning), $0.1500" in ran.err
    assert "cached_tokens=80 reasoning_tokens=30" in ran.err
    assert "100→50" in (shown := cli("show", "a").out) and "80 cached, 30 reasoning" in shown
    assert audited(cli, ran.json["usage"]) == ran.json["usage"]
    call = spans(cli, monkeypatch)["chat scripted"]
    assert call["gen_ai.usage.cache_read.input_tokens"] == 80
    assert call["gen_ai.usage.reasoning.output_tokens"] == 30


@pytest.mark.full
def test_a_call_that_was_cut_off_is_never_shown_as_free(cli, model, monkeypatch):
    model.script, team = lambda request: HANG, (cli.folder / "team.yaml").read_text()
    cli.write("team.yaml", team.replace("name: scripted,", "name: scripted, timeout: 0.2,"))

    ran = cli("run", "hi", "--flow", "covered", "--id", "a", "--json")

    for text in (ran.err, cli("show", "a").out, cli("tasks").out):
        assert "1 unreported call" in text
        assert "no model calls" not in text and "$0" not in text
    assert audited(cli, ran.json["usage"]) == ran.json["usage"]
    found = spans(cli, monkeypatch)
    assert found["chat scripted"]["callboard.usage.unreported_calls"] == 1
    assert found["invoke_workflow covered"]["callboard.total.unreported_calls"] == 1


def test_run_and_show_list_each_cited_page_once(cli, model):
    page = {"url": "https://example.test/a", "title": "Lanterns\nfor sale"}
    cited = [{"type": "url_citation", "url_citation": page}]
    model.script = replying(content="Yes.", annotations=cited)

    for text in (cli("run", "hi", "--id", "a").err, cli("show", "a").out):
        assert text.count("https://example.test/a  Lanterns for sale") == 1
