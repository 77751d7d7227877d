"""The person who answers questions, at times while no router runs, and what they said."""

import asyncio
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple
from unittest.mock import AsyncMock, patch

from callboard.contracts.errors import CallboardError
from callboard.contracts.events.task import QuestionAsked
from callboard.contracts.messages import Decide


class Word(NamedTuple):
    """A stored answer: `approve`, `reject`, `retry`, or `done` for a call that took effect."""

    question: object
    answer: str
    at: float


class Pair(NamedTuple):
    """A cancel and an answer, both stored while no router ran."""

    question: object
    answer: str
    cancel_first: bool
    first_was_sent: bool
    at: float


class Person:
    def __init__(self, run):
        self.run, self.rng, self.world = run, run.rng, run.world
        self.questions = {}
        self.words = []
        self.pairs = []

    async def attend(self, task, questions):
        self.questions |= {question.id: question for question in questions}
        question = self.rng.choice(questions)
        # An unknown outcome can be withdrawn at any moment, and the task would then move on.
        at_rest = all(each.kind != "unknown_outcome" for each in questions)
        if at_rest and self.rng.random() < 0.12:
            await self.cancel_and_answer(task, question)
            return
        await asyncio.sleep(self.rng.choice([0, 1, 5]))
        with _unless_already_decided():
            await self.say(question, self.answer_to(question))

    def answer_to(self, question):
        if self.rng.random() < 0.15:
            return "reject"
        if question.kind != "unknown_outcome":
            return "approve"
        # Not from the ledger: whatever they say, nothing may be repeated unless they said so.
        return self.rng.choice(["done", "retry"])

    async def say(self, question, answer):
        client, at = self.world.client, self.world.bus.now()
        if answer == "reject":
            await client.reject(question.id)
        elif answer == "done":
            await client.approve(question.id, "receipt")
        else:
            await client.approve(question.id, retry=answer == "retry")
        self.words.append(Word(question, answer, at))

    @asynccontextmanager
    async def no_router(self):
        await self.run.stop_routers()
        yield
        await asyncio.sleep(self.rng.choice([0, 1]))
        self.run.routers_may_run.set()

    async def cancel_and_answer(self, task, question):
        cancel_first = self.rng.random() < 0.6
        answer = "approve" if cancel_first else self.rng.choice(["approve", "reject"])
        async with self.no_router():
            at = self.world.bus.now()
            if cancel_first:
                sent = await self.perhaps_unsent(task.cancel())
                await self.approve_after_a_cancel(question)
            else:
                sent = await self.perhaps_unsent(self.say(question, answer))
                await task.cancel()
        self.pairs.append(Pair(question, answer, cancel_first, sent, at))

    async def perhaps_unsent(self, request):
        """A client can die after storing a request and before sending it. Returns False if so."""
        if self.rng.random() < 0.7:
            await request
            return True
        self.run.seen["requests stored and not sent"] += 1
        with patch.object(self.world.bus, "send", AsyncMock()):
            await request
        return False

    async def approve_after_a_cancel(self, question):
        """It is no Word, since it must count for nothing."""
        if self.rng.random() < 0.3:
            with _unless_already_decided():
                await self.world.client.approve(question.id)
            return
        # As a client does that has no check of its own, so that the router's is tested too.
        requests, status = (
            self.world.service.requests,
            await self.world.signed.status(question.task),
        )
        decision = Decide(question.id, "approve")
        message = requests.message(question.task, decision, status.result.trace_id)
        # The router cannot know of a cancel whose client died before sending it.
        await requests.pending(question.task, status, resend=True)
        await requests.send(message, None, lambda _: True)

    async def approve_too_early(self, task):
        await asyncio.sleep(self.rng.choice([0, 0.05, 0.5]))
        async with self.no_router():
            if await self.world.events(task.id, QuestionAsked):
                return
            self.run.seen["approvals before any question"] += 1
            try:
                await self.world.client.approve(task.id)
                code = "accepted"
            except CallboardError as error:
                code = error.code
            if code != "not_asked":
                self.run.violated("An approval before any question was not `not_asked`", code)


@contextmanager
def _unless_already_decided():
    try:
        yield
    except CallboardError as error:
        if error.code != "already_decided":
            raise
