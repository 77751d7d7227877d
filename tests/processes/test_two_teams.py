"""A shop and a bank, each a `callboard serve` of its own, that call each other over A2A."""

import asyncio
import json

import pytest

from callboard import File
from support.processes import SYSTEM, Site
from support.servers import free_port
from support.world import until

pytestmark = pytest.mark.full

CODE = """
from pathlib import Path
from callboard import Context, File

def pay(order: int):
    with open("ledger", "a") as ledger:
        print(order, file=ledger)

async def cashier(request, context: Context):
    await context.call("pay", order=request["order"])
    await context.step(Path("paid").touch)
    return {"order": request["order"], "receipt": File(b"paid", "text/plain", "receipt.txt")}

def confirm(request):
    return request | {"confirmed": True}
"""
ORDER = 2**60 + 1


class Business:
    def __init__(self, folder, bus):
        self.site, self.port, self.bus = Site(folder, ""), free_port(), bus
        (folder / "code.py").write_text(CODE)
        self.ledger = folder / "ledger"

    def declare(self, other, flows, **keys):
        headers = {"Authorization": "Bearer ${TOKEN:-none}"}
        agents = {
            "other": {"a2a": f"http://127.0.0.1:{other.port}", "headers": headers},
            "confirm": {"python": "code.py:confirm"},
            "cashier": {"python": "code.py:cashier", "tools": ["pay"]},
        }
        team = {
            "team": self.site.name,
            "agents": agents,
            "tools": {"pay": {"python": "code.py:pay", **keys}},
            "flows": flows,
            "expose": {"called": {"accepts": {"type": "object"}}},
            "breaker": {"max_wait": "5m", "cooldown": 1},
        }
        (self.site.folder / "team.yaml").write_text(json.dumps(team | self.bus))

    def token(self):
        command = self.site.start("keys", "token", "operator")
        assert command.wait() == 0, command.stderr
        return command.stdout.strip()

    def serve(self):
        self.processes = [self.site.start("serve", "--port", str(self.port))]
        if self.bus:
            self.processes.append(self.site.start("actor", *SYSTEM, "other", "confirm", "cashier"))

    def restart(self):
        for process in self.processes:
            process.kill()
        self.serve()


@pytest.fixture
def businesses(tmp_path, bus):
    address = {"bus": bus} if bus.startswith("nats") else {}
    shop, bank = Business(tmp_path / "shop", address), Business(tmp_path / "bank", address)
    shop.declare(bank, {"main": "other", "called": "confirm"})
    bank.declare(shop, {"called": ["other", "cashier", {"sleep": 3}]}, approval="human")
    with shop.site, bank.site:
        shop.site.env["TOKEN"], bank.site.env["TOKEN"] = bank.token(), shop.token()
        shop.serve()
        bank.serve()
        yield shop, bank


@pytest.mark.timeout(200)
async def test_the_payment_is_made_once_whichever_team_is_killed(businesses):
    shop, bank = businesses

    async def decide(task):
        """The bank drops a repeated message, so a send that a kill has cut off is sent again."""
        while (result := await task.result()).status == "waiting":
            [question] = result.waiting_for
            if question.kind == "tool":
                return question
            await client.approve(question.id, retry=True)
        return result

    async with shop.site.team().connect() as client:
        task = await client.submit({"order": ORDER})
        question = await decide(task)
        assert (question.agent, question.arguments) == ("other", {"order": ORDER})

        bank.restart()
        await client.approve(question.id)
        finishing = asyncio.create_task(decide(task))
        await until((bank.site.folder / "paid").exists)
        shop.restart()
        result = await finishing

        assert (result.status, result.output["order"]) == ("completed", ORDER)
        receipt = await task.file(result.output["receipt"]["$file"]["ref"])

    assert receipt == File(b"paid", "text/plain", "receipt.txt")
    assert bank.ledger.read_text() == f"{ORDER}\n"
    async with bank.site.team().connect() as client:
        [theirs] = await client.tasks()
        assert theirs.trace_id == result.trace_id
