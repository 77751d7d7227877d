"""A real nats-server, with the configuration that `keys export` wrote."""

import asyncio
import json
import signal
from contextlib import asynccontextmanager, contextmanager

import nats
import pytest
import yaml
from dotenv import dotenv_values

from callboard import CallboardError
from callboard._identities import rights
from callboard.actors.index.builder import keep_usage
from callboard.actors.index.pages import Pages
from callboard.actors.runtime.keys import KeyFolder
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.address import open_bus
from callboard.bus.base import Outgoing
from callboard.bus.nats.permissions import API_PREFIX
from callboard.contracts.messages import Submit
from callboard.contracts.packing import encode
from support.cli import Cli
from support.model_server import ModelServer, calls
from support.processes import SYSTEM, Site, until
from support.servers import NatsServer, nats_binary
from support.stores import files_with
from support.wire import message

AGENTS = ("clerk", "auditor", "scout")
LARGE = "lantern " * 200_000


class ExportedServer(NatsServer):
    def start(self):
        monitor = self._monitor.partition(":")[2]
        self._launch(self.binary, "--config", self.config, "--http_port", monitor)
        self._wait_until(lambda: self.monitor("healthz?js-enabled-only=true"))

    def violations(self):
        return [line for line in self.log.read_text().splitlines() if "Violation" in line]


def script(request):
    agent, last = request["messages"][0]["content"], request["messages"][-1]
    if agent == "clerk" and last["role"] == "user":
        return calls(("auditor", {"task": "Check it."}), ("refund", {"order": "17"}))
    return f"{agent} is done"


class Secured:
    def __init__(self, site, server):
        self.site, self.server, self.cli = site, server, Cli(site.folder)
        self.out = site.folder / "out"
        server.config = self.out / "nats-server.conf"
        (site.folder / "tools.py").write_text(
            'def refund(order: str) -> str:\n    """Pay back."""\n    return "paid"\n\n\n'
            "def scout(text):\n    return text\n"
        )
        (site.folder / ".env").write_text("MODEL_KEY=sesame\n")
        site.model |= {"stream": True, "api_key_env": "MODEL_KEY", "max_output_tokens": 50}
        site.write(
            {
                "clerk": {"delegates": ["auditor"], "tools": ["refund"]},
                "auditor": {},
                "scout": {"python": "tools.py:scout"},
            },
            [{"parallel": [{"agent": "clerk", "input": "Order 17"}, "scout"]}],
            tools={"refund": {"python": "tools.py:refund", "approval": "human"}},
            budget={"tokens": 100_000},
            bus=server.url,
        )
        for name, role in {"shop": "submit", "ann": "approve", "eve": "read"}.items():
            self.keys("add", name, "--role", role)
        self.keys("export", "out")

    def keys(self, *arguments):
        ran = self.cli("keys", *arguments)
        assert ran.code == 0, ran.err

    def start(self, name, *arguments):
        self.site.env["CALLBOARD_HOME"] = str(self.out / name)
        return self.site.start(*arguments)

    def env(self, name):
        return dotenv_values(self.out / name / ".env")

    @asynccontextmanager
    async def bus(self, name, called=None):
        opened = await open_bus(
            self.server.url, self.site.name, called or name, patient=True, env=self.env(name)
        )
        try:
            yield opened
        finally:
            await opened.close()


@contextmanager
def securing(folder, model_url, binary=None):
    with Site(folder / "team", model_url) as site:
        secured = Secured(site, ExportedServer(folder / "nats", binary=binary))
        with secured.server:
            yield secured


@pytest.fixture
def unprovisioned(tmp_path):
    with securing(tmp_path, "http://127.0.0.1:1/v1") as secured:
        yield secured


@pytest.fixture
def secured(unprovisioned):
    unprovisioned.keys("provision")
    return unprovisioned


STALE_TOOL = """
from pathlib import Path
from callboard import Context

def open_deps():
    yield Path("answer.txt")

def look(context: Context) -> str:
    "Look it up."
    if not context.deps.exists():
        raise ConnectionError("down")
    return context.deps.read_text()

async def scout(text, context: Context):
    return await context.call("look")
"""


