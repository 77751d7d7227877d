"""Leaves tasks in every state. test_stored_0_2.py says how each of them stands, and how it ends."""

import asyncio
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from callboard import File, Team
from callboard._tasks.service import TaskService
from callboard.actors.router.own_messages import own_message
from callboard.contracts.messages import BREAKERS, ROUTER, WATCHDOG, BreakerOpened, Erase
from callboard.contracts.routing import BREAKERS_TASK, ERASURE_TASK
from callboard.contracts.schedules import SCHEDULE, SCHEDULE_PREFIX, Tick
from support.world import until

NAP_SECONDS = 20
"""The sleep of the flow `nap`. The actors are killed before it ends."""
INVOICE = File(b"Invoice 17\n" + b"19.99\n" * 9, name="invoice.txt")


class Scene:
    def __init__(self, cli, outside, client):
        self.cli, self.outside, self.client = cli, outside, client

    async def run(self, id, flow, input="go", **options):
        return await (await self.client.submit(input, id=id, flow=flow, **options)).result()

    async def hang(self, id, flow, input, **options):
        await self.client.submit(input, id=id, flow=flow, **options)
        await until(lambda: input in self.outside.hung)

    async def reach(self, id, condition):
        while not condition(await self.client.task(id).status()):
            await asyncio.sleep(0.1)

    async def end(self, id):
        await self.reach(id, lambda result: result.status not in ("running", "waiting"))

    def command(self, *arguments):
        ran = self.cli.process(*arguments)
        assert ran.code == 0, ran

    @contextmanager
    def actors(self, names, **env):
        command = [sys.executable, "-m", "release.freezing.actors", "actor", *names]
        command += ["--bus", self.cli.bus] if self.cli.bus else []
        env |= {"FREEZING": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
        env |= {"CALLBOARD_LOG_LEVEL": "ERROR"}
        with subprocess.Popen(command, cwd=self.cli.folder, env=os.environ | env) as process:
            try:
                yield
            finally:
                process.kill()


async def leave_tasks(cli, outside):
    team = Team.load(cli.folder / "team.yaml")
    deployment = team._deployment.on(cli.bus)
    async with team.connect(cli.bus) as client:
        scene = Scene(cli, outside, client)
        scene.command("keys", "add", "acme_app", "--tenant", "acme")
        scene.command("keys", "token", "acme_app")
        scene.command("keys", "add", "leaver", "--role", "submit")
        traces = {"OTEL_EXPORTER_OTLP_ENDPOINT": outside.env["OUTSIDE"]}
        with scene.actors(deployment.actors, MANUAL_EFFECT="read", **traces):
            await scene.run("purged", "main")
            await client.purge(older_than=0)
            async with team.connect(cli.bus, identity="leaver") as leaver:
                await (await leaver.submit("bye", id="by-a-leaver")).result()
            await scene.hang("taken-over", "reader", "reader")
        scene.command("keys", "revoke", "leaver")
        scene.command("keys", "rotate", "writer")
        with scene.actors(deployment.actors):
            await scene.end("taken-over")
            for leave in (conversations, tenants, functions, calls, agents, waits):
                await leave(scene)
            async with team.connect(cli.bus, identity="acme_app") as bound:
                await bound.submit("bound hang", id="in-a-model-call", priority="high")
            await until(lambda: "bound hang" in outside.hung)
            await scene.run("overdue", "parcels", deadline=NAP_SECONDS / 2)
            await client.submit("rested", id="napping", flow="nap")
            await scene.reach("napping", lambda result: result.wakes_at)
        await client.purge(tenant="gone")
        await client.submit(INVOICE, id="unopened", flow="scan", tenant="acme", priority="high")
        await client.signal("acme/unopened", "go", INVOICE)
        await leave_messages(scene, deployment)


async def conversations(scene):
    client, desk = scene.client, {"session": "desk"}
    await scene.run("desk-1", "desk", "forget me", **desk)
    await scene.run("desk-2", "desk", "hello", **desk)
    await client.purge("desk-1")
    await scene.run("desk-3", "desk", "call book 3 fail", **desk)
    await scene.run("desk-4", "desk", "call mail 4", **desk)
    await scene.run("desk-5", "desk", {"text": "See this.", "files": [INVOICE]}, **desk)
    await scene.run("desk-copy", "desk", "call copy 5", **desk)
    await scene.run("desk-6", "desk", "call refund 6", **desk)
    await scene.run("desk-7", "desk", "meanwhile", if_busy="overtake", **desk)
    await client.approve("desk-6")
    await scene.end("desk-6")
    await scene.hang("desk-8", "desk", "slow hang", **desk)
    await scene.run("desk-9", "desk", "call transfer_to_billing 9", if_busy="interrupt", **desk)
    await scene.run("desk-10", "desk", "call refund 10", if_busy="reject", **desk)
    for id in ("desk-11", "desk-12"):
        await scene.run(id, "desk", id, if_busy="overtake", **desk)
    await client.cancel("desk-10")
    await scene.end("desk-10")

    # The first is approved, but cannot go on while the second has the session's turn.
    await scene.run("busy-0", "desk", "forget me", session="busy")
    await scene.run("busy-1", "desk", "call refund 1", session="busy")
    await scene.hang("busy-2", "desk", "busy hang", session="busy", if_busy="overtake")
    await client.approve("busy-1")
    await scene.reach("busy-1", lambda result: result.actions[0].outcome != "requested")
    await client.submit("last", id="busy-3", flow="desk", session="busy", if_busy="overtake")

    await scene.run("handed-1", "desk", "call transfer_to_billing refund 2", session="handed")
    await scene.run("handed-2", "desk", "meanwhile", session="handed", if_busy="overtake")

    # The interrupted task cannot end until its undo does.
    await scene.run("stuck-0", "desk", "forget me", session="stuck")
    await scene.hang("in-an-undo", "desk", "call book stuck hang", session="stuck")
    await client.submit("stop", id="stuck-2", flow="desk", session="stuck", if_busy="interrupt")
    await until(lambda: "unbook room stuck" in (scene.cli.folder / "acted.txt").read_text())
    await client.purge("busy-0", "stuck-0")


async def tenants(scene):
    client = scene.client
    for tenant in ("acme", "gone"):
        await scene.run("noted", "library", {"remember": f"{tenant} pays late"}, tenant=tenant)
        await scene.run("masked", "main", "card 4111", tenant=tenant, session="s")
    await scene.run("erased-next", "main")
    await scene.run("over-budget", "main", budget={"tokens": 10})

    # The second waits for the first one's slice of the quota, and little of that comes back.
    await scene.hang("dear", "main", "costly", tenant="thrifty", budget={"tokens": 600})
    await client.submit("more", id="refused", tenant="thrifty")
    await scene.reach("thrifty/refused", lambda result: result.outages)
    scene.outside.may_be_costly.set()
    await scene.end("thrifty/refused")


async def functions(scene):
    client = scene.client
    for id in ("landed", "flying"):
        await scene.run(id, "trip", id)
    await client.signal("landed", "landed", {"gate": 4}, key="once")
    await scene.end("landed")
    await client.submit("go", id="raced", flow="race")
    await scene.reach("raced", lambda result: "finish" in [q.signal for q in result.waiting_for])
    await client.signal("raced", "spare")
    await client.signal("raced", "finish", "won")
    await scene.end("raced")
    await scene.run("guest", "guest", "bye")
    await scene.hang("guest-in-a-call", "guest", "guest hang")


async def calls(scene):
    client = scene.client
    await scene.run("undone", "doomed", "call book undone")
    await scene.run("released", "doomed", "call hold 1")
    await (await client.retry("released")).result()
    await scene.run("delivered", "courier", INVOICE)
    await client.approve("delivered", {"document": File(b"Invoice 18", name="other.txt")})
    await scene.end("delivered")
    await (await client.fork("delivered", "clerk", id="forked")).result()
    await scene.run("repeated", "clerk", "call flaky 1 again")
    await scene.run("approval", "clerk", "call refund 17")
    await scene.run("question", "clerk", "call ask_human Why?")
    await scene.run("in-doubt", "clerk", "call charge 5 again")
    await scene.run("settled-late", "clerk", "call dawdle 1")
    await scene.end("settled-late")
    await scene.run("priced", "clerk", "call price 1")
    await client.submit("call stock 1", id="in-an-outage", flow="clerk")
    await scene.reach("in-an-outage", lambda result: result.outages)


async def agents(scene):
    for flow in ("careful", "thinker", "pauser", "polish"):
        await scene.run(flow, flow)
    await scene.run("claimed", "claim", {"name": "ann", "proof": INVOICE})
    await scene.run("remote", "legal", "quick")
    await scene.run("remote-asks", "legal", "unsure")
    await scene.run("remote-answered", "legal", "unsure too")
    scene.outside.sent.append("law for unsure too")
    await scene.reach("remote-answered", lambda result: not result.waiting_for)
    await scene.run("remote-timed-out", "hasty", "slow")
    await scene.client.submit("slow", id="remote-works", flow="legal")
    await scene.reach("remote-works", lambda r: [each.outcome for each in r.actions] == ["done"])


async def waits(scene):
    client = scene.client
    await scene.run("join-timed-out", "slow")
    await scene.end("join-timed-out")
    await scene.run("scanned", "scan")
    await scene.run("awaiting", "parcels")
    await client.signal("scanned", "go", INVOICE)
    await scene.end("scanned")
    await client.signal("awaiting", "second", "early", key="k")
    await client.submit("go", id="hibernating", flow="hibernate")
    await scene.reach("hibernating", lambda result: result.wakes_at)


async def leave_messages(scene, deployment):
    """What the watchdog, a gateway and a schedule's timer leave while no router runs."""
    async with deployment.connect() as connection:
        requests, signed = TaskService(deployment, connection).requests, connection.signed
        with scene.actors([WATCHDOG]):
            while b'"overdue"' not in b"".join(await signed.bus.peek(ROUTER, "control", 99)):
                await asyncio.sleep(0.1)
        erase = requests.message(ERASURE_TASK, Erase(("erased-next",)), secrets.token_hex(16))
        await requests.send_unlogged(erase)
        now = time.time()
        await signed.send(own_message(f"{SCHEDULE_PREFIX}often", SCHEDULE, Tick(now), now))
        opened = own_message(BREAKERS_TASK, BREAKERS, BreakerOpened("tool:stock"), now)
        await signed.send(replace(opened, id=f"{WATCHDOG}/opened", sender=WATCHDOG))
