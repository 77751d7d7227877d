"""What a task's page is served: from a record that is kept, and read on from where it stopped."""

import asyncio
from unittest.mock import Mock

import pytest

from callboard._operations import watched
from callboard._serve.console import outline
from callboard.observability.record import open_record, parse_record
from callboard.observability.timeline import timeline
from callboard.observability.verify import verify
from support.gateway import Gateway, refusal
from support.model_server import echo, raw

FAILING = ("x", "y", "z")
AGENTS = {name: {"instructions": name, "retries": 0} for name in ("a", "b", *FAILING)}


def gateway_for(folder, flow, **options):
    def script(request):
        name = request["messages"][0]["content"]
        return raw(400, {"error": {"message": name}}) if name in FAILING else echo(request)

    return Gateway(folder, {"agents": AGENTS, "flows": {"main": flow}}, script, **options)


async def get(gateway, route, identity="operator", **query):
    return await gateway.http(identity).get(f"/console/api/{route}", params=query)


async def view(gateway, id="t", **query):
    reply = await get(gateway, "task", id=id, **query)
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.mark.parametrize("is_opened", [False, True])
async def test_only_a_flow_with_a_wait_or_a_function_takes_signals(tmp_path, is_opened):
    (tmp_path / "code.py").write_text("def same(input):\n    return input\n")
    agents = {"a": {"instructions": "a"}, "f": {"python": "code.py:same"}}
    flows = {"main": "a", "waits": ["a", {"flow": "inner"}], "inner": {"wait": "go"}, "code": "f"}
    async with Gateway(tmp_path, {"agents": agents, "flows": flows}, actors=is_opened) as gateway:
        takes = {}
        for flow in ("main", "waits", "code"):
            task = await gateway.client.submit("go", id=flow, flow=flow)
            if is_opened:
                await task.result()
            takes[flow] = (await view(gateway, flow))["takes_signals"]

    assert takes == {"main": False, "waits": True, "code": True}


async def test_a_refresh_reads_only_new_entries_and_gives_the_whole_records_tree(
    tmp_path, bus, monkeypatch
):
    flow = [{"map": "input", "do": "a"}, {"wait": "go"}, {"value": "v"}, {"wait": "end"}]
    async with gateway_for(tmp_path, flow, bus=bus) as gateway:
        tasks = gateway.app.state.tasks
        await gateway.run(list(range(20)), id="t")
        await view(gateway)
        known = sum(map(len, (await tasks.task("t").record()).journals.values()))
        await tasks.task("t").signal("go")
        await gateway.client.task("t").result()
        whole = await tasks.task("t").record()
        read, found = tasks.connection.bus.read, []

        async def counted(subject, *where):
            records = await read(subject, *where)
            found.extend([len(records)] * subject.startswith("journal."))
            return records

        monkeypatch.setattr(tasks.connection.bus, "read", counted)
        snapshot = await gateway.app.state.watched.snapshot(tasks, tasks.task("t"))

    assert found == [sum(map(len, whole.journals.values())) - known]
    assert snapshot.root == timeline(open_record(whole))


@pytest.mark.full
async def test_a_kept_record_is_refused_to_others_and_goes_with_a_purge(tmp_path, monkeypatch):
    monkeypatch.setattr(watched, "SWEEP_SECONDS", 0.01)
    async with gateway_for(tmp_path, "a") as gateway:
        gateway.bind("ann", "acme")
        await gateway.run(id="t", by="alice")
        await view(gateway)
        kept = gateway.app.state.watched
        assert "t" in kept
        for other in ("bob", "ann"):
            assert refusal(await get(gateway, "task", other, id="t")) == (404, "unknown_task")

        await gateway.client.purge("t")

        assert refusal(await get(gateway, "node", task="t", node="task")) == (410, "purged")
        while "t" in kept:
            await asyncio.sleep(0.01)


@pytest.mark.full
@pytest.mark.parametrize(
    ("limit", "value", "kept"), [("MAX_TASKS", 2, "bc"), ("MAX_STORED_BYTES", 99, "c")]
)
async def test_the_records_that_are_kept_are_bounded(tmp_path, monkeypatch, limit, value, kept):
    monkeypatch.setattr(watched, limit, value)
    async with gateway_for(tmp_path, "a") as gateway:
        for id in "abc":
            await gateway.run(id=id)
            await view(gateway, id)

        assert [id for id in "abc" if id in gateway.app.state.watched] == list(kept)