def test_a_stale_result_outlasts_a_kill_and_is_purged_with_no_further_right(secured, monkeypatch):
    site, answer = secured.site, secured.site.folder / "answer.txt"
    (site.folder / "looking.py").write_text(STALE_TOOL)
    site.write(
        {"scout": {"python": "looking.py:scout", "tools": ["look"]}},
        tools={"look": {"python": "looking.py:look", "effect": "read", "stale": True}},
        deps="looking.py:open_deps",
        bus=secured.server.url,
    )
    answer.write_text("a-private-answer")
    actors = {name: secured.start(name, "actor", name) for name in ("router", "scout")}

    def acting_as(name, *arguments):
        monkeypatch.setenv("CALLBOARD_HOME", str(secured.out / name))
        return secured.cli(*arguments, "--json").json

    assert acting_as("shop", "submit", "go", "--id", "t", "--wait")["output"] == answer.read_text()
    actors["scout"].kill()
    answer.unlink()
    secured.start("scout", "actor", "scout")
    served = acting_as("shop", "submit", "go", "--id", "u", "--wait")

    assert (served["output"], served["degraded"][0]["code"]) == ("a-private-answer", "stale")
    assert acting_as("ann", "purge", "t")["tasks"] == 1
    assert acting_as("shop", "submit", "go", "--wait")["status"] == "failed"
    assert secured.server.violations() == []


def test_a_schedule_runs_and_is_listed_with_no_further_right(secured, monkeypatch):
    schedules = {"beat": {"cron": "* * * * * *"}}
    agents = {"scout": {"python": "tools.py:scout"}}
    secured.site.write(agents, schedules=schedules, bus=secured.server.url)
    for name in ("router", "scout"):
        secured.start(name, "actor", name)
    monkeypatch.setenv("CALLBOARD_HOME", str(secured.out / "eve"))

    def last_status():
        [listed] = secured.cli("schedules", "--json").json
        return listed["last"] and listed["last"]["status"]

    until(lambda: last_status() == "completed", "a scheduled task")

    assert secured.server.violations() == []


def test_a_submitter_uses_each_if_busy_with_no_further_right(secured, monkeypatch):
    site = secured.site
    flow = [{"gate": "blocking"}, "scout"]
    site.write({"scout": {"python": "tools.py:scout"}}, flow, bus=secured.server.url)
    for name in ("router", "scout"):
        secured.start(name, "actor", name)
    monkeypatch.setenv("CALLBOARD_HOME", str(secured.out / "shop"))

    def send(id, if_busy):
        options = "--id", id, "--session", "chat", "--if-busy", if_busy, "--wait", "--json"
        return secured.cli("submit", "go", *options).json

    assert send("first", "reject")["status"] == "waiting"
    assert send("refused", "reject")["error"]["code"] == "session_busy"
    for if_busy in ("overtake", "interrupt"):
        assert send(if_busy, if_busy)["status"] == "waiting"
    assert send("first", "reject")["status"] == "cancelled"
    assert secured.server.violations() == []


