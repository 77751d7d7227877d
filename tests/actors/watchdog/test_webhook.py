"""The webhook: over real HTTP, and in virtual time with only the POST replaced."""

import asyncio
import base64
import hmac
import itertools
import json
import threading
import time

import pytest

from callboard import Agent, CallboardError, Context, Team, ToolError
from callboard._identities.export import variables_of
from callboard.actors.watchdog import webhook
from callboard.bus.simulated import Broker, Faults
from callboard.contracts.models import ModelFault
from support.model_server import HANG
from support.receiver import receiving
from support.world import World, until, virtual

KEY = b"0123456789abcdef01234567"
SECRET = "whsec_" + base64.b64encode(KEY).decode()
HOOK = {"url": "http://127.0.0.1:1/hook", "secret_env": "HOOK_SECRET"}
TEAM = {"agents": {"a": {"instructions": "a", "retries": 0}}, "webhook": HOOK}


@pytest.fixture(autouse=True)
def _secret(monkeypatch, tmp_path):
    monkeypatch.setenv("HOOK_SECRET", SECRET)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def receiver():
    with receiving() as server:
        yield server


class Inbox(list):
    fault = None

    async def post(self, url, headers, body):
        now = asyncio.get_running_loop().time()
        self.append(json.loads(body) | {"id": headers["webhook-id"], "at": now})
        if self.fault is HANG:
            await asyncio.sleep(webhook.TIMEOUT_SECONDS)
        return self.fault

    def of(self, type):
        return [event for event in self if event["type"] == type]


@pytest.fixture
def inbox(monkeypatch):
    monkeypatch.setattr(webhook, "post_once", (inbox := Inbox()).post)
    return inbox


@virtual
async def test_the_events_of_a_tenants_task_name_the_tenant(inbox):
    async with World(TEAM) as world:
        await world.run(id="t1", by="acme")
        await world.run(id="acme/t2")
        await until(lambda: len(inbox) == 2)

    tenants = {event["data"]["task"]: event["data"].get("tenant") for event in inbox}
    assert tenants == {"acme/t1": "acme", "acme/t2": None}


@virtual
async def test_the_end_of_a_task_counts_its_undos(inbox):
    async def book(what: str):
        return what

    async def unbook(arguments, result):
        if result == "final":
            raise ToolError("No refunds.")

    async def lead(fails, context: Context):
        for what in ("car", "final", "room"):
            await context.call("book", what=what)
        if fails:
            raise ToolError("Payment declined.")

    tools = {"book": {"python": book, "undo": unbook}}
    agents = {"lead": {"python": lead, "tools": "book"}}
    async with World(TEAM | {"tools": tools, "agents": agents}) as world:
        await world.run(True)
        await world.run(False)
        await until(lambda: inbox.of("task.failed") and inbox.of("task.completed"))

    [failed], [completed] = inbox.of("task.failed"), inbox.of("task.completed")
    assert failed["data"]["undos"] == {"done": 2, "failed": 1}
    assert failed["data"]["degraded"] == ["undo_failed"]
    assert "undos" not in completed["data"]


def shout(text):
    return text.upper()


def broken(text):
    raise RuntimeError(text)


def team_for(url, function=shout, **settings):
    agents = [Agent("a", python=function)]
    return Team("shop", agents=agents, webhook=HOOK | {"url": url}, **settings)


async def test_an_embedded_run_posts_a_signed_event_before_it_returns(receiver):
    result = await team_for(receiver.url).run("private words", id="t")

    ((_, headers, body),) = receiver.posts
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    signature = base64.b64encode(hmac.digest(KEY, signed, "sha256")).decode()
    assert headers["webhook-signature"] == f"v1,{signature}"
    assert abs(int(headers["webhook-timestamp"]) - time.time()) < 300
    assert json.loads(body)["type"] == "task.completed"
    assert json.loads(body)["data"] == {
        "team": "shop",
        "task": "t",
        "flow": "main",
        "trace_id": result.trace_id,
        "error": None,
        "degraded": [],
        "tokens": 0,
        "usd": 0,
    }


async def test_an_embedded_run_tells_of_a_breaker_that_its_last_step_opened(receiver):
    await team_for(receiver.url, broken, breaker={"failures": 1}).run("private words")

    types = sorted(json.loads(posted.body)["type"] for posted in receiver.posts)
    assert types == ["breaker.opened", "task.failed"]
    assert not any(b"private" in posted.body for posted in receiver.posts)


async def test_a_redirect_is_a_failure_and_no_secret_is_logged_or_stored(
    receiver, caplog, capsys, tmp_path
):
    receiver.status_for = lambda posted: 307
    await team_for(receiver.url.replace("//", "//me:hunter2@") + "/hook?k=hunter2").run("hi")

    assert {posted.path for posted in receiver.posts} == {"/hook?k=hunter2"}
    assert receiver.posts[0].headers["authorization"].startswith("Basic ")
    logged = caplog.text + capsys.readouterr().err
    assert "HTTP 307" in logged
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"task.completed" in stored
    assert not any(s in logged or s.encode() in stored for s in ("hunter2", SECRET[6:]))


async def test_a_receiver_that_never_answers_times_out(receiver, monkeypatch):
    monkeypatch.setattr(webhook, "TIMEOUT_SECONDS", 0.1)
    released = threading.Event()
    receiver.status_for = lambda posted: released.wait() and 200
    try:
        assert await webhook.post_once(receiver.url, {}, b"{}") == "no answer in 0.1 s"
    finally:
        released.set()


