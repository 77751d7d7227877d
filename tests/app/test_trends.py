"""Plots' figures: their accuracy, what they cost to read, and pages from before they were kept."""

from math import ceil

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard._operations.trends import trends_of
from callboard.actors.index.builder import Builder
from callboard.actors.index.durations import duration_of, merged, percentile
from callboard.actors.index.pages import Node, Pages
from callboard.actors.index.rows import DAY, HOUR, Line
from callboard.contracts.status import Spent
from callboard.contracts.usage import Usage
from support.statuses import History, status_of
from support.world import World, virtual


@pytest.mark.full
@given(st.lists(st.floats(0.001, 400 * DAY), min_size=1), st.sampled_from([50, 95]))
def test_a_percentile_is_within_a_tenth_of_the_true_one(seconds, percent):
    exact = sorted(seconds)[ceil(len(seconds) * percent / 100) - 1]
    assert percentile(merged(map(duration_of, seconds)), percent) == pytest.approx(exact, rel=0.1)


@given(st.lists(st.none() | st.integers(0, 10**10)))
def test_a_sum_keeps_the_cost_of_its_priced_calls_in_any_order(nanos):
    total = sum((Usage(1, usd=None if n is None else n / 1e9) for n in nanos), Usage())
    known = sum(filter(None, nanos)) / 1e9
    assert (total.usd, total.partial_usd) == ((None, known) if None in nanos else (known, 0))


def test_pages_with_no_durations_or_step_still_open():
    line = msgspec.json.decode('["task",5,null,"main",[1,0,1,7,3,13,0,0,0,0,0]]', type=Line)
    node = msgspec.json.decode('[1,0,9,[null,null],5,null,[5,5],{"task":1}]', type=Node)
    assert (line.counts.nano_usd, line.durations, node.step) == (13, (), DAY)


@pytest.mark.full
@virtual
async def test_a_days_plot_reads_no_leaf_that_has_a_parent_and_merges_small_parts(monkeypatch):
    monkeypatch.setattr("callboard.actors.index.builder.LEAF_ROWS", 2)
    async with World({"agents": {"a": {}}}) as world:
        signed, now = world.service.connection.signed, world.service.now()
        history = History(signed, None)
        for n in range(128):
            spent = (Spent("a", "m", Usage(1, 1, 1, n % 8)),)
            await history.put(status_of(f"t{n}", time=now - n * 600, spent=spent, flow=f"f{n % 8}"))
        await Builder(signed).catch_up()
        read, get = [], Pages.get
        monkeypatch.setattr(Pages, "get", lambda *given: read.append(given[1]) or get(*given))

        trends = await trends_of(world.service, HOUR, 24, "flow")

    assert set(read) == {"root", "2-0.task-0"}
    assert trends.total.whole.tasks == 128
    parts = [(part.key, part.merges, part.whole.usage.usd) for part in trends.parts]
    assert parts == [*((f"f{n}", 0, 16 * n) for n in (7, 6, 5, 4, 3)), (None, 3, 48)]
