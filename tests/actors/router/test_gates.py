"""Gates: what a person is shown, what each decision does, and when a task counts as waiting."""

import asyncio

import pytest

from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import Decide
from support.flows import after, ending, notes, team
from support.world import World, until, virtual

GATE = {"gate": "blocking"}


@virtual
async def test_a_gate_holds_the_task_and_passes_its_input_on_as_edited():
    async with World(team(["a", GATE, "b"])) as world:
        held = [await world.run() for _ in range(3)]
        assert [result.status for result in held] == ["waiting"] * 3
        assert len(world.model.requests) == 3

        assert (await world.approve(held[0])).output == "B(A(go))"
        assert (await world.approve(held[1], "edited")).output == "B(edited)"
        assert (await world.approve(held[2], None)).output == "B(null)"


@virtual
async def test_the_reviewer_sees_what_is_asked_why_and_how_sure_the_agent_was():
    guess = {"intent": "refund", "confidence": 0.4, "alternatives": ["cancel"]}
    gate = GATE | {"when": "same.confidence < 0.5", "question": "Is it a {{ same.intent }}?"}

    async with World(team(["same", gate | {"input": "{{ same.intent }}"}])) as world:
        [asked] = (await world.run(guess)).waiting_for
        sure = await world.run(guess | {"confidence": 0.9})
        assert await world.client.approvals() == [asked]

    assert (asked.kind, asked.question, asked.input) == ("gate", "Is it a refund?", "refund")
    assert "same.confidence < 0.5" in asked.reason
    assert (asked.confidence, asked.alternatives) == (0.4, ["cancel"])
    assert (sure.status, sure.output) == ("completed", "refund")


@virtual
async def test_alternatives_are_shown_without_a_confidence():
    async with World(team(GATE | {"input": {"alternatives": ["x", "y"]}})) as world:
        [asked] = (await world.run()).waiting_for

    assert (asked.confidence, asked.alternatives) == (None, ["x", "y"])


@virtual
async def test_a_rejection_fails_the_task_with_the_reason():
    async with World(team([GATE | {"as": "review"}, "a"])) as world:
        result = await world.reject(await world.run(), "Too rude.")

    assert ending(result) == ("failed", "rejected", "review")
    assert (result.error.message, world.model.requests) == ("Too rude.", [])


@virtual
async def test_a_rejection_runs_else_which_the_gates_timeout_does_not_cover():
    flow = GATE | {"timeout": 10, "else": ["same", "slow", {"value": "{{ same }}"}]}

    async with World(team(flow, slow=after(20, None))) as world:
        result = await world.reject(await world.run(), "Too rude.")

    assert result.output == {"value": "go", "reason": "Too rude."}


@virtual
async def test_a_timeout_runs_else_or_fails():
    gate = GATE | {"timeout": "1m"}

    async with World(team(gate, {"other": gate | {"else": "same"}})) as world:
        tasks = [await world.submit(), await world.submit(flow="other")]
        await asyncio.sleep(59)
        assert len(await world.client.approvals()) == 2
        await asyncio.sleep(2)
        failed, passed = [await world.result(task) for task in tasks]
        assert await world.client.approvals() == []

    assert ending(failed) == ("failed", "timeout", "gate")
    assert passed.output["value"] == "go" and "Timeout" in passed.output["reason"]


@pytest.mark.parametrize(("decided_at", "status"), [(50, "completed"), (70, "failed")])
@virtual
async def test_with_no_actor_running_a_decision_counts_only_if_made_in_time(decided_at, status):
    async with World(team(GATE | {"timeout": 60})) as world:
        held = await world.run()
        await world.stop()
        await asyncio.sleep(decided_at)
        # As a client in another language would: ours refuses a late decision itself.
        decision = Decide(held.waiting_for[0].id, "approve")
        await world.signed.send(world.service.requests.message(held.id, decision, held.trace_id))
        await asyncio.sleep(60)
        with pytest.raises(CallboardError, match="too late"):
            await world.client.approve(held.id)
        await world.start()

        assert (await world.result(world.client.task(held.id))).status == status


@virtual
async def test_a_deadline_ends_a_waiting_task_and_withdraws_its_question():
    async with World(team(GATE)) as world:
        held = await world.run(deadline=30)
        await asyncio.sleep(31)

        assert ending(await world.client.task(held.id).result()) == ("failed", "deadline", "gate")
        assert await world.client.approvals() == []


@pytest.mark.parametrize("gate", [{"gate": "advisory"}, GATE | {"rate": 1}])
@virtual
async def test_an_advisory_or_sampled_item_is_queued_without_holding_the_task(gate):
    async with World(team([gate, "a"])) as world:
        result = await world.run()
        [review] = await world.client.approvals()
        assert (result.output, result.waiting_for) == ("A(go)", [])
        assert (review.advisory, review.input) == (True, "go")

        task = await world.client.reject(review.id, "Wrong.")
        await asyncio.sleep(1)

        assert await world.client.approvals() == []
        assert await task.result() == result


