"""Remote agents as a step, a delegate, a fallback and a join's branch, on a server with outages.

Every place in the flow sends a text of its own, so the server's log shows what was repeated.
"""

import asyncio
import random
from collections import Counter
from contextlib import suppress
from unittest.mock import patch

import httpx2

from callboard import CallboardError, Context
from callboard.actors.tools.a2a import http
from callboard.bus.simulated import Faults
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.status import ENDED
from support.remote import URL, FakeRemote
from support.simulation.scenario import Scenario, draw_faults, work
from support.world import World

ANSWER = "Their answer to"
WITHDRAWAL_SECONDS = 400
"""Long enough for the storm to end, and for several checks after it."""


def draw_flow(rng):
    def place(kind, text):
        if kind == "join":
            other = place(rng.choice(["step", "delegate", "local"]), f"{text}b")
            join = rng.choice([{}, {"first": True}, {"first": True}, {"need": 1, "timeout": 15}])
            return {"parallel": [place("step", f"{text}a"), other], "join": join}
        agent = {"step": "legal", "delegate": "boss", "fallback": "broken", "local": "local"}[kind]
        return {"agent": agent, "input": f"{kind} {text}"}

    kinds = rng.choices(["step", "delegate", "fallback", "join", "join"], k=rng.choice([1, 2]))
    return [*(place(kind, str(number)) for number, kind in enumerate(kinds)), "payer"]


