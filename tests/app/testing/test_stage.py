import os
import subprocess
import sys
from pathlib import Path

import pytest

from callboard import Agent, CallboardError, File, Model, Team, Tool, steps, tool
from callboard.testing import Stage, approve, call, outage, reject, retry
from support.files import PNG

MODEL = Model("some-model")
DESK = [sys.executable, str(Path(__file__).parents[2] / "support/mcp_server.py")]


@tool(effect="once", approval="human")
def refund(order: str) -> str:
    """Pay money back."""
    raise AssertionError("A scripted tool is not run.")


@tool(effect="read")
def look(order: str) -> str:
    return f"order {order}"


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spare = Agent("spare", python=lambda text: "From the rules.")
    clerk = Agent("clerk", model=MODEL, tools=[refund, look], fallback=[spare], timeout="1h")
    yield Stage(Team("shop", agents=[clerk], flows={"main": clerk}))
    assert list(tmp_path.iterdir()) == []


def test_a_script_plays_models_tools_and_people(shop):
    shop.model("clerk", [call("look", order="17"), call("refund", order="17")], "Refunded.")
    shop.tool("refund", "paid").person(approve({"order": "18"}))
    result = shop.run("Broken.")

    assert (result.output, shop.calls("refund")) == ("Refunded.", [{"order": "18"}])
    assert shop.prompts("clerk")[1][-2]["content"] == "order 17"


def test_a_task_that_waits_can_be_carried_on(shop):
    shop.model("clerk", call("refund", order="17"), lambda messages: messages[-1]["content"])
    assert shop.run("Broken.", id="t").status == "waiting"

    assert "No receipt." in shop.person(reject("No receipt.")).run("Broken.", id="t").output


def test_a_kill_during_a_once_tool_asks_a_person(shop):
    kinds = []
    shop.model("clerk", call("refund", order="17"), "Done.").tool("refund", lambda order: "paid")
    shop.kill(during="refund").kill(during="clerk", times=2)
    shop.person(approve(), lambda question: kinds.append(question.kind) or retry())

    assert shop.run("Broken.").output == "Done."
    assert (kinds, len(shop.calls("refund")), len(shop.prompts("clerk"))) == (
        ["unknown_outcome"],
        2,
        4,
    )


@pytest.mark.full
def test_outages_failures_and_hours_take_no_real_time(shop):
    shop.model("clerk", outage(retry_after=600), call("look", order="1"), "Late.", takes="20m")
    result = shop.tool("look", ValueError("No such order.")).run("Broken.")

    assert (result.output, [note.code for note in result.degraded]) == (
        "From the rules.",
        ["tool_error", "timeout"],
    )
    assert 3600 <= shop.seconds < 3610


def test_a_first_step_that_is_a_gate_can_time_out():
    gate = steps.gate(timeout="1m")
    stage = Stage(Team("shop", agents=[Agent("clerk", model=MODEL)], flows={"main": [gate]}))

    assert stage.run("Broken.").status == "failed"
    assert 60 <= stage.seconds < 61


async def test_a_silent_agent_falls_back_even_inside_an_event_loop(shop):
    assert shop.silence("clerk").run("Broken.").degraded[0].code == "unavailable"


def test_a_script_that_runs_out_or_names_nothing_fails_the_test(shop):
    with pytest.raises(CallboardError, match="Did you mean 'clerk'"):
        shop.model("clark", "Hi.")
    with pytest.raises(AssertionError, match="no scripted reply left for: Broken"):
        shop.run("Broken.")


def test_a_tool_whose_script_runs_out_fails_the_test(shop):
    with pytest.raises(AssertionError, match="look has no scripted result"):
        shop.model("clerk", call("look", order="1"), "Done.").tool("look").run("Broken.")


def with_server(folder, monkeypatch, **settings):
    monkeypatch.chdir(folder)
    return Stage(Team("t", agents=[Agent("a", model=MODEL, tools=[Tool("desk", **settings)])]))


