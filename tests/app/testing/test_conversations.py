import pytest

from callboard import Agent, CallboardError
from callboard.testing import Difference, Stage, approve, call, handoff, outage, replay
from support.cli import Cli
from support.model_server import ModelServer, calls

TEAM = """
team: desk
models:
  default: {name: scripted, base_url: "URL"}
tools:
  refund: {python: desk.py:refund, approval: {by: human, timeout: 30d}}
agents:
  triage:
    instructions: triage
    history: {turns: 2, tools: true, summary: true}
    handoffs: [billing]
  billing: {instructions: billing, description: Refunds., tools: [refund]}
flows:
  main: triage
"""
REFUND = call("refund", order="17")


@pytest.fixture
def cli(tmp_path):
    cli = Cli(tmp_path)
    cli.write("desk.py", "def refund(order: str) -> str:\n    return 'paid'\n")
    cli.write("team.yaml", TEAM.replace("URL", "http://127.0.0.1:9/v1"))
    return cli


@pytest.fixture
def desk(cli):
    return Stage(cli.folder / "team.yaml")


def said(messages):
    return [message["content"] for message in messages]


def last(messages):
    return messages[-1]["content"]


@pytest.mark.parametrize("billing", ["billing", Agent("billing", python=str)])
def test_a_scripted_handoff_gives_away_this_turn_and_the_next(desk, billing):
    desk.model("triage", handoff(billing, "Order 17.")).model("billing", "One.", "Two.")

    assert [desk.run(text, session="s").output for text in "ab"] == ["One.", "Two."]
    assert "Order 17." in str(desk.prompts("billing")[0])


def test_summaries_use_none_of_an_agents_lines(desk):
    desk.model("triage", *"ABCDEF")

    assert [desk.run(text, session="s").output for text in "abcdef"] == list("ABCDEF")
    assert len(desk.prompts("triage")) == 6
    assert desk.summary_prompts()
    assert "A summary of the earlier turns." in said(desk.prompts("triage")[-1])[1]


@pytest.mark.full
def test_summaries_can_be_scripted_and_can_fail(desk):
    desk.model("triage", last).summary(lambda messages: outage())
    results = [desk.run(text, session="s") for text in "abc"]
    assert [note.code for note in results[-1].degraded] == ["not_compacted"]

    desk.summary(lambda messages: "Ann has a kettle.").run("d", session="s", after="10m")
    desk.run("e", session="s")
    assert "Ann has a kettle." in said(desk.prompts("triage")[-1])[1]

    desk.summary()
    with pytest.raises(AssertionError, match="The summary has no scripted reply left"):
        [desk.run(text, session="s") for text in "fgh"]


def test_history_can_be_given(desk):
    desk.model("triage", "Yes.").run("Sure?", history=[("Is it 17?", "It is.")])

    assert said(desk.prompts("triage")[0]) == ["triage", "Is it 17?", "It is.", "Sure?"]


@pytest.mark.parametrize(
    ("if_busy", "first_ends", "seconds"),
    [("queue", "completed", 60), ("interrupt", "cancelled", 35)],
)
def test_a_turn_can_arrive_while_another_runs(desk, if_busy, first_ends, seconds):
    first = desk.model("triage", last, takes=30).submit("a", session="s")

    assert desk.run("b", session="s", if_busy=if_busy, after=5).output == "b"
    assert desk.status(first).status == first_ends
    assert desk.seconds == pytest.approx(seconds, abs=1)


def test_a_busy_session_can_reject(desk):
    first = desk.model("triage", last, takes=30).submit("a", session="s")

    with pytest.raises(CallboardError) as refused:
        desk.run("b", session="s", if_busy="reject")
    assert refused.value.code == "session_busy"
    assert desk.result(first).output == "a"


def test_a_run_does_not_cut_off_a_task_beside_it(desk):
    desk.model("triage", handoff("billing"), "Hello.").model("billing", "Slow.", takes=30)
    slow = desk.submit("a")

    assert desk.run("b", after=1).output == "Hello."
    assert (desk.status(slow).output, len(desk.prompts("billing"))) == ("Slow.", 1)


def test_an_overtaken_approval_is_decided_an_hour_later(desk):
    desk.model("triage", handoff("billing")).model("billing", REFUND, "Leeds.", "Refunded.")
    refund = desk.submit("Refund 17.", session="s")

    assert desk.run("Where is 18?", session="s", if_busy="overtake").output == "Leeds."
    assert desk.status(refund).status == "waiting"
    assert [event.type for event in desk.events(refund)][-1] == "question.asked"
    assert desk.person(approve()).result(refund, after="1h").output == "Refunded."


@pytest.mark.full
def test_an_approval_that_nobody_decides_times_out_however_long_that_takes(desk):
    desk.model("triage", handoff("billing")).model("billing", REFUND, "Sorry.")
    result = desk.run("Refund 17.")

    [closed] = [event for event in desk.events(result.id) if event.type == "question.closed"]
    assert (result.output, closed.data["decision"]) == ("Sorry.", "timeout")
    assert desk.calls("refund") == []
    assert desk.seconds == pytest.approx(30 * 86400, abs=60)


def test_a_wrong_id_is_named(desk):
    id = desk.submit("a")

    assert desk.events(id) == []
    for look in (desk.events, desk.status, desk.result):
        with pytest.raises(CallboardError, match="There is no task 'nope'"):
            look("nope")


def desk_model(request):
    messages = request["messages"]
    if messages[0]["content"] == "triage":
        return calls(("transfer_to_billing", {"note": "A refund."}))
    if messages[0]["content"] != "billing":
        return "Ann has a kettle."
    return calls(("refund", {"order": "17"})) if last(messages) == "refund" else "Noted."


@pytest.fixture
def recorded(cli):
    """Runs turns of one session on a real store, and returns the file of each one's record."""

    def run(*turns, timeout="30d"):
        cli.write("team.yaml", TEAM.replace("URL", server.url).replace("30d", timeout))
        for id in turns:
            cli("run", id, "--id", id, "--session", "s", "--if-busy", "overtake")

    with ModelServer(desk_model) as server:
        yield run


def replayed(cli, id):
    record = cli.write(f"{id}.json", cli("export", id, "--format", "record").out)
    return replay(record, cli.folder / "team.yaml")


@pytest.mark.full
def test_each_turn_replays_with_its_history_summary_and_holder(cli, recorded):
    recorded(*"abcde")

    assert "Ann has a kettle." in cli("show", "e", "--prompts").out
    assert [replayed(cli, id).output for id in "abcde"] == ["Noted."] * 5

    team = cli.folder / "team.yaml"
    team.write_text(team.read_text().replace(", summary: true", ""))
    with pytest.raises(Difference, match="Its prompt has changed"):
        replayed(cli, "e")


@pytest.mark.full
def test_a_turn_replays_while_it_waits_and_after_it_was_overtaken(cli, recorded):
    recorded("a", "refund", "b")
    assert replayed(cli, "refund").status == "waiting"

    cli("approve", "refund")
    assert cli("resume", "refund").code == 0
    assert [action.outcome for action in replayed(cli, "refund").actions] == ["done"]
    assert replayed(cli, "b").output == "Noted."


@pytest.mark.full
def test_a_turn_whose_approval_timed_out_replays(cli, recorded):
    recorded("refund", timeout="0.05s")
    while cli("resume", "refund").code == 3:
        pass

    assert [action.outcome for action in replayed(cli, "refund").actions] == ["rejected"]
