"""What only NATS can get wrong: old servers, outages, lost replies and clusters."""

import asyncio
import json
import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import nats
import pytest
import uvloop

from callboard.bus.address import open_bus
from callboard.bus.base import BusError, ConflictError, Outgoing
from callboard.bus.concurrency import background
from callboard.bus.nats import lanes, link
from support.servers import NatsCluster, NatsServer, free_port, nats_binary

LOG = "journal.clerk.task.0"


@pytest.fixture
def team():
    return f"t{uuid.uuid4().hex}"


@pytest.fixture
async def connect(team):
    async with AsyncExitStack() as stack:

        async def connect(address):
            bus = await open_bus(address, team, "test", patient=False)
            stack.push_async_callback(bus.close)
            return bus

        yield connect


def letter(data):
    return Outgoing("clerk", "work", "router", "topic", data)


async def next_letter(bus):
    [delivery] = await asyncio.wait_for(bus.receive("clerk", "work", 1), 30)
    await bus.ack(delivery)
    return delivery.data


@asynccontextmanager
async def serving(talk):
    async def handle(reader, writer):
        with suppress(OSError):
            await talk(reader, writer)
        writer.close()

    server = await asyncio.start_server(handle, "127.0.0.1", 0)
    try:
        yield f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()


def fake_server(**info):
    """Speaks just enough of the protocol to be connected to."""

    async def talk(reader, writer):
        writer.write(f"INFO {json.dumps({'max_payload': 2**20, **info})}\r\n".encode())
        async for line in reader:
            if line.startswith(b"PING"):
                writer.write(b"PONG\r\n")

    return serving(talk)


