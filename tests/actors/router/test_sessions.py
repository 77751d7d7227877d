"""Tasks that share a session run one at a time, in order, and can see what came before."""

import asyncio

import pytest
from msgspec.structs import replace

from callboard.actors.router.session.behaviour import Session
from callboard.actors.router.session.turns import STRAGGLER_SECONDS
from callboard.actors.runtime.turn import Turn
from callboard.bus.simulated import Broker, Faults
from callboard.contracts import messages as m
from callboard.contracts.session_messages import Admit, Enqueue, Leave
from support.flows import ending, team
from support.world import World, virtual

GATED = [{"gate": "blocking", "when": "input == 'hold'"}, "a"]


def conversation(request):
    return [message["content"] for message in request["messages"][1:]]


@pytest.mark.full
@pytest.mark.parametrize("seed", range(5))
@virtual
async def test_tasks_run_one_at_a_time_in_order_with_two_routers(seed):
    log = []

    async def work(number):
        log.append(number)
        await asyncio.sleep(1)
        log.append(number)

    broker = Broker(seed, Faults(delay=0.5, reorder=0.5, duplicate=0.1))
    async with World(team("work", work=work), broker=broker, start=False) as world:
        tasks = [await world.submit(number, session="chat") for number in range(10)]
        await asyncio.gather(world.start(), world.start("router"))
        for task in tasks:
            await world.result(task)

    assert log == sorted([*range(10)] * 2)


@virtual
async def test_history_shows_the_last_completed_exchanges_only_to_agents_that_ask():
    flow = [{"route": "input", "cases": {"bad": "broken"}, "else": "b"}, "a"]

    async with World(team(flow, a={"instructions": "A", "history": 2})) as world:
        for input in ("1", "2", "bad", "3", "4"):
            await world.run(input, session="chat")
        b, a = map(conversation, world.model.requests[-2:])
        await world.run("5", session="another")

    assert (b, a) == (["4"], ["2", "A(B(2))", "3", "A(B(3))", "B(4)"])
    assert conversation(world.model.requests[-1]) == ["B(5)"]


@virtual
async def test_a_session_refuses_another_submitter_and_carries_on():
    async with World(team("a", a={"instructions": "A", "history": 5})) as world:
        await world.run("private", session="chat", by="alice")
        refused = await world.run("peek", session="chat", by="bob")
        await world.run("again", session="chat", by="alice")

    assert (refused.status, refused.error.code) == ("failed", "forbidden")
    seen = [conversation(request) for request in world.model.requests]
    assert seen == [["private"], ["private", "A(private)", "again"]]


@virtual
async def test_a_task_queued_behind_a_waiting_one_waits_for_the_same_person():
    async with World(team(GATED)) as world:
        held = await world.run("hold", session="chat")
        queued = await world.run("next", session="chat")
        assert (queued.status, queued.waiting_for) == ("waiting", held.waiting_for)
        assert (await world.run("free", session="another")).output == "A(free)"
        await world.stop()
        await world.start()

        await world.approve(queued)

        assert (await world.result(world.client.task(queued.id))).output == "A(next)"


@virtual
async def test_a_task_that_ends_in_the_queue_neither_runs_nor_holds_up_the_next():
    async with World(team(GATED)) as world:
        held = await world.run("hold", session="chat")
        cancelled = await world.submit("cancelled", session="chat")
        overdue = await world.submit("overdue", session="chat", deadline=5)
        last = await world.submit("last", session="chat")
        await asyncio.sleep(6)
        await cancelled.cancel()
        await world.client.cancel(held.id)

        assert (await world.result(last)).output == "A(last)"
        assert (await world.result(cancelled)).status == "cancelled"
        assert ending(await world.result(overdue)) == ("failed", "deadline", None)
        assert len(world.model.requests) == 1


@pytest.mark.full
@virtual
async def test_a_long_queue_takes_the_same_room_for_each_task():
    async def entries_per_task(count):
        async with World(team(GATED)) as world:
            held = await world.run("hold", session="chat")
            tasks = [await world.submit(str(n), session="chat") for n in range(count)]
            await world.approve(held)
            await world.result(tasks[-1])
            logs = world.broker.logs.items()
            return sum(len(log) for name, log in logs if name.startswith("journal")) / count

    assert await entries_per_task(60) < 1.1 * await entries_per_task(15)


async def test_a_task_far_back_in_the_queue_waits_for_whoever_holds_the_turn_now(bus):
    async with World(team(GATED), bus=bus) as world:
        first = await world.run("hold", session="chat", tenant="acme")
        inputs = ["1", "hold", *"234567"]
        tasks = [await world.submit(each, session="chat", tenant="acme") for each in inputs]
        assert (await world.result(tasks[-1])).waiting_for == first.waiting_for

        await world.approve(first)
        await world.result(tasks[0])
        last = await world.result(tasks[-1])

        assert (last.status, last.waiting_for[0].task) == ("waiting", tasks[1].id)
        assert len(await world.client.tasks()) == 9


class Queue:
    """A session's rules alone, to hear messages in an order of the test's choosing."""

    def __init__(self):
        self.rules, self.admitted, self.alarms = Session(), [], []
        self.state = self.rules.initial()
        ids = dict.fromkeys(("id", "task", "step", "sender", "receiver", "trace_id", "span_id"), "")
        self.message = m.AgentMessage(body=m.Cancel(), time=0, **ids)

    def hear(self, body, now=100):
        turn = Turn(self.state, self.rules.evolve, "chat", m.SESSION, 0, now, None, None)
        self.rules.decide(turn, replace(self.message, body=body))
        for said in turn.said:
            if isinstance(said.body, Admit) and not said.body.refusal:
                self.admitted.append(said.task)
            if isinstance(said.body, m.Alarm):
                self.alarms.append(said.body.due)

    def join(self, task, after=None, now=100, by="alice"):
        self.hear(Enqueue(task, by, False, after), now)

    def leave(self, task, now=100):
        self.hear(Leave(task, 0), now)


@pytest.mark.parametrize("third_by", ["alice", "bob"])
def test_a_task_that_drops_out_does_not_let_the_next_one_overtake(third_by):
    queue = Queue()
    queue.join("first")
    queue.join("fourth", after="third")
    queue.join("third", after="second", by=third_by)
    queue.join("second", after="first")

    for task in ("third", "first", "second"):
        queue.leave(task)

    assert queue.admitted == ["first", "second", "fourth"]


def test_a_task_waits_its_full_time_for_one_that_has_not_arrived_and_no_longer():
    queue = Queue()
    queue.join("second", after="first")
    queue.join("first")
    queue.leave("first")
    queue.leave("second")
    queue.join("fourth", after="third", now=109)

    queue.hear(m.Overdue(queue.alarms[0]), now=queue.alarms[0])
    assert queue.admitted == ["first", "second"]

    assert queue.alarms[-1] == 109 + STRAGGLER_SECONDS
    queue.hear(m.Overdue(queue.alarms[-1]), now=queue.alarms[-1])
    assert queue.admitted == ["first", "second", "fourth"]
