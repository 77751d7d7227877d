"""The manual's code blocks: YAML loads, Python runs, and command lines parse.

New YAML and command lines are picked up by themselves. A new Python block needs a test with
`@example`. Whatever is not run here must be in NOT_RUN_HERE or NOT_CODE, with the reason.
"""

import json
import re
import shlex
from contextlib import suppress
from types import SimpleNamespace

import pytest
from cyclopts import CycloptsError, MissingArgumentError
from ruamel.yaml import YAML

from callboard import Agent, Model, Team, _teamfile, steps, tool
from callboard._cli import entry
from callboard._evals.cases import read_suite
from callboard._evals.targets import check_cases, flow_target
from callboard.testing import Stage, approve, call, reject
from support.cli import Cli
from support.manual import PAGES, PYTHON_GUIDE, ROOT, blocks, prose, run
from support.model_server import ModelServer, calls
from support.servers import free_port

BLOCKS = blocks()
NOT_RUN_HERE = {
    **{str(b): "test_python_guide.py runs the whole page" for b in blocks(*PYTHON_GUIDE)},
    **{
        str(b): "tests/frameworks/ runs it, under --full"
        for b in blocks(ROOT / "docs/guides/frameworks.md")
        if b.file
    },
    "README.md#a-team-that-survives-kill--9": "test_transcripts.py saves it, and kills it",
    "first-team.md#a-second-agent-and-an-approval": "test_transcripts.py saves it, and kills it",
    "first-team.md#a-test": "test_transcripts.py runs pytest on it, under --full",
    "wire.md#a-whole-client": "test_wire.py runs it against NATS",
}
NOT_CODE = {
    "": "A diagram, or bytes on a wire",
    "js": "A front end's code. The tests of AG-UI drive the same client in Node",
    "promql": "It needs a Prometheus server",
    "sql": "Advice for the reader's own PostgreSQL",
}
SHELLS = ("sh", "console")
"""Only their `callboard` commands are parsed. test_transcripts.py types some pages' `console`."""

VERDICT = {"verdict": "yes"}
OUTPUTS = {
    "classifier": {"intent": "refund", "order_id": "17", "confidence": 0.5},
    "critic": {"score": 9},
    **dict.fromkeys(["optimist", "sceptic", "judge", "legal", "finance", "security"], VERDICT),
    **{name: f"The {name}'s text." for name in ["clerk", "writer", "checker", "grader", "triage"]},
}
FUNCTIONS = """
def run_clerk(ticket: str): ...
def refund(order: str, cents: int): "Pays."
def publish(text: str, audience: int): "Publishes."
def search(query: str): "Searches."
def unbook(arguments, result): "Cancels a booking."
pay = book = refund
find_order = search
"""


def of_language(*languages):
    return [block for block in BLOCKS if block.language in languages]


def schema(name):
    output = OUTPUTS[name]
    fields = {field: {} for field in output}
    return None if isinstance(output, str) else {"type": "object", "properties": fields}


def base_team():
    """Whatever a fragment may take for granted."""
    agents = {name: {"output": schema(name)} if schema(name) else {} for name in OUTPUTS}
    agents["clerk"] = {"tools": ["refund", "search"]}
    return {
        "team": "manual",
        "models": {"default": {"name": "gpt-4o-mini"}},
        "tools": {
            "refund": {"python": "tools.py:refund", "approval": "human"},
            "search": {"python": "tools.py:search", "effect": "read"},
            "read_file": {"roots": ["notes"]},
        },
        "agents": {name: {"instructions": name, **keys} for name, keys in agents.items()},
        "flows": {"main": ["classifier", "clerk", "writer"]},
    }


def completed(fragment):
    """A whole team, from some of a team's keys or some steps of a flow."""
    if isinstance(fragment, list):
        fragment = {"flows": {"main": ["classifier", *fragment]}}
    team = base_team()
    for key, value in fragment.items():
        team[key] = team.get(key, {}) | value if isinstance(value, dict) else value
    return team


def parsed(block):
    return YAML(typ="safe", pure=True).load(block.text)


def is_team(block):
    return "cases" not in parsed(block)


