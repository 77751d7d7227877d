"""A task that fails or is cancelled undoes its calls."""

import asyncio
from contextlib import suppress
from unittest.mock import patch

import pytest
from pydantic import BaseModel

from callboard import Agent, CallboardError, Context, File, Team, ToolError, tool
from callboard.testing import Stage
from support.model_server import calls
from support.world import World, in_turn, until, virtual


class Trips:
    """`hangs` names the calls that never return, once each."""

    def __init__(self, *hangs, seconds=0):
        self.log, self.keys, self.hangs, self.seconds = [], [], set(hangs), seconds

    async def _act(self, what):
        self.log.append(what)
        if what in self.hangs:
            self.hangs.remove(what)
            await asyncio.Event().wait()

    async def book(self, what: str, context: Context):
        self.keys.append(context.idempotency_key)
        await self._act(what)
        await asyncio.sleep(self.seconds)
        return {"ref": what.upper()}

    async def unbook(self, arguments, result):
        await self._act(f"un {arguments['what']} {result['ref']}")
        if arguments["what"] == "final":
            raise ToolError("No refunds.")

    def team(self, *steps, **book):
        async def lead(wanted, context: Context):
            for what in wanted:
                if what == "fail":
                    raise ToolError("Payment declined.")
                await (context.wait("go") if what == "wait" else context.call("book", what=what))
            return wanted

        return {
            "tools": {"book": {"python": self.book, "undo": self.unbook, **book}},
            "agents": {"lead": {"python": lead, "tools": "book"}, "a": {"instructions": "A"}},
            "flows": {"main": list(steps) or "lead"},
        }


def undos(result):
    return [(action.arguments["what"], action.outcome, action.undo) for action in result.actions]


async def test_calls_are_undone_newest_first_and_a_failure_stops_no_other(bus):
    async with World((trips := Trips()).team(), bus=bus) as world:
        result = await world.run(["car", "final", "room", "fail"])

    assert trips.log[3:] == ["un room ROOM", "un final FINAL", "un car CAR"]
    assert [undo for *_, undo in undos(result)] == ["done", "failed", "done"]
    assert (result.status, result.error.message) == ("failed", "Payment declined.")
    [note] = result.degraded
    assert (note.code, note.message) == ("undo_failed", "book was not undone. No refunds.")


@virtual
async def test_a_task_that_completes_undoes_nothing():
    async with World((trips := Trips()).team()) as world:
        assert undos(await world.run(["car"])) == [("car", "done", None)]
    assert trips.log == ["car"]


@pytest.mark.full
@pytest.mark.parametrize("ending", ["cancelled", "deadline"])
@virtual
async def test_a_call_that_is_running_at_the_end_is_waited_for(ending):
    async with World((trips := Trips(seconds=60)).team()) as world:
        task = await world.submit(["car", "room"], deadline=90 if ending == "deadline" else None)
        await until(lambda: "room" in trips.log)
        if ending == "cancelled":
            await task.cancel()
        result = await world.result(task)

    assert (result.error.code, result.output) == (ending, None)
    assert trips.log == ["car", "room", "un room ROOM", "un car CAR"]


@pytest.mark.parametrize(
    ("word", "room", "undone"),
    [
        ("approve", ("room", "done", "done"), ["un room R9"]),
        ("retry", ("room", "failed", None), []),
        ("reject", ("room", "unknown", "failed"), []),
    ],
)
@virtual
async def test_a_person_settles_an_unknown_outcome_first(word, room, undone):
    async with World((trips := Trips("room")).team(timeout=5)) as world:
        await world.result(task := await world.submit(["car", "room"]))
        await task.cancel()
        asked = await world.result(task)
        assert (asked.status, asked.waiting_for[0].kind) == ("waiting", "unknown_outcome")
        assert trips.log == ["car", "room"]
        if word == "reject":
            result = await world.reject(asked)
        elif word == "retry":
            result = await world.approve(asked, retry=True)
        else:
            result = await world.approve(asked, {"ref": "R9"})

    assert (result.status, undos(result)[1]) == ("cancelled", room)
    assert trips.log[2:] == [*undone, "un car CAR"]


