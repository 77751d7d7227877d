"""Random flows on one team file, with well-behaved tools.

A run is judged by the model's bills, the bank's ledger, the person's decisions and the broker's
bytes. Tests pin some seeds, so a new draw belongs in another scenario, or in a stream of its own.
"""

import asyncio
import random
import re
from base64 import b64decode
from collections import Counter, defaultdict

from callboard import Context, File
from callboard.bus.simulated import Faults
from callboard.contracts.errors import CallboardError
from callboard.contracts.models import ModelFault, ModelReply, Sealed, ToolCall
from callboard.contracts.status import ENDED
from support.simulation.scenario import PATIENCE_SECONDS, Scenario, draw_faults, just_woke, work
from support.world import World, system, this_process, tool_results, user

WORKERS = ["writer", "clerk", "boss", "leader", "flaky"]


def draw_step(rng, depth):
    """A step, and its output for an input: None if that depends on who is faster.

    Each step extends its input, so every piece of work in a run has an input of its own.
    """
    kind = rng.choice(["agent", "do", "parallel", "map", "loop", "gate"]) if depth else "agent"
    if kind == "agent":
        name = rng.choice(WORKERS)
        return name, lambda text: f"{text}>{name}"
    if kind == "gate":
        return {"gate": "blocking"}, lambda text: text
    (one, first), (two, second) = draw_step(rng, depth - 1), draw_step(rng, depth - 1)
    if kind == "do":
        return [one, two], first and second and (lambda text: second(first(text)))
    if kind == "loop":
        body = [one, {"value": "{{ previous }}'"}]
        return {"loop": body, "max_rounds": 2}, first and (lambda t: first(first(t) + "'") + "'")
    if kind == "map":
        step = {"map": "[previous ~ '/0', previous ~ '/1']", "do": one, "concurrency": 2}
        joined = {"value": "{{ previous | join('+') }}"}
        return [step, joined], first and (lambda t: f"{first(t + '/0')}+{first(t + '/1')}")
    branches = [
        {"do": [s], "input": f"{{{{ previous }}}}/{n}", "as": n}
        for n, s in (("x", one), ("y", two))
    ]
    race = rng.random() < 0.3
    step = {"parallel": branches, "join": {"first": race}}
    joined = {"value": "{{ previous.x }}+{{ previous.y }}"}
    exact = first and second and not race
    return [step, joined], (lambda t: f"{first(t + '/x')}+{second(t + '/y')}") if exact else None


OUTPUT_LIMIT = 1000
SCAN = File(b"scanned", name="scan.txt")