def test_a_scripted_mcp_server_is_not_started_and_keeps_its_approval(tmp_path, monkeypatch):
    stage = with_server(tmp_path, monkeypatch, mcp=["absent"], allow=["pay"], approval="human")
    with pytest.raises(CallboardError, match="Did you mean 'pay'"):
        stage.tool("pai", "paid", server="desk")
    stage.model("a", call("pay", order="17"), "Done.").tool("pay", "paid", server="desk")

    assert (stage.run("Go.", id="t").status, stage.calls("pay")) == ("waiting", [])
    assert stage.person(approve()).run("Go.", id="t").output == "Done."
    assert stage.calls("pay") == [{"order": "17"}]
    assert "came from outside" in stage.prompts("a")[1][-1]["content"]


@pytest.mark.full
def test_a_real_mcp_server_runs_the_tools_that_have_no_script(tmp_path, monkeypatch):
    stage = with_server(tmp_path, monkeypatch, mcp=DESK, effect="read")
    stage.model("a", [call("echo", text="really"), call("files_count")], "Done.")
    stage.tool("files_count", lambda: "scripted").kill(during="echo")

    assert stage.run("Go.").output == "Done."
    echoed, counted = (message["content"] for message in stage.prompts("a")[1][-2:])
    assert ("really" in echoed, "scripted" in counted, len(stage.calls("echo"))) == (True, True, 2)
    for pid in (tmp_path / "pids").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_an_mcp_server_that_cannot_start_fails_the_test(tmp_path, monkeypatch):
    with pytest.raises(CallboardError, match="'desk' did not start"):
        with_server(tmp_path, monkeypatch, mcp=["./absent"]).run("Go.")


def test_an_optional_mcp_server_that_cannot_start_degrades_the_result(tmp_path, monkeypatch):
    stage = with_server(tmp_path, monkeypatch, mcp=["./absent"], optional=True)
    result = stage.model("a", "Done.").run("Go.")
    assert (result.output, [note.code for note in result.degraded]) == (
        "Done.",
        ["mcp_unavailable"],
    )


@pytest.mark.full
def test_the_fixture_finds_the_team_beside_a_users_tests(tmp_path):
    (tmp_path / "team.yaml").write_text("team: t\nmodels: {default: {name: m}}\nagents: {a: {}}\n")
    test = "def test_it(stage):\n    assert stage.model('a', 'Hi.').run('x').output == 'Hi.'\n"
    (tmp_path / "test_team.py").write_text(test)

    ran = subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True)
    assert b"1 passed" in ran.stdout


def test_a_script_that_can_never_play_is_warned_of(caplog):
    def lead(input):
        return input

    stage = Stage(Team("t", agents=[Agent("lead", python=lead, tools=["ask_human"])]))
    stage.tool("ask_human", "Yes.").kill(during="lead")

    scripted, killed = caplog.messages
    assert "handles ask_human itself" in scripted
    assert "lead has no model call" in killed


def test_a_script_gives_sees_and_returns_files():
    @tool(effect="read")
    def crop(image: File) -> File:
        raise AssertionError("A scripted tool is not run.")

    photo, part = File(PNG + bytes(10**6), name="photo.png"), File(PNG, name="part.png")
    clerk = Agent("clerk", model=MODEL, tools=[crop], output={"type": "object"})
    stage = Stage(Team("shop", agents=[clerk], budget={"tokens": 50_000}))
    stage.model("clerk", call("crop", image=photo), lambda said: {"best": said[-1]["files"][0]})
    stage.tool("crop", lambda image: File(image.data[: len(PNG)], name="part.png"))

    result = stage.run({"photo": photo})

    assert stage.file(result.output["best"]) == part
    assert stage.calls("crop") == [{"image": photo}]
    assert [m["files"] for m in stage.prompts("clerk")[1] if "files" in m] == [[photo], [part]]
    with pytest.raises(CallboardError, match="has a file 'part'"):
        stage.file("part")


@pytest.mark.full
def test_a_stage_keeps_quotas_between_tasks_and_waits_out_an_outage():
    limits = {"quotas": {"tenant": {"tokens": 900, "per": "day"}}, "breaker": {"max_wait": "1h"}}
    stage = Stage(Team("shop", agents=[Agent("clerk", model=MODEL, retries=0)], **limits))
    stage.model("clerk", *[outage()] * 6, lambda _: "word " * 80)

    ended = [stage.run("Hello", tenant="acme") for _ in range(8)]

    assert (ended[0].status, ended[-1].error.code) == ("completed", "quota_exhausted")
    assert stage.seconds > 60 and stage.run("Hello", tenant="globex").status == "completed"