def has_steps(block):
    return isinstance(parsed(block), list) or (
        "flows" in parsed(block) and "team" not in parsed(block)
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("MODEL", "CRM_TOKEN", "OPENAI_API_KEY"):
        monkeypatch.setenv(name, "unused")
    monkeypatch.setenv("WAREHOUSE_URL", "warehouse.db")
    (tmp_path / "notes").mkdir()
    for name in ("tools.py", "refunds.py"):
        (tmp_path / name).write_text(FUNCTIONS)
    (tmp_path / "team.yaml").write_text(json.dumps(base_team()))
    return tmp_path


def load(folder, block):
    whole = "team" in parsed(block)
    (folder / "team.yaml").write_text(block.text if whole else json.dumps(completed(parsed(block))))
    definition = _teamfile.load(folder / "team.yaml")
    return definition, _teamfile.check(definition)


def staged(team):
    stage = Stage(team)
    for name in team._deployment.definition.spec.agents:
        stage.model(name, lambda _, name=name: OUTPUTS[name])
    return stage


def test_no_block_is_left_out_unseen():
    assert {block.language for block in BLOCKS} <= {"yaml", "python", "json", *SHELLS, *NOT_CODE}


@pytest.mark.parametrize("block", of_language("json"), ids=str)
def test_json_is_json(block):
    assert json.loads(block.text)


@pytest.mark.parametrize("block", [*filter(is_team, of_language("yaml"))], ids=str)
def test_a_team_or_a_part_of_one_loads(block, folder):
    _, warnings = load(folder, block)

    assert warnings == [] or "team" not in parsed(block)


@pytest.mark.parametrize("block", [b for b in of_language("yaml") if not is_team(b)], ids=str)
def test_an_eval_file_loads_and_fits_a_team(block, folder):
    (folder / "evals.yaml").write_text(block.text)
    definition = _teamfile.load(folder / "team.yaml")

    cases = read_suite(folder / "evals.yaml", {}).cases

    assert cases
    check_cases(cases, [flow_target(definition, "main")], definition)


@pytest.mark.parametrize("block", [*filter(has_steps, of_language("yaml"))], ids=str)
def test_a_flow_runs_to_its_end(block, folder):
    load(folder, block)

    result = staged(Team.load()).person(approve()).run("Order 17 arrived broken.")

    assert (result.status, result.degraded) == ("completed", [])


# Python


@pytest.fixture
def model(folder, monkeypatch):
    def answer(request):
        if request.get("tools") and request["messages"][-1]["role"] == "user":
            return calls(("refund", {"order": "17", "cents": 1999}))
        return "Done."

    with ModelServer(answer) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        yield server


PYTHON = {str(block): block.text for block in of_language("python")}
WITH_A_TEST = set()


def example(*places):
    WITH_A_TEST.update(places)
    return pytest.mark.parametrize("source", [PYTHON[place] for place in places], ids=places)


def agent(name, **keys):
    return Agent(name, model=Model("gpt-4o-mini"), instructions=name, **keys)


def cast():
    return {name: agent(name, output=schema(name)) for name in OUTPUTS}


@example("README.md#callboard")
def test_the_readmes_agent_answers_and_a_second_run_costs_nothing(
    source, folder, monkeypatch, capsys
):
    def answer(request):
        last = request["messages"][-1]
        return last["content"] if last["role"] == "tool" else calls(("find_order", {"number": 17}))

    with ModelServer(answer) as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url)
        run(source)
        run(source)

    assert capsys.readouterr().out == "Order 17 has shipped, and arrives on Friday.\n" * 2
    assert (len(source.splitlines()), len(model.requests)) == (10, 2)


@example("files.md#images-and-documents")
def test_a_file_goes_in_and_another_comes_out(source, model):
    heading = run(source).heading

    assert (heading.name, heading.data) == ("heading.txt", b"Invoice 17")


@example("python-api.md#the-client")
def test_the_client_approves_what_is_waiting(source, model):
    @tool(approval="human")
    def refund(order: str, cents: int):
        """Pays."""

    team = agent("clerk", tools=[refund]).team

    result = run(source, team=team).result

    assert (result.output, result.actions[0].outcome) == ("Done.", "done")


@example("flows.md#flows")
def test_the_flow_in_python_routes_and_asks(source, folder):
    stage = staged(run(source, **cast()).team)

    assert stage.run("Order 17 arrived broken.").status == "waiting"
    assert json.loads(stage.prompts("clerk")[0][-1]["content"])["order"] == "17"


def staged_step(source):
    agents = cast()
    step = run(source, steps=steps, **agents).last
    return staged(Team("manual", flows={"main": [agents["classifier"], step]}))


@example("steps.md#loop")
def test_the_loop_stops_at_a_good_score(source, folder):
    stage = staged_step(source).model("critic", {"score": 5}, {"score": 8})

    assert stage.run("Order 17 arrived broken.").output == {"score": 8}


@example("steps.md#joins")
def test_the_join_gives_its_vote_to_the_merger(source, folder):
    stage = staged_step(source).model("legal", {"verdict": "no"})

    assert stage.run("Order 17 arrived broken.").output == OUTPUTS["writer"]
    assert json.loads(stage.prompts("writer")[0][-1]["content"])["decision"] == VERDICT


