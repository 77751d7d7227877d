"""Tasks are purged by id, session and tenant, and by `retention`, while others go on.

Each task has a word of its own as its text. A run is judged by where those words are stored, by
the model's prompts, by the statuses as they were written, and by what a client can list and sum.
"""

import asyncio
import json
import math
import random
import re
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from unittest.mock import patch

from callboard import CallboardError
from callboard.actors.runtime.presence import Presence
from callboard.bus.simulated import Faults, SimulatedBus
from callboard.contracts.signing import read_envelope
from callboard.contracts.values import key_of
from support.erasure import client_on
from support.simulation.scenario import Scenario, draw_faults, just_woke, now, work
from support.world import World, this_process

WORD = re.compile(r"<word \d+>")
SUMMED = ("model_calls", "input_tokens", "output_tokens")
TOMBSTONE_SECONDS = 60
SMALL = {
    "callboard.actors.index.builder.LEAF_ROWS": 5,
    "callboard.actors.index.builder.LONGEST_TAIL": 40,
    "callboard.actors.index.builder.CHILDREN": 3,
    "callboard.actors.router.erasure.retention.LATEST_COPY_SECONDS": TOMBSTONE_SECONDS,
}
"""So that a short run builds an index of several levels, and outlasts its tombstones."""


@dataclass(eq=False)
class Job:
    word: str
    name: str
    tenant: str | None
    session: str | None
    flow: str
    is_submitted: bool = False
    is_cancelled: bool = False
    has_run: bool = False
    status: dict | None = None
    """The last one before its tombstone."""
    final_usages: list = field(default_factory=list)
    buried_at: int = 0
    """The position of its first tombstone."""
    tombstone_until: float = 0
    is_erased: bool = False
    may_be_forgotten: bool = False
    """A purge of its session has taken the whole history, perhaps with this exchange."""
    heirs: list = field(default_factory=list)
    """The tasks that may have been given its exchange before it was erased."""

    @property
    def id(self):
        return f"{self.tenant}/{self.name}" if self.tenant else self.name

    @property
    def is_buried(self):
        return self.buried_at > 0

    @property
    def state(self):
        return self.status and self.status["result"]["status"]

    @property
    def has_ended(self):
        return self.state in ("completed", "failed", "cancelled")

    @property
    def is_at_rest(self):
        return self.has_ended and not self.status.get("open_assignments")

    def is_in(self, tenant, session):
        return self.tenant == tenant and session in (None, self.session)


class Watched(dict):
    """A table of the broker's. A client that polled would miss what is soon replaced."""

    def __init__(self, on_write):
        self.on_write = on_write

    def __setitem__(self, key, stored):
        super().__setitem__(key, stored)
        self.on_write(key, stored)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.25)


