import pytest

from callboard._serve.console.details import MAX_CHARACTERS
from support.gateway import Gateway
from support.model_server import HANG, calls, echo, raw

AGENTS = {name: {"instructions": name.upper(), "retries": 0} for name in ("a", "b", "c", "broken")}


def script(request):
    broken = request["messages"][0]["content"] == "BROKEN"
    return raw(400, {"error": {"message": "no such model"}}) if broken else echo(request)


def gateway_for(folder, flow, **options):
    return Gateway(folder, {"agents": AGENTS, "flows": {"main": flow}}, script, **options)


async def run(gateway, input="hi"):
    await (await gateway.client.submit(input, id="t")).result()
    return await read(gateway, "task", id="t")


async def read(gateway, route, identity="operator", **query):
    reply = await gateway.http(identity).get(f"/console/api/{route}", params=query)
    assert reply.status_code == 200, reply.text
    return reply.json()


def leaves(box):
    return [leaf for child in box["children"] for leaf in leaves(child)] or [box]


@pytest.mark.full
async def test_every_data_route_enforces_roles(tmp_path):
    async with gateway_for(tmp_path, ["a"]) as gateway:
        await gateway.http("alice").post("/v1/tasks", json={"input": "hi", "id": "t"})
        await gateway.client.task("t").result()
        routes = ["me", "task?id=t", "node?task=t&node=task", "health", "trends", "schedules"]

        async def codes(who):
            return [(await gateway.http(who).get(f"/console/api/{r}")).status_code for r in routes]

        assert await codes(None) == [401] * 6
        assert await codes("alice") == [200, 200, 200, 403, 403, 403]
        assert await codes("bob") == [200, 404, 404, 403, 403, 403]
        assert await codes("boss") == [200, 200, 200, 403, 403, 403]
        assert await codes("auditor") == [200] * 6

        step = (await read(gateway, "task", id="t"))["rows"][1]["id"]
        own = await read(gateway, "node", "alice", task="t", node=step)
        audited = await read(gateway, "node", "auditor", task="t", node=step)
        assert list(own["values"]) == ["input", "output"]
        assert audited["values"]["instructions"]["text"] == "A"


async def test_the_page_needs_no_token_and_only_its_own_files_are_served(tmp_path):
    async with gateway_for(tmp_path, ["a"], actors=False) as gateway:
        http = gateway.http(None)
        policy = (await http.get("/")).headers["content-security-policy"]

        assert "default-src 'none'" in policy
        assert "unsafe" not in policy
        assert (await http.get("/console/static/main.js")).status_code == 200
        assert (await http.get("/console/static/..%2Froutes.py")).status_code == 404


@pytest.mark.parametrize(
    ("setting", "link"), [("http://127.0.0.1:16686/", "http://127.0.0.1:16686"), ("data:,", None)]
)
async def test_only_a_web_address_becomes_the_jaeger_link(tmp_path, monkeypatch, setting, link):
    monkeypatch.setenv("CALLBOARD_JAEGER_URL", setting)
    async with gateway_for(tmp_path, ["a"], actors=False) as gateway:
        assert (await read(gateway, "me"))["jaeger"] == link


async def test_a_task_that_no_router_has_opened_is_queued(tmp_path):
    async with gateway_for(tmp_path, ["a"], actors=False) as gateway:
        await gateway.client.submit("hi", id="t")

        assert (await read(gateway, "task", id="t"))["status"] == "queued"


async def test_the_graph_tells_steps_passed_over_from_steps_not_yet_reached(tmp_path):
    route = {"route": "input", "cases": {"hi": "a", "bye": "b"}, "else": "a"}
    async with gateway_for(tmp_path, [route, {"gate": "blocking"}, "c"]) as gateway:
        task = await run(gateway)

    assert [
        (box["edge"], box["name"] or box["kind"], box["state"]) for box in leaves(task["graph"])
    ] == [
        ("hi", "a", "completed"),
        ("bye", "b", "skipped"),
        ("else", "a", "skipped"),
        ("", "gate", "waiting"),
        ("", "c", "pending"),
    ]


async def test_the_first_failure_is_the_cause_and_not_a_step_around_it(tmp_path):
    async with gateway_for(tmp_path, ["a", {"parallel": ["b", ["c", "broken"]]}]) as gateway:
        task = await run(gateway)

    assert (task["status"], task["failed_step"]["name"]) == ("failed", "broken")
    assert task["agents"]["a"]["model_calls"] == 1


