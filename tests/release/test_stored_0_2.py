"""What release 0.2 stored opens, verifies and finishes. Later releases pass this unchanged."""

import json
import tarfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest
from release.freezing.outside import Outside

from callboard import CallboardError, Team
from callboard.bus.base import Bus
from support.cli import Cli
from support.servers import NatsServer
from support.world import until

STORED = Path(__file__).with_name("stored") / "0.2"
YEAR = 365 * 86_400

OUTPUTS = {
    "by-a-leaver": "writer(bye)",
    "taken-over": "read",
    "desk-6": "reception saw paid",
    "desk-9": "billing(call transfer_to_billing 9)",
    "desk-12": "billing(desk-12)",
    "acme/masked": "writer(card [card])",
    "landed": [["landed", 6], "room landed", {"gate": 4}],
    "raced": "won",
    "guest": ["guest(hello)", "guest(bye)"],
    "forked": "clerk saw seat 2",
    "repeated": "clerk saw third time",
    "careful": "final",
    "pauser": "Done.",
    "remote": "legal(quick)",
}
ERRORS = {
    "desk-3": "model_rejected",
    "desk-8": "cancelled",
    "desk-10": "cancelled",
    "over-budget": "budget_exhausted",
    "thrifty/refused": "quota_exhausted",
    "undone": "tool_error",
    "released": "tool_error",
    "released~retry1": "tool_error",
    "remote-timed-out": "timeout",
    "join-timed-out": "timeout",
}
WAITING = {
    "handed-1": "tool",
    "approval": "tool",
    "in-doubt": "tool",
    "thinker": "tool",
    "question": "question",
    "remote-asks": "question",
    "flying": "signal",
    "awaiting": "signal",
    "overdue": "signal",
}
ENDINGS = {
    "busy-1": "reception saw paid",
    "busy-2": "reception(busy hang)",
    "busy-3": "reception(last)",
    "handed-1": "billing saw paid",
    "in-an-undo": "cancelled",
    "stuck-2": "reception(stop)",
    "approval": "clerk saw paid",
    "in-doubt": "clerk saw charged",
    "thinker": "thought on",
    "question": "clerk saw Because.",
    "in-an-outage": "clerk saw 3 left",
    "remote-asks": "legal(unsure)",
    "remote-answered": "legal(unsure too)",
    "remote-works": "legal(slow)",
    "flying": [["flying", 6], "room flying", "safely"],
    "guest-in-a-call": ["guest(hello)", "guest(guest hang)"],
    "awaiting": ["late", "early"],
    "overdue": "deadline",
    "napping": "writer(rested)",
    "hibernating": "cancelled",
    "acme/in-a-model-call": "writer(bound hang)",
}
"""Each unfinished task's output, or its error's code."""


@pytest.fixture
def outside(monkeypatch):
    with Outside() as servers:
        for name, value in servers.env.items():
            monkeypatch.setenv(name, value)
        yield servers