def test_a_whole_task_needs_nothing_that_the_permissions_withhold(tmp_path, monkeypatch):
    with ModelServer(script) as model, securing(tmp_path, model.url) as secured:
        site, cli = secured.site, secured.cli
        with (site.folder / ".env").open("a") as env:
            env.write("OTEL_TRACES_EXPORTER=console\n")
        secured.keys("export", "out")
        secured.keys("provision")
        secured.server.stop()  # What was provisioned must outlast this.
        secured.server.start()
        (site.folder / ".env").unlink()
        (site.folder / ".callboard/keys").rename(tmp_path / "keys-in-the-safe")
        (site.folder / "large.txt").write_text(LARGE)
        actors = {name: secured.start(name, "actor", name) for name in (*SYSTEM, *AGENTS)}
        for actor in actors.values():
            actor.wait_for("Ready")

        def acting_as(name, *arguments):
            monkeypatch.setenv("CALLBOARD_HOME", str(secured.out / name))
            return cli(*arguments, "--json").json

        asked = acting_as(
            "shop", "submit", "--input-file", "large.txt", "--id", "t", "--session", "s", "--wait"
        )
        assert asked["status"] == "waiting", asked
        (question,) = acting_as("ann", "approvals")
        acting_as("ann", "approve", question["id"])
        result = acting_as("eve", "show", "t", "--wait")

        assert result["output"] == {"clerk": "clerk is done", "scout": LARGE}
        assert [action["outcome"] for action in result["actions"]] == ["done"]
        assert result["usage"]["model_calls"] == 3
        assert {headers["Authorization"] for headers in model.headers} == {"Bearer sesame"}
        assert [task["id"] for task in acting_as("eve", "tasks")] == ["t"]
        assert acting_as("eve", "verify")["ok"] and acting_as("eve", "health")["ok"]

        async def last_event_and_text():
            async with site.team().connect() as client:
                events, text = [event async for event in client.task("t").events()], []
                assert [e.data["agent"] for e in events if e.type == "tool.ended"] == ["clerk"] * 2
                async with client._service.connection.bus.listen("text.t", text.append):
                    return events[-1].type, bool(text)

        assert asyncio.run(last_event_and_text()) == ("task.ended", True)

        async def index_as_the_router():
            async with secured.bus("router") as bus:
                signed = SignedBus(bus, KeyFolder(site.name, secured.out / "router"))
                await keep_usage(signed)
                await Pages(signed).put_tenant("acme")

        asyncio.run(index_as_the_router())
        assert [task["id"] for task in acting_as("eve", "tasks", "--session", "s")] == ["t"]
        assert acting_as("eve", "usage")[0]["usage"] == result["usage"]
        watchdog = actors["watchdog"]
        until(lambda: result["trace_id"] in watchdog.stdout + watchdog.stderr, "the trace")

        acting_as("shop", "submit", "small", "--id", "u", "--wait")
        acting_as("shop", "cancel", "u")
        assert acting_as("eve", "show", "u", "--wait")["status"] == "cancelled"

        store = site.folder / ".callboard/jetstream"
        assert files_with(store, "lantern")
        assert acting_as("ann", "purge", "--session", "s")["tasks"] == 1
        until(lambda: not files_with(store, "lantern"), "the inboxes to drain")
        for actor in actors.values():
            actor.send(signal.SIGTERM)
        assert [actor.wait() for actor in actors.values()] == [0] * len(actors)
        assert secured.server.violations() == []


def test_health_names_a_removed_agent_without_asking_for_its_inbox(secured, monkeypatch):
    site, cli = secured.site, secured.cli
    router = secured.start("router", "actor", "router")
    router.wait_for("Ready")
    cli("submit", "hello", "--id", "t")
    until(lambda: any(each["queued"] for each in cli("health", "--json").json["actors"][3:]))
    site.write(["auditor"], bus=secured.server.url)
    secured.keys("export", "later")
    secured.server.stop()
    secured.server.config = site.folder / "later/nats-server.conf"
    router.kill()
    secured.server.start()
    monkeypatch.setenv("CALLBOARD_HOME", str(site.folder / "later/eve"))

    found = {(p["kind"], p["subject"]) for p in cli("health", "--json").json["problems"]}
    assert {("agent_removed", "clerk"), ("agent_removed", "scout")} <= found
    assert secured.server.violations() == []


def test_a_purge_names_a_removed_agent_that_is_out_of_reach_and_the_cure_works(
    secured, monkeypatch
):
    site, cli, home = secured.site, secured.cli, str(secured.site.folder / ".callboard")

    def restart_with(agents, export):
        router.kill()
        monkeypatch.setenv("CALLBOARD_HOME", home)
        site.write(agents, bus=secured.server.url)
        secured.keys("export", export)
        secured.server.stop()
        secured.out = site.folder / export
        secured.server.config = secured.out / "nats-server.conf"
        secured.server.start()
        secured.keys("provision")
        monkeypatch.setenv("CALLBOARD_HOME", str(secured.out / "ann"))
        started = secured.start("router", "actor", "router")
        started.wait_for("Ready")
        return started

    router = secured.start("router", "actor", "router")
    router.wait_for("Ready")
    cli("submit", "lantern", "--id", "t")
    until(lambda: any(each["queued"] for each in cli("health", "--json").json["actors"][3:]))
    watchdog = secured.start("watchdog", "actor", "watchdog")
    cli("cancel", "t")
    until(lambda: '"cancelled"' in cli("tasks", "--json").out)
    watchdog.kill()

    router = restart_with(["auditor", "scout"], "without")
    refused = cli("purge", "t", "--json").json["error"]
    assert refused["code"] == "unfinished" and "agent named clerk back" in refused["message"]

    router = restart_with(["auditor", "scout", "clerk"], "with")
    purged = cli("purge", "t", "--json")
    assert purged.json.get("tasks") == 1, purged.out