class Outside:
    """The model, the bank and the person."""

    def __init__(self, rng, broker, failing_model):
        self.rng, self.broker, self.failing_model = rng, broker, failing_model
        self.reasons = False
        """The model uses up any output limit that has not been raised."""
        self.billed = Counter()
        self.answers = defaultdict(list)
        self.calls_begun = []
        self.ledger = Counter()
        self.retries = Counter()
        self.approved = set()
        self.keys = defaultdict(set)
        self.violations = []

    async def work(self):
        await work(self.rng)

    def present(self):
        if this_process.get().bus.dead:
            raise asyncio.CancelledError

    async def model(self, request):
        self.present()
        agent, text, results = system(request), user(request), tool_results(request)
        place, bus = (agent, text, len(results)), this_process.get().bus
        if agent == "flaky" and len(text) % 2:
            return ModelFault("rejected", "No.")
        if self.failing_model and self.rng.random() < 0.15:
            return ModelFault("transient", "HTTP 500")
        self.check_not_stored(place, bus)
        self.check_prompt(request["messages"])
        self.calls_begun.append((bus.now(), task_of(text)))
        # The dearest that a reply can be: a token for each byte, and the whole output limit.
        tokens = sum(len(message["content"] or "") for message in request["messages"])
        self.billed[task_of(text)] += tokens + request["max_output_tokens"]
        if self.failing_model and self.rng.random() < 0.03:
            await asyncio.sleep(20)
            return ModelFault("transient", "Timed out", maybe_billed=True)
        await self.work()
        if self.reasons and request["max_output_tokens"] == OUTPUT_LIMIT:
            return ModelFault("rejected", "Out of room", maybe_billed=True, starved=True)
        self.answers[place].append(mark := f"answer-{self.rng.getrandbits(48):x}")
        said, asked = self.reply(agent, text, results)
        calls = tuple(ToolCall(*call) for call in asked)
        sealed = Sealed("messages", "m", [mark])
        return ModelReply(said, calls, False, tokens, request["max_output_tokens"], sealed=sealed)

    def check_prompt(self, messages):
        if any("sealed" not in each for each in messages if each["role"] == "assistant"):
            self.violations.append("Sealed reasoning was not sent back")
        mentioned = any(
            '{"$file"' in each["content"] for each in messages if each["role"] == "tool"
        )
        sent = [b64decode(file["data"]) for each in messages for file in each.get("files", ())]
        if sent != [SCAN.data] * mentioned:
            self.violations.append(f"A prompt has the wrong files: {sent}")

    def reply(self, agent, text, results):
        if agent == "clerk" and not results:
            return "", [("look", {"key": text}), ("pay", {"order": text}), ("file", {"key": text})]
        if agent == "clerk" and len(results) == 3 and len(text) % 3 == 0:
            return "", [("wire", {"order": f"{text}!"})]
        if agent == "boss" and not results:
            return "", [("clerk", {"task": f"{text}/c"}), ("writer", {"task": f"{text}/w"})]
        return f"{text}>{agent.replace('backup', 'flaky')}", []

    def check_not_stored(self, place, bus):
        # A process can be paused between its last look at the journal and its call.
        for mark in () if just_woke(bus) else self.answers[place]:
            if any(mark.encode() in r.data for log in self.broker.logs.values() for r in log):
                self.violations.append(f"A stored answer was bought again: {place}")

    async def look(self, key: str):
        await self.work()
        return SCAN if self.rng.random() < 0.3 else f"found {key}"

    async def file(self, key: str, context: Context):
        self.keys[key].add(context.idempotency_key)
        await self.work()
        return "filed"

    async def pay(self, order: str):
        await this_process.get().bus.breathe()
        self.ledger[order] += 1
        await self.work()
        return "paid"

    async def wire(self, order: str):
        if order not in self.approved:
            self.violations.append(f"Wired without approval: {order}")
        return await self.pay(order)

    async def leader(self, text, context: Context):
        await asyncio.gather(context.ask("clerk", f"{text}/l"), context.call("pay", order=text))
        await context.ask("writer", f"{text}/m")
        return f"{text}>leader"

    async def decide(self, client, question):
        order = (question.arguments or {}).get("order")
        if question.kind == "unknown_outcome" and self.ledger[order]:
            await client.approve(question.id, "paid")
        elif question.kind == "unknown_outcome":
            self.retries[order] += 1
            await client.approve(question.id, retry=True)
        elif question.kind == "tool" and self.rng.random() < 0.3:
            await client.reject(question.id)
        else:
            self.approved.add(order)
            await client.approve(question.id)


def task_of(text):
    return re.search(r"t\d", text)[0]


def team_of(outside, flow, budget):
    return {
        "tools": {
            "look": {"python": outside.look, "effect": "read"},
            "file": {"python": outside.file, "effect": "idempotent"},
            "pay": {"python": outside.pay},
            "wire": {"python": outside.wire, "approval": "human"},
        },
        "agents": {
            "writer": {"instructions": "writer", "retries": 9, "concurrency": 2},
            "clerk": {
                "instructions": "clerk",
                "retries": 9,
                "tools": ["look", "file", "pay", "wire"],
            },
            "boss": {"instructions": "boss", "retries": 9, "delegates": ["clerk", "writer"]},
            "leader": {
                "python": outside.leader,
                "delegates": ["clerk", "writer"],
                "tools": ["pay"],
            },
            "flaky": {"instructions": "flaky", "retries": 9, "fallback": ["backup"]},
            "backup": {"instructions": "backup", "retries": 9},
        },
        "flows": {"main": flow},
        "budget": budget and {"tokens": budget},
        "model": {"max_output_tokens": OUTPUT_LIMIT},
        "breaker": {"failures": 100, "window": 100},
    }


