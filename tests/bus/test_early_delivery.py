"""On SQLite, a receiver in the sender's process takes its turn before the message is stored."""

import asyncio

import pytest

from callboard.bus.base import BusError, ConflictError, Outgoing
from callboard.bus.sqlite.bus import SqliteBus
from support.world import World, system


def letter(actor, data=b"hello"):
    return Outgoing(actor, "work", "router", "topic", data, may_be_early=True)


async def ready(bus, *actors):
    """Start a receiver for each actor, on a bus that knows their inboxes to be empty."""
    receivers = [asyncio.create_task(bus.receive(a, "work", 9)) for a in (*actors, "first")]
    await asyncio.sleep(0)
    await bus.append("log.first", None, b"")
    # The first message that could have been early makes the bus reserve ids.
    await bus.commit("log.first", None, b"", [letter("first")])
    await bus.ack((await receivers.pop())[0])
    return receivers


async def pass_on(bus, receiving, log, *messages):
    [delivery] = await receiving
    return await bus.commit(log, 0, delivery.data, messages, ack=delivery, cause=delivery)


async def test_turns_that_follow_from_each_other_share_a_transaction(connect):
    bus, statements = await connect(), []
    first, second = await ready(bus, "a", "b")
    bus._db.writer.set_trace_callback(statements.append)

    positions = await asyncio.gather(
        bus.commit("log.sender", 0, b"", [letter("a")]),
        pass_on(bus, first, "log.a", letter("b")),
        pass_on(bus, second, "log.b"),
    )

    appends = [n for n, each in enumerate(statements) if each.startswith("INSERT INTO logs")]
    assert "COMMIT" not in statements[appends[0] : appends[2]]
    assert positions == sorted(positions)
    assert await bus.depth("a", "work") == await bus.depth("b", "work") == (0, 0)


async def test_nothing_follows_from_a_sender_that_lost_its_race(connect):
    bus, rival = await connect(), await connect()
    await rival.append("log.sender", 0, b"first")
    first, second = await ready(bus, "a", "b")

    outcomes = await asyncio.gather(
        bus.commit("log.sender", 0, b"", [letter("a")]),
        pass_on(bus, first, "log.a", letter("b")),
        pass_on(bus, second, "log.b"),
        return_exceptions=True,
    )

    assert [type(each) for each in outcomes] == [ConflictError] * 3
    assert await bus.read("log.a") == await bus.read("log.b") == bus.leased() == []
    assert await bus.depth("a", "work") == await bus.depth("b", "work") == (0, 0)


async def test_a_slow_receiver_stores_nothing_after_the_senders_transaction_failed(connect):
    bus = await connect()
    [receiving] = await ready(bus, "a")
    await bus._db.write(lambda: bus._db.execute("PRAGMA max_page_count = 1").fetchall())

    with pytest.raises(BusError, match="free some space"):
        await bus.commit("log.sender", 0, b"", [letter("a", b"x" * 100_000)])

    [delivery] = await receiving
    with pytest.raises(ConflictError):
        await bus.commit("log.a", 0, b"small", cause=delivery)
    assert bus.leased() == []


async def test_it_is_the_same_message_when_another_process_takes_it_over(connect, tmp_path):
    bus, other = await SqliteBus.open(tmp_path / "store.db", "team"), await connect()
    [receiving] = await ready(bus, "a")
    await other.send(letter("b", b"takes an id meanwhile"))

    sending = asyncio.create_task(bus.commit("log.sender", 0, b"", [letter("a")]))
    [early] = await receiving
    assert not sending.done()
    await bus.close()

    [again] = await other.receive("a", "work", 9)
    assert (again.sequence, again.count, again.data) == (early.sequence, 2, b"hello")
    assert await other.peek("b", "work", 9) == [b"takes an id meanwhile"]


async def test_a_flow_whose_every_turn_first_loses_a_race_calls_each_model_once(
    tmp_path, monkeypatch
):
    commit, lost, causes = SqliteBus.commit, set(), []

    async def lose_once(
        bus, subject, after, data, messages=(), status=None, ack=None, cause=None, more=()
    ):
        causes.append(cause)
        if cause and messages and (subject, after) not in lost:
            lost.add((subject, after))
            after = -1
        return await commit(bus, subject, after, data, messages, status, ack, cause, more)

    monkeypatch.setattr(SqliteBus, "commit", lose_once)
    agents = {name: {"instructions": name} for name in "abcd"}
    team = {"agents": agents, "flows": {"main": ["a", {"parallel": ["b", "c"]}, "d"]}}
    async with World(team, system, bus=tmp_path / "store.db") as world:
        result = await world.run()

        assert (result.status, result.output) == ("completed", "d")
        assert sorted(map(system, world.model.requests)) == list("abcd")
        assert any(cause and cause.is_withdrawn for cause in causes)
