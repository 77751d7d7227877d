"""Tenants' tasks of every priority share a team and its quotas, through an outage.

Some runs cross the end of the quotas' period. A run is judged by the model's bills.
"""

import asyncio
import random
from typing import NamedTuple
from unittest.mock import patch

from callboard.bus.simulated import Faults
from callboard.contracts.events.assignment import Parked
from callboard.contracts.models import ModelFault, ModelReply, ToolCall
from support.simulation.scenario import Scenario, draw_faults, just_woke, work
from support.world import World, this_process, tool_results, user

HOUR = 3600
OUTPUT_LIMIT = 200
LARGEST_RESERVATION = 1200
FLOWS = ["a", ["a", "a"], {"map": "[input, input, input]", "do": "a", "concurrency": 3}]
OUTAGES = [
    ModelFault("transient", "HTTP 503", cause="down"),
    ModelFault("transient", "HTTP 429", cause="throttled"),
    ModelFault("rejected", "That key is not valid.", cause="denied"),
]


class Bill(NamedTuple):
    tenant: str | None
    tokens: int
    hour: int | None
    """None if the call may have been reserved in the hour before."""


class Job(NamedTuple):
    tenant: str | None
    priority: str
    is_poisoned: bool


def clock():
    return asyncio.get_running_loop().time()


class Shares(Scenario):
    def __init__(self, seed):
        rng = random.Random(f"shares {seed}")
        super().__init__(seed, rng, draw_faults(rng))
        self.limits = {None: rng.choice([2500, 6000, 10**6]), "acme": rng.choice([2000, 10**6])}
        self.begins = rng.choice([0, HOUR - rng.uniform(1, 8)])
        self.outage = rng.choice([None, None, *OUTAGES])
        self.outage_begins = self.begins + rng.uniform(0, 4)
        self.outage_ends = self.outage_begins + rng.choice([3, 30])
        self.jobs = {
            f"t{n}": Job(
                rng.choice([None, "acme", "acme", "globex"]),
                rng.choice(["high", "normal", "low"]),
                rng.random() < 0.04,
            )
            for n in range(rng.choice([4, 8]))
        }
        self.flow, self.rounds = rng.choice(FLOWS), rng.choice([0, 2])
        self.bills, self.results, self.cancelled = [], {}, set()

    def team(self):
        team, acme = ({"tokens": self.limits[whose], "per": "hour"} for whose in (None, "acme"))
        return {
            "tools": {"look": {"python": self.look, "effect": "read"}},
            "agents": {"a": {"instructions": "a", "tools": ["look"], "concurrency": 3}},
            "flows": {"main": self.flow},
            "model": {"max_output_tokens": OUTPUT_LIMIT},
            "quotas": {"team": team, "tenants": {"acme": acme}},
            "breaker": {"max_wait": "5m", "cooldown": "5s"},
        }

    async def look(self, n: int):
        return n

    async def model(self, request):
        bus, job = this_process.get().bus, self.jobs[user(request)]
        if bus.dead:
            raise asyncio.CancelledError
        if self.outage and self.outage_begins <= clock() < self.outage_ends:
            return self.outage
        if job.is_poisoned:
            return ModelFault("transient", "HTTP 500")
        tokens = sum(len(message["content"] or "") for message in request["messages"])
        # A rate limit can hold a call back for minutes after it was reserved.
        was_held = just_woke(bus) or (self.outage and self.outage.cause == "throttled")
        is_unclear = clock() >= HOUR and (clock() < HOUR + 1 or was_held)
        hour = None if is_unclear else int(clock() // HOUR)
        self.bills.append(Bill(job.tenant, tokens + OUTPUT_LIMIT, hour))
        await work(self.rng)
        done = len(tool_results(request))
        calls = (ToolCall("look", {"n": done}),) if done < self.rounds else ()
        return ModelReply(user(request), calls, False, tokens, OUTPUT_LIMIT)

    async def play(self):
        rng = self.rng
        await asyncio.sleep(self.begins)
        world = self.world = World(self.team(), self.model, start=False, broker=self.broker)
        split = [["router", "synthesizer", "watchdog"], ["a"]]
        groups = rng.choice([[world.actors], split]) * rng.choice([1, 2, 2])
        # Frequent checkpoints, so that a short run restarts from one and forgets messages.
        with patch("callboard.actors.router.quota.CHECKPOINT_EVENTS", 5):
            async with world, asyncio.TaskGroup() as group:
                background = [group.create_task(self.keep_running(world, each)) for each in groups]
                background.append(group.create_task(self.end_the_storm()))
                async with self.patiently(self.unfinished):
                    await asyncio.gather(*map(self.use, self.jobs))
                    self.broker.faults = Faults()
                for task in background:
                    task.cancel()

    async def use(self, id):
        rng, job = self.rng, self.jobs[id]
        await asyncio.sleep(rng.choice([0, 0, 3, 10]))
        task = await self.world.submit(id, id=id, tenant=job.tenant, priority=job.priority)
        if rng.random() < 0.1:
            await asyncio.sleep(rng.random() * 3)
            await task.cancel()
            self.cancelled.add(id)
        self.results[id] = result = await task.result()
        if result.status == "completed" and await self.world.events(result.id, Parked):
            self.seen["tasks that waited out an outage"] += 1

    async def unfinished(self):
        return ", ".join(id for id in self.jobs if id not in self.results)

    def billed(self, whose, *hours):
        own = (bill for bill in self.bills if whose in (None, bill.tenant))
        return sum(bill.tokens for bill in own if not hours or bill.hour in hours)

    def judge(self):
        self.seen["calls in a second period"] += sum(bill.hour == 1 for bill in self.bills)
        self.seen["checkpoints of a quota"] += self.story().count("quota.checkpoint")
        for whose, limit in self.limits.items():
            sums = [self.billed(whose, 0), self.billed(whose, 1), self.billed(whose) / 2]
            if max(sums) > limit:
                self.violated("A quota was passed", f"{whose or 'team'}: {sums} of {limit}")
        for id, result in self.results.items():
            self.seen[f"tasks {result.status}"] += 1
            if result.error:
                self.check_failure(id, self.jobs[id], result.error)

    def check_failure(self, id, job, error):
        if "quota for this hour" in error.message:
            whose = "acme" if "the tenant's quota" in error.message else None
            self.seen[f"tasks refused by {'a tenant' if whose else 'the team'}'s quota"] += 1
            if whose and job.tenant != whose:
                self.violated("A task was refused by another tenant's quota", id)
            # A crash or a cancel can lose a loan, which then counts as spent.
            is_exact = self.calm and not self.cancelled and not isinstance(self.flow, dict)
            if is_exact and self.billed(whose) + LARGEST_RESERVATION < self.limits[whose]:
                self.violated("A quota with room left refused a call", f"{id}: {error.message}")
        elif job.is_poisoned and error.code != "cancelled":
            self.seen["poisoned tasks that failed alone"] += 1
        elif not (id in self.cancelled or ("in a row" in error.message and not self.calm)):
            self.violated("A task failed for no reason", f"{id}: {error}")
