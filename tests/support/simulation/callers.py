"""Several callers of the real `Team.run`, each with its own `deps` and context variables.

A function sees those of a run of its own task. It may see those of a later run of its session, but
only while no live run holds its task, and it never sees anyone else's. Work that another process
already has in hand stays there. Like NATS, the simulated bus hands any task's work to any process.
"""

import asyncio
import random
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from callboard import CallboardError, Context, Team
from callboard._hosting.deployment import Deployment
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.simulated import SimulatedBus
from callboard.contracts.status import ENDED
from support.simulation.scenario import Scenario, draw_faults, now
from support.world import World, this_process

KILLED_HOLDS_SECONDS = 8.0 - 2.0
"""A process counts as live for 8 s from its last heartbeat, which can be 2 s before its death."""
NEWS_SECONDS = 0.5
"""For other processes to hear that a run has begun."""
current_call = ContextVar("current_call", default=None)


@dataclass(eq=False)
class Call:
    """One call of `Team.run`. It is its own `deps`, and its caller's context variable."""

    task: str
    session: str | None
    process: object
    began: float
    held_until: float = inf

    def __str__(self):
        return f"the run of {self.task} that began at {self.began:.2f} s"


class Sighting(NamedTuple):
    """What one run of a tool or a function agent was given."""

    task: str
    at: float
    deps: Call | None
    variable: Call | None


@dataclass(frozen=True)
class SimulatedDeployment(Deployment):
    process: "TeamProcess" = None

    @asynccontextmanager
    async def open_bus(self, user, *, patient):
        process = self.process
        process.buses.append(opened := SimulatedBus(process.world.broker))
        if process.dead:
            opened.kill()
        try:
            yield SignedBus(opened, process.world.keys)
        finally:
            await opened.close()


class TeamProcess(Team):
    """A Team object stands for a process: it shares only the broker with others."""

    def __init__(self, world):
        self._deployment = SimulatedDeployment(world.definition, world.plans, process=self)
        self.world, self.buses, self.calls, self.dead = world, [], {}, False

    def kill(self):
        self.dead, self.killed_at = True, now()
        # A run that has its result has let go of its task, though its actors may still be stopping.
        self.held = {task for each in self._shared._running.values() for task in each.runs._held}
        for bus in self.buses:
            bus.kill()
        for running in self.calls:
            running.cancel()