class Erasures(Scenario):
    def __init__(self, seed):
        rng = random.Random(f"erasures {seed}")
        super().__init__(seed, rng, draw_faults(rng))
        self.retention = rng.choice([None, None, None, 20])
        self.has_quotas = rng.random() < 0.3
        homes = [(rng.choice([None, "acme", "globex"]), name) for name in ("chat", "chat", None)]
        self.jobs = [
            Job(
                f"<word {n}>",
                f"t{n}",
                *rng.choice([homes[0], *homes]),
                rng.choice(["main", "main", "wide", "gated"]),
            )
            for n in range(rng.choice([4, 6]))
        ]
        self.by_word = {job.word: job for job in self.jobs}
        self.by_topic = {key_of(job.id): job for job in self.jobs}
        self.ended, self.stalled_blobs = [], set()
        self.late_journals = {}
        """Those that were begun after their task's purge, each with the bus of its writer."""
        self.broker.statuses, self.broker.blobs = Watched(self.on_status), Watched(self.on_blob)

    def team(self):
        quotas = {"tenant": {"tokens": 10**6, "per": "day"}}
        return {
            "agents": {"a": {"instructions": "a", "history": len(self.jobs)}},
            "flows": {
                "main": "a",
                "wide": {"map": "[input, input]", "do": "a"},
                "gated": ["a", {"gate": "blocking"}],
            },
            **({"quotas": quotas} if self.has_quotas else {}),
            **({"retention": self.retention} if self.retention else {}),
        }

    async def model(self, request):
        if this_process.get().bus.dead:
            raise asyncio.CancelledError
        asked = [each["content"] for each in request["messages"] if each["role"] == "user"]
        *history, job = (self.by_word[WORD.search(text)[0]] for text in asked)
        self.check_prompt(job, history)
        job.has_run = True
        await work(self.rng)
        return f"re {job.word}"

    async def play(self):
        rng = self.rng
        world = self.world = World(self.team(), self.model, start=False, broker=self.broker)
        split = [["router"], ["synthesizer", "watchdog", "a"]]
        groups = rng.choice([[world.actors], [world.actors] * 2, split, [["router"], *split]])
        with ExitStack() as patches:
            for name, value in SMALL.items():
                patches.enter_context(patch(name, value))
            patches.enter_context(self.noting_late_journals())
            patches.enter_context(patch.object(Presence, "note_damaged", self.on_damage))
            async with world, asyncio.TaskGroup() as group:
                background = [group.create_task(self.keep_running(world, each)) for each in groups]
                background.append(group.create_task(self.end_the_storm()))
                async with self.patiently(self.unfinished):
                    sweeps = [self.sweep() for _ in range(rng.choice([0, 1, 2]))]
                    await asyncio.gather(self.submit_all(), *map(self.use, self.jobs), *sweeps)
                    await self.settle()
                    await self.check_listings()
                    await self.check_usage()
                for task in background:
                    task.cancel()

    async def submit_all(self):
        for job in self.jobs:
            await asyncio.sleep(self.rng.choice([0, 0, 0, 2, 10]))
            text = job.word + self.rng.choice(["", "", " and so on" * 4000])  # Some need blobs.
            job.is_submitted = True
            await self.world.client.submit(
                text, id=job.name, flow=job.flow, tenant=job.tenant, session=job.session
            )

    async def use(self, job):
        rng, client = self.rng, self.world.client
        await until(lambda: job.status)
        if rng.random() < 0.15:
            await asyncio.sleep(rng.random() * 2)
            job.is_cancelled = True
            with suppress(CallboardError):  # It may have ended and been purged.
                await client.cancel(job.id)
        elif job.flow == "gated":
            await until(lambda: job.has_ended or (job.has_run and job.state == "waiting"))
            await asyncio.sleep(rng.choice([0, 3, 25]))
            if not job.has_ended:
                await client.approve(job.id)
        if rng.random() < 0.5:
            await self.purge_by_id(job)
        await until(lambda: job.is_at_rest)

    async def purge_by_id(self, job):
        """Asks too early as well, and again until the task has gone."""
        while not job.is_erased:
            was_at_rest = job.is_at_rest
            try:
                await self.purge([job], job.id)
                self.seen["purges by id"] += 1
                return
            except CallboardError as error:
                if error.code == "unfinished" and not was_at_rest:
                    self.seen["purges refused as unfinished"] += 1
                    await until(lambda: job.is_at_rest)
                else:
                    if not (error.code == "unknown_task" and job.is_erased and self.retention):
                        self.violated("A purge was refused for no reason", f"{job.id}: {error}")
                    return

    async def sweep(self):
        chosen = self.rng.choice(self.jobs)
        await until(lambda: chosen.has_ended)
        await asyncio.sleep(self.rng.choice([0, 1, 10]))
        tenant, session = chosen.tenant, self.rng.choice([chosen.session, None])
        session = session or (None if tenant else "chat")
        own = [job for job in self.jobs if job.is_in(tenant, session)]
        for job in own:
            job.may_be_forgotten = True
        purged = await self.purge(
            [job for job in own if job.is_at_rest], session=session, tenant=tenant
        )
        self.seen[f"purges of a {'session' if session else 'tenant'}"] += 1
        self.seen["unfinished tasks that a purge kept"] += purged.kept

    async def purge(self, due, *ids, **whose):
        """Repeat the purge until it returns. By then the jobs that are `due` must be erased."""
        while not (purged := await self.try_purge(*ids, **whose)):
            await asyncio.sleep(self.rng.choice([1, 40]))
        for job in due:
            if not job.is_erased:
                self.violated("A purge returned with a task not erased", job.id)
        return purged

    async def try_purge(self, *ids, **whose):
        """In a process that can die, and either has the router's key or must ask a router."""
        keys = self.rng.choice([["operator"], ["operator", "router"]])
        bus = SimulatedBus(self.broker, lambda: purging.cancel())
        purging = asyncio.create_task(client_on(self.world, bus, *keys).purge(*ids, **whose))
        try:
            await asyncio.wait([purging])
        finally:
            bus.kill()
        if purging.cancelled():
            self.seen["purges killed"] += 1
            return None
        if getattr(purging.exception(), "code", None) == "no_router":
            return None
        self.seen["purges through a router"] += "router" not in keys
        return purging.result()

    async def settle(self):
        self.broker.faults = Faults()
        await self.let_settle(self.world)
        # The manual owns up to a late write, which only a process that lives on can take back.
        self.late_journals = {name: bus for name, bus in self.late_journals.items() if bus.dead}
        self.seen["journals left by a stall and then a crash"] += sum(
            bool(self.broker.logs.get(name)) for name in self.late_journals
        )
        if self.retention:
            await until(lambda: all(job.is_erased for job in self.jobs))
            self.seen["runs that `retention` emptied"] += 1
            if self.rng.random() < 0.5:
                await until(lambda: self.by_topic.keys().isdisjoint(self.broker.statuses))
                self.seen["runs that outlasted their tombstones"] += 1
        await until(lambda: all(job.is_erased for job in self.jobs if job.is_buried))

    async def unfinished(self):
        return ", ".join(f"{job.id} {job.state}" for job in self.jobs if not job.is_erased)

    def neighbours(self, job):
        same = (each for each in self.jobs if job.session and each.is_in(job.tenant, job.session))
        return [each for each in same if each is not job]

    def on_status(self, topic, stored):
        if not (job := self.by_topic.get(topic)):
            return
        position, status = stored[0], json.loads(bytes(read_envelope(stored[1].data).payload))
        if not status.get("purged"):
            if job.is_buried:
                self.note_return(job)
            job.status = status
            if job.has_ended:
                job.final_usages.append(status["result"]["usage"])
            if job.has_ended and job not in self.ended:
                self.ended.append(job)
            return
        if job.has_ended and not job.is_buried and self.has_closed_all(job):
            job.status["open_assignments"] = 0  # The status that said so was lost in a crash.
        if not job.is_at_rest:
            self.violated("An unfinished task was erased", f"{job.id}: {job.state}")
        if status["result"]["usage"] in job.final_usages:
            # A stalled agent can report a call after the purge has read the status.
            job.status["result"]["usage"] = status["result"]["usage"]
        job.buried_at = job.buried_at or position
        job.tombstone_until = max(job.tombstone_until, now() + TOMBSTONE_SECONDS)
        if status.get("erased_at") and not job.is_erased:
            self.on_erased(job)

    def note_return(self, job):
        """The manual owns up to a process that holds a message for all of a tombstone's life."""
        process = this_process.get(None)
        if self.retention and now() > job.tombstone_until and process and just_woke(process.bus):
            self.seen["stalls that outlasted a tombstone"] = 1
        self.violated("A purged task came back", job.id)

    def violated(self, kind, details):
        if not self.seen["stalls that outlasted a tombstone"]:
            super().violated(kind, details)

    def has_closed_all(self, job):
        entries = self.broker.logs.get(f"journal.router.{key_of(job.id)}.task", ())
        text = b"".join(each.data for each in entries)
        return text.count(b'"assignment.dispatched.') == text.count(b'"assignment.closed.') > 0

    def on_blob(self, key, data):
        """Notes a copy that the manual owns up to: a stalled write that lands in a session."""
        process, word = this_process.get(None), WORD.search(data.decode())
        is_late = word and self.by_word[word[0]].is_buried and process and just_woke(process.bus)
        if is_late and key[0] not in self.by_topic:
            self.stalled_blobs.add(key)
            self.seen["blobs that a stalled router left in a session"] += 1

    def noting_late_journals(self):
        append = SimulatedBus._append

        async def noted(bus, subject, after, *records):
            job = subject.startswith("journal.") and self.by_topic.get(subject.split(".")[2])
            try:
                return await append(bus, subject, after, *records)
            finally:
                if job and job.is_buried and after == 0 and just_woke(bus):
                    self.late_journals[subject] = bus

        return patch.object(SimulatedBus, "_append", noted)

    def on_damage(self, actor, task, error):
        self.violated("A sound journal was taken for damaged", error.message)

    def on_erased(self, job):
        job.is_erased = True
        others = [each for each in self.neighbours(job) if each.is_submitted]
        # While one task has the turn, those behind it have not been given any history.
        holders = (each for each in others if each.has_run and not each.has_ended)
        is_held = not all(map(self.has_late_status, holders))
        job.heirs = [each for each in others if each.has_run or each.is_cancelled or not is_held]
        self.seen["tasks erased ahead of a queue"] += len(job.heirs) < len(others)
        # A message that was sent meanwhile goes when its receiver takes it.
        self.check_bytes(job, "when its erasure ended", sent_before=job.buried_at)

    def stored(self, sent_before):
        """Yield each piece of the broker's bytes, after the name that it is kept under."""
        broker = self.broker
        logs = (name for name in broker.logs if name not in self.late_journals)
        yield from ((name, each.data) for name in logs for each in broker.logs[name])
        yield from ((f"status.{name}", each.data) for name, (_, each) in broker.statuses.items())
        blobs = (key for key in broker.blobs if key not in self.stalled_blobs)
        yield from ((f"blob.{key[0]}", broker.blobs[key]) for key in blobs)
        yield from ((f"signal.{name}", data) for name, (_, data) in broker.signals.items())
        for (actor, _), inbox in broker.inboxes.items():
            sent = (each for each in inbox.values() if each.sequence < sent_before)
            yield from ((f"inbox.{actor}.{each.topic}", each.data) for each in sent)

    def check_bytes(self, job, when, sent_before=math.inf):
        heirs, word = (
            {key_of(each.id) for each in job.heirs if not each.is_erased},
            job.word.encode(),
        )
        for place, data in self.stored(sent_before):
            if word in data and heirs.isdisjoint(place.split(".")):
                kind = place.split(".")[0]
                self.violated(f"A task's text was left {when} ({kind})", f"{job.id} in {place}")

    def check_prompt(self, job, history):
        if job.is_buried:
            self.violated("A purged task ran again", job.id)
        if job.has_ended:
            return  # A cancel has not reached the agent, and the session has moved on.
        others = self.neighbours(job)
        earlier = [each for each in self.ended if each in others and each.state == "completed"]
        if any(each.is_erased and job not in each.heirs for each in history):
            self.violated("An erased exchange was in a later prompt", job.id)
        if any(map(self.has_late_status, others)):
            return
        kept = [each for each in earlier if not (each.is_buried or each.may_be_forgotten)]
        if history != [each for each in earlier if each in history or each in kept]:
            self.violated("A task had the wrong history", f"{job.id}: {[e.id for e in history]}")
        self.seen["prompts with part of a history erased"] += 0 < len(history) < len(earlier)
        ahead = [each for each in others if self.jobs.index(each) < self.jobs.index(job)]
        # A session stops waiting for a task that a stalled router holds.
        ahead = ahead if self.calm else [each for each in others if each.has_run]
        if not all(each.has_ended for each in ahead):
            self.violated("A session's task ran out of turn", job.id)

    def has_late_status(self, job):
        """A session can hear that a task has ended before that task's status is stored."""
        entries = self.broker.logs.get(f"journal.router.{key_of(job.id)}.task", ())
        return not job.has_ended and any(b'"task.ended.' in each.data for each in entries)

    async def check_listings(self):
        filters = [{}, {"tenant": "acme"}, {"flow": "gated"}, {"status": "completed"}]
        for wanted in [*filters, {"tenant": "globex", "session": "chat"}]:
            facts = [(job, vars(job) | {"status": job.state}) for job in self.jobs]
            left = [j.id for j, its in facts if wanted.items() <= its.items() and not j.is_buried]
            listed = [each.id for each in await self.world.client.tasks(**wanted)]
            if sorted(listed) != sorted(left):
                self.violated("A listing was wrong", f"{wanted}: {listed}, not {left}")

    async def check_usage(self):
        def figures(jobs):
            usages = [job.status["result"]["usage"] for job in jobs]
            return [len(usages), *(sum(each[name] for each in usages) for name in SUMMED)]

        for by in (None, "flow", "tenant"):
            keys = {job: by and getattr(job, by) for job in self.jobs}
            reported = [figures(j for j in keys if keys[j] == key) for key in {*keys.values()}]
            totals = await self.world.client.usage(by)
            summed = [[t.tasks, *(getattr(t.usage, name) for name in SUMMED)] for t in totals]
            # Without the keys, since a purged tenant's name goes with its last tombstone.
            if sorted(summed) != sorted(reported):
                self.violated("Usage was wrong", f"by {by}: {summed}, not {reported}")

    def judge(self):
        self.seen["runs with an index"] += "index.root" in self.broker.statuses
        for job in self.jobs:
            if job.is_erased:
                self.seen["tasks erased"] += 1
                self.seen["tasks erased under a quota"] += self.has_quotas and bool(job.tenant)
                self.check_bytes(job, "for good")
            if job.has_ended and job.state != "completed" and not job.is_cancelled:
                error = job.status["result"]["error"]
                if self.calm or "in a row" not in str(error):
                    self.violated("A task failed for no reason", f"{job.id}: {error}")
