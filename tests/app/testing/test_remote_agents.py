"""Remote agents on a stage and in a replay, where no server is called."""

import asyncio
import sys

import pytest

from callboard import Agent, CallboardError, File
from callboard._operations.exports import Export
from callboard.testing import Difference, Stage, approve, call, outage, reject, replay, retry
from support.remote import URL, answering, error
from support.remote import FakeRemote as Server
from support.world import World, until, virtual

TEAM = f"""
team: test
agents:
  legal: {{a2a: "{URL}", fallback: own}}
  own: {{python: "own.py:answer"}}
flows:
  main: {{agent: legal, input: "{{{{ input }}}}"}}
  race: {{parallel: [legal, own], join: {{first: true}}}}
"""
OWN = "import asyncio\nasync def answer(_):\n    await asyncio.sleep(60)\n    return 'ours'\n"
COURT = call("ask_human", question="Which court?")


@pytest.fixture
def team(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    (path := tmp_path / "team.yaml").write_text(TEAM)
    return path


@pytest.fixture
def stage(team, monkeypatch):
    monkeypatch.setitem(sys.modules, "callboard.actors.tools.a2a.client", None)  # No extra.
    return Stage(team)


@pytest.mark.full
def test_each_line_answers_one_task(stage):
    stage.remote("legal", {"allowed": True}, ValueError("Out of ink."), str.upper, takes="2m")

    assert stage.run("a").output == {"allowed": True}
    assert 120 <= stage.seconds <= 120 * 9 / 8
    failed = stage.run("b").error
    assert failed.code == "remote_failed" and "Out of ink." in failed.message
    assert [stage.run(text).output for text in "cd"] == ["C", "D"]
    assert stage.calls("legal") == [{"input": text} for text in "abcd"]


def test_checks_give_no_events(stage):
    stage.remote("legal", "yes", takes=20).run("a", id="t")

    started = [each.data["tool"] for each in stage.events("t") if each.type == "tool.started"]
    assert started == ["legal.card", "legal.send"] and len(stage.calls("legal.check")) > 5


def test_files_go_both_ways():
    legal = Agent("legal", a2a=URL)
    stage = Stage(legal).remote(legal, lambda file: File(file.data * 2, name="b.txt"))

    assert stage.file(stage.run(File(b"a", name="a.txt")).output).data == b"aa"


def test_a_question_waits_for_a_person_and_the_next_line_gets_the_answer(stage):
    stage.remote("legal", COURT, COURT, lambda court: f"Go to {court}.")

    assert [each.question for each in stage.run("a", id="t").waiting_for] == ["Which court?"]
    assert stage.person(approve("Any"), approve("Lyon")).result("t").output == "Go to Lyon."
    assert [each["answer"] for each in stage.calls("legal.reply")] == ["Any", "Lyon"]


@pytest.mark.full
def test_a_rejected_question_or_a_lost_race_cancels_the_remote_task(stage):
    assert stage.remote("legal", COURT).person(reject()).run("a").error.code == "rejected"
    assert stage.remote("legal", "late", takes="1h").run("b", flow="race").status == "completed"
    assert stage.calls("legal.cancel") == [{"task": "legal-1"}, {"task": "legal-2"}]


@pytest.mark.parametrize(("word", "output", "sends"), [(approve("legal-1"), 1, 1), (retry(), 2, 2)])
def test_after_a_kill_a_person_says_whether_it_is_sent_again(stage, word, output, sends):
    stage.remote("legal", 1, 2).kill(during="legal")

    assert stage.run("a", id="t").waiting_for[0].kind == "unknown_outcome"
    assert stage.person(word).result("t").output == output
    assert len(stage.calls("legal")) == sends


def test_an_outage_is_tried_again_and_as_the_last_line_it_lasts(stage):
    stage.remote("legal", outage(), "theirs", outage())

    assert [stage.run(text).output for text in "ab"] == ["theirs", "ours"]


def test_mistakes_in_a_script_are_named(stage):
    with pytest.raises(AssertionError, match=r"Use stage.remote\('legal'"):
        stage.run("a")
    with pytest.raises(CallboardError, match="'own' cannot be used here"):
        stage.remote("own", "a")
    with pytest.raises(AssertionError, match="cannot call our tools"):
        stage.remote("legal", call("refund")).run("b")


async def slow(task):
    await asyncio.sleep(900)
    return [{"text": "Allowed."}]


async def asks_twice(task):
    """Someone at the other end answers the first question."""
    task.set("INPUT_REQUIRED", {"text": "May we?"})
    await asyncio.sleep(40)
    task.set("WORKING")
    await asyncio.sleep(40)
    return [await task.ask({"text": "Which court?"})]


async def many_checks_and_an_outage(world, server):
    server.work, task = slow, await world.submit(id="t")
    await asyncio.sleep(60)
    server.is_down = True
    await asyncio.sleep(120)
    server.is_down = False
    assert (await world.result(task)).output == "Allowed."
    assert server.count("GetTask") > 24


async def still_asking(world, server):
    server.work, task = asks_twice, await world.submit(id="t")
    assert (await world.result(task)).waiting_for[0].question == "May we?"
    await asyncio.sleep(120)
    return await world.result(task)


async def withdrawn_and_answered(world, server):
    assert (await world.approve(await still_asking(world, server), "Lyon")).output == "Lyon"


async def rejected(world, server):
    assert (await world.reject(await still_asking(world, server))).error.code == "rejected"


async def answer_refused_once(world, server):
    waiting = await still_asking(world, server)
    server.before["SendMessage"] = answering(**error(-32602, "No such court"))
    again = await world.approve(waiting, "Mars")
    server.before.clear()
    assert (await world.approve(again, "Lyon")).output == "Lyon"


async def refused(world, server):
    server.before["SendMessage"] = answering(403)
    assert (await world.run(id="t")).error.code == "remote_refused"


async def never_reached(world, server):
    server.is_down = True
    assert (await world.run(id="t")).output == "ours"


async def send_in_doubt(world, server):
    server.after["SendMessage"] = answering(502)
    assert (await world.approve(await world.run(id="t"), "r0")).output == "GO"


async def forgotten(world, server):
    server.work, task = slow, await world.submit(id="t")
    await until(lambda: server.count("GetTask") > 10)
    server.tasks.pop().running.cancel()
    assert (await world.result(task)).error.code == "remote_failed"


@pytest.fixture
def record(team, tmp_path):
    @virtual
    async def record(story):
        with pytest.MonkeyPatch.context() as patch:
            agents = {"legal": {"a2a": URL, "fallback": "own"}, "own": {"python": "own.py:answer"}}
            server, flows = Server(patch), {"main": {"agent": "legal", "input": "{{ input }}"}}
            async with World({"agents": agents, "flows": flows}, base=tmp_path) as world:
                await story(world, server)
                export = await Export.of(world.service, "t")
                (path := tmp_path / "t.json").write_text(export.record_file())
                return path, await world.client.task("t").status()

    return record


@pytest.mark.full
@pytest.mark.parametrize(
    "story",
    [
        *(many_checks_and_an_outage, still_asking, withdrawn_and_answered, rejected),
        *(answer_refused_once, refused, never_reached, send_in_doubt, forgotten),
    ],
)
def test_a_record_replays_with_no_server(record, team, story, monkeypatch):
    path, was = record(story)
    monkeypatch.setitem(sys.modules, "callboard.actors.tools.a2a.client", None)

    result = replay(path, team)

    assert (result.status, result.output) == (was.status, was.output)
    assert [q.question for q in result.waiting_for] == [q.question for q in was.waiting_for]


@pytest.mark.full
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"{{ input }}"', '"{{ input }}!"', r'(?s)legal.send is not recorded.*\+ +"input": "go!"'),
        (f'a2a: "{URL}"', 'python: "own.py:answer"', "no longer calls legal.send"),
    ],
)
def test_a_changed_request_is_a_difference(record, team, old, new, said):
    path, _ = record(withdrawn_and_answered)
    team.write_text(TEAM.replace(old, new))

    with pytest.raises(Difference, match=said):
        replay(path, team)