@virtual
async def test_a_person_who_has_stopped_the_step_is_not_asked_again():
    async with World(Trips("room").team(timeout=5)) as world:
        result = await world.reject(await world.run(["car", "room"]))
    assert undos(result) == [("car", "done", "done"), ("room", "unknown", "failed")]


@pytest.mark.parametrize("word", [None, "reject", "retry"])
@virtual
async def test_a_call_that_turns_out_to_be_done_is_undone_after_all(word):
    trips, gate = Trips(), asyncio.Event()

    async def stubborn(what: str):
        while not gate.is_set():
            try:
                await gate.wait()
            except asyncio.CancelledError:
                continue
        return {"ref": "LATE"}

    async with World(trips.team(python=stubborn, timeout=5)) as world:
        await world.result(task := await world.submit(["car"]))
        await task.cancel()
        asked = await world.result(task)
        if word:
            await (world.reject(asked) if word == "reject" else world.approve(asked, retry=True))
        gate.set()
        await asyncio.sleep(5)
        result = await task.status()

    assert trips.log == ["un car LATE"]
    assert (result.status, undos(result)) == ("cancelled", [("car", "done", "done")])


@pytest.mark.parametrize("retry", [False, True])
@virtual
async def test_an_undo_that_is_cut_off_never_runs_again_unasked(retry):
    async with World((trips := Trips("un room ROOM")).team()) as world:
        task = await world.submit(["car", "room", "fail"])
        await until(lambda: len(trips.log) == 3)
        await world.stop()
        await world.start()
        asked = await world.result(task)
        assert (asked.waiting_for[0].tool, len(trips.log)) == ("book.undo", 3)
        result = await (world.approve(asked, retry=True) if retry else world.approve(asked, None))

    assert trips.log[3:] == ["un room ROOM"] * retry + ["un car CAR"]
    assert (result.status, [undo for *_, undo in undos(result)]) == ("failed", ["done", "done"])


@virtual
async def test_an_undo_waits_for_its_agent_to_come_back():
    async with World((trips := Trips()).team(), start=False) as world:
        await world.start("router", "watchdog")
        agent = await world.start("lead")
        await world.result(task := await world.submit(["car", "wait"]))
        await agent.stop()
        await task.cancel()
        await asyncio.sleep(300)
        assert (await task.status()).status == "running"
        await world.start("lead")
        assert undos(await world.result(task)) == [("car", "done", "done")]
    assert trips.log == ["car", "un car CAR"]


@virtual
async def test_the_undo_gets_the_edited_arguments_and_needs_no_approval():
    async with World((trips := Trips()).team(approval="human")) as world:
        result = await world.approve(await world.run(["car", "fail"]), {"what": "bike"})
    assert (result.status, trips.log) == ("failed", ["bike", "un bike BIKE"])


class Label(BaseModel):
    picture: File
    notes: str


@virtual
async def test_a_models_call_is_undone_with_its_whole_typed_result():
    seen = []

    def label() -> Label:
        return Label(picture=File(b"bars", "text/plain"), notes="x" * 50_000)

    def void(arguments, result: Label, context: Context):
        seen.append((arguments, result.picture.data, len(result.notes), context.deps))

    team = {
        "tools": {"label": {"python": label, "undo": void}},
        "agents": {"a": {"instructions": "A", "tools": "label"}},
        "flows": {"main": ["a", {"value": "{{ 1 / 0 }}"}]},
    }
    async with World(team, in_turn(calls(("label", {})), "Booked."), deps="pool") as world:
        assert (await world.run()).status == "failed"
    assert (seen, len(world.model.requests)) == ([({}, b"bars", 50_000, "pool")], 2)


@virtual
async def test_an_idempotent_call_that_a_fallback_repeats_is_undone_once():
    team = (trips := Trips()).team(effect="idempotent")
    team["agents"]["spare"] = dict(team["agents"]["lead"])
    team["agents"]["lead"]["fallback"] = "spare"
    async with World(team) as world:
        assert undos(await world.run(["car", "fail"])) == [("car", "done", "done")] * 2
    assert trips.log == ["car", "car", "un car CAR"]


