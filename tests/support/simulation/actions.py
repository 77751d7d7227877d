"""Calls that change the world, where everything around them varies.

Processes have differing team files, tools act and then go wrong, tasks are forked and follow each
other in a session, and the person stores requests while no router runs. `judge.py` has the rules.
"""

import asyncio
import random
from dataclasses import dataclass, field

from callboard.bus.simulated import Faults
from callboard.contracts.events.task import StepStarted
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.status import ENDED
from support.simulation.bank import Bank, Errand
from support.simulation.editions import USUAL, draw_edition, team_of
from support.simulation.judge import Judge
from support.simulation.person import Person
from support.simulation.scenario import Scenario, draw_faults
from support.world import World

FAVOURITES = {
    "editions": list(USUAL),
    "mishaps": ["pay", "pay", "file"],
    "forks": ["post", "post", "pay", "file"],
    "session": ["post"],
}
"""For each theme, the tools of which every agent calls one."""


@dataclass
class TaskNotes:
    id: str
    ancestors: list[str] = field(default_factory=list)
    """The tasks that it is a fork of, the first one first."""
    record: object = None

    @property
    def lineage(self):
        return [*self.ancestors, self.id][0]

    @property
    def result(self):
        return self.record.status.result


def draw_errands(rng, favourite, *, reads):
    tools = dict.fromkeys([favourite, *rng.sample(list(USUAL), rng.choice([0, 0, 1]))])
    errands = [Errand(tool, rng.choice([1, 1, 2]) if tool == "file" else 1) for tool in tools]
    rng.shuffle(errands)
    return [Errand("fetch"), *errands] if reads else errands