class Callers(Scenario):
    def __init__(self, seed):
        rng = random.Random(f"callers {seed}")
        # Whole processes are killed instead. To others, a paused one is the same as a dead one.
        super().__init__(seed, rng, replace(draw_faults(rng), crash=0, pause=0))
        sessions = rng.choice([[None], ["a"], [None, "a", "a"], ["a", "b"]])
        self.sessions = {f"t{n}": rng.choice(sessions) for n in range(rng.choice([2, 3]))}
        # Callers that give no deps have nothing to tell them apart but their context variables.
        chance = rng.choice([0, 0, 0, 0.6])
        self.without_deps = {id for id in self.sessions if rng.random() < chance}
        self.approval = rng.choice([None, "human"])
        self.calls, self.sightings, self.results = [], [], {}

    def team(self):
        return {
            "tools": {
                "look": {"python": self.tool, "effect": "read"},
                "refund": {"python": self.tool, "effect": "idempotent", "approval": self.approval},
            },
            "agents": {"clerk": {"python": self.clerk, "tools": ["look", "refund"]}},
        }

    def note(self, context):
        if this_process.get().dead:
            raise asyncio.CancelledError
        self.sightings.append(Sighting(context.task_id, now(), context.deps, current_call.get()))

    async def tool(self, context: Context):
        self.note(context)
        await asyncio.sleep(self.rng.choice([0.01, 0.3, 1]))

    async def clerk(self, text, context: Context):
        self.note(context)
        await context.call("look")
        await context.call("refund")
        return text

    async def play(self):
        rng = self.rng
        async with World(self.team(), start=False, broker=self.broker) as self.world:
            self.processes = [TeamProcess(self.world) for _ in range(rng.choice([1, 2, 3]))]
            self.world.tasks += self.sessions
            async with self.patiently(self.unfinished), asyncio.TaskGroup() as group:
                for id in self.sessions:
                    group.create_task(self.see_through(id))
                for _ in range(rng.choice([0, 1, 2])):
                    group.create_task(self.kill_one())

    async def kill_one(self):
        await asyncio.sleep(self.rng.uniform(0, 3))
        place = self.rng.randrange(len(self.processes))
        self.seen["runs killed"] += len(self.processes[place].calls)
        self.processes[place].kill()
        self.processes[place] = TeamProcess(self.world)

    async def see_through(self, id):
        """Runs the task, and carries it on by its id after each approval or kill."""
        rng = self.rng
        await asyncio.sleep(rng.choice([0, 0, 0.2, 1, 3]))
        while not (result := await self.call(id)) or result.status not in ENDED:
            for question in result.waiting_for if result else ():
                await self.approve(question)
            # Long enough, at times, for a later run of the session to find the task with no holder.
            await asyncio.sleep(rng.choice([0, 1, 12]))
            self.seen["runs that carried a task on"] += 1
        self.results[id] = result

    async def approve(self, question):
        try:
            await self.world.client.approve(question.id)
        except CallboardError as error:
            # A caller that is queued in a session is shown the questions of the task ahead.
            if error.code != "already_decided":
                raise

    async def call(self, id):
        """The result, or None if the process was killed."""
        process = self.rng.choice(self.processes)
        call = Call(id, self.sessions[id], process, now())
        for other in self.calls:
            if other.held_until == inf:
                where = "one process" if other.process is process else "different processes"
                self.seen[f"runs that overlapped in {where}"] += 1
        self.calls.append(call)

        async def run():
            this_process.set(process)
            current_call.set(call)
            deps = None if id in self.without_deps else call
            return await process.run(id, id=id, session=call.session, deps=deps)

        running = asyncio.create_task(run())
        process.calls[running] = None
        try:
            await asyncio.wait([running])
        finally:
            running.cancel()
            del process.calls[running]
        # One that is killed at once may not have told anyone.
        was_held = process.dead and id in process.held and now() > call.began + NEWS_SECONDS
        call.held_until = process.killed_at + KILLED_HOLDS_SECONDS if was_held else now()
        return None if running.cancelled() else running.result()

    async def unfinished(self):
        return ", ".join(id for id in self.sessions if id not in self.results)

    def judge(self):
        for sighting in self.sightings:
            deps, variable = sighting.deps, sighting.variable
            if deps or not (variable and variable.task in self.without_deps):
                self.check(sighting, deps, "deps")
            self.check(sighting, variable, "context variables")
            if deps and deps is not variable:
                self.violated("Deps and context variables came from different runs", sighting.task)
        for id, result in self.results.items():
            if result.output != id:
                self.violated("A task failed for no reason", result.error)

    def check(self, sighting, call, what):
        task, at = sighting.task, sighting.at
        details = f"{task} saw those of {call}, at {at:.2f} s"
        if call is None:
            self.violated(f"A function saw no {what}", details)
        elif call.task == task:
            self.seen[f"functions given their own run's {what}"] += 1
        elif call.session is None or call.session != self.sessions[task]:
            self.violated(f"A function saw an unrelated run's {what}", details)
        elif any(each.task == call.task and each.at < at for each in self.sightings):
            # A session runs one task at a time, so one that has already worked came earlier.
            self.violated(f"A function saw the {what} of an earlier run of its session", details)
        elif holder := self.holder_of(task, at):
            if not (call.began < holder.began and self.had_taken_on(call, holder)):
                self.violated(f"A function saw a later run's {what} while its own lived", details)
            elif call.process is holder.process:
                self.violated(f"A later run's {what} were kept after the task's own came", details)
        else:
            self.seen[f"functions given a later run's {what}"] += 1

    def holder_of(self, task, at):
        own = (call for call in self.calls if call.task == task)
        return next(
            (call for call in own if call.began + NEWS_SECONDS < at < call.held_until), None
        )

    def had_taken_on(self, call, holder):
        """Whether this run was doing the task's work before it could know of the holder."""
        return any(
            each.task == holder.task and each.variable is call
            for each in self.sightings
            if each.at <= holder.began + NEWS_SECONDS
        )
