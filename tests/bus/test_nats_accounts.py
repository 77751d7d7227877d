"""Real servers that are configured as managed ones are: with limits, users and leaf nodes."""

import asyncio
import json
import os
from contextlib import AsyncExitStack

import nats
import pytest

from callboard.bus.address import open_bus
from callboard.bus.base import BusError, Outgoing, waits_for_room
from callboard.bus.concurrency import all_of
from callboard.bus.nats import catalog, link
from support.servers import NatsServer, free_port, nats_binary
from support.world import World, until

LOG = "journal.clerk.task.0"
TEAM = {"agents": {"a": {"instructions": "a"}}}
oldest_and_newest = pytest.mark.parametrize(
    "oldest", [pytest.param(True, marks=pytest.mark.full), False], ids=["oldest", "newest"]
)


def account(limits):
    users = "users: [{user: ann, password: pw}]"
    return f"accounts {{ A {{ jetstream {{ {limits} }}, {users} }} }}\nno_auth_user: ann"


def users(*names):
    listed = ", ".join(f"{{user: {name}, password: pw}}" for name in names)
    return f"authorization {{ users: [{listed}] }}"


@pytest.fixture
async def stack():
    async with AsyncExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack, tmp_path):
    def serve(name="server", oldest=False, **settings):
        binary = nats_binary(oldest=oldest)
        return stack.enter_context(NatsServer(tmp_path / name, binary=binary, **settings))

    return serve


@pytest.fixture
def connect(stack):
    async def connect(address, patient=True, **env):
        env = {f"CALLBOARD_NATS_{name}": value for name, value in env.items()}
        bus = await open_bus(address, "shop", "test", patient=patient, env=env)
        stack.push_async_callback(bus.close)
        return bus

    return connect


@pytest.fixture
def administer(stack):
    async def administer(server):
        client = await nats.connect(server.url)
        stack.push_async_callback(client.close)
        return client.jetstream()

    return administer


async def fill(bus):
    """Appends until the store refuses. Returns the refusal, and how many entries it took."""
    for stored in range(100):
        try:
            await bus.append(LOG, None, os.urandom(100_000))
        except BusError as refusal:
            return refusal, stored
    raise AssertionError("The store never filled.")


async def runs_tasks(url, count=1):
    async with World(TEAM, bus=url) as world:
        tasks = [await world.submit(f"n{n}") for n in range(count)]
        outputs = [(await world.result(task)).output for task in tasks]
        beats = await world.signed.current_signals("beat")
    return outputs == [f"a(n{n})" for n in range(count)] and len(beats) == len(world.actors)


@oldest_and_newest
@pytest.mark.parametrize(
    ("settings", "env", "cure"),
    [
        ({"jetstream": "max_file_store: 1MB"}, {}, "max_file_store"),
        ({"config": account("max_file: 1MB")}, {}, "account's storage limit"),
        ({}, {"MAX_BYTES": "1MB"}, "stream's max_bytes"),
    ],
    ids=["server", "account", "stream"],
)
async def test_a_full_store_refuses_keeps_what_it_has_and_goes_on_once_there_is_room(
    serve, connect, caplog, oldest, settings, env, cure
):
    bus = await connect(serve(oldest=oldest, **settings).url, **env)

    refusal, stored = await fill(bus)

    assert refusal.code == "store_full" and cure in refusal.message
    assert len(await bus.read(LOG)) == stored > 0

    waits_for_room.set(True)
    waiting = asyncio.create_task(bus.append("journal.clerk.next.0", 0, os.urandom(100_000)))
    await until(lambda: bus.full)
    assert "store_full" in caplog.text and cure in caplog.text
    await bus.erase("task", [LOG])
    await waiting
    assert bus.full is None


@pytest.mark.parametrize("what", ["streams", "consumers"])
async def test_an_accounts_other_limits_are_a_full_store_too(serve, connect, what):
    bus = await connect(serve(config=account(f"max_{what}: 1")).url)
    await bus.depth("clerk", "work")

    with pytest.raises(BusError, match=f"limit on {what}") as refusal:
        await (bus.append(LOG, 0, b"x") if what == "streams" else bus.depth("clerk", "resume"))

    assert refusal.value.code == "store_full"


