"""What the scenarios share: the faults, the storm's end, and how a run is played and judged."""

import asyncio
import json
import random
from collections import Counter
from contextlib import asynccontextmanager
from unittest.mock import patch

from callboard.bus.simulated import Broker, Faults
from callboard.bus.virtual_time import run_in_virtual_time
from support.world import this_process

STORM_SECONDS = 90
PATIENCE_SECONDS = 1500
NETWORK = {"delay": 0.3, "duplicate": 0.15, "reorder": 0.2, "lost_ack": 0.05, "lost_signal": 0.2}


class ViolationError(AssertionError):
    """`kinds` has each kind of violation that a run showed, with the details of its first."""

    def __init__(self, kinds):
        super().__init__("\n".join(f"{kind}: {details}" for kind, details in kinds.items()))
        self.kinds = kinds


def draw_faults(rng):
    chances = {name: rng.choice([0, chance]) for name, chance in NETWORK.items()}
    if rng.random() < 0.75:
        chances["crash"] = rng.choice([0, 0.004, 0.015])
        chances["pause"] = rng.choice([0, 0.004, 0.015])
        chances["early_redelivery"] = rng.choice([0, 0.2])
    return Faults(**chances)


async def work(rng):
    """Work in the outside world is where a fault does most harm, so they are likelier here."""
    bus = this_process.get().bus
    broker = bus.broker
    if broker.strikes(10 * broker.faults.pause):
        bus.pause(rng.uniform(5, 20))
    await asyncio.sleep(rng.choice([0.01, 0.3, 2]))
    if broker.strikes(10 * broker.faults.crash):
        bus.kill()
    await bus.breathe()


def now():
    return asyncio.get_running_loop().time()


def just_woke(bus):
    return bus.now() - bus._paused_until < 1


class Scenario:
    """One run. A subclass has `play`, which is async, and `judge`."""

    def __init__(self, seed, rng, faults):
        self.seed, self.rng, self.faults = seed, rng, faults
        self.broker = Broker(seed, faults)
        self.violations = {}
        self.seen = Counter()

    def run(self):
        random.seed(self.seed)
        names = random.Random(f"names {self.seed}")
        # Replicas and traces are named at random, and their names are stored.
        with patch("secrets.token_hex", lambda size: names.randbytes(size).hex()):
            run_in_virtual_time(self.play())
        for fate, count in self.broker.early_fates.items():
            self.seen[f"early deliveries {fate}"] = count
        if self.broker.shared_commits:
            self.seen["commits of several turns"] = self.broker.shared_commits
        self.judge()
        if self.violations:
            raise ViolationError(self.violations)

    def violated(self, kind, details):
        self.violations.setdefault(kind, details)

    def counts(self):
        """How often each situation came about."""
        return +self.seen

    def story(self):
        """Everything that was stored, to tell whether two runs were the same."""
        return json.dumps(
            {s: [r.data.decode() for r in log] for s, log in self.broker.logs.items()}
        )

    @property
    def calm(self):
        """Nothing happens that would excuse repeating a call."""
        return not (self.faults.crash or self.faults.pause or self.faults.early_redelivery)

    async def keep_running(self, world, actors):
        while True:
            process = world.spawn(*actors)
            await asyncio.wait([process.task])
            if not process.task.cancelled():
                process.task.result()
            await asyncio.sleep(self.rng.choice([0.1, 1, 8]))

    async def end_the_storm(self):
        await asyncio.sleep(STORM_SECONDS)
        self.broker.faults = Faults()

    @asynccontextmanager
    async def patiently(self, describe):
        """If the block never ends, that is a violation, and the rest is still judged."""
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                yield
        except TimeoutError:
            self.violated("A task was stranded", await describe())

    async def let_settle(self, world):
        """Until only alarms are left, and every paused process has woken and had its say."""

        def busy():
            inboxes = self.broker.inboxes
            paused = any(
                p.bus and not p.bus.dead and p.bus._paused_until > world.bus.now() - 3
                for p in world.processes
            )
            return paused or any(
                queued for (actor, _), queued in inboxes.items() if actor != "watchdog"
            )

        while busy():
            await asyncio.sleep(1)