class Proxy:
    """Stands before a real server, and can lose the next write or the reply to it."""

    def __init__(self, url):
        self.port = int(url.rpartition(":")[2])
        self.lose = None
        self.lost = asyncio.Event()

    async def talk(self, client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", self.port)
        await asyncio.gather(
            self._relay(client_reader, server_writer, "write", LOG.encode()),
            self._relay(server_reader, client_writer, "reply", b'"seq"'),
        )

    async def _relay(self, reader, writer, kind, mark):
        while frame := await reader.readline():
            if frame.startswith((b"PUB ", b"HPUB ", b"MSG ", b"HMSG ")):
                frame += await reader.readexactly(int(frame.split()[-1]) + 2)
            if self.lose == kind and mark in frame:
                self.lose = None
                self.lost.set()
            else:
                writer.write(frame)
        writer.close()


@pytest.mark.parametrize("version", ["2.9.10", "2.10.26", "2.10.3", "1.4.1"])
async def test_an_old_server_is_refused_by_name(connect, version):
    async with fake_server(version=version, jetstream=True) as url:
        with pytest.raises(BusError, match=rf"nats-server {version} .* 2\.10\.27") as refusal:
            await connect(url)

    assert refusal.value.code == "bus_too_old"


@pytest.mark.parametrize("version", ["2.10.27", "2.11.0-RC.1", "3.0.0"])
async def test_a_supported_server_is_accepted(team, version):
    async with fake_server(version=version, jetstream=True) as url:
        bus = await open_bus(url, team, "test", patient=False)
        assert bus._link.client.is_connected
        await bus.close()


async def test_a_server_without_jetstream_is_refused_with_the_cure(connect):
    port = free_port()
    server = await asyncio.create_subprocess_exec(
        nats_binary(), "-a", "127.0.0.1", "-p", str(port), stderr=asyncio.subprocess.PIPE
    )
    try:
        async for line in server.stderr:
            if b"Server is ready" in line:
                break
        with pytest.raises(BusError, match=r"no JetStream.*`-js`"):
            await connect(f"nats://127.0.0.1:{port}")
    finally:
        server.kill()
        await server.wait()


@pytest.mark.parametrize("login", ["ann:hunter2", "hunter2", "ann:p@hunter2", "ann:p%2Fhunter2"])
async def test_an_unreachable_bus_is_named_without_its_credentials(connect, caplog, login):
    places = [f"127.0.0.1:{free_port()}" for _ in range(2)]

    with pytest.raises(BusError) as refusal:
        await connect(",".join(f"nats://{login}@{place}" for place in places))

    assert refusal.value.code == "bus_unreachable"
    assert all(place in str(refusal.value) for place in places)
    assert "hunter2" not in str(refusal.value) + caplog.text


async def test_a_wrong_password_is_reported_and_not_repeated(connect, tmp_path, caplog):
    config = "authorization { user: ann, password: right }"
    with NatsServer(tmp_path, config=config) as server, pytest.raises(BusError) as refusal:
        await connect(f"nats://ann:hunter2@127.0.0.1:{server.port}")

    assert "authorization" in str(refusal.value).lower()
    assert "hunter2" not in str(refusal.value) + caplog.text


async def test_the_bus_carries_on_after_its_server_is_killed(team, tmp_path):
    with NatsServer(tmp_path) as server:
        bus = await open_bus(server.url, team, "test", patient=True)
        position = await bus.append(LOG, 0, b"before")
        await bus.depth("clerk", "work")
        receiving = asyncio.create_task(next_letter(bus))
        heard = asyncio.Queue()
        async with bus.listen("beat", heard.put_nowait):
            server.kill()
            appending = asyncio.create_task(bus.append(LOG, position, b"during"))
            while not bus._link.client.is_reconnecting:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(server.start)
            await appending
            await bus.send(letter(b"after"))
            await bus.signal("beat.clerk", b"alive", 10)

            assert await receiving == b"after"
            assert await asyncio.wait_for(heard.get(), 30) == b"alive"
            assert [record.data for record in await bus.read(LOG)] == [b"before", b"during"]
        await bus.close()


@pytest.mark.parametrize("waiting", [True, False], ids=["during a pull", "between pulls"])
async def test_a_deleted_consumer_is_recreated(connect, nats_url, team, monkeypatch, waiting):
    monkeypatch.setattr(lanes, "PULL_SECONDS", 0.5)
    bus, operator = await connect(nats_url), await nats.connect(nats_url)
    stream, jetstream = f"callboard-{team}-inbox-clerk", operator.jetstream()
    await bus.send(letter(b"first"))
    assert await next_letter(bus) == b"first"
    while (await jetstream.stream_info(stream)).state.messages:
        await asyncio.sleep(0.01)
    receiving = asyncio.create_task(next_letter(bus)) if waiting else next_letter(bus)
    while waiting and not (await jetstream.consumer_info(stream, "work")).num_waiting:
        await asyncio.sleep(0.01)

    await jetstream.delete_consumer(stream, "work")
    await operator.close()
    await bus.send(letter(b"second"))

    assert await receiving == b"second"


async def test_pulls_vary_in_length_so_that_no_replica_is_always_first_in_line(
    connect, nats_url, team, monkeypatch
):
    monkeypatch.setattr(lanes, "PULL_SECONDS", 0.05)
    bus, observer = await connect(nats_url), await nats.connect(nats_url)
    pulls = await observer.subscribe(f"$JS.API.CONSUMER.MSG.NEXT.callboard-{team}-inbox-clerk.work")
    await observer.flush()

    async with background(next_letter(bus)):
        lengths = [json.loads((await pulls.next_msg(30)).data)["expires"] for _ in range(20)]
    await observer.close()

    assert max(lengths) > 1.3 * min(lengths)


def test_closing_during_an_outage_leaves_nothing_running_on_uvloop(tmp_path, team):
    async def main():
        with NatsServer(tmp_path) as server:
            bus = await open_bus(server.url, team, "test", patient=False)
            server.kill()
            while (client := bus._link.client).is_connected:
                await asyncio.sleep(0.01)
            await client.publish("unsent", b"")
            await bus.close()
            await asyncio.sleep(0)
            return asyncio.all_tasks() - {asyncio.current_task()}

    assert uvloop.run(main()) == set()


@pytest.fixture
async def proxied(connect, nats_url, monkeypatch):
    """A proxy, a bus behind it, and the position of that bus's first entry."""
    proxy = Proxy(nats_url)
    async with serving(proxy.talk) as url:
        bus = await connect(url)
        position = await bus.append(LOG, 0, b"first")
        monkeypatch.setattr(link, "REQUEST_SECONDS", 0.5)
        yield proxy, bus, position


@pytest.mark.parametrize("lose", ["reply", "write"])
async def test_an_append_that_got_no_reply_is_stored_once_and_known_as_ours(proxied, lose):
    proxy, bus, first = proxied

    proxy.lose = lose
    second = await bus.append(LOG, first, b"second")

    assert proxy.lost.is_set()
    assert await bus.read(LOG) == [(first, b"first"), (second, b"second")]


async def test_an_append_is_known_as_ours_even_after_others_built_on_it(proxied, connect, nats_url):
    (proxy, bus, first), other = proxied, await connect(nats_url)

    proxy.lose = "reply"
    appending = asyncio.create_task(bus.append(LOG, first, b"second"))
    await proxy.lost.wait()
    second = (await other.read_last(LOG)).position
    await other.append(LOG, second, b"third")

    assert await appending == second


async def test_a_rivals_append_is_not_taken_for_our_lost_one(proxied, connect, nats_url):
    (proxy, bus, first), rival = proxied, await connect(nats_url)

    # The retry is lost too until the rival has written, however slow the machine.
    proxy.lose = "write"
    appending = asyncio.create_task(bus.append(LOG, first, b"ours"))
    await proxy.lost.wait()
    proxy.lose = "write"
    await rival.append(LOG, first, b"theirs")
    proxy.lose = None

    with pytest.raises(ConflictError):
        await appending
    assert [record.data for record in await bus.read(LOG)] == [b"first", b"theirs"]


@pytest.mark.full
@pytest.mark.parametrize("oldest", [True, False], ids=["oldest", "newest"])
async def test_one_of_three_racing_appends_wins_on_a_cluster(team, tmp_path, oldest):
    with NatsCluster(tmp_path, nats_binary(oldest=oldest)) as cluster:
        buses = [await open_bus(node.url, team, "test", patient=True) for node in cluster.nodes]
        winners, position = [], 0
        for lap in range(200):
            entries = [b"%d by %d" % (lap, writer) for writer in range(3)]
            outcomes = await asyncio.gather(
                *(bus.append(LOG, position, e) for bus, e in zip(buses, entries, strict=True)),
                return_exceptions=True,
            )
            assert sorted(type(each).__name__ for each in outcomes) == [
                "ConflictError",
                "ConflictError",
                "int",
            ]
            position = next(each for each in outcomes if isinstance(each, int))
            winners.append((position, entries[outcomes.index(position)]))

        info = await buses[0]._link.api(f"STREAM.INFO.callboard-{team}-journal-clerk", {})
        assert info["config"]["num_replicas"] == 3
        for bus in buses:
            assert await bus.read(LOG) == winners
            await bus.close()


async def test_a_stream_of_a_later_format_is_refused_untouched(nats_url, team):
    client = await nats.connect(nats_url)
    streams, name = client.jetstream(), f"callboard-{team}-journal-clerk"
    subjects, metadata = [f"callboard.{team}.journal.clerk.>"], {"callboard_format": "2"}
    await streams.add_stream(name=name, subjects=subjects, metadata=metadata)
    bus = await open_bus(nats_url, team, "test", patient=False)

    with pytest.raises(BusError, match="Upgrade callboard"):
        await bus.append("journal.clerk.t.0", 0, b"entry")
    assert (await streams.stream_info(name)).state.messages == 0
    await bus.close()
    await client.close()
