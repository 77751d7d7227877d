"""One session, to which racing clients send turns with every `if_busy`, and cancel and purge them.

`help_desk.py` has the team, and `conversation_rules.py` what a run is judged by.
"""

import asyncio
import json
import random
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from unittest.mock import patch

from callboard import CallboardError
from callboard.actors.router.session import behaviour
from callboard.bus.simulated import Faults
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.signing import read_envelope
from callboard.contracts.values import key_of
from support.erasure import client_on
from support.simulation.conversation_rules import Rules
from support.simulation.erasures import Watched, until
from support.simulation.help_desk import DESKS, HelpDesk, draw_turn
from support.simulation.scenario import Scenario, draw_faults
from support.world import World

MIXES = [
    ["queue", "reject", "interrupt", "overtake"],
    ["queue", "queue", "queue", "interrupt"],
    ["queue", "overtake", "overtake"],
    ["queue", "reject", "reject", "overtake"],
]
PACES = [
    ["race", "next", "next", "soon", "answered", "answered"],
    ["race", "next", "next", "next", "idle"],
    ["next", "answered", "idle", "idle"],
]
"""When a turn is sent: with the last, after its acceptance or answer, or once all have ended."""
SESSIONS_OWN = re.compile(rb'"(enqueue|step_aside|leave|queued|admit|make_way|readmit|interrupt)"')
LATEST_SECONDS = 4
"""A submission and then its `Enqueue` can both be late, and the session still waits for them."""
SMALL = {
    "CHECKPOINT_JOINS": 2,
    "REMEMBERED_TASKS": 4,
}
"""So that a short run passes several checkpoints, and its session forgets tasks."""


class Conversations(Scenario):
    def __init__(self, seed):
        rng = random.Random(f"conversations {seed}")
        faults = draw_faults(rng)
        if rng.random() < 0.3:  # Stalls excuse so much disorder that more runs must have none.
            faults = replace(faults, crash=0, pause=0, early_redelivery=0)
        super().__init__(seed, rng, faults)
        modes, count = rng.choice(MIXES), rng.choice([5, 7, 11])
        self.turns = {f"t{n}": draw_turn(rng, f"t{n}", modes) for n in range(count)}
        self.by_topic = {key_of(id): turn for id, turn in self.turns.items()}
        self.purge_chance = rng.choice([0, 0, 0.3])
        self.paces = rng.choice(PACES)
        self.desk = HelpDesk(self)
        self.rules = Rules(self)
        self.broker.statuses = Watched(self.on_status)
        self.lateness = rng.choice([0, 0.4, 0.4])
        self.broker.inboxes = defaultdict(lambda: Watched(self.on_message))

    def run(self):
        with patch.multiple(behaviour, **SMALL):
            super().run()

    def now(self):
        return self.world.bus.now()

    def begun(self):
        return [turn for turn in self.turns.values() if turn.began_at <= self.now()]

    async def play(self):
        desk, rng = self.desk, self.rng
        world = self.world = World(desk.team(), desk.model, start=False, broker=self.broker)
        split = [list(SYSTEM_ACTORS), [*DESKS, "spare"]]
        groups = rng.choice([[world.actors], [world.actors] * 2, split, [["router"], *split]])
        async with world, asyncio.TaskGroup() as group:
            background = [group.create_task(self.keep_running(world, each)) for each in groups]
            background.append(group.create_task(self.end_the_storm()))
            async with self.patiently(self.unfinished):
                await self.converse()
                self.broker.faults = Faults()
                await self.let_settle(world)
            for task in background:
                task.cancel()

    async def converse(self):
        sent, last = [], None
        try:
            for turn in self.turns.values():
                match self.rng.choice(self.paces):
                    case "next" if last:
                        await until(lambda t=last: min(t.accepted_at, t.refused_at) < self.now())
                    case "soon":
                        await asyncio.sleep(self.rng.choice([1, 4]))
                    case "answered" if last:
                        await until(lambda t=last: t.is_over or t.has_waited)
                    case "idle":
                        await until(lambda: all(each.is_over for each in self.begun()))
                sent.append(asyncio.create_task(self.use(last := turn)))
                await asyncio.sleep(0)
            await asyncio.gather(*sent)
        finally:
            for each in sent:
                each.cancel()

    async def use(self, turn):
        turn.began_at = self.now()
        try:
            await self.world.submit(
                f"<{turn.id}>", id=turn.id, flow=turn.flow, session="chat", if_busy=turn.if_busy
            )
        except CallboardError as error:
            if error.code != "session_busy":
                raise
            turn.refused_at = self.now()
            return
        turn.accepted_at = self.now()
        await asyncio.gather(self.attend(turn), self.perhaps_cancel(turn))
        if self.rng.random() < self.purge_chance:
            await self.purge(turn)

    async def perhaps_cancel(self, turn):
        if self.rng.random() < 0.2:
            await asyncio.sleep(self.rng.choice([0, 0, 1, 5, 15]))
            turn.is_cancelled = True
            await self.world.client.cancel(turn.id)

    async def attend(self, turn):
        """The person takes so long that only `if_busy` can get a later turn past this one."""
        answered = set()

        def question():
            asked = turn.result.get("waiting_for", ())
            return next((each for each in asked if each["id"] not in answered), None)

        while True:
            await until(lambda: turn.has_ended or question())
            if turn.has_ended:
                return
            answered.add((asked := question())["id"])
            await asyncio.sleep(self.rng.choice([0, 0, 2, 8, 20]))
            if self.rng.random() < 0.7:
                await until(lambda: turn.has_ended or not self.rules.is_in_the_way(turn))
            if asked.get("expires_at") and self.rng.random() < 0.3:
                self.seen["approvals left to time out"] += 1
            elif not turn.has_ended:
                await self.decide(asked)

    async def decide(self, asked):
        client, key = self.world.client, (asked.get("arguments") or {}).get("key")
        with suppress(CallboardError):  # It may have timed out, or its task have ended.
            if self.rng.random() < 0.2:
                await client.reject(asked["id"])
            elif asked["kind"] == "unknown_outcome":
                await client.approve(asked["id"], "receipt")
            else:
                await self.approve(asked["id"], key)

    async def approve(self, question, key):
        self.desk.approvals[key] += 1  # First, as the tool can run before the client returns.
        try:
            await self.world.client.approve(question)
        except CallboardError:
            self.desk.approvals[key] -= 1
            raise

    async def purge(self, turn):
        await asyncio.sleep(self.rng.choice([0, 3, 20]))
        await until(lambda: not turn.status.get("open_assignments"))
        turn.purge_began_at = self.now()
        await client_on(self.world, self.world.bus, "operator", "router").purge(turn.id)
        turn.purged_at = self.now()
        self.world.tasks.remove(turn.id)
        self.seen["turns purged"] += 1

    def on_message(self, sequence, queued):
        """The session's own messages pass each other far more than the bus's faults make them."""
        if SESSIONS_OWN.search(queued.data) and self.rng.random() < self.lateness:
            queued.due = max(queued.due, self.now() + self.rng.random() * LATEST_SECONDS)

    def on_status(self, topic, stored):
        status = json.loads(bytes(read_envelope(stored[1].data).payload))
        if (turn := self.by_topic.get(topic)) and not status.get("purged"):
            turn.status = status
            self.rules.note_status(turn)

    async def unfinished(self):
        left = (turn for turn in self.turns.values() if turn.status and not turn.has_ended)
        return ", ".join(f"{t.id} ({t.if_busy}) {t.result['status']}" for t in left)

    def judge(self):
        self.rules.check_results()
