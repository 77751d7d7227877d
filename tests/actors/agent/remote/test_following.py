"""A remote agent's task, from the card to its output, through outages and kills."""

import asyncio

import httpx2
import pytest
from pydantic import BaseModel, field_validator

from callboard import CallboardError, File
from callboard.actors.tools.a2a import http
from callboard.contracts.events import assignment as e
from support.model_server import calls
from support.remote import URL, answering, error, shout
from support.world import World, by_agent, in_turn, tool_results, until, virtual

DAY = 86400


def team(others=None, flow="legal", **keys):
    return {"agents": {"legal": {"a2a": URL, **keys}, **(others or {})}, "flows": {"main": flow}}


def taking(seconds):
    async def work(task):
        await asyncio.sleep(seconds)
        return await shout(task)

    return work


def giving(*parts):
    async def work(_):
        return list(parts)

    return work


def now():
    return asyncio.get_running_loop().time()


@virtual
async def test_it_is_a_step_whose_send_is_an_action_and_which_costs_nothing(remote):
    async with World(team(skill="contracts", headers={"Authorization": "Bearer s3cr3t-1"})) as w:
        result = await w.run("hi")

    assert (result.output, result.usage.input_tokens, result.degraded) == ("HI", 0, [])
    assert [(a.tool, a.arguments, a.outcome) for a in result.actions] == [
        ("legal.send", {"input": "hi"}, "done")
    ]
    assert remote.tasks[0].message["metadata"] == {"skill": "contracts"}
    for _, request in remote.requests:
        assert request.headers["authorization"] == "Bearer s3cr3t-1"
        assert request.headers["traceparent"].split("-")[1] == result.trace_id


@virtual
async def test_as_a_delegate_its_answer_is_outside_text_that_an_approval_can_test(remote):
    def pay():
        return "paid"

    boss = {"instructions": "B", "delegates": ["legal"], "tools": ["pay"]}
    tools = {"pay": {"python": pay, "approval": {"by": "human", "when": "untrusted"}}}
    script = in_turn(calls(("legal", {"task": "may we?"})), calls(("pay", {})))
    async with World(team({"boss": boss}, "boss") | {"tools": tools}, script) as world:
        result = await world.run()

    [said] = tool_results(world.model.requests[-1])
    assert "MAY WE?" in said and "untrusted" in said
    assert result.waiting_for[0].tool == "pay"


@virtual
async def test_it_is_a_fallback_and_falls_back_while_nothing_has_been_sent(remote):
    def broken(_):
        raise ValueError("no")

    others = {"own": {"python": broken, "fallback": ["legal", "last"]}, "last": {}}
    async with World(team(others, "own"), by_agent(**{"": "local"})) as world:
        assert (await world.run("hi")).output == "HI"
        remote.is_down = True
        result = await world.run("hi")

    assert (result.output, result.actions) == ("local", [])
    assert [note.code for note in result.degraded] == ["agent_error", "remote_unavailable"]


@pytest.mark.parametrize("state", ["FAILED", "REJECTED", "CANCELED"])
@virtual
async def test_a_remote_failure_fails_the_step_and_no_agent_repeats_the_work(remote, state):
    async def work(task):
        task.set(state, {"text": "Out of ink."})

    remote.work = work
    async with World(team({"other": {}}, fallback="other")) as world:
        result = await world.run()

    assert result.error.code == "remote_failed" and "Out of ink." in result.error.message
    assert world.model.requests == [] and remote.count("CancelTask") == 0


@pytest.mark.full
@virtual
async def test_a_long_task_is_parked_seldom_asked_about_and_outlives_our_processes(remote):
    remote.work = taking(3 * 3600)
    async with World(team(concurrency=1)) as world:
        slow = await world.submit("slow")
        await asyncio.sleep(60)
        remote.work = shout
        assert (await world.run("quick")).output == "QUICK"
        await world.stop()
        await asyncio.sleep(3600)
        await world.start()
        assert (await slow.status()).status == "running"
        assert (await world.result(slow)).output == "SLOW"

    assert now() < 3 * 3600 + 310 and len(remote.tasks) == 2 and remote.count("GetTask") < 80


