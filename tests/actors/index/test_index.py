"""The index gives what a scan of every status would, wherever it has got to."""

import asyncio
import random
import uuid
import zlib
from collections import Counter
from contextlib import aclosing, suppress
from itertools import product

import pytest
from msgspec.structs import replace

from callboard.actors.index.builder import Builder, forget_tenant, keep_usage
from callboard.actors.index.durations import duration_of
from callboard.actors.index.pages import Pages
from callboard.actors.index.reader import Index
from callboard.actors.index.rows import DAY, HOUR, KINDS, Query, row_of, tenant_hash
from callboard.actors.runtime.keys import Keyring, founding_roles
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.address import open_bus
from callboard.bus.base import Latest
from callboard.bus.simulated import Broker, Faults, SimulatedBus
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import Outage
from callboard.contracts.status import ENDED
from support.statuses import START, History, status_of
from support.world import virtual

KEYS = Keyring.for_tests("test", founding_roles([]))


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    for name, size in {"LEAF_ROWS": 4, "CHILDREN": 3, "KEYS_PER_PAGE": 30}.items():
        monkeypatch.setattr(f"callboard.actors.index.builder.{name}", size)
    monkeypatch.setattr("callboard.actors.index.builder.LINES_PER_PAGE", 7)
    monkeypatch.setattr("callboard.actors.index.builder.MOST_HOURS", 6)


async def simulated_history(changes, seed=0, faults=None):
    history = History(SignedBus(SimulatedBus(Broker(seed, faults)), KEYS), random.Random(seed))
    for _ in range(changes):
        await history.change()
    return history


async def found(signed, query):
    return [status.task async for _, status in Index(signed).find(query) if status]