SURVIVED = {"parallel": ["x", "b"], "join": {"need": 1}}


@pytest.mark.full
@pytest.mark.parametrize(
    ("flow", "name", "items"),
    [
        ([SURVIVED, "z"], "z", []),
        ([SURVIVED, "b"], "x", []),
        ({"parallel": ["a", [SURVIVED, "y"]]}, "y", []),
        ([SURVIVED, {"map": "[1]", "do": ["a", "z"]}], "z", [0]),
        ([SURVIVED, {"map": "input", "do": "a", "as": "listed"}], "listed", []),
    ],
)
async def test_the_step_that_is_named_is_the_one_that_the_error_came_from(
    tmp_path, flow, name, items
):
    async with gateway_for(tmp_path, flow) as gateway:
        await gateway.run(id="t")
        step = (await view(gateway))["failed_step"]

    assert (step["name"], step["items"]) == (name, items)


async def test_a_cancelled_task_blames_no_failure_that_it_had_survived(tmp_path):
    async with gateway_for(tmp_path, [SURVIVED, {"wait": "go"}]) as gateway:
        await gateway.run(id="t")
        await gateway.client.task("t").cancel()
        await gateway.client.task("t").result()

        assert (await view(gateway))["failed_step"] is None


@pytest.mark.full
async def test_prompts_records_and_forks_take_their_rights(tmp_path):
    async with gateway_for(tmp_path, ["a", "b"]) as gateway:
        await gateway.run(id="t", by="alice")
        rows = (await view(gateway))["rows"]
        call = next(row["id"] for row in rows if row["kind"] == "model")
        own, audited = [
            (await get(gateway, "node", who, task="t", node=call)).json()
            for who in ("alice", "auditor")
        ]
        assert own["prompt"] is None
        assert [(each["role"], each["text"]) for each in audited["prompt"]["messages"]] == [
            (each["role"], each["content"]) for each in gateway.model.requests[0]["messages"]
        ]

        assert refusal(await get(gateway, "record", "alice", task="t")) == (403, "forbidden")
        record, roster = parse_record((await get(gateway, "record", "auditor", task="t")).text, "")
        assert (record.task, verify(record, roster)) == ("t", [])

        async def fork(who, step=rows[1]["id"]):
            body = {"id": "f", "step": step, "output": None}
            return (await gateway.http(who).post("/console/api/fork?task=t", json=body)).status_code

        assert [await fork(who) for who in ("alice", "boss", "auditor")] == [403] * 3
        assert await fork("operator", "nowhere") == 400
        assert [await fork("operator"), await fork("operator")] == [202, 200]


@pytest.mark.full
async def test_a_retry_names_its_original_as_each_viewer_knows_it(tmp_path):
    async with gateway_for(tmp_path, "x") as gateway:
        gateway.bind("ann", "acme")
        await gateway.run(id="t", tenant="acme")
        await gateway.http("ann").post("/v1/tasks/t/retry")
        await gateway.client.task("acme/t~retry1").result()

        for viewer, original in [("operator", "acme/t"), ("ann", "t")]:
            shown = await get(gateway, "task", viewer, id=f"{original}~retry1")
            assert shown.json()["fork_of"] == original


@pytest.mark.full
async def test_an_outline_is_made_again_only_for_a_change_or_another_page(tmp_path, monkeypatch):
    drawing = Mock(wraps=outline.graph)
    monkeypatch.setattr(outline, "graph", drawing)
    async with gateway_for(tmp_path, [{"wait": "go"}]) as gateway:
        await gateway.run(id="t")
        assert [(await view(gateway))["status"] for _ in range(2)] == ["waiting"] * 2
        assert drawing.call_count == 1
        await view(gateway, pages="0:40")
        assert drawing.call_count == 2

        await gateway.app.state.tasks.task("t").signal("go")
        await gateway.client.task("t").result()

        assert (await view(gateway, pages="0:40"))["status"] == "completed"
