import logging
from pathlib import Path

import pytest

from callboard import Agent, Team, tool
from callboard._teamfile import load
from callboard._teamfile.ignored import ignored_settings, unused_entries

EXAMPLES = Path(__file__).parents[3] / "examples"
CODE = """
from callboard import tool

def plain(input): ...

@tool(approval="human")
def marked(input): ...
"""
FUNCTION = "python: desk.py:plain"
APPROVED = "tools: {t: {python: desk.py:plain, approval: b}}"
SEARCH = "{type: web_search}"


def model(keys, agent=""):
    return f"models: {{default: {{{keys}}}}}\nagents: {{a: {{{agent}}}}}"


def options(given, agent=""):
    return model(f"name: m, options: {{{given}}}", agent)


def agents(a="", b="", more="", flow="a"):
    return (
        f"models: {{default: {{name: m}}}}\nagents: {{a: {{{a}}}, b: {{{b}}}, c: }}\n"
        f"flows: {{main: {flow}}}\n{more}"
    )


def entry(keys, agent=""):
    return agents(f"tools: [t], {agent}", more=f"tools: {{t: {{{keys}}}}}")


def step(keys):
    return agents(flow=f"{{{keys}}}")


@pytest.fixture
def team(tmp_path, monkeypatch):
    monkeypatch.delenv("CALLBOARD_HOME", raising=False)
    (tmp_path / "desk.py").write_text(CODE)

    def team(text):
        (tmp_path / "team.yaml").write_text(f"team: t\n{text}\n")
        return load(tmp_path / "team.yaml")

    return team


# What the warning says, a team that earns it, and the nearest team in which the setting counts.
CASES = [
    ("own `max_output_tokens`", options("num_predict: 9"), options("max_tokens: 9")),
    ("`parallel` step", options("n: 2"), options("n: 1")),
    ("own `stream`", options("stream: true"), options("stream: false")),
    ("limit, which is 4,096", options("max_tokens: 5000"), options("max_tokens: 4096")),
    ("whole number", options("max_tokens: '50'"), options("max_tokens: 50")),
    ("not a list", options(f"tools: {SEARCH}"), options(f"tools: [{SEARCH}]")),
    ("Declare a function", options("tools: [{type: function}]"), options("tools: []")),
    (
        "sent only with tools",
        options("tool_choice: auto"),
        options(f"tool_choice: auto, tools: [{SEARCH}]"),
    ),
    (
        "schema that 'a'",
        options("response_format: {type: json_object}", "output: report"),
        options("response_format: {type: json_object}"),
    ),
    ("to a local model", model(f"local: a/b, options: {{tools: [{SEARCH}]}}"), model("local: a/b")),
    (
        "no option `seed`",
        model("local: a/b, options: {seed: 1}"),
        model("local: a/b, options: {top_k: 1}"),
    ),
    (
        "`base_url` is not used",
        model("local: a/b, base_url: 'http://h'"),
        model("name: '${UNSET_MODEL:-}', local: a/b, base_url: 'http://h'"),
    ),
    (
        "stops after 600 s",
        model("name: m, timeout: 1h"),
        model("name: m, timeout: 1h", "timeout: 2h"),
    ),
    ("`max_steps` counts", agents(f"{FUNCTION}, max_steps: 3"), agents("max_steps: 3")),
    ("`retries` repeats", agents(f"{FUNCTION}, retries: 2"), agents(f"{FUNCTION}, retries: 0")),
    (
        "every result whole",
        agents(f"{FUNCTION}, max_result_chars: 500"),
        agents(f"{FUNCTION}, max_result_chars: 500, tools: [read_ref]"),
    ),
    (
        "function with no delegates",
        agents(f"{FUNCTION}, budget: {{tokens: 9}}"),
        agents(f"{FUNCTION}, budget: {{tokens: 9}}, tools: [t]", more=APPROVED),
    ),
    ("@tool sets (approval)", agents("python: desk.py:marked"), entry("python: desk.py:marked")),
    ("`keep` is about", agents("keep: [id]"), agents("keep: [id], delegates: [b]")),
    ("never run", agents("max_steps: 1, delegates: [b]"), agents("max_steps: 1")),
    (
        "never passes `keep_rounds`",
        agents("keep_rounds: 12, delegates: [b]"),
        agents("keep_rounds: 4, delegates: [b]"),
    ),
    ("use `concurrency`", agents("max_children: 2"), agents("max_children: 2, delegates: [b]")),
    ("Put `human` last", agents("fallback: [human, b]"), agents("fallback: [b, human]")),
    (
        "at the team's, 0.8",
        agents("budget: {tokens: 9, warn_at: 0.5}"),
        agents("budget: {tokens: 9, warn_at: 0.5}", more="budget: {warn_at: 0.5}"),
    ),
    ("share of a limit", agents("budget: {warn_at: 0.5}"), agents("budget: {tokens: 9}")),
    (
        "share of a limit",
        agents(more="budget: {warn_at: 0.5}"),
        agents(more="budget: {warn_at: 0.5, tokens: 9}"),
    ),
    (
        "own `fallback` is not tried",
        agents("fallback: b", "fallback: c"),
        agents("fallback: b, delegates: b", "fallback: c"),
    ),
    (
        "Set it on 'a'",
        agents("fallback: b", "output: report"),
        agents("fallback: b, output: report", "output: report"),
    ),
    (
        "always answers {approve, reason}",
        agents(b="output: report", more="screen: b"),
        agents(b="output: report", more="screen: b", flow="[a, b]"),
    ),
    (
        "input is not checked",
        agents("tools: [t]", "accepts: {type: object}", APPROVED),
        agents("delegates: [b]", "accepts: {type: object}"),
    ),
    (
        "the answer is no",
        agents(b="fallback: c", more="screen: b"),
        agents("fallback: c", more="screen: b"),
    ),
    (
        "give the task a `deadline`",
        entry("builtin: ask_human, timeout: 1h"),
        entry("builtin: ask_human, description: Ask., effect: read"),
    ),
    ("`description`", entry("builtin: read_ref, description: Read."), entry("builtin: read_ref")),
    (
        "SearXNG is sent no key",
        entry("builtin: web_search, provider: searxng, url: 'http://h', api_key_env: K"),
        entry("builtin: web_search, provider: brave, api_key_env: K"),
    ),
    (
        "for a file of `rows`",
        entry("builtin: recall, collection: c, column: body"),
        entry("builtin: recall, collection: c, column: body, rows: past.csv"),
    ),
    (
        "uses no `embeddings`",
        entry("builtin: recall, collection: c, embeddings: {local: m}, search: words"),
        entry("builtin: recall, collection: c, embeddings: {local: m}, search: both"),
    ),
    (
        "at most 20",
        entry("builtin: web_search, provider: brave, max_results: 21"),
        entry("builtin: web_search, provider: brave, max_results: 20"),
    ),
    (
        "stops after 60 s",
        entry(f"{FUNCTION}, timeout: 1h", "timeout: 1m"),
        entry(f"{FUNCTION}, timeout: 1h"),
    ),
    (
        "never sees 6 failures",
        entry(f"{FUNCTION}, breaker: {{failures: 6}}"),
        entry(f"{FUNCTION}, breaker: {{failures: 5}}"),
    ),
    (
        "never sees 3 failures",
        agents(more="breaker: {window: 2}"),
        agents(more="breaker: {window: 3}"),
    ),
    (
        "every wait is `first`",
        agents(more="backoff: {first: 9s, longest: 2s}"),
        agents(more="backoff: {first: 9s}"),
    ),
    ("`max_hops`", agents(more="max_hops: 2"), agents("delegates: b", more="max_hops: 2")),
    ("own `input`", step("value: 1, input: 2"), step("agent: a, input: 2")),
    (
        "A map's `input`",
        step("map: input, do: a, input: 2"),
        step("map: input, do: a, input: 2, join: {merge: b}"),
    ),
    ("`else` is not used", step("gate: advisory, else: a"), step("gate: blocking, else: a")),
    ("`timeout` is not", step("gate: advisory, timeout: 1"), step("gate: blocking, timeout: 1")),
    ("never blocks", step("gate: blocking, rate: 1"), step("gate: blocking, rate: 1, when: input")),
    ("no `until`", step("loop: a, else: b"), step("loop: a, else: b, until: a")),
    (
        "before `patience`",
        step("loop: a, score: a, patience: 5"),
        step("loop: a, score: a, patience: 4"),
    ),
    (
        "never asked",
        step("debate: [a, b], join: {arbiter: c}"),
        step("debate: [a, b], join: {arbiter: c, vote: x}"),
    ),
    (
        "cancels none",
        step("parallel: [a, b], join: {first: true, need: 2}"),
        step("parallel: [a, b], join: {first: true}"),
    ),
    (
        "in round one",
        step("debate: [a, b, c], join: {first: true}"),
        step("debate: [a, b, c], join: {first: true, need: 2}"),
    ),
]