class Actions(Scenario):
    def __init__(self, seed):
        rng = random.Random(f"actions {seed}")
        super().__init__(seed, rng, draw_faults(rng))
        # Any run can have anything. Its theme makes likely what needs several things to coincide.
        theme = rng.choice(["editions", "mishaps", "forks", "session"])
        self.session = "chat" if theme == "session" or rng.random() < 0.1 else None
        self.fork_counts = [1, 1, 2] if theme == "forks" else [0, 0, 0, 1]
        steps = rng.sample(
            ["teller", "boss", "clerk"], 2 if theme == "forks" else rng.choice([1, 2])
        )
        if self.session and "clerk" not in steps:
            steps[0] = "clerk"  # Only a model is shown the history.
        agents = [name for step in steps for name in ["scout"] * (step == "boss") + [step]]
        favourite = rng.choice(FAVOURITES[theme])
        reader = agents[0] if favourite == "post" else rng.choice([None, None, *agents])
        errands = {name: draw_errands(rng, favourite, reads=name == reader) for name in agents}
        mishap_chance = 0.6 if theme == "mishaps" else rng.choice([0, 0.3])
        self.bank = Bank(rng, errands, mishap_chance, rng.choice([0, 0, 0, 0.15]))
        self.steps, self.flow = steps, list(steps)
        if len(steps) == 2 and rng.random() < 0.2:
            self.flow = [{"parallel": steps}]
        if rng.random() < 0.2:
            self.flow.insert(rng.randrange(len(self.flow) + 1), {"gate": "blocking"})
        differ = theme == "editions" or rng.random() < 0.2
        self.editions = [draw_edition(rng), draw_edition(rng)] if differ else [USUAL]
        self.edition_of = {}
        """Each process's edition, by the name of its replica."""
        self.tasks = {}
        self.routers_may_run = asyncio.Event()
        self.routers_may_run.set()
        self.routers_were_stopped = False

    @property
    def calm(self):
        return super().calm and not self.routers_were_stopped

    async def play(self):
        rng, retries = self.rng, self.rng.choice([None, 1])
        teams = [team_of(self.bank, edition, self.flow, retries) for edition in self.editions]
        world = self.world = World(teams[0], self.bank.model, start=False, broker=self.broker)
        self.definitions = [world.definition, *map(world.define, teams[1:])]
        self.person = Person(self)
        split = [list(SYSTEM_ACTORS), list(self.bank.errands)]
        groups = rng.choice([[world.actors], split, split]) * rng.choice([1, 1, 2])
        async with world, asyncio.TaskGroup() as group:
            background = [
                group.create_task(self.supervise(actors, n)) for n, actors in enumerate(groups)
            ]
            background.append(group.create_task(self.end_the_storm()))
            async with self.patiently(self.unfinished):
                for n in range(rng.choice([2, 2, 3]) if self.session else 1):
                    await self.use(f"t{n}")
                self.broker.faults = Faults()
                await self.let_settle(world)
            for task in background:
                task.cancel()
            for task in self.tasks.values():
                task.record = await world.record(task.id)

    async def supervise(self, actors, number):
        edition = number % len(self.editions)
        while True:
            while "router" in actors and not self.routers_may_run.is_set():
                await self.routers_may_run.wait()
            self.edition_of[f"r{len(self.world.processes)}"] = self.editions[edition]
            process = self.world.spawn(*actors, definition=self.definitions[edition])
            await asyncio.wait([process.task])
            if not process.task.cancelled():
                self.violated("A process stopped by itself", repr(process.task.exception()))
                process.task = _cancelled()
            await asyncio.sleep(self.rng.choice([0.1, 1, 8]))
            edition = self.rng.randrange(len(self.editions))

    async def stop_routers(self):
        self.routers_may_run.clear()
        self.routers_were_stopped = True
        await asyncio.sleep(0.001)  # One that has just been spawned has no connection yet.
        for process in self.world.processes:
            if "router" in process.actors:
                process.bus.kill()

    async def use(self, id):
        """Sees a task through, and then perhaps a fork of it, and a fork of that."""
        rng, world = self.rng, self.world
        forks = rng.choice(self.fork_counts)
        notes = self.plan_task(id, [], to_fail=forks > 0)
        task = await world.submit(id, id=id, session=self.session)
        if rng.random() < 0.1:
            await self.person.approve_too_early(task)
        result = await self.see_through(task)
        for left in reversed(range(forks)):
            step = await self.step_to_fork_from(result)
            notes = self.plan_task(f"{notes.id}f", [*notes.ancestors, notes.id], to_fail=left > 0)
            task = await world.fork(result.id, notes.id, step)
            world.tasks.append(task.id)
            self.seen["forks from a step" if step else "retries"] += 1
            self.seen["forks of a fork"] += len(notes.ancestors) > 1
            result = await self.see_through(task)

    def plan_task(self, id, ancestors, *, to_fail):
        functions = [name for name in self.bank.errands if name != "clerk"]
        if to_fail and functions and self.rng.random() < 0.7:
            self.bank.broken.add((id, self.rng.choice(functions)))
        self.tasks[id] = TaskNotes(id, ancestors)
        return self.tasks[id]

    async def step_to_fork_from(self, result):
        """None is a retry, which keeps all that was finished."""
        started = await self.world.events(result.id, StepStarted)
        names = [step.name for step in started if step.name in self.steps]
        if names and (result.status == "completed" or self.rng.random() < 0.3):
            return self.rng.choice(names)
        return None

    async def see_through(self, task):
        while (result := await task.result()).status not in ENDED:
            await self.person.attend(task, result.waiting_for)
            # A new handle sends again whatever was stored and not sent.
            task = self.world.client.task(task.id)
        return result

    async def unfinished(self):
        result = await self.world.client.task(list(self.tasks)[-1]).status()
        return f"{result.id} is {result.status}, with {result.actions}"

    def judge(self):
        Judge(self).judge()


def _cancelled():
    """In place of a process's task whose error has been noted, so that it is not raised again."""
    task = asyncio.get_running_loop().create_future()
    task.cancel()
    return task
