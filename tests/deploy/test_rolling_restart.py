"""Every actor is stopped and started in turn, onto an edited team file, while tasks keep coming."""

import asyncio
import signal
from collections import Counter

import pytest

from support.model_server import ModelServer, calls
from support.processes import SYSTEM, Site, until

pytestmark = [pytest.mark.full, pytest.mark.timeout(300)]

AGENTS = ("drafter", "checker")
CUSTOMERS = 6


def write_team(site, edition):
    both = [{"agent": name, "input": "{{ input }}"} for name in AGENTS]
    steps = [{"parallel": both}] if edition == "old" else both
    ending = {"value": {"flow": edition, **{name: f"{{{{ {name} }}}}" for name in AGENTS}}}
    agents = {name: {"instructions": f"{name} {edition}"} for name in AGENTS}
    agents["drafter"]["tools"] = ["ask_human"]
    site.write(agents, [*steps, ending])


class Model:
    """Answers with the edition of its instructions. It holds the calls of the agent in `slow`."""

    def __init__(self):
        self.slow, self.held = None, []

    async def answer(self, request):
        system, user, *rest = (message["content"] for message in request["messages"])
        agent, edition = system.split()
        if self.slow == agent:
            self.held.append((agent, user))
        while self.slow == agent:
            await asyncio.sleep(0.01)
        if (agent, user, rest) == ("drafter", "parked", []):
            return calls(("ask_human", {"question": "May I?"}))
        return f"{edition} {user}"


async def eventually(condition):
    await asyncio.to_thread(until, condition)


async def restart(site, name, process, model):
    """As Compose does it: the new process starts only once the old one has gone."""
    if name in AGENTS:
        model.slow = name
        await eventually(lambda: any(agent == name for agent, _ in model.held))
    process.send(signal.SIGTERM)
    if name in AGENTS:
        await asyncio.to_thread(process.wait_for, "Finishing the work in hand")
        model.slow = None
    assert await asyncio.to_thread(process.wait) == 0
    await asyncio.to_thread(site.actors, [name])


async def test_a_rolling_restart_loses_no_task_and_repeats_no_model_call(tmp_path, nats_url):
    model, names = Model(), (*AGENTS, *SYSTEM)
    with ModelServer(model.answer) as server, Site(tmp_path / "team", server.url) as site:
        site.env["CALLBOARD_BUS"] = nats_url
        write_team(site, "old")
        async with site.team().connect(nats_url) as client:
            actors = await asyncio.to_thread(site.actors, *([name] for name in names))
            parked = await client.submit("parked", id="parked")
            (question,) = (await parked.result()).waiting_for
            submitted, results, done = [], {}, asyncio.Event()

            async def customer():
                while not done.is_set():
                    submitted.append(name := f"task{len(submitted)}")
                    results[name] = await (await client.submit(name, id=name)).result()

            async with asyncio.TaskGroup() as load:
                for _ in range(CUSTOMERS):
                    load.create_task(customer())
                await eventually(lambda: len(results) >= CUSTOMERS)
                before = list(results)
                write_team(site, "new")
                for name, process in zip(names, actors, strict=True):
                    await restart(site, name, process, model)
                last_of_the_restart = len(submitted)
                await eventually(lambda: len(submitted) >= last_of_the_restart + CUSTOMERS)
                done.set()

            await client.approve(question.id, value="Yes.")
            results["parked"] = await parked.result()

    def course(name):
        output = results[name].output
        return output["flow"], *(output[agent].removesuffix(f" {name}") for agent in AGENTS)

    assert {name: (r.status, list(r.degraded)) for name, r in results.items()} == {
        name: ("completed", []) for name in [*submitted, "parked"]
    }
    asked = Counter(
        (r["messages"][0]["content"].split()[0], r["messages"][1]["content"])
        for r in server.requests
    )
    once_each = Counter((agent, name) for agent in AGENTS for name in results)
    assert asked == once_each + Counter([("drafter", "parked")])  # and once with the answer
    assert server.disconnects == []
    assert {course(name) for name in [*before, "parked"]} == {("old", "old", "old")}
    assert {course(name) for name in submitted[last_of_the_restart:]} == {("new", "new", "new")}
    assert all(results[name].output[agent] == f"old {name}" for agent, name in model.held)
    print(f"{len(results)} tasks, {len(server.requests)} model calls, {len(model.held)} drained")