@pytest.mark.parametrize(("says", "ignored", "used"), CASES, ids=[case[0] for case in CASES])
def test_a_setting_is_warned_of_only_where_it_has_no_effect(team, says, ignored, used):
    (warning,) = ignored_settings(team(ignored))

    assert (says in warning.cause, warning.severity) == (True, "warning")
    assert ignored_settings(team(used)) == []


def test_a_variable_that_env_files_cannot_set_is_warned_of(team, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    (tmp_path / ".env").write_text("HF_TOKEN=hunter2\n")

    (warning,) = ignored_settings(team(model("local: a/b")))
    assert warning.cause.startswith("HF_TOKEN is in .env") and "hunter2" not in warning.cause
    server = "\ntools: {hub: {mcp: [hub], env: {TOKEN: '${HF_TOKEN}'}}}"
    assert ignored_settings(team(model("local: a/b") + server)) == []
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    assert ignored_settings(team(model("local: a/b"))) == []


def test_entries_that_nothing_reaches_are_found(team):
    text = """
models: {default: {name: m}, spare: {name: m}}
tools: {t: {python: desk.py:plain, approval: reviewer}, idle: {builtin: read_ref}}
agents:
  lead: {delegates: [helper]}
  helper: {fallback: [cover]}
  cover: {tools: [t], fallback: [lost]}
  reviewer:
  lost:
flows: {main: lead}
"""
    found = [each.cause.split("'")[1] for each in unused_entries(team(text))]
    assert found == ["spare", "idle", "lost"]


def test_a_team_in_python_logs_what_is_ignored_but_no_advice(caplog):
    def pay(cents: int): ...

    Team("t", agents=[Agent("a", python=pay, tools=[pay], max_steps=3)])

    ((name, level, message),) = caplog.record_tuples
    assert (name, level) == ("callboard.team", logging.WARNING)
    assert 'Agent("a"): `max_steps` counts' in message


def test_a_second_tool_mark_says_what_it_drops(caplog):
    @tool(effect="read")
    @tool(effect="once", approval="human")
    def pay(cents: int): ...

    assert "drops its approval." in caplog.text


@pytest.mark.parametrize("hosted", ["", "gpt-4o-mini"])
@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*/team.yaml")), ids=lambda p: p.parent.name)
def test_the_examples_ignore_nothing(file, hosted, monkeypatch):
    monkeypatch.setenv("MODEL", hosted)
    definition = load(file)

    assert [*ignored_settings(definition), *unused_entries(definition)] == []
