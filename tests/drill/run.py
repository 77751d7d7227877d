"""One drill: set the stage, feed tasks through the storm, and gather the evidence."""

import asyncio
import json
import random
import shutil
import time
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from drill.evidence import Evidence, StoredAnswer
from drill.fleet import GROUPS, Fleet
from drill.network import Network
from drill.outside import (
    BUDGET,
    TICK_SECONDS,
    Ledger,
    Model,
    draw_task,
    investigate,
    nonce_in,
    quotas_for,
    team_file,
    tenant_of,
)
from drill.storm import Storm, durable_cluster, until

from callboard import Team
from callboard.actors.runtime.records import read_record
from callboard.bus.base import BusError
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import assignment as e
from callboard.contracts.status import ENDED
from callboard.contracts.tenants import prefix_of
from callboard.observability.record import open_record
from callboard.observability.verify import verify
from support.model_server import ModelServer

FAULT_EVERY_SECONDS = 0.7
TASKS_PER_TRIP = 4
MACHINES = range(len(GROUPS))
BACKLOG = 80
"""With this many tasks open, the drill slows down to the machine's pace."""
PATIENCE_SECONDS = 120
"""After the storm, tasks are lost if none has ended for this long."""


def drill(folder, *, tasks, faults, partitions, seed, bus, oldest, say):
    evidence = Evidence(BUDGET, quotas_for(tasks))
    with ExitStack() as stack:
        cluster, address = None, str(folder / "store.db")
        network = stack.enter_context(Network()) if partitions else None
        if bus == "nats":
            cluster = durable_cluster(folder, network, oldest=oldest)
            for node in cluster.nodes:
                stack.callback(node.kill)  # Even one that is interrupted while it starts.
            address = stack.enter_context(cluster).url
            assert all(node.monitor("jsz")["config"]["sync_always"] for node in cluster.nodes)
            say(f"Three nodes of nats-server {cluster.nodes[0].monitor('varz')['version']}")
        model = stack.enter_context(ModelServer(Model(random.Random(seed), evidence.calls).answer))
        team = team_file(model.url, evidence.quotas)
        (folder / "team.yaml").write_text(json.dumps(team, indent=2))
        shutil.copy(Path(__file__).with_name("bank.py"), folder)
        addresses = [_linked(network, cluster, n) if network else address for n in MACHINES]
        fleet = stack.enter_context(Fleet(folder, addresses))
        run = Run(evidence, fleet, Ledger(folder / "ledger.jsonl"), cluster, network, seed, say)
        asyncio.run(run.play(Team.load(folder / "team.yaml"), address, tasks, faults, partitions))
    return evidence


def _linked(network, cluster, machine):
    return ",".join(f"nats://127.0.0.1:{network.link(n.port, machine)}" for n in cluster.nodes)


