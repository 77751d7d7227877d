"""What every backend must do."""

import asyncio
import os
import subprocess
import sys
import uuid

import pytest

from callboard.bus.address import open_bus
from callboard.bus.base import ConflictError, Latest, Outgoing, Removal
from callboard.bus.nats import lanes
from callboard.bus.simulated import Broker, SimulatedBus


class Backend:
    def __init__(self, address):
        self.address, self.team = address, f"t{uuid.uuid4().hex}"
        self.broker, self.opened = Broker(), []

    async def connect(self):
        if self.address is None:
            bus = SimulatedBus(self.broker)
        else:
            bus = await open_bus(self.address, self.team, "test", patient=False)
        self.opened.append(bus)
        return bus

    async def disconnect(self, bus):
        self.opened.remove(bus)
        await bus.close()


@pytest.fixture(params=["sqlite", "nats", "simulated"])
async def backend(request, tmp_path):
    if request.param == "nats":
        address = request.getfixturevalue("nats_url")
    else:
        address = str(tmp_path / "store.db") if request.param == "sqlite" else None
    backend = Backend(address)
    yield backend
    for bus in backend.opened:
        await bus.close()


@pytest.fixture
async def bus(backend):
    return await backend.connect()


real = pytest.mark.parametrize("backend", ["sqlite", "nats"], indirect=True)


def letter(data, lane="work"):
    return Outgoing("clerk", lane, "router", "topic", data)


async def receive(bus, count, lane="work"):
    got = []
    while len(got) < count:
        got += await bus.receive("clerk", lane, count - len(got))
    return got


async def test_messages_arrive_in_order_on_their_own_lane(bus):
    for data in (b"1", b"2", b"3"):
        await bus.send(letter(data))
    await bus.send(letter(b"stop", "control"))

    assert await bus.peek("clerk", "work", 2) == [b"1", b"2"]
    assert await bus.depth("clerk", "work") == (3, 0)
    assert [(d.data, d.count) for d in await receive(bus, 3)] == [(b"1", 1), (b"2", 1), (b"3", 1)]
    assert [d.data for d in await receive(bus, 1, "control")] == [b"stop"]
    assert await bus.depth("clerk", "work") == (0, 3)


async def test_a_message_knows_whether_another_lane_holds_an_earlier_one(bus):
    await bus.send(letter(b"first", "control"))
    await bus.send(letter(b"second"))
    await bus.send(letter(b"third", "control"))
    [second] = await receive(bus, 1)
    assert await bus.has_earlier(second, "control", "topic")

    first, third = await receive(bus, 2, "control")
    assert await bus.has_earlier(second, "control", "topic")

    await bus.ack(first)
    await bus.ack(third)
    while await bus.has_earlier(second, "control", "topic"):
        await asyncio.sleep(0.01)


async def test_a_waiting_receiver_hears_another_connection(backend, bus):
    waiting = asyncio.create_task(receive(bus, 1))
    await (await backend.connect()).send(letter(b"hello"))

    assert [d.data for d in await waiting] == [b"hello"]


async def test_closing_hands_back_only_what_was_not_acknowledged(backend, bus):
    await bus.send(letter(b"done"))
    await bus.send(letter(b"owed"))
    done, owed = await receive(bus, 2)
    await bus.ack(done)
    await backend.disconnect(bus)

    other = await backend.connect()
    [again] = await receive(other, 1)
    assert (again.data, again.sequence, again.count) == (b"owed", owed.sequence, 2)
    assert await other.peek("clerk", "work", 9) == [b"owed"]


async def test_a_postponed_message_lets_later_ones_pass_and_comes_back(bus):
    await bus.send(letter(b"later"))
    await bus.postpone((await receive(bus, 1))[0], 0.3)
    await bus.send(letter(b"now"))

    assert [d.data for d in await receive(bus, 2)] == [b"now", b"later"]


async def test_a_lease_is_renewed_while_held_and_lapses_once_dropped(backend, monkeypatch):
    for module in ("nats.lanes", "nats.bus", "sqlite.inboxes", "sqlite.bus", "simulated"):
        monkeypatch.setattr(f"callboard.bus.{module}.LEASE_SECONDS", 1.5)
    holder, rival = await backend.connect(), await backend.connect()
    await holder.send(letter(b"long job"))
    [held] = await receive(holder, 1)
    taking = asyncio.create_task(receive(rival, 1))

    assert not (await asyncio.wait([taking], timeout=1.5 * lanes.LEASE_SECONDS))[0]
    holder.drop(held)
    assert (await taking)[0].count == 2