@asynccontextmanager
async def plain_client(secured, name):
    """Any NATS client, with that identity's credentials. Yields it, and what it was refused."""
    refusals = asyncio.Queue()
    client = await nats.connect(
        secured.server.url,
        nkeys_seed_str=secured.env(name)["CALLBOARD_NATS_NKEY"],
        inbox_prefix=f"_INBOX.{name}",
        error_cb=refusals.put,
    )
    try:
        yield client, refusals
    finally:
        await client.close()


async def assert_refused(secured, name, publish=(), subscribe=()):
    async with plain_client(secured, name) as (client, refusals):
        for subject in publish:
            await client.publish(subject, b"{}", reply=client.new_inbox())
        for subject in subscribe:
            await client.subscribe(subject)
        for subject in (*publish, *subscribe):
            refusal = str(await asyncio.wait_for(refusals.get(), 10)).lower()
            assert "permissions violation" in refusal and f'"{subject.lower()}"' in refusal


def test_a_bound_identity_can_publish_to_the_router_and_read_nothing(secured, monkeypatch):
    secured.keys("add", "acme_app", "--tenant", "acme", "--role", "submit,approve,read")
    secured.keys("add", "globex_app", "--tenant", "globex")
    secured.server.stop()
    secured.keys("export", "out")
    secured.server.start()
    team = secured.site.name
    ours, streams = f"callboard.{team}", secured.cli("keys", "provision", "--json").json["streams"]
    request = Submit("hi", tenant="acme")
    signer = KeyFolder(team, secured.out / "acme_app").signer("acme_app")
    sealed = signer.seal("message", encode(message("acme_app", "router", request, task="acme/t")))

    async def use_the_bus():
        await assert_refused(
            secured,
            "acme_app",
            publish=[
                *(f"{API_PREFIX}.STREAM.{c}.{s}" for s in streams for c in ("MSG.GET", "INFO")),
                *(f"{ours}.{log}.t" for log in ("blob", "requests", "sessions", "status")),
                f"{ours}.inbox.router.work.globex_app",
            ],
            subscribe=[f"{ours}.changed.status.>", f"{ours}.signal.>", "_INBOX.globex_app.>"],
        )
        async with plain_client(secured, "acme_app") as (client, _):
            reply = await client.request(f"{ours}.inbox.router.work.acme_app", sealed, timeout=10)
        assert json.loads(reply.data)["seq"] == 1

    asyncio.run(use_the_bus())
    assert [task["id"] for task in secured.cli("tasks", "--json").json] == ["acme/t"]
    exported = [
        file.read_text() for file in (secured.out / "acme_app").rglob("*.*") if file.is_file()
    ]
    assert len(exported) == 3 and not any("globex" in text for text in exported)
    monkeypatch.setenv("CALLBOARD_HOME", str(secured.out / "acme_app"))
    ran = secured.cli("tasks")
    assert ran.code and "Use the gateway" in " ".join(ran.err.split())