@pytest.mark.parametrize("effect", ["once", "idempotent"])
@virtual
async def test_a_retry_starts_at_the_undone_step_with_new_keys_and_asks_nobody(effect):
    steps = "a", {"agent": "lead", "input": ["car"]}, "a", {"value": "{{ 1 / 0 }}"}
    async with World((trips := Trips()).team(*steps, effect=effect)) as world:
        await world.run(id="trip")
        for _ in range(2):
            assert (await world.result(await world.client.retry("trip"))).status == "failed"

    assert trips.log == ["car", "un car CAR"] * 3
    assert (len(set(trips.keys)), len(world.model.requests)) == (3, 4)


@virtual
async def test_a_fork_that_fails_does_not_undo_what_it_shares_with_a_completed_task():
    async with World(
        (trips := Trips()).team({"value": ["car"]}, "lead", effect="idempotent")
    ) as world:
        await world.run(id="trip")
        fork = await world.client.fork("trip", "value", value=["car", "room", "fail"])
        result = await world.result(fork)

    assert undos(result) == [("car", "done", None), ("room", "done", "done")]
    assert (trips.log, trips.keys[0]) == (["car", "car", "room", "un room ROOM"], trips.keys[1])


@virtual
async def test_a_task_that_may_yet_undo_cannot_be_forked():
    async with World(Trips().team()) as world:
        await world.run(["car", "wait"], id="trip")
        with pytest.raises(CallboardError, match="may yet undo"):
            await world.fork("trip", "other", "lead")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"effect": "read"}, "nothing to undo"),
        ({"undo": lambda result: None}, "arguments and its result"),
        ({"undo": "nowhere.py:unbook"}, "nowhere.py"),
    ],
)
def test_an_undo_that_cannot_work_is_refused_when_the_team_is_built(keys, cause):
    with pytest.raises(CallboardError, match=cause):
        World(Trips().team(**keys))


def test_the_decorator_takes_an_undo():
    undone = []

    @tool(undo=lambda arguments, result: undone.append(result))
    def book(what: str):
        return what.upper()

    async def lead(input, context: Context):
        raise ToolError(await context.call("book", what=input))

    result = Stage(Team("trips", agents=[Agent("lead", python=lead, tools=[book])])).run("car")
    assert (undos(result), undone) == ([("car", "done", "done")], ["CAR"])


@virtual
async def test_a_call_that_an_approval_made_late_is_undone_first():
    async def lead(input, context: Context):
        await asyncio.gather(context.call("book", what="room"), context.call("book", what="car"))
        raise ToolError("Declined.")

    team = (trips := Trips()).team(approval={"by": "human", "when": "arguments.what == 'room'"})
    team["agents"]["lead"]["python"] = lead
    async with World(team) as world:
        await world.approve(await world.run())
    assert trips.log == ["car", "room", "un room ROOM", "un car CAR"]


class SlowFirst(Trips):
    """The first booking outlasts its timeout, and returns once `gate` is set."""

    def __init__(self, second_run):
        super().__init__()
        self.gate, self.second_run = asyncio.Event(), second_run

    async def book(self, what: str):
        self.log.append(what)
        if len(self.log) > 1:
            return await self.second_run(self)
        while not self.gate.is_set():
            with suppress(asyncio.CancelledError):
                await self.gate.wait()
        return {"ref": "FIRST"}

    async def succeeds(self):
        return {"ref": "SECOND"}

    async def succeeds_later(self):
        await asyncio.sleep(3)
        return {"ref": "SECOND"}

    async def is_refused(self):
        await asyncio.sleep(3)
        raise ToolError("Booked already.")

    async def hangs_too(self):
        await asyncio.Event().wait()


@pytest.mark.parametrize(
    ("second_run", "refs"),
    [
        (SlowFirst.succeeds, ["FIRST", "SECOND"]),
        (SlowFirst.succeeds_later, ["FIRST", "SECOND"]),
        (SlowFirst.is_refused, ["FIRST"]),
    ],
)
@virtual
async def test_each_run_of_a_call_that_took_effect_is_undone(second_run, refs):
    async with World((trips := SlowFirst(second_run)).team(timeout=5)) as world:
        asked = await world.result(task := await world.submit(["car", "fail"]))
        await world.client.approve(asked.waiting_for[0].id, retry=True)
        await asyncio.sleep(1)
        trips.gate.set()
        await asyncio.sleep(10)
        result = await task.status()

    assert sorted(trips.log[2:]) == [f"un car {ref}" for ref in refs]
    assert (result.status, undos(result).count(("car", "done", "done"))) == ("failed", len(refs))