async def test_a_wide_map_is_bounded_and_counts_what_it_leaves_out(tmp_path):
    async with gateway_for(tmp_path, [{"map": "input", "do": {"value": "{{ item }}"}}]) as gateway:
        task = await run(gateway, list(range(100)))

    listed = [row for row in task["rows"] if row.get("variant") == "value"]
    assert [row["item"] for row in listed] == list(range(40))
    assert [row["pager"]["count"] for row in task["rows"] if "pager" in row] == [100]
    assert leaves(task["graph"])[0]["runs"] == {"completed": 100}


async def test_a_huge_value_is_cut_unless_asked_for_whole(tmp_path):
    huge = "x" * (MAX_CHARACTERS + 1)
    async with gateway_for(tmp_path, [{"value": 2**63 - 1}]) as gateway:
        task = await run(gateway, huge)
        cut = (await read(gateway, "node", task="t", node="task"))["values"]
        whole = (await read(gateway, "node", task="t", node="task", whole=True))["values"]

    assert "xxx" not in str(task)
    assert cut["input"] == {"text": huge[:-1], "json": False, "cut": True, "files": []}
    assert whole["input"] == {"text": huge, "json": False, "cut": False, "files": []}
    assert cut["output"]["text"] == str(2**63 - 1)


async def test_an_action_is_shown_as_done_while_its_task_runs_on(tmp_path):
    (tmp_path / "tools.py").write_text("def pay() -> str:\n    'Pay.'\n    return 'paid'\n")
    team = {
        "tools": {"pay": {"python": "tools.py:pay", "approval": "human"}},
        "agents": {"a": {"instructions": "A", "tools": ["pay"]}},
    }
    answers = iter([calls(("pay", {})), HANG])
    async with Gateway(tmp_path, team, lambda _: next(answers)) as gateway:
        await run(gateway)
        await gateway.client.approve("t")
        await gateway.model.arrived(2)

        while (task := await read(gateway, "task", id="t"))["actions"]["items"][0][
            "outcome"
        ] != "done":
            assert task["status"] == "running"


async def test_spend_adds_up_to_what_the_tasks_used(tmp_path):
    async with gateway_for(tmp_path, ["a", "b"]) as gateway:
        used = [(await (await gateway.client.submit(n)).result()).usage for n in ("one", "two")]
        periods = (await read(gateway, "trends", range="hour"))["total"]["periods"]

    assert sum(period["tasks"] for period in periods) == 2
    assert sum(p["usage"]["input_tokens"] for p in periods) == sum(u.input_tokens for u in used)
    assert sum(p["usage"]["usd"] for p in periods) == pytest.approx(sum(u.usd for u in used))


async def test_a_call_that_outlasts_its_task_counts_as_unreported(tmp_path, monkeypatch):
    async with Gateway(tmp_path, {"agents": {"a": {}}}, lambda _: HANG) as gateway:
        task = await gateway.client.submit("hi", id="t")
        await gateway.model.arrived(1)
        during = await read(gateway, "task", id="t")
        await task.cancel()
        await task.result()
        # The router has ended the task, and the agent seems not to have heard of it.
        bus = gateway.app.state.tasks.connection.bus
        read_log = bus.read

        async def without_the_agents(subject, *where):
            return [] if subject.startswith("journal.a.") else await read_log(subject, *where)

        monkeypatch.setattr(bus, "read", without_the_agents)
        ended = await read(gateway, "task", id="t")

    assert during["usage"]["unreported_calls"] == 0
    assert ended["usage"]["unreported_calls"] == ended["agents"]["a"]["unreported_calls"] == 1
    assert not ended["is_final"]


TRIPS = """
from callboard import Context, ToolError

def book(what: str):
    return what

def unbook(arguments, result):
    if result == "final":
        raise ToolError("No refunds.")

async def lead(input, context: Context):
    await context.call("book", what="car")
    await context.call("book", what="final")
    raise ToolError("Payment declined.")
"""


@pytest.mark.full
async def test_undos_are_marked_on_their_actions_and_have_rows_of_their_own(tmp_path):
    (tmp_path / "trips.py").write_text(TRIPS)
    team = {
        "tools": {"book": {"python": "trips.py:book", "undo": "trips.py:unbook"}},
        "agents": {"lead": {"python": "trips.py:lead", "tools": "book"}},
    }
    async with Gateway(tmp_path, team) as gateway:
        task = await run(gateway)

    actions = [(each["outcome"], each["undo"]) for each in task["actions"]["items"]]
    assert actions == [("done", "done"), ("done", "failed")]
    assert [(row["name"], row["status"]) for row in task["rows"] if "undo" in row["name"]] == [
        ("undo book", "failed"),
        ("book.undo", "failed"),
        ("undo book", "completed"),
        ("book.undo", "completed"),
    ]
    assert [note["code"] for note in task["degraded"]["items"]] == ["undo_failed"]
    assert task["failed_step"]["name"] == "lead"
