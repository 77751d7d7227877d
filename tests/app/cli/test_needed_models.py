"""A command that runs one flow loads, and needs, only that flow's models."""

import json

from support.cli import Cli

TEAM = """
    team: shop
    models: {default: {name: m, base_url: "http://127.0.0.1:1/v1", api_key_env: NO_SUCH_KEY}}
    agents: {judge: {instructions: Judge.}}
    flows:
      main: judge
      vote: [{gate: blocking, when: "input == 'ask'"}, {value: counted}]
"""


def test_a_flow_with_no_model_runs_and_resumes_without_a_key(tmp_path):
    (cli := Cli(tmp_path)).write("team.yaml", TEAM)
    cli.write("rows.jsonl", '"a"\n')

    assert cli("run", "x", "--flow", "vote").out == "counted\n"
    row = json.loads(cli("run", "--each", "rows.jsonl", "--flow", "vote").out)
    assert row["output"] == "counted"
    assert cli("run", "ask", "--flow", "vote", "--id", "t").code == 3
    cli("approve", "t")
    assert cli("resume", "t").out == "counted\n"
    assert cli("run", "x", "--json").json["error"]["code"] == "missing_key"