@oldest_and_newest
@pytest.mark.parametrize(
    "settings",
    [
        {"config": account("max_bytes_required: true, max_file: 1GB, max_mem: 1GB")},
        {"config": account("max_bytes_required: true, disk_max_stream_bytes: 2MB, max_mem: 0")},
        {"config": account("max_mem: 0, max_ack_pending: 100")},
        {"jetstream": "max_memory_store: 0"},
        {"jetstream": "limits { max_request_batch: 2, max_ack_pending: 100 }"},
    ],
    ids=["max_bytes", "small streams", "account without memory", "no memory", "small pulls"],
)
async def test_a_team_works_within_a_managed_accounts_rules(
    serve, administer, caplog, oldest, settings
):
    server = serve(oldest=oldest, **settings)

    assert await runs_tasks(server.url, 5)

    streams = [info.config for info in await (await administer(server)).streams_info()]
    assert all(s.discard == "new" for s in streams if s.max_bytes > 0 and not s.max_age)
    assert not caplog.records


@pytest.mark.parametrize("limit", [{"max_bytes": 2**20}, {"max_age": 3600}])
async def test_a_stream_that_would_delete_old_tasks_is_warned_of(
    serve, connect, administer, caplog, limit
):
    server, name = serve(), "callboard-shop-journal-clerk"
    subjects = ["callboard.shop.journal.clerk.>"]
    await (await administer(server)).add_stream(name=name, subjects=subjects, **limit)

    await (await connect(server.url)).append(LOG, 0, b"entry")

    assert f"Stream {name} has limits under which NATS deletes" in caplog.text


@pytest.mark.parametrize(
    "env", [{"MAX_BYTES": "lots"}, {"MAX_BYTES": "0"}, {"REPLICAS": "x"}, {"DOMAIN": "$JS.hub.API"}]
)
async def test_a_bad_setting_is_refused_by_name(connect, nats_url, env):
    with pytest.raises(BusError, match=f"CALLBOARD_NATS_{next(iter(env))} is"):
        await connect(nats_url, **env)


@pytest.fixture
async def leaf(serve):
    """Starts a hub in the domain `hub`, and returns it with a leaf node that has joined it."""

    async def leaf(jetstream):
        address = f"127.0.0.1:{free_port()}"
        hub = serve("hub", jetstream="domain: hub", config=f'leafnodes {{ listen: "{address}" }}')
        remote = f'leafnodes {{ remotes: [{{url: "nats://{address}"}}] }}'
        leaf = serve("leaf", jetstream=jetstream, config=remote)
        await until(lambda: hub.monitor("leafz")["leafnodes"])
        return hub, leaf

    return leaf


@pytest.mark.parametrize("own", [None, "domain: edge"], ids=["bare", "with its own JetStream"])
async def test_a_team_works_through_a_leaf_node(leaf, monkeypatch, own):
    hub, edge = await leaf(own)
    monkeypatch.setenv("CALLBOARD_NATS_DOMAIN", "hub")

    assert await runs_tasks(edge.url, 3)

    assert hub.monitor("jsz")["streams"] and not edge.monitor("jsz").get("streams")


async def test_a_missing_or_wrong_domain_is_named(leaf, connect, monkeypatch):
    _, edge = await leaf(None)
    monkeypatch.setattr(link, "PATIENCE_SECONDS", 0.2)

    with pytest.raises(BusError, match="CALLBOARD_NATS_DOMAIN"):
        await connect(edge.url)
    with pytest.raises(BusError, match="its domain is 'hob'"):
        await (await connect(edge.url, patient=False, DOMAIN="hob")).read(LOG)


async def test_too_many_requests_are_tried_again(serve, connect, monkeypatch):
    bus, codes = await connect(serve(jetstream="max_buffered_msgs: 1").url), []
    is_transient = link.is_transient
    monkeypatch.setattr(
        link, "is_transient", lambda r: codes.append(link.error_code(r)) or is_transient(r)
    )

    for lap in range(50):
        logs = [f"journal.clerk.{lap}.{n}" for n in range(200)]
        await all_of(*(bus.append(log, 0, b"entry") for log in logs))
        if 10167 in codes:
            break

    assert 10167 in codes
    assert [len(await bus.read(log)) for log in logs] == [1] * len(logs)


async def test_a_user_that_a_reload_removes_is_told_so_and_works_again_once_it_is_back(
    serve, connect, monkeypatch
):
    monkeypatch.setattr(link, "REFUSED_SECONDS", 0.5)
    server = serve(config=users("ann", "bob"))
    bus, heard = await connect(server.url, USER="ann", PASSWORD="pw"), []
    position = await bus.append(LOG, 0, b"before")
    async with bus.listen("beat", heard.append):
        receiving = asyncio.create_task(bus.receive("clerk", "work", 1))
        await bus.depth("clerk", "work")

        server.reload(users("bob"))
        for waiting in (receiving, bus.append(LOG, position, b"refused")):
            with pytest.raises(BusError, match="no longer accepts this user"):
                await waiting

        server.reload(users("ann", "bob"))
        await until(lambda: bus._link.client.is_connected)
        await bus.append(LOG, position, b"after")
        await bus.signal("beat.clerk", b"alive", 10)
        await until(lambda: heard)