@virtual
async def test_a_late_result_that_a_person_may_have_reported_is_listed_and_left():
    async with World((trips := SlowFirst(SlowFirst.hangs_too)).team(timeout=5)) as world:
        asked = await world.result(task := await world.submit(["car", "fail"]))
        await world.client.approve(asked.waiting_for[0].id, retry=True)
        await asyncio.sleep(10)
        await world.client.approve((await task.status()).waiting_for[0].id, {"ref": "SECOND"})
        await asyncio.sleep(1)
        trips.gate.set()
        await asyncio.sleep(10)
        result = await task.status()

    assert trips.log[2:] == ["un car SECOND"]
    assert undos(result) == [("car", "done", "done"), ("car", "unknown", "failed")]
    [note] = [note for note in result.degraded if note.code == "undo_failed"]
    assert "FIRST" in note.message


@virtual
async def test_a_task_ends_if_a_late_result_crosses_a_retry_that_a_cancel_overtakes():
    async with World((trips := SlowFirst(SlowFirst.succeeds)).team(timeout=5)) as world:
        asked = await world.result(task := await world.submit(["car"]))
        with patch("callboard.actors.agent.grants.granted"):  # The grant comes too late.
            await world.client.approve(asked.waiting_for[0].id, retry=True)
            await asyncio.sleep(1)
        trips.gate.set()
        await asyncio.sleep(1)
        await task.cancel()
        assert (await world.result(task)).status == "cancelled"
    assert trips.log == ["car", "un car FIRST"]


@virtual
async def test_a_task_is_not_purged_while_a_late_undo_waits_for_a_person():
    trips = SlowFirst(SlowFirst.succeeds)
    trips.hangs.add("un car FIRST")
    async with World(trips.team(timeout=5)) as world:
        await world.reject(await world.result(task := await world.submit(["car"])))
        trips.gate.set()
        await asyncio.sleep(60)
        with pytest.raises(CallboardError, match="undoing a call"):
            await world.client.purge(task.id)
        await world.client.approve(task.id, None)
        await asyncio.sleep(1)
        assert undos(await task.status()) == [("car", "done", "done")]
        await world.client.purge(task.id)
        world.tasks.clear()


@virtual
async def test_a_signal_during_an_undo_is_listed_as_unused():
    async with World(Trips("un car CAR").team(timeout=5)) as world:
        asked = await world.run(["car", "fail"], id="trip")
        await world.client.signal("trip", "go")
        assert [note.code for note in (await world.approve(asked, None)).degraded] == [
            "signal_unused"
        ]


@virtual
async def test_a_task_that_gets_its_turn_back_during_an_undo_can_be_overtaken_again():
    team = Trips("un car CAR").team(timeout=5)
    team["flows"]["slow"] = "a"

    async def slow(request):
        await asyncio.sleep(20)
        return "done"

    async with World(team, slow) as world:
        later = {"flow": "slow", "session": "chat", "if_busy": "overtake"}
        await world.run(["car", "wait"], id="trip", session="chat")
        second = await world.submit(**later)
        await asyncio.sleep(1)
        await world.client.signal("trip", "go")
        await asyncio.sleep(1)
        await world.client.cancel("trip")
        await world.result(second)
        third = await world.submit(**later)
        await asyncio.sleep(60)
        assert (await third.status()).status == "completed"
        assert (await world.client.task("trip").status()).waiting_for[0].tool == "book.undo"


@pytest.mark.parametrize(("router", "agent"), [(True, False), (False, True)])
@virtual
async def test_team_files_that_differ_about_an_undo_hide_nothing(router, agent):
    trips = Trips()
    teams = {True: trips.team(), False: trips.team(undo=None)}
    async with World(teams[router], start=False) as world:
        await world.start("router", "watchdog")
        world.edit(teams[agent])
        await world.start("lead")
        result = await world.run(["car", "fail"])

    assert undos(result) == [("car", "done", "done" if agent else "failed")]
    assert [note.code for note in result.degraded] == ["undo_failed"] * router