class Remotes(Scenario):
    def __init__(self, seed):
        rng = random.Random(f"remotes {seed}")
        super().__init__(seed, rng, draw_faults(rng))
        self.server = FakeRemote(work=self.serve)
        self.is_flaky = rng.random() < 0.5
        for method in ("SendMessage", "GetTask", "CancelTask"):
            self.server.before[method] = self.server.after[method] = self.travel
        self.server.after["SendMessage"] = self.return_from_a_message
        self.excuses = set()
        self.retries, self.answers = Counter(), Counter()
        """What people have allowed: sends by their text, and replies by their value."""
        self.replies, self.theirs = Counter(), set()
        """`theirs` has the questions that are left to someone at the other end."""
        self.paid, self.was_payment_asked, self.result, self.inbox = [], False, None, []

    def team(self):
        rng = self.rng

        async def boss(text, context: Context):
            return await context.ask("legal", text)

        async def broken(_):
            raise ValueError("It is broken.")

        async def local(_):
            await asyncio.sleep(rng.choice([0.1, 3, 12]))
            return "Our answer"

        async def payer(found, context: Context):
            return await context.call("pay", why=str(found))

        async def pay(why: str):
            self.paid.append(why)

        legal = {"a2a": URL, "breaker": {"max_wait": rng.choice([0, 300]), "cooldown": 5}}
        if rng.random() < 0.2:
            legal["timeout"] = 20
            self.excuses |= {"timeout", "unknown_outcome"}
        agents = {
            "legal": legal,
            "boss": {"python": boss, "delegates": ["legal"]},
            "broken": {"python": broken, "fallback": "legal"},
            "local": {"python": local},
            "payer": {"python": payer, "tools": ["pay"]},
        }
        approval = {"by": "human", "when": "untrusted"}
        tools = {"pay": {"python": pay, "effect": "idempotent", "approval": approval}}
        flow = draw_flow(rng)
        self.excuses |= {"timeout"} if "timeout" in str(flow) else set()
        return {"agents": agents, "tools": tools, "flows": {"main": flow}}

    # The other end

    async def travel(self, _):
        await work(self.rng)
        if self.is_flaky and self.rng.random() < 0.06:
            self.excuses.add("remote_unavailable")
            raise httpx2.ReadError("The connection broke.")

    async def return_from_a_message(self, request):
        """Replies are few, so they break more often."""
        await self.travel(request)
        if b"taskId" in request.content and self.rng.random() < 0.3:
            self.excuses.add("remote_unavailable")
            raise httpx2.ReadError("The connection broke.")

    async def have_outages(self):
        for _ in range(self.rng.choice([0, 0, 1, 3])):
            await asyncio.sleep(self.rng.uniform(0, 15))
            self.server.is_down = True
            self.excuses |= {"remote_unavailable", "breaker_open"}
            await asyncio.sleep(self.rng.choice([1, 8, 25]))
            self.server.is_down = False

    async def serve(self, task):
        rng = self.rng
        for number in range(rng.choice([0, 0, 1, 1, 2])):
            await asyncio.sleep(rng.choice([0, 2, 8]))
            await self.ask(task, f"{task.id} asks {number}")
        await asyncio.sleep(rng.choice([0, 3, 10, 40]))
        if rng.random() < 0.1:
            self.excuses.add("remote_failed")
            return task.set("FAILED", {"text": "Out of ink."})
        return [{"text": f"{ANSWER} {task.text}"}]

    async def ask(self, task, text):
        patience = self.rng.choice([None, None, 3, 15])
        if patience and self.rng.random() < 0.6:
            self.theirs.add(text)
        task.set("INPUT_REQUIRED", {"text": text})
        try:
            async with asyncio.timeout(patience):
                # One that crossed with the answer of someone there may still be on its way.
                while (reply := await task.replies.get())["text"] != f"Yes to {text}":
                    self.replies[reply["text"]] += 1
            self.replies[reply["text"]] += 1
            task.set("WORKING")
            self.seen["questions answered here"] += 1
        except TimeoutError:
            task.set("WORKING")
            await self.see_withdrawn(text)

    async def see_withdrawn(self, text):
        """The remote task stays open meanwhile, since its end would close the question anyway."""
        for second in range(WITHDRAWAL_SECONDS):
            if all(each.question != text for each in (await self.task.status()).waiting_for):
                self.seen["questions withdrawn"] += second > 0 and text in self.theirs
                return
            await asyncio.sleep(1)
        self.violated("A question stayed in the inbox after it was withdrawn", text)

    # Our end

    async def play(self):
        rng = self.rng
        world = self.world = World(self.team(), start=False, broker=self.broker)
        split = [list(SYSTEM_ACTORS), world.actors[len(SYSTEM_ACTORS) :]]
        groups = rng.choice([[world.actors], split, split]) * rng.choice([1, 1, 2])
        with patch.object(http, "new_client", self.server.http_client):
            async with world, asyncio.TaskGroup() as group:
                deadline = rng.choice([None] * 6 + [10, 30])
                self.excuses |= {"deadline"} if deadline else set()
                self.task = await world.submit("go", id="t", deadline=deadline)
                others = [self.keep_running(world, each) for each in groups]
                others += [self.end_the_storm(), self.have_outages(), self.perhaps_cancel()]
                background = list(map(group.create_task, others))
                async with self.patiently(self.task.status):
                    await self.attend()
                    await self.wind_down()
                self.left_open = [t for t in self.server.tasks if t.is_open]
                for each in (*background, *(task.running for task in self.server.tasks)):
                    each.cancel()

    async def perhaps_cancel(self):
        if self.rng.random() < 0.3:
            await asyncio.sleep(self.rng.uniform(0, 25))
            self.excuses.add("cancelled")
            await self.task.cancel()

    async def attend(self):
        while (result := await self.task.status()).status not in ENDED:
            asked = [each for each in result.waiting_for if each.question not in self.theirs]
            await asyncio.sleep(self.rng.choice([0.1, 1, 5]) if asked else 1)
            try:
                await (self.decide(self.rng.choice(asked)) if asked else asyncio.sleep(0))
            except CallboardError as error:
                if error.code != "already_decided":
                    raise

    async def wind_down(self):
        """Until the agents have done cancelling, which can outlast the task."""
        self.broker.faults, self.is_flaky = Faults(), False
        await asyncio.sleep(5)
        await self.let_settle(self.world)
        self.result, self.inbox = await self.task.status(), await self.world.client.approvals()

    async def decide(self, question):
        client, rng = self.world.client, self.rng
        if question.tool == "pay":
            self.was_payment_asked = True
            await client.approve(question.id)
        elif rng.random() < 0.12:
            self.excuses |= {"rejected", "unknown_outcome", "remote_unavailable"}
            await client.reject(question.id)
        elif question.kind == "question":
            self.answers[answer := f"Yes to {question.question}"] += 1
            await client.approve(question.id, answer)
        elif question.tool == "legal.reply":
            if is_retry := rng.random() < 0.5:
                self.answers[question.arguments["answer"]] += 1
            await client.approve(question.id, *() if is_retry else ["It came."], retry=is_retry)
        elif (found := self.tasks_for(text := question.arguments["input"])) and rng.random() < 0.8:
            self.seen["remote tasks followed on a person's word"] += 1
            await client.approve(question.id, found[-1].id)
        else:
            self.seen["sends repeated on a person's word"] += 1
            self.retries[text] += 1
            await client.approve(question.id, retry=True)

    def tasks_for(self, text):
        return [task for task in self.server.tasks if task.text == text]

    # The rules

    def judge(self):
        for text, count in Counter(task.text for task in self.server.tasks).items():
            self.seen[f"remote tasks for a {text.split()[0]}"] += 1
            if count > 1 + self.retries[text]:
                self.violated("A second remote task began without a person's word", text)
        for task in self.server.tasks:
            self.seen["remote tasks cancelled"] += task.state == "CANCELED"
            with suppress(asyncio.QueueEmpty):
                while True:
                    self.replies[task.replies.get_nowait()["text"]] += 1
        if unasked := self.replies - self.answers:
            self.violated("A reply was sent without a person's word", unasked)
        if any(ANSWER in why for why in self.paid):
            self.seen["payments after a remote answer"] += 1
            if not self.was_payment_asked:
                self.violated("A remote answer did not mark the task untrusted", self.paid)
        if self.result:
            self.check_result(self.result)
            self.check_left_open(self.result)

    def check_result(self, result):
        self.seen[f"tasks {result.status}"] += 1
        if result.waiting_for or self.inbox:
            self.violated("An ended task still asks", result.waiting_for or self.inbox)
        excuses = self.excuses | (set() if self.calm else {"crashed", "unavailable"})
        if any(note and note.code == "internal_error" for note in [result.error, *result.degraded]):
            self.violated("An actor broke", [result.error, *result.degraded])
        elif result.error and result.error.code not in excuses:
            self.violated("A task failed for no reason", result.error)

    def check_left_open(self, result):
        notes = [note.message for note in result.degraded if note.code == "remote_not_cancelled"]
        self.seen["cancels tried again"] += any("tried again" in note for note in notes)
        # A person who has a send repeated takes on the task that the first one may have begun.
        spare, unknown = self.retries.copy(), sum("id is not known" in note for note in notes)
        for task in self.left_open:
            if any(f"task {task.id} was not cancelled" in note for note in notes):
                continue
            if spare[task.text]:
                spare[task.text] -= 1
            elif unknown:
                unknown -= 1
                self.seen["remote tasks visibly left running"] += 1
            else:
                self.violated("A remote task was left running unseen", (task.text, result))