async def test_a_connection_that_the_server_ends_with_an_error_is_made_again(serve, connect):
    bus = await connect(serve().url)
    position = await bus.append(LOG, 0, b"before")

    await bus._link.client.publish("x" * 5000)  # Over the server's max_control_line.

    await until(lambda: bus._link.client.stats["reconnects"])
    assert await bus.append(LOG, position, b"after") > position


@pytest.mark.parametrize("refilled", [False, True], ids=["deleted", "made again"])
async def test_a_stream_that_goes_back_stops_actors_but_not_clients(
    serve, connect, administer, monkeypatch, refilled
):
    monkeypatch.setattr(catalog, "RESTORED_SECONDS", 0.2)
    server = serve()
    actors, client = await connect(server.url), await connect(server.url, patient=False)
    await client.append(LOG, 0, b"first")
    position = await actors.append(LOG, None, b"second")
    jetstream = await administer(server)

    await jetstream.delete_stream("callboard-shop-journal-clerk")
    if refilled:
        await client.append(LOG, 0, b"first")

    with pytest.raises(BusError, match="restored from a backup") as refusal:
        await actors.append(LOG, position, b"third")
    assert refusal.value.code == "store_restored"
    assert len(await jetstream.streams_info()) == refilled, "It would be in a restore's way."
    assert len(await client.read(LOG)) == refilled


def answer_as_a_replica_that_is_behind(bus, leader, seconds_unheard, times):
    """The next answers about a stream say that it is empty, in the form that a cluster uses."""
    send, left = bus._link._requests.send, list(range(times))
    followers = [{"current": True, "active": int(each * 10**9)} for each in seconds_unheard]

    async def rewrite(subject, *arguments):
        answer = await send(subject, *arguments)
        if ".STREAM.INFO." not in subject or not left:
            return answer
        left.pop()
        cluster = {"replicas": followers} | ({"leader": leader} if leader else {})
        state = {"first_seq": 0, "last_seq": 0}
        return json.dumps(json.loads(answer) | {"state": state, "cluster": cluster}).encode()

    bus._link._requests.send = rewrite
    bus._link.catalog.checked.clear()


@pytest.mark.parametrize(
    ("leader", "seconds_unheard", "is_restored"),
    [(None, [0.8, 0, 0], False), ("a", [6.5, 6.5], False), ("a", [1.5, 60], True)],
    ids=["no leader", "leader cut off", "leader with a quorum"],
)
async def test_only_a_leader_with_a_quorum_can_show_that_a_stream_went_back(
    serve, connect, monkeypatch, leader, seconds_unheard, is_restored
):
    monkeypatch.setattr(catalog, "RESTORED_SECONDS", 0.1)
    monkeypatch.setattr(catalog, "POLL_SECONDS", 0.05)
    bus = await connect(serve().url)
    position = await bus.append(LOG, 0, b"first")

    answer_as_a_replica_that_is_behind(bus, leader, seconds_unheard, times=5)

    if is_restored:
        with pytest.raises(BusError, match="restored from a backup"):
            await bus.append(LOG, position, b"second")
    else:
        assert await bus.append(LOG, position, b"second") == position + 1


async def test_a_listing_waits_for_the_streams_leader(serve, connect):
    bus = await connect(serve().url, patient=False)
    await bus.append(LOG, 0, b"first")

    answer_as_a_replica_that_is_behind(bus, None, [0.8, 0, 0], times=2)

    assert await bus.topics_with_log("journal.clerk", "0") == ["task"]


async def test_idle_actors_carry_on_when_streams_that_they_have_not_used_are_deleted(
    serve, connect, administer
):
    server = serve()
    bus, jetstream = await connect(server.url), await administer(server)
    await bus.signal("beat.clerk", b"before", 10)
    await bus.depth("clerk", "work")
    receiving = asyncio.create_task(bus.receive("clerk", "work", 1))

    async def is_pulling():
        return (await jetstream.consumer_info("callboard-shop-inbox-clerk", "work")).num_waiting

    await until(is_pulling)
    for name in ("signal-beat", "inbox-clerk"):
        await jetstream.delete_stream(f"callboard-shop-{name}")
    await (await connect(server.url)).send(Outgoing("clerk", "work", "router", "topic", b"hello"))

    assert [delivery.data for delivery in await receiving] == [b"hello"]
    await bus.signal("beat.clerk", b"after", 10)
    await jetstream.stream_info("callboard-shop-signal-beat")