@pytest.mark.parametrize("oldest", [False, pytest.param(True, marks=pytest.mark.full)])
def test_an_agent_cannot_read_anothers_data_or_publish_as_another(tmp_path, oldest):
    async def check(secured):
        ours, stream = f"callboard.{secured.site.name}", f"callboard-{secured.site.name}"
        async with secured.bus("router") as router, secured.bus("clerk") as clerk:
            await router.send(Outgoing("clerk", "work", "router", "t", b"for the clerk"))
            await clerk.append("journal.clerk.t.1", 0, b"the clerk's own")
            others = [f"{stream}-{each}" for each in ("inbox-clerk", "journal-clerk")]
            private = (
                "status",
                "requests",
                "dead",
                "signal-text",
                "journal-router",
                "inbox-router",
            )
            await assert_refused(
                secured,
                "scout",
                publish=[
                    *(f"{API_PREFIX}.STREAM.MSG.GET.{stream}-{each}" for each in private),
                    *(
                        f"{API_PREFIX}.{call}.{each}"
                        for each in others
                        for call in ("STREAM.MSG.GET", "DIRECT.GET", "STREAM.INFO")
                    ),
                    *(
                        f"{API_PREFIX}.{call}.{each}"
                        for each in (*others, f"{stream}-journal-scout", "new")
                        for call in (
                            *("CONSUMER.CREATE", "STREAM.CREATE", "STREAM.UPDATE"),
                            *("STREAM.SNAPSHOT", "STREAM.PURGE", "STREAM.DELETE"),
                        )
                    ),
                    f"{API_PREFIX}.CONSUMER.CREATE.{stream}-inbox-scout.work",
                    f"{API_PREFIX}.CONSUMER.MSG.NEXT.{stream}-inbox-clerk.work",
                    f"$JS.ACK.{stream}-inbox-clerk.work.1.1.1.1.0",
                    f"$JS.ACK.{stream}-inbox-clerk.work.{stream}-inbox-scout.work.1.1.0",
                    f"{ours}.inbox.router.resume.clerk",
                    f"{ours}.inbox.router.resume.ann",
                    f"{ours}.inbox.clerk.work.router",
                    f"{ours}.inbox.clerk.work.scout",
                    f"{ours}.journal.clerk.t.1",
                    f"{ours}.status.t",
                    f"{ours}.tombstone.t",
                    f"{ours}.signal.beat.clerk.1",
                    f"{ours}.signal.breakers.1",
                    "_INBOX.clerk.reply",
                    f"$JS.API.STREAM.MSG.GET.{stream}-journal-clerk",
                ],
                subscribe=[
                    *(">", "_INBOX.>", "_INBOX.clerk.>", "$JS.>", f"{ours}.changed.>"),
                    *(f"{ours}.{kind}.clerk.>" for kind in ("inbox", "journal")),
                    f"{ours}.signal.text.>",
                ],
            )
            (delivery,) = await clerk.receive("clerk", "work", 10)
            assert delivery.data == b"for the clerk"
            assert [r.data for r in await clerk.read("journal.clerk.t.1")] == [b"the clerk's own"]

        journal = f"{API_PREFIX}.STREAM.MSG.GET.{stream}-journal-clerk"
        await assert_refused(secured, "shop", [journal, f"{ours}.inbox.router.resume.ann"])
        await assert_refused(secured, "ann", [journal, f"{ours}.status.t"])
        await assert_refused(
            secured, "eve", [f"{ours}.inbox.router.work.eve", f"{ours}.blob.t.x.0"]
        )

    with securing(tmp_path, "http://127.0.0.1:1/v1", nats_binary(oldest=oldest)) as secured:
        secured.keys("provision")
        asyncio.run(check(secured))