@example("steps.md#gates")
def test_the_gate_passes_a_rejection_to_its_else(source, folder):
    stage = staged_step(source).person(reject("Too curt."))

    assert stage.run("Order 17 arrived broken.").output == "Not sent: Too curt."


@example("conversations.md#conversations")
def test_a_session_shows_the_earlier_exchange(source, model):
    run(source, team=Team("manual", agents=[agent("assistant", history=10)]))

    assert "My order is 17." in json.dumps(model.requests[1])


@example("guards.md#guards")
def test_the_output_guard_sends_a_promise_back(source, folder):
    stage = Stage(agent("clerk", guard={"output": run(source).no_promises}).team)
    stage.model("clerk", "We guarantee it.", "We will try.")

    assert stage.run("Will it come today?").output == "We will try."


@example("guards.md#on-the-teams-input")
def test_the_input_guard_masks_cards_at_any_depth(source, folder):
    guard = {"input": run(source).mask_cards}
    stage = Stage(Team("manual", agents=[Agent("echo", python=lambda value: value)], guard=guard))

    said = {"order": 17, "notes": ["4929 1234 5678 1234, or 4929123456781234."]}
    assert stage.run(said).output == {"order": 17, "notes": ["[card], or [card]."]}


@example("agents.md#function-agents")
def test_the_function_agent_leads_its_delegate_and_its_tool(source, folder):
    def publish(text: str) -> str:
        """Publishes."""
        return f"Published: {text}"

    lead = Agent("lead", python=run(source).lead, delegates=[agent("researcher")], tools=[publish])
    stage = Stage(Team("manual", flows={"main": [lead]}))
    stage.model("researcher", lambda messages: messages[-1]["content"].upper())

    assert stage.run(["bees", "ants"]).output == "Published: BEES\nANTS"


@example("tools.md#python-tools")
def test_the_tool_pays_with_its_key_and_refuses_too_much(source, folder):
    paid = []
    payments = SimpleNamespace(refund=lambda order, cents, key: paid.append((cents, bool(key))))
    team = Team("manual", agents=[agent("clerk", tools=[run(source).refund])])
    stage = Stage(team, deps=SimpleNamespace(payments=payments))
    stage.model("clerk", *(call("refund", order="17", cents=n) for n in (20_000, 1999)), "Done.")

    result = stage.run("Order 17 arrived broken.")

    assert paid == [(1999, True)]
    assert "finance team" in result.degraded[0].message


@example("testing.md#conversations")
def test_the_test_of_a_conversation_passes(source, folder):
    (folder / "team.yaml").write_text(
        json.dumps(completed({"flows": {"main": ["clerk", "writer"]}}))
    )

    run(source).test_a_refund_that_waits_holds_nobody_up(Stage())


@pytest.mark.full
@example("http.md#openai-clients")
def test_the_openai_client_is_answered_by_a_flow(source, folder, model, capsys):
    (folder / "team.yaml").write_text(json.dumps(completed({"flows": {"main": ["writer"]}})))
    cli, port = Cli(folder), free_port()
    token = cli("keys", "token", "operator").out.strip()

    with cli.spawn("serve", "--port", port) as serve:
        assert any("Serving on" in line for line in serve.stderr)
        run(source.replace("127.0.0.1:8000", f"127.0.0.1:{port}"), token=token)

    assert capsys.readouterr().out == "Done. []\n"


def test_every_python_block_is_run():
    assert sorted(map(str, of_language("python"))) == sorted([*WITH_A_TEST, *NOT_RUN_HERE])


# Command lines

EXAMPLES = sorted(ROOT.glob("examples/*/README.md"))


def parse(line):
    """Parses each `callboard` command in a line of shell. Returns how many there are."""
    commands = re.findall(r"(?:^|[ (])callboard (.*?)(?= +(?:[&|#]|\d?>)|\)|$)", line)
    for command in commands:
        tokens = shlex.split(command)
        entry._app(tokens).parse_args(tokens, print_error=False, exit_on_error=False)
    return len(commands)


@pytest.mark.full
def test_every_command_line_parses():
    shells = [block for block in blocks(*PAGES, *EXAMPLES) if block.language in SHELLS]

    assert sum(parse(line) for block in shells for line, _ in block.commands) > 50


@pytest.mark.full
def test_every_command_and_flag_in_a_sentence_exists():
    pages = map(prose, [*PAGES, *EXAMPLES])
    lines = {line for page in pages for line in re.findall(r"`(callboard [^`\n]+)`", page)}

    assert lines
    for line in lines:
        with suppress(MissingArgumentError):
            parse(line)


@pytest.mark.parametrize("line", ["X=1 callboard shwo t", "T=$(callboard run --flwo x) &"])
def test_a_wrong_command_line_is_noticed(line):
    with pytest.raises(CycloptsError):
        parse(line)