@virtual
async def test_when_holds_the_task_and_rate_samples_the_rest():
    async with World(team(GATE | {"when": "input > 5", "rate": 1})) as world:
        assert [(await world.run(n)).status for n in (9, 1)] == ["waiting", "completed"]
        assert [question.advisory for question in await world.client.approvals()] == [False, True]


@pytest.mark.full
@virtual
async def test_sampling_picks_its_share_and_the_same_items_whenever_a_task_is_run():
    async def sampled(id, rate):
        flow = {"map": "range(200) | list", "do": {"gate": "advisory", "rate": rate}}
        async with World(team(flow)) as world:
            await world.run(id=id)
            return {question.input for question in await world.client.approvals()}

    picked = await sampled("one", 0.25)

    assert 30 < len(picked) < 70
    assert picked == await sampled("one", 0.25) != await sampled("two", 0.25)
    assert await sampled("one", 0) == set()


@virtual
async def test_a_task_is_waiting_only_once_its_other_branches_can_do_no_more():
    async with World(team({"parallel": [GATE, ["slow", "a"]]}, slow=after(20, "x"))) as world:
        task = await world.submit()
        await until(world.client.approvals)
        assert (await task.status()).status == "running"

        held = await world.result(task)

        assert (held.status, held.usage.model_calls) == ("waiting", 1)
        assert (await world.approve(held)).output == {"branch_1": "go", "a": "A(x)"}


@virtual
async def test_a_task_is_not_waiting_for_a_gate_that_has_lost_a_race():
    async with World(team({"parallel": [GATE, "a"], "join": {"first": True}})) as world:
        result = await world.run()

        assert (result.status, notes(result)) == ("completed", [("branch_1", "cancelled")])
        assert await world.client.approvals() == []


@virtual
async def test_a_joins_timeout_withdraws_a_gate_inside_it():
    async with World(team({"parallel": [GATE, "a"], "join": {"need": 1, "timeout": 30}})) as world:
        held = await world.run()
        await asyncio.sleep(31)

        result = await world.client.task(held.id).result()
        assert (held.status, notes(result)) == ("waiting", [("branch_1", "timeout")])
        with pytest.raises(CallboardError, match="withdrawn"):
            await world.approve(held)


@virtual
async def test_each_item_of_a_map_has_its_own_question():
    flow = {"map": "input", "do": GATE, "concurrency": 2, "join": {"need": 2}}

    async with World(team(flow)) as world:
        held = await world.run(["x", "x", "z"])
        assert [question.input for question in held.waiting_for] == ["x", "x"]
        held = await world.reject(held)
        assert [question.input for question in held.waiting_for] == ["x", "z"]
        result = await world.approve(await world.approve(held, "y"))

    assert (result.output, notes(result)) == ([None, "y", "z"], [("gate", "rejected")])


@virtual
async def test_a_gate_in_a_loop_asks_afresh_each_round():
    review = GATE | {"as": "review", "else": {"value": "{{ previous.reason }}", "as": "note"}}

    async with World(team({"loop": ["a", review], "until": "review != note"})) as world:
        first = await world.run()
        second = await world.reject(first, "shorter")
        with pytest.raises(CallboardError, match="first decision stands"):
            await world.approve(first)

        assert (await world.approve(second)).output == "A(shorter)"


@virtual
async def test_of_decisions_sent_at_once_exactly_one_stands():
    async with World(team(GATE)) as world:
        held = await world.run()
        id, other = held.waiting_for[0].id, world.client_of("reviewer_one")

        answers = await asyncio.gather(
            world.client.approve(id, 0), other.approve(id, 1), return_exceptions=True
        )

        [loser] = [n for n, answer in enumerate(answers) if isinstance(answer, CallboardError)]
        assert answers[loser].code == "already_decided"
        assert (await world.result(answers[1 - loser])).output == 1 - loser


@virtual
async def test_a_submitter_cannot_approve_their_own_task():
    async with World(team(GATE)) as world:
        held = await world.run(by="alice")

        with pytest.raises(CallboardError, match="lacks the role 'approve'"):
            await world.client_of("alice").approve(held.id)


@virtual
async def test_a_decision_sent_while_every_process_is_stopped_is_applied_before_a_wait_returns():
    async with World(team(["a", GATE, "b", GATE])) as world:
        held = await world.run()
        await world.stop()
        assert await world.client.task(held.id).result() == held

        wait = asyncio.ensure_future((await world.client.approve(held.id)).result())
        await asyncio.sleep(3600)
        assert not wait.done()
        await world.start()

        assert [question.input for question in (await wait).waiting_for] == ["B(A(go))"]
        assert len(world.model.requests) == 2
