import pytest

from support.cli import Cli
from support.remote import URL, FakeRemote

TEAM = f"""
team: desk
backoff: {{first: 0.01}}
agents:
  legal: {{a2a: "{URL}"}}
  tax: {{a2a: "{URL}"}}
flows: {{main: legal}}
"""
CASES = """
cases:
  - {input: plain}
  - {input: given, tools: {legal: {allowed: true}}}
  - input: down
    faults: {tools: [legal]}
    expect: {result.error.code: remote_unavailable, result.status: failed}
"""


@pytest.fixture
def cli(tmp_path):
    (cli := Cli(tmp_path)).write("team.yaml", TEAM)
    return cli


@pytest.mark.full
@pytest.mark.parametrize(
    ("options", "output", "stubbed", "sent"),
    [((), "Done.", ["legal"], []), (("--allow-actions",), "PLAIN", [], ["plain"])],
)
def test_a_remote_agent_is_an_action(cli, monkeypatch, options, output, stubbed, sent):
    remote = FakeRemote(monkeypatch)
    cli.write("e.yaml", CASES)

    [run] = cli("eval", "e.yaml", "--json", *options).json["runs"]

    [plain], [given], [down] = run["cases"].values()
    assert (plain["output"], plain["stubbed"]) == (output, stubbed)
    assert (given["output"], given["stubbed"]) == ({"allowed": True}, [])
    assert down["passed"] and [task.text for task in remote.tasks] == sent
    assert bool(remote.requests) == bool(sent)


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("faults: {models: [legal]}", "Name it under `tools`"),
        ("tools: {legal.send: a}", "No agent has a tool 'legal.send'"),
        ("tools: {tax: a}", "'tax' is not used by main"),
    ],
)
def test_a_key_that_would_do_nothing_is_named(cli, keys, said):
    cli.write("e.yaml", f"cases: [{{input: a, {keys}}}]")

    assert said in " ".join(cli("eval", "e.yaml").err.split())