async def test_another_connection_can_keep_a_lease_for_its_holder(backend, monkeypatch):
    for module in ("nats.lanes", "nats.bus", "sqlite.inboxes", "sqlite.bus", "simulated"):
        monkeypatch.setattr(f"callboard.bus.{module}.LEASE_SECONDS", 1.5)
    holder, rival = await backend.connect(), await backend.connect()
    await holder.send(letter(b"long job"))
    [held], spare = await receive(holder, 1), await holder.reopen()
    assert holder.leased() == [held]
    holder.drop(held)
    taking = asyncio.create_task(receive(rival, 1))

    for _ in range(10):
        await spare.renew([held])
        assert not (await asyncio.wait([taking], timeout=0.2))[0]

    await spare.close()
    assert (await taking)[0].count == 2


async def test_an_append_needs_the_last_position(bus):
    first = await bus.append("journal.clerk.t.0", 0, b"one")
    await bus.append("journal.clerk.t.1", 0, b"another log")
    second = await bus.append("journal.clerk.t.0", first, b"two")

    for stale in (0, first):
        with pytest.raises(ConflictError):
            await bus.append("journal.clerk.t.0", stale, b"two")
    assert await bus.read("journal.clerk.t.0") == [(first, b"one"), (second, b"two")]
    assert await bus.read("journal.clerk.t.0", first) == [(second, b"two")]
    assert await bus.read("journal.clerk.t.0", limit=1) == [(first, b"one")]
    assert await bus.read_last("journal.clerk.t.0") == (second, b"two")
    assert await bus.read_last("journal.clerk.t.2") is None


async def test_of_racing_appends_exactly_one_wins_even_with_the_same_bytes(backend):
    buses = [await backend.connect() for _ in range(3)]
    for race in range(30):
        tries = [bus.append(f"journal.clerk.t.{race}", 0, b"same") for bus in buses * 2]
        outcomes = await asyncio.gather(*tries, return_exceptions=True)

        assert sorted(type(each).__name__ for each in outcomes) == ["ConflictError"] * 5 + ["int"]


async def test_a_commit_that_conflicts_sends_nothing(bus):
    await bus.commit("journal.clerk.t.0", 0, b"one", [letter(b"said")], Latest("t", 1, "a", b"s1"))
    with pytest.raises(ConflictError):
        await bus.commit(
            "journal.clerk.t.0", 0, b"two", [letter(b"no")], Latest("t", 2, "a", b"s2")
        )

    assert await bus.peek("clerk", "work", 9) == [b"said"]
    assert await bus.get_status("t") == b"s1"


async def test_the_highest_version_of_a_status_stands(backend, bus):
    other = await backend.connect()
    await bus.put_status(Latest("t", 5, "done", b"new"))
    await bus.put_status(Latest("t", 4, "running", b"old"))
    await other.put_status(Latest("t", 3, "running", b"older"))

    assert await other.get_status("t") == b"new"
    assert await other.get_status("unknown") is None


async def test_statuses_are_listed_newest_first_by_label_in_pages(bus):
    for n in range(80):
        await bus.put_status(Latest(f"t{n}", 1, "odd" if n % 2 else "even", b"%d" % n))
    await bus.put_status(Latest("t0", 2, "odd", b"moved"))

    page = await bus.list_status(["odd"], 3)
    rest = await bus.list_status(["odd"], 99, before=page[-1].position)
    assert [r.data for r in page] == [b"moved", b"79", b"77"]
    assert [int(r.data) for r in rest] == list(range(75, 0, -2))
    assert await bus.list_status(["odd"], 99, after=page[-1].position) == page[:-1]


async def test_statuses_are_a_feed_of_changes_in_which_a_replaced_one_frees_its_position(bus):
    for n in range(300):
        await bus.put_status(Latest(f"t{n}", 1, ["a", "b+", "c"][n % 3], b"%d" % n))
    [first] = await bus.statuses_after(["a"], 0, 1)
    assert await bus.status_at(first.position) == first.data == b"0"
    await bus.put_status(Latest("t0", 2, "b+", b"300"))

    page = await bus.statuses_after(["a", "b+"], 0, 5)
    rest = await bus.statuses_after(["a", "b+"], page[-1].position, 999)
    assert [int(r.data) for r in page + rest] == [n for n in range(1, 301) if n % 3 != 2]
    assert await bus.status_at(first.position) is None
    assert await bus.statuses_after(["a", "b+"], rest[-1].position, 999) == []


@pytest.mark.parametrize("subject", ["journal.clerk.t.0", "status.t"])
async def test_a_follower_is_woken_by_another_connection(backend, bus, subject):
    async with bus.follow(subject) as changed:
        await (await backend.connect()).commit(
            "journal.clerk.t.0", 0, b"one", status=Latest("t", 1, "a", b"s")
        )
        await changed.wait()

    assert len(await bus.read("journal.clerk.t.0")) == 1


