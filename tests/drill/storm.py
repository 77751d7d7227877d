"""The faults: signals for actors, deaths of servers, and partitions of the network."""

import asyncio
import json
import time

from support.servers import NatsCluster, nats_binary

LONG_STOP_SECONDS = 9
"""Longer than a lease on NATS."""
LONGEST_STOP_SECONDS = 33
"""Longer than a stuck process's lease on SQLite."""
PARTITION_SECONDS = 15
"""Longer than an election or a lease, and about as long as a client trusts a silent server."""
AIM_SECONDS = 4
STREAMS = ("journal-router", "inbox-router", "journal-clerk", "inbox-clerk", "status")


def durable_cluster(folder, network, *, oldest):
    cluster = NatsCluster(folder, nats_binary(oldest=oldest), network and network.link)
    for node in cluster.nodes:
        store = json.dumps(str(node.directory / "store"))
        node.config += f"\njetstream {{ store_dir: {store}, sync_interval: always }}"
    return cluster


async def until(condition, seconds):
    """What the condition gives as soon as that is true, or when the time is up."""
    deadline = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
    return found


class Storm:
    def __init__(self, rng, fleet, ledger, cluster, network, counts):
        self._rng, self._fleet, self._ledger, self._cluster = rng, fleet, ledger, cluster
        self._network, self._counts = network, counts
        self._one_outage = asyncio.Lock()

    async def strike_actor(self, number):
        """Kills and stops take turns, and two faults in five are aimed at the tool."""
        rng = self._rng
        moment, pick, short = rng.choice(["entered", "paid"]), rng.random(), rng.uniform(0.3, 3)
        victim = await self._inside_tool(moment) if number % 5 < 2 else None
        if victim is None:
            if not (working := await until(self._fleet.working, 120)):
                raise RuntimeError("No actor has been running for two minutes. See their logs.")
            victim = working[int(pick * len(working))]
        if number % 2 == 0:
            victim.kill()
            self._counts["Actors killed"] += 1
        else:
            seconds = LONG_STOP_SECONDS if number % 4 == 1 else short
            seconds = LONGEST_STOP_SECONDS if number % 100 == 51 else seconds
            victim.stop()
            asyncio.get_running_loop().call_later(seconds, victim.resume)
            self._counts["Actors stopped"] += 1
            self._counts["Actors stopped for over 6 s"] += seconds > 6
        inside = any(name == victim.name for name, _ in self._ledger.refresh().inside)
        self._counts["Actors struck inside the tool"] += inside

    async def _inside_tool(self, moment):
        seen = len(self._ledger.refresh().lines)

        def culprit():
            lines = self._ledger.refresh().lines[seen:]
            names = {line["process"] for line in lines if line["what"] == moment}
            return next((each for each in self._fleet.working() if each.name in names), None)

        return await until(culprit, AIM_SECONDS)

    async def kill_leader(self):
        stream = self._busy_stream()
        async with self._one_outage, asyncio.timeout(240):
            await self._take_down([await self._leader(stream)], seconds=6)
            self._counts["Stream leaders killed"] += 1

    async def cut_off_leader(self):
        """Its clients stay with it, so for a while two servers think that they lead."""
        stream = self._busy_stream()
        async with self._one_outage, asyncio.timeout(240):
            old = await self._leader(stream)
            self._network.cut_off(old.directory.name)
            await asyncio.sleep(PARTITION_SECONDS)
            new = await asyncio.to_thread(self._leader_of, stream, old)
            self._network.cut_off(None)
            self._counts["Stream leaders cut off"] += 1
            self._counts["Stream leaders cut off and replaced"] += new is not None

    async def cut_off_actor(self):
        """It goes on running, and can still pay and call the model."""
        async with self._one_outage:
            victim = await self._inside_tool("entered") or self._rng.choice(self._fleet.processes)
            self._network.cut_off(victim.machine)
            await asyncio.sleep(PARTITION_SECONDS)
            self._network.cut_off(None)
            self._counts["Actors cut off"] += 1

    def _busy_stream(self):
        return f"callboard-drill-{self._rng.choice(STREAMS)}"

    async def _leader(self, stream):
        while not (leader := await asyncio.to_thread(self._leader_of, stream)):
            await asyncio.sleep(0.2)
        return leader

    async def kill_servers(self):
        async with self._one_outage:
            await self._take_down(self._cluster.nodes, seconds=1)
            self._counts["Whole cluster killed"] += 1

    async def _take_down(self, nodes, seconds, tries=2):
        for node in nodes:
            node.process.kill()
        for node in nodes:
            node.process.wait()
        await asyncio.sleep(seconds)
        await asyncio.gather(*(asyncio.to_thread(node.start) for node in nodes))
        try:
            await asyncio.to_thread(self._cluster.wait_until_ready)
        except RuntimeError:
            if tries == 1:
                raise
            # After SIGKILL, a node of 2.10.27 can stall and never rejoin. An operator restarts it.
            self._counts["Clusters restarted because a node did not rejoin"] += 1
            await self._take_down(self._cluster.nodes, 1, tries - 1)

    def _leader_of(self, stream, other_than=None):
        for index, node in enumerate(self._cluster.nodes):
            for account in node.monitor("jsz?streams=true").get("account_details", []):
                for each in account.get("stream_detail", []):
                    leader = each.get("cluster", {}).get("leader")
                    if each["name"] == stream and leader == f"node{index}" and node != other_than:
                        return node
        return None