class Run:
    def __init__(self, evidence, fleet, ledger, cluster, network, seed, say):
        self._evidence, self._fleet, self._ledger, self._say = evidence, fleet, ledger, say
        self._clustered = cluster is not None
        self._rng = random.Random(f"tasks {seed}")
        self._storm = Storm(
            random.Random(f"faults {seed}"), fleet, ledger, cluster, network, evidence.faults
        )
        self._users = []
        self._endings = cycle(["failed", "completed", "cancelled"])

    async def play(self, team, address, tasks, faults, partitions):
        fleet = self._fleet
        async with team.connect(address) as self._client:
            async with asyncio.TaskGroup() as self._group:
                keepers = [self._group.create_task(fleet.keep_running(each)) for each in MACHINES]
                await until(lambda: len(fleet.working()) == len(GROUPS) or fleet.exits, 120)
                if fleet.exits:
                    raise RuntimeError(f"An actor did not start. {fleet.exits[0]}")
                ticking = self._group.create_task(self._follow_the_schedule())
                await self._rage(tasks, faults, partitions)
                ticking.cancel()
                await self._let_settle()
                for each in keepers + self._users:
                    each.cancel()
            fleet.kill_all()
            self._say("Reading the journals")
            await self._gather()

    def _add_user(self, using):
        self._users.append(self._group.create_task(using))

    def _open(self):
        return sum(not user.done() for user in self._users)

    async def _rage(self, tasks, faults, partitions):
        leader_kills = _spread(max(1, faults // 25), faults, offset=0.25)
        cluster_kills = _spread(max(1, faults // 60), faults, offset=0.75)
        cuts = _spread(partitions, faults, offset=0.5)
        cutters = cycle([self._storm.cut_off_leader, self._storm.cut_off_actor])
        fed = 0
        async with asyncio.TaskGroup() as outages:
            for number in range(faults):
                await until(lambda: self._open() < BACKLOG, 10)
                while fed < tasks * (number + 1) / faults:
                    self._add_user(self._use(id := f"t{fed}", *draw_task(self._rng, id)))
                    if fed % TASKS_PER_TRIP == 0:
                        self._add_user(self._travel(f"r{fed}", next(self._endings)))
                    fed += 1
                await asyncio.sleep(FAULT_EVERY_SECONDS)
                await self._storm.strike_actor(number)
                if self._clustered and number in leader_kills:
                    outages.create_task(self._storm.kill_leader())
                if self._clustered and number in cluster_kills:
                    outages.create_task(self._storm.kill_servers())
                if number in cuts:
                    outages.create_task(next(cutters)())
                if number % 10 == 9:
                    self._say(f"{number + 1} faults, {fed} tasks, {self._open()} open")

    async def _let_settle(self):
        while waiting := self._open():
            if not await until(lambda: self._open() < waiting, PATIENCE_SECONDS):
                return
        # A process that is still stopped may yet pay, or call the model.
        while any(each.stopped_at for each in self._fleet.processes):
            await asyncio.sleep(0.1)
        woke = max((s.ended for each in self._fleet.processes for s in each.stops), default=0)
        await asyncio.sleep(woke + 3 - time.time())

    async def _use(self, id, flow, output):
        """Sees a task to its end. Nothing here sends an accepted task again."""
        client = self._client
        task = await _insist(lambda: client.submit(id, id=id, flow=flow, tenant=tenant_of(id)))
        self._evidence.accepted[id] = output
        await self._attend(task)

    async def _attend(self, task):
        while (result := await _insist(task.result)).status not in ENDED:
            asked = [each for each in result.waiting_for if each.kind != "signal"]
            await (self._decide(asked[0]) if asked else asyncio.sleep(0.5))
        while (await self._status(task.id)).open_assignments:
            await asyncio.sleep(0.5)

    async def _status(self, id):
        return await _insist(lambda: self._client._service.connection.signed.status(id))

    async def _travel(self, id, ending):
        task = await _insist(lambda: self._client.submit(ending, id=id, flow="trip"))
        self._evidence.trips[id] = ending
        await asyncio.gather(self._attend(task), self._interfere(task, ending))

    async def _interfere(self, task, ending):
        """Sends the first signal twice, and then the second or a cancel. Each may come early."""

        async def send(value):
            await asyncio.sleep(self._rng.uniform(0, 3))
            await _insist(lambda: self._client.signal(task.id, "parcel", value, key=value))

        await send("first")
        await send("first")
        await (_insist(task.cancel) if ending == "cancelled" else send("second"))

    async def _follow_the_schedule(self):
        """Works out each due time itself, and ahead, so that the shortest drill awaits one."""
        due = int(time.time()) // TICK_SECONDS * TICK_SECONDS + TICK_SECONDS
        while True:
            due += TICK_SECONDS
            id = time.strftime("tick@%Y-%m-%dT%H:%M:%SZ", time.gmtime(due))
            self._evidence.ticks[id] = due
            self._add_user(self._await_tick(id))
            await asyncio.sleep(due - time.time())

    async def _await_tick(self, id):
        while not await self._status(id):
            await asyncio.sleep(0.5)
        await self._attend(self._client.task(id))

    async def _decide(self, question):
        undone = question.arguments.get("arguments")
        order = f"{undone['order']}.undo" if undone else question.arguments["order"]
        word = await investigate(order, self._ledger, self._fleet.processes)
        answer = {"retry": True} if word == "retry" else {"value": "paid"}
        self._evidence.decisions[question.id] = order, word
        try:
            await _insist(lambda: self._client.approve(question.id, **answer))
        except CallboardError as error:
            if error.code != "already_decided":
                raise
            # A late outcome withdrew the question, or an outage came between logging our decision
            # and sending it. A new handle on the task sends what is logged.
            await _insist(self._client.task(question.task).result)

    async def _gather(self):
        evidence = self._evidence
        ids = [*evidence.accepted, *evidence.trips, *evidence.ticks]
        for start in range(0, len(ids), 16):
            await asyncio.gather(*map(self._read, ids[start : start + 16]))
        evidence.payments = self._ledger.refresh().payments
        evidence.tool_starts, evidence.ledger = self._ledger.starts, self._ledger.lines
        evidence.stops = [stop for each in self._fleet.processes for stop in each.stops]
        evidence.exits = self._fleet.exits

    async def _read(self, id):
        evidence, signed = self._evidence, self._client._service.connection.signed
        is_plain = id in evidence.accepted
        full_id = prefix_of(tenant_of(id)) + id if is_plain else id
        sealed = await _insist(lambda: read_record(signed, full_id))
        evidence.journal_faults += [
            f"{id}: {fault}" for fault in verify(sealed, signed.keys.roster)
        ]
        record = open_record(sealed)
        if status := record.status:
            (evidence.results if is_plain else evidence.other_results)[id] = status.result
            if status.result.status in ENDED and status.open_assignments:
                evidence.unsettled.append(id)
        for journal in record.journals.values():
            _take_note(evidence, journal)


def _take_note(evidence, journal):
    requests = 0
    for entry in journal:
        evidence.journals.update(entries=1, takeovers=int(entry.takeover))
        for event in entry.events:
            match event:
                case e.ModelRequested():
                    requests += 1
                case e.ModelAnswered(reply=reply):
                    evidence.answers.append(StoredAnswer(nonce_in(reply), entry.time, requests))
                    requests = 0
                case e.ToolStopped(outcome="unknown"):
                    evidence.journals["unknown"] += 1


def _spread(count, over, offset):
    return {int((n + offset) * over / count) for n in range(count)}


async def _insist(request):
    """Tries again while the bus is down, as its error advises."""
    for _ in range(10):
        try:
            return await request()
        except BusError as error:
            if error.code != "bus_unreachable":
                raise
    return await request()
