"""Replicas keep a schedule while they crash, their clocks differ and its tasks are purged.

A run is judged by the tasks that routers opened, and by the due times that the journal skipped.
"""

import asyncio
import random
from collections import Counter
from unittest.mock import patch

from callboard.bus.simulated import EPOCH
from callboard.contracts.events.schedule import ScheduleAdvanced
from callboard.contracts.events.task import TaskOpened
from callboard.contracts.schedules import SCHEDULE, scheduled_id
from support.simulation.scenario import STORM_SECONDS, Scenario, draw_faults
from support.world import World

EVERY = 10
SECONDS = STORM_SECONDS + 50


def team(missed, input="go"):
    return {
        "agents": {"a": {"instructions": "a"}},
        "flows": {"main": {"value": "input"}},
        "schedules": {"beat": {"cron": f"*/{EVERY} * * * * *", "missed": missed, "input": input}},
    }


class Schedules(Scenario):
    def __init__(self, seed):
        rng = random.Random(f"schedules {seed}")
        super().__init__(seed, rng, draw_faults(rng))
        self.missed = rng.choice(["all", "all", "latest", "skip"])
        self.opened, self.purged, self.journal = Counter(), set(), []

    async def play(self):
        rng = self.rng
        world = self.world = World(team(self.missed), start=False, broker=self.broker)
        files = [None, *rng.choice([[], [None], [world.define(team(self.missed, "edited"))]])]
        self.seen["runs with two team files"] += any(files)
        self.outage = rng.choice([None, rng.uniform(10, 50)])
        # Frequent checkpoints, so that a short run restarts from one.
        with patch("callboard.actors.router.schedule.timetable.CHECKPOINT_ENTRIES", 6):
            async with world, asyncio.TaskGroup() as group:
                work = [*map(self.replica, files), self.end_the_storm(), self.purge()]
                background = list(map(group.create_task, work))
                if self.outage:
                    await asyncio.sleep(self.outage)
                    await world.stop()
                await asyncio.sleep(EPOCH + SECONDS + EVERY / 2 - world.bus.now())
                async with self.patiently(self.unfinished):
                    await self.let_settle(world)
                await self.look()
                for task in background:
                    task.cancel()

    async def replica(self, definition):
        while True:
            process = self.world.spawn("router", "watchdog", definition=definition)
            await asyncio.sleep(0)
            process.bus.clock_error_seconds = self.rng.choice([0, 0, -2, 2])
            await asyncio.wait([process.task])
            if not process.task.cancelled():
                process.task.result()
            await asyncio.sleep(self.rng.choice([0.1, 1, 8]))
            if self.outage and 0 < (down := self.world.bus.now() - EPOCH - self.outage) < 35:
                await asyncio.sleep(35 - down)

    async def purge(self):
        await asyncio.sleep(self.rng.uniform(20, STORM_SECONDS))
        for result in await self.world.client.tasks("completed"):
            self.opened[result.id] += len(await self.world.events(result.id, TaskOpened))
            self.purged.add(result.id)
            await self.world.client.purge(result.id)

    async def unfinished(self):
        return "The router's inbox never emptied."

    async def look(self):
        for due in range(int(EPOCH), int(EPOCH) + SECONDS + 1, EVERY):
            id = scheduled_id("beat", due)
            if await self.world.signed.first_event(id, "task", TaskOpened):
                self.opened[id] += id not in self.purged
        [log] = [log for name, log in self.broker.logs.items() if name.endswith(SCHEDULE) and log]
        self.journal = [await self.world.signed.open_entry(each.data, "router") for each in log]

    def judge(self):
        events = [e for entry in self.journal for e in entry.events if type(e) is ScheduleAdvanced]
        said = [(each.task, entry) for entry in self.journal for each in entry.said]
        starts = Counter(task for task, _ in said)
        skips = [event.timetable.skipped for event in events if event.has_skipped]
        self.seen["checkpoints of a schedule"] += sum(event.is_checkpoint for event in events)
        self.seen["scheduled tasks purged"] += len(self.purged)
        self.seen["ticks sent again after a crash"] += sum(e.owner.delivery > 1 for _, e in said)
        for due in range(int(EPOCH), int(EPOCH) + SECONDS + 1, EVERY):
            id = scheduled_id("beat", due)
            is_skipped = any(first <= due <= last for first, last in skips)
            self.seen["due times skipped"] += is_skipped
            if starts[id] + is_skipped > 1:
                self.violated("A due time was dealt with twice", id)
            elif is_skipped and (self.missed == "all" or (self.calm and not self.outage)):
                self.violated("A due time was skipped for no reason", id)
            elif not is_skipped and due > events[0].timetable.since and self.opened[id] != 1:
                self.violated("A due time did not start one task", f"{id}: {self.opened[id]}")
            for entry in (entry for task, entry in said if task == id):
                self.seen["due times started late"] += entry.time > due + EVERY
                if entry.time < due:
                    self.violated("A task was started early", id)