async def assert_complete(history):
    signed, newest_first = history.signed, list(history.stored.values())[::-1]
    middle = int(history.chance.uniform(START, history.now))
    for state, tenant, session, since in product(
        [None, "running", "waiting", "failed"],
        [None, "acme-ltd"],
        [None, "session-one"],
        [0, middle],
    ):
        assert await found(signed, Query(state, None, tenant, None, session, since)) == [
            each.task
            for each in newest_first
            if state in (None, each.result.status)
            and tenant in (None, each.tenant)
            and session in (None, each.session)
            and each.updated_at >= since
        ]
    assert await found(signed, Query(flow="other", submitter="alice")) == [
        each.task for each in newest_first if (each.flow, each.submitter) == ("other", "alice")
    ]
    for code, tenant, (since, until) in product(
        [None, "bad_output"], [None, "acme-ltd"], [(0, middle), (middle, middle + DAY / 2)]
    ):
        assert await found(signed, Query(tenant=tenant, since=since, until=until, code=code)) == [
            each.task
            for each in newest_first
            if code in (None, each.result.error and each.result.error.code)
            and tenant in (None, each.tenant)
            and since <= each.updated_at <= until
        ]
    for now in (middle, history.now):
        assert sorted([each.task async for each in Index(signed).active(now)]) == sorted(
            each.task
            for each in newest_first
            if (each.result.status == "running" and not each.is_asleep)
            or (each.result.status not in ENDED and each.is_due(now))
        )
    for kind, since, step in product(KINDS, [0, middle, middle // HOUR * HOUR], [DAY, HOUR, 1800]):
        expected, summed = Counter(), Counter()
        for each in history.used.values():
            parts = [(getattr(p, kind), p.usage) for p in each.spent if kind != "task"]
            parts += [(each.flow, each.result.usage)] * (kind == "task")
            for name, used in parts if each.updated_at >= since else ():
                key = tenant_hash(each.tenant), name, each.updated_at // step
                expected[key, "tokens"] += used.input_tokens + used.cached_tokens
                expected[key, "usd"] += round(used.known_usd * 10**9)
            for name in dict(parts) if each.updated_at >= since else ():
                key = tenant_hash(each.tenant), name, each.updated_at // step
                expected[key, "tasks"] += 1
                [(band, _)] = duration_of(each.updated_at - each.opened_at)
                expected[key, band] += each.result.status in ("completed", "failed")
        for _, time, tenant, name, counts, took in await Index(signed).usage(kind, since, step):
            key = tenant, name, time // step
            summed[key, "tokens"] += counts.input_tokens + counts.cached_tokens
            summed[key, "usd"] += counts.nano_usd
            summed[key, "tasks"] += counts.tasks
            summed.update({(key, band): tasks for band, tasks in took})
        assert summed == expected


async def purge_some(history, share):
    await keep_usage(history.signed)
    for status in list(history.stored.values()):
        if status.result.status in ENDED and history.chance.random() < share:
            await history.purge(status)


@pytest.mark.full
@pytest.mark.parametrize("seed", range(8))
@virtual
async def test_answers_are_complete_while_builders_race_and_crash(seed):
    history = await simulated_history(0, seed, Faults(delay=0.3, crash=0.01, pause=0.01))

    async def build_until_killed():
        bus = SimulatedBus(history.signed.bus.broker, on_crash=lambda: None)
        builder = Builder(SignedBus(bus, KEYS))
        with suppress(asyncio.CancelledError):
            while True:
                await builder.catch_up(history.chance.choice([0, 10]))
                await builder.trim()
                await asyncio.sleep(0.2)

    builders = []
    for _ in range(3):
        for _ in range(40):
            builders = [each for each in builders if not each.done()]
            if len(builders) < 3:
                builders.append(asyncio.create_task(build_until_killed()))
            await history.change()
        await assert_complete(history)
        await purge_some(history, 0.3)
    await assert_complete(history)
    assert max(node.level for node in (await Index(history.signed).pages.root()).nodes) >= 2


async def test_on_a_real_bus_answers_are_complete_with_no_index_with_a_tail_and_after_a_purge(bus):
    opened = await open_bus(bus, team := f"t{uuid.uuid4().hex}", "test", patient=True)
    try:
        keys = Keyring.for_tests(team, founding_roles([]))
        history = History(SignedBus(opened, keys), random.Random(1))
        for _ in range(2):
            for _ in range(25):
                await history.change()
            await assert_complete(history)
            await purge_some(history, 0.3)
    finally:
        await opened.close()


@pytest.mark.full
@virtual
async def test_usage_outlasts_tombstones_that_are_blank_or_deleted_and_their_rows_go():
    history = await simulated_history(60)
    signed, stored = history.signed, history.signed.bus.broker.statuses
    for status in list(history.stored.values()):
        done = replace(status.result, status="completed", waiting_for=[])
        await history.put(replace(status, result=done))
    await keep_usage(signed)
    for status in list(history.stored.values()):
        await history.put(replace(status, purged=True, opened_at=0))
    await assert_complete(history)

    await keep_usage(signed)
    for id in history.used:
        del stored[id]
    await keep_usage(signed)

    await assert_complete(history)
    rows = [zlib.decompress(page.data) for name, (_, page) in stored.items() if ".rows" in name]
    assert rows and all(page.endswith(b'"value":[]}}') for page in rows)


@pytest.mark.full
@virtual
async def test_no_page_holds_a_name_and_a_forgotten_tenant_leaves_only_its_sums():
    history = await simulated_history(60)
    signed, broker = history.signed, history.signed.bus.broker
    await keep_usage(signed)
    assert await Index(signed).tenant(tenant_hash("acme-ltd")) == "acme-ltd"

    await forget_tenant(signed, "acme-ltd")

    pages = [page for _, page in broker.statuses.values() if page.label == "index"]
    text = str([(page.topic, zlib.decompress(page.data)) for page in pages])
    assert "clerk" in text
    assert not any(name in text for name in ("ticket-", "session-", "-ltd"))
    assert "acme" not in str(broker.blobs) and "globex-ltd" in str(broker.blobs)
    await assert_complete(history)


@pytest.mark.full
@virtual
async def test_what_a_rare_filter_reads_grows_far_more_slowly_than_the_store(monkeypatch):
    async def reads(others):
        history, calls = await simulated_history(0), []
        await history.put(status_of("needle", "running", session="rare"))
        await history.put(status_of("odd", "failed", START - 1, code="rare"))
        for number in range(others):
            await history.put(status_of(f"t{number}", "waiting", START + number, due=START + DAY))
        await keep_usage(signed := history.signed)

        def counted(read):
            async def call(*arguments, **named):
                answer = await read(*arguments, **named)
                calls.append(len(answer) if isinstance(answer, list) else 1)
                return answer

            return call

        for name in ("get_status", "status_at", "statuses_after"):
            monkeypatch.setattr(signed.bus, name, counted(getattr(signed.bus, name)))
        assert await found(signed, Query(session="rare")) == ["needle"]
        assert await found(signed, Query(code="rare")) == ["odd"]
        assert await found(signed, Query(until=START - 1)) == ["odd"]
        assert [each.task async for each in Index(signed).active(START + 1000)] == ["needle"]
        lines = await Index(signed).usage("task")
        assert sum(line.counts.tasks for line in lines) == others + 2
        return sum(calls)

    assert await reads(971) < 2 * await reads(107)


@pytest.mark.full
@virtual
async def test_an_index_from_before_codes_is_extended_and_still_finds_them(monkeypatch):
    history = await simulated_history(50)
    with monkeypatch.context() as earlier:
        earlier.setattr(
            "callboard.actors.index.reader.row_of",
            lambda *given: replace(row_of(*given), error=None),
        )
        await keep_usage(history.signed)
    for _ in range(50):
        await history.change()
    await keep_usage(history.signed)

    await assert_complete(history)


@pytest.mark.full
@virtual
async def test_a_steady_purge_of_old_tasks_does_not_make_usage_read_every_leaf(monkeypatch):
    history, age = await simulated_history(0), 100
    for number in range(3 * age):
        await history.put(status_of(f"t{number}", time=START + number))
        if number >= age:
            await keep_usage(history.signed)
            await history.purge(history.stored[f"t{number - age}"])
    read, rows = [], Pages.rows
    monkeypatch.setattr(Pages, "rows", lambda self, start: read.append(start) or rows(self, start))

    lines = await Index(history.signed).usage("task")

    assert sum(line.counts.tasks for line in lines) == 3 * age
    assert len(read) == 1


@virtual
async def test_a_sleeper_is_not_read_until_it_is_due_unless_it_also_waits_out_an_outage(
    monkeypatch,
):
    history = await simulated_history(0)
    for number in range(40):
        await history.put(status_of(f"t{number}", "running", due=START + number, is_asleep=True))
    outage = Outage("clerk", "model:default", "Down.", START, START + DAY)
    parked = history.stored["t39"]
    await history.put(replace(parked, result=replace(parked.result, outages=[outage])))
    await keep_usage(signed := history.signed)
    read, status_at = [], signed.bus.status_at
    monkeypatch.setattr(signed.bus, "status_at", lambda at: read.append(at) or status_at(at))

    assert {each.task async for each in Index(signed).active(START + 1)} == {"t0", "t1", "t39"}
    assert len(read) == 3


@virtual
async def test_a_task_that_changes_while_the_active_are_listed_is_listed_once():
    history = await simulated_history(0)
    for number in range(40):
        await history.put(status_of(f"t{number}", "running"))
    await keep_usage(history.signed)

    async with aclosing(Index(history.signed).active(START)) as statuses:
        listed = [await anext(statuses)]
        for id in ("t0", "t39"):
            await history.put(status_of(id, "running"))
        listed += [each async for each in statuses]

    assert sorted(each.task for each in listed) == sorted(history.stored)


@pytest.mark.full
@pytest.mark.parametrize("page", ["root", "running", "waiting", "asleep", "0-0.rows-0"])
@virtual
async def test_listings_do_without_a_page_that_was_altered(page):
    history = await simulated_history(60)
    active = {each.task async for each in Index(history.signed).active(history.now)}
    await keep_usage(signed := history.signed)
    altered = zlib.decompress(await signed.bus.get_status(f"index.{page}")).replace(b"[", b"[ ", 1)
    await signed.bus.put_status(Latest(f"index.{page}", 2**40, "index", zlib.compress(altered)))

    assert await found(signed, Query()) == list(history.stored)[::-1]
    assert {each.task async for each in Index(signed).active(history.now)} == active
    if page == "root":
        with pytest.raises(CallboardError, match="does not verify") as raised:
            await Index(signed).usage("task")
        assert raised.value.code == "bad_index"


@virtual
async def test_a_forged_status_adds_no_usage():
    history = await simulated_history(0)
    forged = history.signed.latest(status_of("forged"), 1, {})
    await history.signed.bus.put_status(forged._replace(data=forged.data.replace(b"main", b"mine")))
    await keep_usage(history.signed)

    [line] = await Index(history.signed).usage("task")
    assert (line.counts.tasks, line.counts.unverified) == (0, 1)