class Flows(Scenario):
    def __init__(self, seed):
        rng = random.Random(seed)
        super().__init__(seed, rng, draw_faults(rng))
        self.outside = Outside(rng, self.broker, failing_model=rng.random() < 0.4)
        flow, self.expected = draw_step(rng, rng.choice([1, 2, 2]))
        self.budget = rng.choice([None, None, 100_000, rng.randrange(1500, 9000)])
        self.outside.reasons = self.budget is None and rng.random() < 0.2
        self.team = team_of(self.outside, flow, self.budget)
        self.cancelled_at = {}
        self.results = {}

    async def play(self):
        rng = self.rng
        async with World(self.team, self.outside.model, start=False, broker=self.broker) as world:
            split = [["router", "synthesizer", "watchdog"], world.actors[3:]]
            groups = rng.choice([[world.actors], split]) * rng.choice([1, 2])
            async with asyncio.TaskGroup() as group:
                background = [group.create_task(self.keep_running(world, each)) for each in groups]
                background.append(group.create_task(self.end_the_storm()))
                async with asyncio.timeout(PATIENCE_SECONDS):
                    await asyncio.gather(
                        *(self.use(world, f"t{n}") for n in range(rng.choice([1, 2])))
                    )
                    self.broker.faults = Faults()
                    await self.let_settle(world)
                for task in background:
                    task.cancel()
            for id in world.tasks:
                status = await world.signed.status(id)
                assert status.open_assignments == 0, "An assignment was left running"
                self.results[id] = status.result

    async def use(self, world, id):
        trace = f"00-{self.rng.getrandbits(128):032x}-{'1' * 16}-01"
        task = await world.submit(id, id=id, traceparent=trace)
        if self.rng.random() < 0.2:
            await asyncio.sleep(self.rng.random() * 5)
            await task.cancel()
            self.cancelled_at[id] = world.bus.now()
        while (result := await task.result()).status not in ENDED:
            await asyncio.sleep(self.rng.choice([0, 1, 10]))
            try:
                await self.outside.decide(world.client, self.rng.choice(result.waiting_for))
            except CallboardError as error:
                assert error.code == "already_decided"

    def judge(self):
        outside = self.outside
        assert not outside.violations, outside.violations
        for order, times in outside.ledger.items():
            assert times <= 1 + outside.retries[order], f"Paid {times} times: {order}"
        assert all(len(keys) == 1 for keys in outside.keys.values()), "An idempotency key changed"
        if self.calm:
            assert all(len(each) <= 1 for each in outside.answers.values()), "A call was repeated"
        for id, result in self.results.items():
            self.judge_task(id, result)

    def judge_task(self, id, result):
        outside, billed = self.outside, self.outside.billed[id]
        assert billed <= (self.budget or billed), f"Billed {billed} on a budget of {self.budget}"
        assert result.usage.input_tokens + result.usage.output_tokens <= billed
        listed = {a.arguments["order"]: a.outcome for a in result.actions if "order" in a.arguments}
        paid = {order for order, times in outside.ledger.items() if times and task_of(order) == id}
        for order in paid:
            assert listed.get(order) in ("done", "unknown"), (
                f"Paid, but listed as {listed.get(order)}"
            )
        assert {order for order, outcome in listed.items() if outcome == "done"} <= paid
        excuses = {"budget_exhausted"} if self.budget and self.budget < 100_000 else set()
        excuses |= {"cancelled"} if id in self.cancelled_at else set()
        excuses |= set() if self.calm else {"crashed"}
        if result.status != "completed":
            assert result.error.code in excuses, result.error
        elif self.expected:
            assert result.output == self.expected(id)
        if self.calm and not self.faults.reorder and id in self.cancelled_at:
            late = [
                at
                for at, task in outside.calls_begun
                if task == id and at > self.cancelled_at[id] + 1
            ]
            assert not late, "A model call began more than a second after the cancel"

    def counts(self):
        story = self.story()
        ends = Counter(f"tasks {result.status}" for result in self.results.values())
        return (super().counts() + ends) + Counter(
            {
                "takeovers": story.count('takeover\\":true'),
                "unknown outcomes": story.count('purpose\\":\\"unknown_outcome'),
                "late outcomes": story.count('.settled.v1\\",\\"effect'),
                "payments": self.outside.ledger.total(),
                "model calls": len(self.outside.calls_begun),
            }
        )