@pytest.fixture
def cli(backend, tmp_path, outside):
    with tarfile.open(STORED / f"{backend}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with ExitStack() as stack:
        server = backend == "nats" and stack.enter_context(NatsServer(tmp_path / "server"))
        yield Cli(tmp_path, server.url if server else None)


@pytest.fixture
def seen(cli):
    """What the release's own commands printed of the store, and the time."""
    return json.loads((cli.folder / "seen.json").read_text())


@pytest.fixture
def team(cli):
    return Team.load(cli.folder / "team.yaml")


@pytest.fixture
def set_clock(seen, monkeypatch):
    def to(seconds_later):
        monkeypatch.setattr(Bus, "skipped_seconds", seen["time"] + seconds_later - time.time())

    return to


def like(today, then):
    """Today's JSON, without the fields that have been added since."""
    if isinstance(today, dict) and isinstance(then, dict):
        return {name: like(today[name], part) for name, part in then.items() if name in today}
    if isinstance(today, list) and isinstance(then, list) and len(today) == len(then):
        return list(map(like, today, then))
    return today


def acted(cli):
    return Counter((cli.folder / "acted.txt").read_text().splitlines())


async def run(client, input, **options):
    return await (await client.submit(input, **options)).result()


@pytest.mark.parametrize("backend", ["sqlite", "nats"])
def test_a_store_lists_shows_and_verifies_with_no_actor_running(cli, seen):
    listed = cli("tasks", "--json", "--limit", 1000).json
    assert like(listed, seen["tasks"]) == seen["tasks"]
    tasks = {task["id"]: task for task in listed}
    assert {id: tasks[id]["output"] for id in OUTPUTS} == OUTPUTS
    assert {id: task["error"]["code"] for id, task in tasks.items() if task["error"]} == ERRORS
    waiting = {id: task["waiting_for"] for id, task in tasks.items() if task["status"] == "waiting"}
    assert {id: question["kind"] for id, [question] in waiting.items()} == WAITING
    unfinished = {id for id, task in tasks.items() if task["status"] in ("running", "waiting")}
    assert {id for id in unfinished if "@" not in id} == {*ENDINGS, "acme/unopened"}
    assert [action["undo"] for action in tasks["undone"]["actions"]] == ["done"]
    assert tasks["hibernating"]["wakes_at"] == pytest.approx(seen["time"] + 100 * YEAR, abs=600)
    assert [outage["service"] for outage in tasks["in-an-outage"]["outages"]] == ["tool:stock"]
    assert tasks["pauser"]["citations"][0]["url"] == "https://example.org/a"

    usage = cli("usage", "--by", "tenant", "--json").json
    assert like(usage, seen["usage"]) == seen["usage"]
    assert {sum["key"]: sum["tasks"] for sum in usage[:3]} == {"acme": 3, "gone": 2, "thrifty": 2}
    in_session = cli("tasks", "--session", "busy", "--json").json
    assert sorted(task["id"] for task in in_session) == ["busy-1", "busy-2", "busy-3"]
    [schedule] = cli("schedules", "--json").json
    assert schedule["last"] == seen["schedules"][0]["last"]
    assert tasks[min(id for id in tasks if id.startswith("often@"))]["output"] == "tock"
    keys = {
        each["name"]: (each["tenant"], each["tokens"], [key["state"] for key in each["keys"]])
        for each in cli("keys", "--json").json
    }
    assert keys["acme_app"] == ("acme", 1, ["active"])
    assert keys["leaver"] == (None, 0, ["revoked"])
    assert keys["writer"] == (None, 0, ["active", "retired"])
    assert cli("verify").code == 0


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize(
    ("id", "shown"),
    [("desk-9", "billing"), ("flying", "landed"), ("undone", "undone"), ("remote", "legal.send")],
)
def test_show_draws_a_timeline(cli, id, shown):
    assert shown in cli("show", id).out.replace(id, "", 1)


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sqlite"])
async def test_every_task_has_an_audit_trail_and_prompts_that_match_their_hashes(team, seen):
    prompts = []
    async with team.connect() as client:
        for id in (task["id"] for task in seen["tasks"] if task["id"] != "acme/unopened"):
            if "@" not in id:  # The schedule's last task may be unopened too.
                kinds = [row["kind"] for row in await client.export(id)]
                assert kinds and "damage" not in kinds
                prompts += await client.prompts(id)

    assert {prompt.purpose for prompt in prompts} == {"answer", "correction", "summary"}
    assert [prompt.step_id for prompt in prompts if not prompt.matches] == []


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize("id", ["desk-9", "landed", "guest", "undone", "scanned", "remote"])
def test_an_exported_record_verifies_and_replays(cli, outside, id, monkeypatch):
    monkeypatch.setenv("FREEZING", "1")  # The tools behave as they did.
    record, before = f"{id}.record.json", acted(cli)

    assert cli("verify", record).code == 0
    assert (replayed := cli("replay", record)).code == 0, replayed
    assert (outside.model.requests, outside.sent, acted(cli)) == ([], [], before)


@pytest.mark.parametrize(
    ("backend", "years"),
    [
        ("nats", None),
        pytest.param("sqlite", None, marks=pytest.mark.full),
        pytest.param("sqlite", 10, marks=pytest.mark.full),
    ],
)
async def test_its_tasks_finish_and_nothing_stored_is_done_again(
    cli, team, seen, outside, set_clock, years
):
    if years:
        set_clock(years * YEAR)
    before = acted(cli)
    outside.sent.append("law for unsure too")
    async with team.start(cli.bus) as client:

        async def ending_of(id):
            async def has_ended():
                return (await client.task(id).status()).status not in ("running", "waiting")

            await client.task(id).result()
            await until(has_ended)
            result = await client.task(id).status()
            return result.error.code if result.error else result.output

        for id in ("handed-1", "approval", "in-doubt", "thinker"):
            await client.approve(id)
        await client.approve("question", "Because.")
        await client.approve("remote-asks", "law for unsure")
        await client.signal("flying", "landed", "safely")
        await client.signal("awaiting", "second", "a repeat", key="k")
        await client.signal("awaiting", "first", "late")
        await client.cancel("hibernating")
        [doubt] = (await client.task("in-an-undo").result()).waiting_for
        assert doubt.kind == "unknown_outcome"
        await client.approve(doubt.id, "it was undone")

        assert {id: await ending_of(id) for id in ENDINGS} == ENDINGS
        assert (await client.task("awaiting").status()).degraded == []
        heading = (await ending_of("acme/unopened"))["$file"]["ref"]
        assert (await client.task("acme/unopened").file(heading)).data == b"Invoice 17"

        # The schedule goes on from its last run, and skips all that it missed but the latest.
        last_run = seen["schedules"][0]["last"]["due_at"]

        async def has_gone_on():
            return (await client.schedules())[0].last.due_at > last_run

        await until(has_gone_on)
        assert (await client.schedules())[0].skipped.first_at == last_run + 5

        async def is_erased():
            return "erased-next" not in [task.id for task in await client.tasks(limit=1000)]

        await until(is_erased)
        for id in ("purged", "desk-1", "gone/masked", "erased-next"):
            with pytest.raises(CallboardError, match="purged"):
                await client.submit("go", id=id)
        assert await client.verify()

    refunds = [f"refund {order}" for order in (1, 2, 17, "thought")]
    assert acted(cli) - before == Counter([*refunds, "charge 5"])
    assert outside.sent[1:] == ["law for unsure"]
    chats = [each["messages"] for each in outside.model.requests if "messages" in each]
    asked = Counter(chat[0]["content"].split()[0] for chat in chats)
    assert [asked[agent] for agent in ("writer", "clerk", "billing", "guest")] == [2, 4, 1, 1]


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sqlite"])
async def test_new_tasks_carry_on_from_what_old_ones_left(cli, team, outside):
    async with team.start() as client:
        turn = await run(client, "again?", flow="desk", session="desk")
        [prompt] = [each for each in await client.prompts(turn.id) if each.agent == "billing"]
        assert turn.output == "billing(again?)"
        assert "Summed up." in (said := json.dumps(prompt.messages)) and "desk-12" in said

        rows = ["I was billed twice", "my parcel is late"]
        for tenant, known in [("acme", ["acme pays late"]), ("gone", [])]:
            found = await run(client, {}, flow="library", tenant=tenant)
            assert found.output == [{"category": "billing"}, sorted(rows + known)]
        assert set(outside.embedded) == {"billed twice", "anything"}

        stale = await run(client, "call price 1", flow="clerk")
        assert stale.output.startswith("clerk saw 19.99") and stale.degraded
        retried = await (await client.retry("released")).result()
        assert (retried.id, retried.output) == ("released~retry2", "clerk saw seat 1")
        forked = await (await client.fork("scanned", "scanner")).result()
        heading = await client.task(forked.id).file(forked.output["$file"]["ref"])
        assert heading.data == b"Invoice 17"

        assert (await client.purge(session="desk")).tasks == 13
        assert await client.tasks(session="desk") == []


@pytest.mark.full
@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize(("seconds", "status"), [(0, "failed"), (YEAR, "completed")])
async def test_a_quota_stays_spent_until_its_period_ends(team, set_clock, seconds, status):
    set_clock(seconds)
    async with team.start() as client:
        result = await (await client.retry("thrifty/refused")).result()

    assert result.status == status


@pytest.mark.parametrize("backend", ["nats"])
async def test_an_agent_on_nats_has_yet_to_forget_an_erased_tenant(cli, team):
    async with team._deployment.on(cli.bus).connect() as connection:
        [sealed] = await connection.bus.peek("librarian", "control", 9)
        message = await connection.signed.open_message(sealed, "librarian")

    assert message.body.tenant == "gone"