@pytest.mark.parametrize(
    ("hook", "secret", "told"),
    [
        ({}, " ", "secret is missing. Set HOOK_SECRET"),
        ({"secret_env": "NOT_SET"}, SECRET, "Set NOT_SET"),
        ({}, "whsec_hunter2!", "must be base64"),
        ({"secret_env": "whsec_hunter2"}, SECRET, "the name of a variable"),
        ({"url": "me:hunter2@127.0.0.1"}, SECRET, "http:// or https://"),
        ({"url": "http://me:hunter2@127.0.0.1:port"}, SECRET, "http:// or https://"),
    ],
)
async def test_a_mistake_is_named_at_the_start(monkeypatch, hook, secret, told):
    monkeypatch.setenv("HOOK_SECRET", secret)
    with pytest.raises(CallboardError, match=told) as raised:
        await Team("shop", agents=[Agent("a", python=shout)], webhook=HOOK | hook).run("hi")
    assert "hunter2" not in str(raised.value)


def test_only_the_watchdog_is_given_the_secret_and_the_address(tmp_path, monkeypatch):
    monkeypatch.setenv("HOOK_URL", "http://127.0.0.1:1/hunter2")
    (tmp_path / "team.yaml").write_text(
        "team: shop\nmodels: {default: {name: m}}\nagents: {a: {instructions: a}}\n"
        'webhook: {url: "${HOOK_URL}", secret_env: HOOK_SECRET}\n'
    )
    definition = Team.load()._deployment.definition

    given = variables_of(definition, "watchdog")
    assert (given["HOOK_SECRET"], given["HOOK_URL"]) == (SECRET, "http://127.0.0.1:1/hunter2")
    for name in ("router", "a", "operator"):
        given = variables_of(definition, name)
        assert (given.get("HOOK_SECRET"), given["HOOK_URL"]) == (None, "http://withheld.invalid")


@virtual
async def test_each_wait_and_the_end_are_told_once(inbox):
    gate = {"gate": "blocking"}
    async with World(TEAM | {"flows": {"main": [gate, gate, "a"]}}) as world:
        first = await world.run("private words")
        second = await world.approve(first)
        await world.client.task(first.id).cancel("private reason")
        await asyncio.sleep(10)

    assert [event["type"] for event in inbox] == ["task.waiting", "task.waiting", "task.cancelled"]
    asked = [event["data"]["waiting_for"][0]["id"] for event in inbox.of("task.waiting")]
    assert asked == [first.waiting_for[0].id, second.waiting_for[0].id]
    assert len({event["id"] for event in inbox}) == 3
    assert "private" not in json.dumps(inbox)


@virtual
async def test_a_budget_warns_once(inbox):
    team = TEAM | {"budget": {"tokens": 5000, "warn_at": 0.001}, "flows": {"main": ["a", "a"]}}
    async with World(team) as world:
        await world.run()
        await asyncio.sleep(1)

    (warning,) = inbox.of("budget.warning")
    assert warning["data"]["limit"] == {"tokens": 5000, "usd": None}
    assert warning["data"]["spent"]["tokens"] >= 5


@virtual
async def test_a_notice_outlives_its_watchdog_and_keeps_its_id(inbox):
    inbox.fault = "HTTP 503"
    async with World(TEAM, broker=Broker(1, Faults(duplicate=0.5))) as world:
        await world.run()
        await asyncio.sleep(10)
        await world.stop()
        refused, inbox.fault = len(inbox), None
        await world.start("watchdog")
        await asyncio.sleep(60)
        assert await world.bus.depth("watchdog", "resume") == (0, 0)

    assert len(inbox) > refused > 1
    assert len({(event["id"], event["timestamp"]) for event in inbox}) == 1


@virtual
async def test_tries_back_off_and_end_in_a_dead_letter(inbox, monkeypatch):
    monkeypatch.setattr(webhook, "GIVE_UP_SECONDS", 100)
    monkeypatch.setattr(webhook, "LONGEST_RETRY_SECONDS", 30)
    inbox.fault = "HTTP 500"
    async with World(TEAM) as world:
        await world.run()
        await asyncio.sleep(300)
        (letter,) = await world.bus.read("dead.watchdog")

    waits = [round(b["at"] - a["at"]) for a, b in itertools.pairwise(inbox)]
    assert waits == [2, 2, 4, 8, 16, 30, 30, 30]
    assert json.loads(letter.data)["code"] == "webhook_failed"


@virtual
async def test_a_receiver_that_hangs_gets_only_so_many_posts_at_once(inbox, monkeypatch):
    monkeypatch.setattr(webhook, "AT_ONCE", 2)
    inbox.fault = HANG
    async with World(TEAM) as world:
        for _ in range(5):
            await world.run()
        await asyncio.sleep(1.5)
        assert (len(inbox), world.processes[0].host.busy) == (2, 2)

        inbox.fault = None
        await asyncio.sleep(60)
    assert len({event["id"] for event in inbox}) == 5


@virtual
async def test_an_opening_is_told_once_however_many_watchdogs_see_it(inbox):
    team = TEAM | {"breaker": {"failures": 2, "cooldown": 30}}
    async with World(team, lambda _: ModelFault("transient", "HTTP 503")) as world:
        await world.start("watchdog")
        for _ in range(2):
            await world.run()
        await asyncio.sleep(1)
        await world.start("watchdog")
        await asyncio.sleep(40)
        await world.run()  # A probe, which fails.
        await asyncio.sleep(5)

    opened = sorted(event["data"]["breaker"] for event in inbox.of("breaker.opened"))
    assert opened == ["agent:a", "model:default"]