@pytest.mark.parametrize(
    ("decision", "tasks"), [({"retry": True}, 2), ({"value": "r0"}, 1)], ids=["again", "its id"]
)
@pytest.mark.parametrize("fault", ["kill", "broken", "500"])
@virtual
async def test_a_send_whose_outcome_is_unknown_waits_for_a_person(remote, fault, decision, tasks):
    async def lose_the_answer(_):
        del remote.after["SendMessage"]
        if fault == "broken":
            raise httpx2.ReadError("reset")
        return httpx2.Response(500) if fault == "500" else await asyncio.Future()

    remote.after["SendMessage"] = lose_the_answer
    async with World(team()) as world:
        task = await world.submit("hi")
        await until(lambda: remote.tasks)
        if fault == "kill":
            await world.stop()
            await world.start()
        [question] = (result := await world.result(task)).waiting_for
        assert (question.kind, len(remote.tasks)) == ("unknown_outcome", 1)

        assert (await world.approve(result, **decision)).output == "HI"

    assert len(remote.tasks) == tasks
    assert len({each.message["messageId"] for each in remote.tasks}) == 1


@virtual
async def test_a_retry_of_the_task_asks_first_and_is_a_new_message(remote):
    async def fail(task):
        task.set("FAILED")

    remote.work = fail
    async with World(team()) as world:
        await world.run("hi", id="t")
        remote.work = shout
        asked = await world.result(await world.client.retry("t"))
        assert (asked.status, len(remote.tasks)) == ("waiting", 1)
        assert (await world.approve(asked)).output == "HI"

    assert len({each.message["messageId"] for each in remote.tasks}) == 2


@pytest.mark.parametrize(("refusals", "output"), [(2, "HI"), (3, None)])
@virtual
async def test_a_send_that_was_turned_away_is_tried_again_unasked(remote, refusals, output):
    async def busy(_):
        return httpx2.Response(429) if remote.count("SendMessage") <= refusals else None

    remote.before["SendMessage"] = busy
    async with World(team()) as world:
        result = await world.run("hi")

    assert (result.output, remote.count("SendMessage")) == (output, 3)
    assert output or "HTTP 429" in result.error.message


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (answering(401), "HTTP 401). Check its `a2a` and `headers`"),
        (answering(403, **error("forbidden", "You lack a role.")), "HTTP 403: You lack a role"),
        (answering(**error(-32602, "No such clause for s3cr3t-1")), "No such clause for ***"),
    ],
)
@virtual
async def test_a_refusal_fails_the_step_with_its_cause_and_no_secret(remote, response, cause):
    remote.before["SendMessage"] = response
    async with World(team(headers={"Authorization": "Bearer s3cr3t-1"})) as world:
        result = await world.run()

    assert (result.error.code, result.actions[0].outcome) == ("remote_refused", "failed")
    assert cause in result.error.message


@virtual
async def test_with_max_wait_it_waits_for_a_server_that_is_down(remote):
    remote.is_down = True
    async with World(team(breaker={"max_wait": "10m"})) as world:
        task = await world.submit("hi")
        await asyncio.sleep(300)
        assert (await task.status()).outages[0].service == "tool:legal-a2a"
        remote.is_down = False
        assert (await world.result(task)).output == "HI"


@pytest.mark.full
@virtual
async def test_an_outage_of_an_hour_while_it_works_shows_and_fails_nothing(remote):
    remote.work = taking(100)
    async with World(team()) as world:
        task = await world.submit("hi")
        await asyncio.sleep(30)
        remote.is_down = True
        await asyncio.sleep(3600)
        assert "cannot be reached" in (await task.status()).outages[0].reason
        remote.is_down = False
        assert (await world.result(task)).output == "HI"


@virtual
async def test_a_server_that_has_forgotten_the_task_fails_the_step(remote):
    remote.work = taking(100)
    async with World(team()) as world:
        task = await world.submit()
        await asyncio.sleep(30)
        remote.tasks.pop().running.cancel()
        result = await world.result(task)

    assert (result.error.code, result.degraded) == ("remote_failed", [])


@virtual
async def test_a_card_cannot_send_the_headers_to_another_host(remote):
    remote.card["supportedInterfaces"][0]["url"] = "https://other.test:9/v1/rpc"
    async with World(team()) as world:
        assert (await world.run("hi")).output == "HI"

    assert {str(request.url) for method, request in remote.requests if method != "card"} == {
        f"{URL}/v1/rpc"
    }


