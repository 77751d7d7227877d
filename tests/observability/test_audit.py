from collections import Counter

import pytest

from callboard.observability.audit import audit
from callboard.observability.timeline import timeline
from support.model_server import HANG, calls
from support.world import World, by_agent, in_turn, until, user, virtual


async def pay(order: str):
    return "paid"


TEAM = {
    "tools": {"pay": {"python": pay, "approval": ["checker", "human"]}},
    "agents": {
        "boss": {"instructions": "boss", "delegates": ["clerk"]},
        "clerk": {"instructions": "clerk", "tools": ["pay"]},
        "checker": {"instructions": "checker"},
    },
    "flows": {"main": "boss"},
}
TRIES = calls(("pay", {"order": "17"}), ("pay", {"order": "99"}), ("pai", {}), ("pay", {}))
SCRIPT = by_agent(
    boss=in_turn(calls(("clerk", {"task": "x"})), "done"),
    clerk=in_turn(TRIES, "done"),
    checker=lambda request: {"approve": "17" in user(request), "reason": "Policy."},
)


def of_kind(lines, kind):
    return [line for line in lines if line.kind == kind]


@virtual
async def test_the_trail_has_every_call_refusal_and_decision_and_sums_to_the_usage():
    async with World(TEAM, SCRIPT) as world:
        result = await world.approve(await world.run(), reason="Fine.")
        lines = audit(await world.record(result.id))

    assert {line.version for line in lines} == {1}
    assert [line.time for line in lines] == sorted(line.time for line in lines)
    assert [
        (n.step, n.caller, n.name, n.arguments, n.outcome) for n in of_kind(lines, "tool_call")
    ] == [
        ("boss", "boss", "clerk", {"task": "x"}, "completed"),
        ("clerk", "clerk", "pay", {"order": "17"}, "completed"),
    ]
    refusals = Counter((line.name, line.error.code) for line in of_kind(lines, "refusal"))
    assert refusals == Counter(
        [("pay", "rejected"), ("pai", "not_allowed"), ("pay", "bad_arguments")]
    )
    decisions = of_kind(lines, "decision")
    assert sorted(
        (n.caller, n.arguments["order"], n.outcome, n.details["reason"]) for n in decisions
    ) == [
        ("checker", "17", "approve", "Policy."),
        ("checker", "99", "reject", "Policy."),
        ("operator", "17", "approve", "Fine."),
    ]
    usage = result.usage
    assert len(of_kind(lines, "model_call")) == usage.model_calls == len(world.model.requests)
    assert sum(line.input_tokens for line in lines) == usage.input_tokens
    assert sum(line.output_tokens for line in lines) == usage.output_tokens
    assert sum(line.usd for line in lines) == pytest.approx(usage.usd) != 0


@virtual
async def test_each_message_is_listed_once_with_what_it_said():
    race = TEAM | {"flows": {"main": {"parallel": ["boss", "checker"]}}}
    async with World(race, SCRIPT) as world:
        result = await world.approve(await world.run("hello", session="s"))
        record = await world.record(result.id)

    messages = of_kind(audit(record), "message")
    ids = [line.details["id"] for line in messages]
    heard = {e.owner.message for entries in record.journals.values() for e in entries if e.heard}
    assert len(ids) == len(set(ids)) and heard <= set(ids)
    assert (messages[0].caller, messages[0].name) == ("operator", "submit")
    assert messages[0].arguments["input"] == "hello"
    assert "admit" in {line.name for line in messages}


@virtual
async def test_a_lost_call_a_cancellation_and_a_refused_budget_are_in_the_trail():
    async with World({"agents": {"a": {}}, "budget": {"tokens": 1000}}, lambda _: HANG) as world:
        task = await world.submit()
        await until(lambda: world.model.requests)
        await world.stop()
        await world.start()
        await until(lambda: len(world.model.requests) == 2)
        await world.result(await world.client.cancel(task.id, "Enough."))
        lines = audit(await world.record(task.id))
        costly = audit(await world.record((await world.run("x" * 5000)).id))

    assert [line.outcome for line in of_kind(lines, "model_call")] == ["lost", "cancelled"]
    assert [(n.caller, n.outcome) for n in of_kind(lines, "decision")] == [("operator", "cancel")]
    assert [(n.caller, n.name) for n in of_kind(costly, "refusal")] == [("a", "budget")]


async def odd(number):
    if number % 2 == 0:
        raise ValueError("even")
    return number


@pytest.mark.parametrize(
    ("step", "input", "branches", "missing"),
    [
        ({"parallel": ["a", "b"]}, 1, 2, 0),
        ({"map": "input", "do": "a", "concurrency": 2, "join": {"need": 3}}, [1, 2, 3, 5], 4, 1),
    ],
)
@virtual
async def test_a_join_shows_each_branch_once_however_they_were_batched(
    step, input, branches, missing
):
    team = {"agents": {"a": {"python": odd}, "b": {"python": odd}}, "flows": {"main": step}}
    async with World(team) as world:
        record = await world.record((await world.run(input)).id)

    sent = [line for line in audit(record) if line.name == "branches"]
    ended = [branch["index"] for line in sent for branch in line.arguments["ended"]]
    (join,) = [node for node in timeline(record).walk() if node.kind == "join"]
    assert sorted(ended) == list(range(branches))
    assert {line.step for line in sent} <= step.keys()
    assert (join.status, join.details) == ("completed", {"branches": branches, "missing": missing})