@pytest.mark.parametrize("oldest", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_servers_answers_cannot_be_steered_to_anothers_subjects(tmp_path, oldest):
    async def check(secured):
        ours, stream = f"callboard.{secured.site.name}", f"callboard-{secured.site.name}"
        requests = {
            f"{API_PREFIX}.STREAM.INFO.{stream}-journal-scout": b"",
            f"{ours}.journal.scout.t.1": b"an entry",
            # With nothing to deliver, this is answered with no body, which as a purge means all.
            f"{API_PREFIX}.CONSUMER.MSG.NEXT.{stream}-inbox-scout.work": b'{"no_wait":true}',
        }
        purges = [f"{api}.STREAM.PURGE.{stream}-journal-clerk" for api in (API_PREFIX, "$JS.API")]
        async with secured.bus("clerk") as clerk, plain_client(secured, "scout") as (scout, _):
            await clerk.append("journal.clerk.t.1", 0, b"own")
            for reply in (f"{ours}.journal.clerk.t.1", *purges):
                for subject, body in requests.items():
                    await scout.publish(subject, body, reply=reply)
                    await scout.request(subject, body, timeout=10)  # Answered after the other.
                assert [record.data for record in await clerk.read("journal.clerk.t.1")] == [b"own"]

    with securing(tmp_path, "http://127.0.0.1:1/v1", nats_binary(oldest=oldest)) as secured:
        secured.keys("provision")
        asyncio.run(check(secured))


def test_acks_signals_and_notices_of_change_cross_between_accounts(secured):
    async def check():
        async with (
            secured.bus("router") as router,
            secured.bus("clerk") as clerk,
            secured.bus("eve") as eve,
            asyncio.timeout(30),
        ):
            await router.send(Outgoing("clerk", "work", "router", "t", b"work"))
            await clerk.postpone((await clerk.receive("clerk", "work", 1))[0], 0)
            (again,) = await clerk.receive("clerk", "work", 1)
            assert again.count == 2
            await clerk.ack(again)
            while tuple(await eve.depth("clerk", "work")) != (0, 0):
                await asyncio.sleep(0.01)

            heard = asyncio.Queue()
            # Not `follow`, which also wakes by itself.
            changes = eve._subscribed("changed.journal.router.t.task", heard.put_nowait)
            async with changes, eve.listen("text.t", heard.put_nowait):
                await clerk.signal("text.t.clerk.1.0", b"a piece", 10)
                assert await heard.get() == b"a piece"
                await router.append("journal.router.t.task", 0, b"an entry")
                assert await heard.get() == b""

            async with secured.bus("watchdog") as watchdog, secured.bus("clerk") as replica:
                for speaker, subject, listener, prefix in [
                    (clerk, "beat.clerk.1", watchdog, "beat"),
                    (router, "beat.router.1", eve, "beat.router"),
                    (watchdog, "breakers.1", clerk, "breakers"),
                    (clerk, "abort.clerk.t.1", replica, "abort.clerk"),
                ]:
                    async with listener.listen(prefix, heard.put_nowait):
                        await speaker.signal(subject, subject.encode(), 10)
                        assert await heard.get() == subject.encode()

    asyncio.run(check())


def test_a_router_with_older_permissions_names_the_cure_for_retention(tmp_path, monkeypatch):
    monkeypatch.setattr(rights, "_grant_erasure", lambda *_: None)
    with securing(tmp_path, "http://127.0.0.1:1/v1") as secured:
        secured.keys("provision")
        secured.start("router", "actor", "router").wait_for("Ready")
        monkeypatch.setenv("CALLBOARD_HOME", str(secured.out / "ann"))
        refused = secured.cli("purge", "--session", "s", "--json").json["error"]
        assert refused["code"] == "bus_forbidden" and "keys export" in refused["message"]

        file = secured.site.folder / "team.yaml"
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | {"retention": "30d"}))
        router = secured.start("router", "actor", "router")
        assert router.wait() == 2 and "keys provision" in router.stdout + router.stderr


def test_a_missing_stream_is_an_error_that_names_the_cure(unprovisioned):
    actor = unprovisioned.start("router", "actor", "router")
    assert actor.wait() == 2
    assert "callboard keys provision" in actor.stderr


def test_credentials_under_another_name_are_an_error_and_not_a_hang(secured):
    async def read():
        async with secured.bus("scout", called="clerk") as bus:
            await bus.read("journal.scout.t.1")

    with pytest.raises(CallboardError, match="hear its replies"):
        asyncio.run(read())


def test_a_revoked_client_cannot_connect_once_the_server_has_reloaded(secured):
    async def connects(env):
        try:
            bus = await open_bus(
                secured.server.url, secured.site.name, "ann", patient=False, env=env
            )
        except CallboardError as error:
            assert error.code == "bus_unreachable"
            return False
        await bus.close()
        return True

    kept = secured.env("ann")
    assert asyncio.run(connects(kept)) and not asyncio.run(connects({}))

    secured.keys("revoke", "ann")
    secured.keys("export", "out")
    secured.server.process.send_signal(signal.SIGHUP)
    until(lambda: "Reloaded server configuration" in secured.server.log.read_text())
    assert not asyncio.run(connects(kept))
    assert json.loads(secured.cli("tasks", "--json").out) == []  # As the admin.