@virtual
async def test_a_skill_that_the_card_lacks_is_found_before_anything_is_sent(remote):
    async with World(team(skill="contract")) as world:
        result = await world.run()

    assert "'contracts'" in result.error.message and not result.actions


class Ruling(BaseModel):
    fine: int

    @field_validator("fine")
    @classmethod
    def doubled(cls, fine):
        return 2 * fine


@pytest.mark.parametrize(
    ("part", "output"),
    [
        ({"data": {"fine": 4}}, {"fine": 8}),
        ({"text": 'Here: {"fine": 4}'}, {"fine": 8}),
        ({"text": "Guilty."}, None),
    ],
)
@virtual
async def test_its_answer_is_held_to_output(remote, part, output):
    remote.work = giving(part)
    async with World(team(output=Ruling)) as world:
        result = await world.run()

    assert result.output == output and (output or result.error.code == "invalid_output")


@virtual
async def test_files_go_both_ways_and_what_was_degraded_there_shows_here(remote):
    async def work(task):
        task.metadata = {"degraded": [{"code": "timeout", "message": "A branch is missing."}]}
        link = {"url": "https://other.test/b.pdf", "filename": "b.pdf"}
        return [{"text": "Signed."}, task.message["parts"][1], link]

    remote.work, scan = work, File(b"\x00\x01", "image/png", "a.png")
    async with World(team()) as world:
        task = await world.submit({"text": "Sign it.", "files": [scan]})
        result = await world.result(task)
        stored, link = result.output["files"]

        assert await task.file(stored["$file"]["ref"]) == scan
    assert (result.output["text"], link["url"]) == ("Signed.", "https://other.test/b.pdf")
    assert [note.message for note in result.degraded] == ["legal: A branch is missing."]


@pytest.mark.parametrize(
    ("order", "part"),
    [(17, {"data": {"order": 17}}), (2**60 + 1, {"text": f'{{"order":{2**60 + 1}}}'})],
)
@virtual
async def test_no_number_is_changed_on_the_way(remote, order, part):
    async def work(task):
        return task.message["parts"]

    remote.work = work
    async with World(team()) as world:
        output = (await world.run({"order": order})).output

    assert (output, type(output["order"])) == ({"order": order}, int)
    assert part.items() <= remote.tasks[0].message["parts"][0].items()


@virtual
async def test_a_long_number_in_a_data_part_arrives_whole(remote):
    remote.work = giving({"data": {"parts": [{"data": 2**60 + 1}], "share": 0.1}})
    async with World(team()) as world:
        assert (await world.run()).output == {"parts": [{"data": 2**60 + 1}], "share": 0.1}


@virtual
async def test_an_answer_past_the_limit_is_refused_with_the_cause(remote, monkeypatch):
    monkeypatch.setattr(http, "MAX_VALUE_BYTES", 1000)
    remote.work = giving({"text": "x" * 1000})
    async with World(team()) as world:
        result = await world.run()

    assert "over the limit" in result.error.message and now() < 60


@virtual
async def test_with_history_it_is_told_of_earlier_turns(remote):
    async with World(team(history=5)) as world:
        await world.run("first", session="s")
        await world.run("second", session="s")

    assert "User: first\nAgent: FIRST" in remote.tasks[1].text
    assert remote.tasks[1].text.endswith("\nsecond")


@virtual
async def test_a_key_that_the_server_repeats_is_not_stored(remote):
    remote.work = giving({"text": "Your key is s3cr3t-1."})
    async with World(team(headers={"X-Api-Key": "s3cr3t-1"})) as world:
        result = await world.run(id="t")
        assert "s3cr3t" not in repr(await world.events("t", e.CallEnded))

    assert result.output == "Your key is ***."


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"a2a": "legal.test"}, "http:// or https://"),
        ({"tools": ["read_ref"]}, "Remove `tools`"),
        ({"instructions": "Be fair."}, "Remove `instructions`"),
        ({"budget": {"usd": 1}}, "outside every budget"),
        ({"headers": {"Authorization": "Bearer "}}, "check that variable"),
        ({"a2a": None, "skill": "x"}, "Add `a2a`"),
    ],
)
def test_a_mistake_is_found_when_the_team_is_built(keys, cause):
    with pytest.raises(CallboardError, match=cause):
        World(team(**keys))