async def test_blobs_of_any_size_are_kept_until_erased(bus):
    big = os.urandom(3 * 2**20 + 1)
    for topic in ("t", "t", "other"):
        await bus.put_blob(topic, "name", big)
    last = await bus.append("journal.clerk.t.0", 0, b"one")
    assert await bus.get_blob("t", "name") == big

    await bus.erase("t", ["journal.clerk.t.0"])
    assert await bus.get_blob("t", "name") is None
    assert await bus.get_blob("other", "name") == big
    with pytest.raises(ConflictError):
        await bus.append("journal.clerk.t.0", last, b"from a process that slept through it")


async def test_shredding_removes_what_is_named_and_nothing_beside_it(bus):
    for topic in ("a", "b", "c"):
        await bus.send(letter(topic.encode()))
        await bus.put_blob(topic, "name", b"blob")
        await bus.put_status(Latest(topic, 1, "running", b"status"))
        first = await bus.append(f"journal.clerk.{topic}.x", None, b"first")
        await bus.append(f"journal.clerk.{topic}.x", None, b"second")
    await bus.append("journal.clerk.d.y", None, b"another kind")
    queued = await bus.queued("clerk", "work")
    removal = Removal(
        messages=[("clerk", queued[0].position)],
        topics=["a"],
        blobs=[("b", "name")],
        records=[("journal.clerk.c.x", first)],
        logs=["journal.clerk.a.x"],
        statuses=["a"],
    )

    for _ in range(2):
        await bus.shred(removal)
        await bus.scrub()

    assert await bus.queued("clerk", "work") == queued[1:]
    assert await bus.queued("clerk", "work", 1) == queued[1:2]
    assert [await bus.get_blob(topic, "name") for topic in "abc"] == [None, None, b"blob"]
    assert [await bus.get_status(topic) for topic in "ab"] == [None, b"status"]
    assert [record.data for record in await bus.read("journal.clerk.c.x")] == [b"second"]
    assert sorted(await bus.topics_with_log("journal.clerk", "x")) == ["b", "c"]


async def test_a_listener_hears_current_signals_and_then_new_ones(backend, bus):
    early, late = asyncio.Queue(), asyncio.Queue()
    async with bus.listen("beat", early.put_nowait):
        await bus.signal("beat.a", b"current", 60)
        await bus.signal("other.a", b"not ours", 60)
        assert await early.get() == b"current"

    async with (await backend.connect()).listen("beat", late.put_nowait):
        assert await late.get() == b"current"
        await bus.signal("beat.b", b"new", 60)
        assert await late.get() == b"new"


WORKER = """
import asyncio, sys
from callboard.bus.address import open_bus
from callboard.bus.base import ConflictError

async def main():
    bus = await open_bus(sys.argv[1], sys.argv[2], "worker", patient=True)
    if sys.argv[3] == "hold":
        await bus.receive("clerk", "work", 1)
        print("holding", flush=True)
        await asyncio.Event().wait()
    won = 0
    while won < 25:
        last = await bus.read_last("journal.clerk.t.0")
        position, count = (last.position, int(last.data)) if last else (0, 0)
        try:
            await bus.append("journal.clerk.t.0", position, b"%d" % (count + 1))
            won += 1
        except ConflictError:
            pass
    await bus.close()

asyncio.run(main())
"""


def worker(backend, job):
    command = [sys.executable, "-c", WORKER, backend.address, backend.team, job]
    return subprocess.Popen(command, stdout=subprocess.PIPE)


@real
async def test_processes_racing_on_a_new_store_never_both_win(backend):
    workers = [worker(backend, "count") for _ in range(4)]
    assert [await asyncio.to_thread(each.wait) for each in workers] == [0] * 4

    records = await (await backend.connect()).read("journal.clerk.t.0")
    assert [int(record.data) for record in records] == list(range(1, 101))


@real
async def test_a_killed_process_loses_its_message_to_another(backend, bus):
    await bus.send(letter(b"job"))
    with worker(backend, "hold") as holder:
        assert await asyncio.to_thread(holder.stdout.readline) == b"holding\n"
        holder.kill()

    assert [(d.data, d.count) for d in await receive(bus, 1)] == [(b"job", 2)]


async def test_flagged_statuses_are_listed_while_they_stand_whoever_replaces_them(backend, bus):
    other = await backend.connect()
    for n in range(40):
        await bus.put_status(Latest(f"t{n}", 2, "open+", b"%d" % n))
    for n in range(1, 36):
        await other.put_status(Latest(f"t{n}", 3, "shut", b"shut"))
    await other.put_status(Latest("t37", 3, "open+", b"again"))
    await other.put_status(Latest("t38", 3, "ajar+", b"ajar"))
    await bus.put_status(Latest("t1", 1, "open+", b"late"))

    page = await bus.list_status(["open+"], 2)
    rest = await bus.list_status(["open+"], 99, before=page[-1].position)
    assert [r.data for r in page + rest] == [b"again", b"39", b"36", b"0"]
