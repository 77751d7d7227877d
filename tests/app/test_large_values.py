"""Large values, of which a process keeps one copy."""

import json
import uuid
from typing import Any

import pytest

from callboard import Agent, CallboardError, Team
from callboard.contracts import large

ROWS = [{"id": n, "tags": ["x" * 1000]} for n in range(1100)]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def spoil(rows):
    seen = [type(rows) is list, len(rows), len(rows[0]["tags"])]
    rows[0]["tags"].clear()
    rows.pop()
    return seen


@pytest.mark.parametrize("annotation", [None, Any, list, list[dict[str, Any]]], ids=str)
async def test_a_function_that_changes_a_large_input_changes_only_its_own_copy(bus, annotation):
    async def function(rows):
        return spoil(rows)

    function.__annotations__ = {"rows": annotation} if annotation else {}
    team = Team(f"t{uuid.uuid4().hex}", agents=[Agent("a", python=function)])
    held = large.decode_shared(json.dumps(ROWS, separators=(",", ":")).encode())

    assert (await team.run(ROWS, bus=bus)).output == [True, len(ROWS), 1]
    assert held == ROWS


async def test_results_and_events_hand_out_copies_of_a_large_value(bus):
    async def same(rows):
        return rows

    team = Team(f"t{uuid.uuid4().hex}", agents=[Agent("a", python=same)])
    held = large.decode_shared(json.dumps(ROWS, separators=(",", ":")).encode())
    async with team.start(bus) as client:
        task = await client.submit(ROWS)
        values = [(await task.result()).output]
        async for event in task.events():
            values += filter(None, map(event.data.get, ["input", "output"]))

    assert len(values) > 2
    assert [spoil(rows) for rows in values] == [[True, len(ROWS), 1]] * len(values)
    assert held == ROWS


@pytest.mark.full
async def test_an_input_of_too_many_small_values_is_refused_with_its_cure(monkeypatch):
    async def count(value):
        return len(value)

    monkeypatch.setattr(large, "MAX_PARSED_BYTES", 16 * 2**20)
    team, tiny = Team("t", agents=[Agent("a", python=count)]), [{"a": 1}] * 200_000

    with pytest.raises(CallboardError, match=r"once parsed.*Split it") as refusal:
        await team.run(tiny)
    assert refusal.value.code == "too_large"
    assert (await team.run([json.dumps(tiny)] * 2)).output == 2, "text is not its punctuation"
