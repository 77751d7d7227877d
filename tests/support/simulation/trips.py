"""Tasks that book, sleep and await signals, and then complete, fail, or are cancelled and retried.

`travel_agency.py` has the team, and `trip_rules.py` what a run is judged by.
"""

import asyncio
import random
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from callboard import CallboardError
from callboard.bus.simulated import Faults
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.status import ENDED
from support.simulation.scenario import Scenario, draw_faults
from support.simulation.travel_agency import SIGNALS, Agency, draw_flow
from support.simulation.trip_rules import Rules
from support.world import World


class Sent(NamedTuple):
    task: str
    name: str
    value: str
    at: float
    """When it had surely been stored."""


class Word(NamedTuple):
    """A person's answer on an unknown outcome: `done`, `retry`, `reject`, or a `wrong retry`."""

    task: str
    what: str
    is_on_undo: bool
    answer: str


class Trips(Scenario):
    def __init__(self, seed):
        rng = random.Random(f"trips {seed}")
        faults = draw_faults(rng)
        if rng.random() < 0.25:  # Only without stalls is a late result sure to be reported.
            faults = replace(faults, crash=0, pause=0, early_redelivery=0)
        super().__init__(seed, rng, faults)
        self.agency = Agency(rng)
        self.flow, self.has_race = draw_flow(rng)
        self.sent, self.words, self.records = [], [], {}
        self.excuses, self.undone = set(), set()
        """`undone` is as the retry found it. A late result can add to it afterwards."""

    async def play(self):
        rng = self.rng
        world = self.world = World(self.agency.team(self.flow), start=False, broker=self.broker)
        split = [list(SYSTEM_ACTORS), world.actors[len(SYSTEM_ACTORS) :]]
        groups = rng.choice([[world.actors], split, split]) * rng.choice([1, 1, 2])
        async with world, asyncio.TaskGroup() as group:
            background = [group.create_task(self.keep_running(world, each)) for each in groups]
            background.append(group.create_task(self.end_the_storm()))
            async with self.patiently(self.unfinished):
                deadline = rng.choice([None, None, None, None, 5, 20])
                self.excuses |= {"deadline"} if deadline else set()
                task = await world.submit("go", id="t0", deadline=deadline)
                result = await self.see_through(task)
                if result.status != "completed" and rng.random() < 0.4:
                    self.undone = {a.arguments["what"] for a in result.actions if a.undo == "done"}
                    await self.retry(task)
            for each in background:
                each.cancel()
            self.records = {id: await world.record(id) for id in world.tasks}

    async def retry(self, task):
        retried = await self.world.fork(task.id, "t1")
        self.world.tasks.append(retried.id)
        await self.see_through(retried)

    async def see_through(self, task):
        rng = self.rng
        if task.id == "t0" and rng.random() < 0.45:
            self.agency.declined.add(task.id)
        async with asyncio.TaskGroup() as group:
            others = [group.create_task(self.signal(task, n)) for n in range(rng.choice([1, 2, 4]))]
            if task.id == "t0" and rng.random() < 0.3:
                others.append(group.create_task(self.cancel(task)))
            await self.attend(task)
            for each in others:
                each.cancel()
        self.broker.faults = Faults()
        # A late result can start an undo after the end, and that can need the person again.
        while True:
            await asyncio.sleep(5)
            while self.agency.running_late:
                await asyncio.sleep(1)
            await self.let_settle(self.world)
            if not (result := await task.status()).waiting_for:
                return result
            await self.attend(task)

    async def attend(self, task):
        while (result := await task.status()).status not in ENDED or result.waiting_for:
            asked = [each for each in result.waiting_for if each.kind != "signal"]
            await asyncio.sleep(self.rng.choice([0.1, 1, 3]) if asked else 1)
            try:
                await (self.decide(self.rng.choice(asked)) if asked else asyncio.sleep(0))
            except CallboardError as error:
                if error.code != "already_decided":
                    raise

    async def signal(self, task, number):
        rng, client, value = self.rng, self.world.client, f"{task.id}s{number}"
        name, key = rng.choice([SIGNALS[0], *SIGNALS]), rng.choice([None, value])
        await asyncio.sleep(rng.choice([0, 3, 8, 20]) * rng.uniform(0.5, 1.5))
        await client.signal(task.id, name, value, key=key)
        self.sent.append(Sent(task.id, name, value, self.world.bus.now()))
        if key:
            await asyncio.sleep(rng.choice([0, 5]))
            self.seen["signals sent twice"] += 1
            await client.signal(task.id, name, value, key=key)

    async def cancel(self, task):
        await asyncio.sleep(self.rng.uniform(0, 15))
        self.excuses.add("cancelled")
        await task.cancel()

    async def decide(self, question):
        client = self.world.client
        if question.kind == "tool":
            await client.approve(question.id)
            return
        is_on_undo = question.tool.endswith(".undo")
        what = (question.arguments["arguments"] if is_on_undo else question.arguments)["what"]
        call = question.task, what, is_on_undo
        log = self.agency.undos if is_on_undo else self.agency.acts
        acts = [a for a in log if (a.task, a.what) == call[:2] and a.ending != "refused"]
        acts = acts[self.words.count(Word(*call, "wrong retry")) :]
        if self.rng.random() < 0.15:
            self.excuses.add("unknown_outcome")
            answer, saying = "reject", client.reject(question.id)
        elif acts and self.may_overlook(acts[-1]):
            answer, saying = "wrong retry", client.approve(question.id, retry=True)
        elif acts:
            answer, saying = "done", client.approve(question.id, acts[-1].ref)
        else:
            answer, saying = "retry", client.approve(question.id, retry=True)
        await saying
        self.words.append(Word(*call, answer))

    def may_overlook(self, act):
        """Only a call whose own process is sure to report it, so that it must be undone anyway."""
        is_late = act.tool == "book" and act.ending == "answered late"
        return is_late and self.calm and self.rng.random() < 0.7

    async def unfinished(self):
        with suppress(CallboardError):
            result = await self.world.client.task(self.world.tasks[-1]).status()
            return f"{result.id} is {result.status}, with {result.actions}"

    def judge(self):
        for id, record in self.records.items():
            if record.status.result.status in ENDED:
                Rules(self, id, record).judge()
