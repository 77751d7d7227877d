"""`flows` and `shares`, with function agents that call the model through `context.openai()`.

Those scenarios' rules judge them. One is added: each call gets the answer to its own question.
"""

import asyncio
import json
from collections import Counter

from callboard import Context
from callboard.contracts.errors import ToolError
from support.simulation.flows import Flows
from support.simulation.shares import Shares, clock


async def complete(context, messages):
    reply = await context.openai().chat.completions.create(model="any", messages=messages)
    return reply.choices[0].message


class Guests(Flows):
    """The writer makes calls at once, and the clerk runs a tool loop of its own."""

    def __init__(self, seed):
        super().__init__(f"guests {seed}")
        rng, agents = self.rng, self.team["agents"]
        self.has_clock, self.nap = rng.random() < 0.6, rng.choice([0, 1, 40])
        self.delays = rng.choice([[0], [0, 0.1, 0.6]])
        self.outside.reasons = False  # Only a model agent's output limit is raised.
        self.script, self.outside.model = self.outside.model, self.model
        for name, function in (("writer", self.writer), ("clerk", self.clerk)):
            del agents[name]["instructions"]
            agents[name] |= {"python": function, "model": "default"}

    async def model(self, request):
        """A question is the same at any time of day."""
        system, user, *rest = request["messages"]
        user = user | {"content": user["content"].partition(" at ")[0]}
        return await self.script(request | {"messages": [system, user, *rest]})

    def opening(self, agent, text):
        text += f" at {clock():.0f}" if self.has_clock else ""
        return [{"role": "system", "content": agent}, {"role": "user", "content": text}]

    async def writer(self, text, context: Context):
        async def write(part):
            if delay := self.rng.choice(self.delays):  # So a replay asks in another order.
                await asyncio.sleep(delay)
            said = (await complete(context, self.opening("writer", part))).content
            if said != f"{part}>writer":
                self.outside.violations.append(f"A call got another's answer: {part}, {said}")
            return said

        beside = [context.sleep(self.nap)] if self.nap else []
        await asyncio.gather(*(write(f"{text}/{part}") for part in "pqr"), *beside)
        return await write(text)

    async def clerk(self, text, context: Context):
        async def use(call):
            try:
                await context.call(call.function.name, **json.loads(call.function.arguments))
            except ToolError as error:
                return {"role": "tool", "tool_call_id": call.id, "content": error.code}
            return {"role": "tool", "tool_call_id": call.id, "content": "done"}

        messages = self.opening("clerk", text)
        while (said := await complete(context, messages)).tool_calls:
            messages += [said, *await asyncio.gather(*map(use, said.tool_calls))]
        return said.content

    def counts(self):
        story = self.story()
        seen = {
            "guests' calls": story.count("model.prompted"),
            "guests' calls lost": story.count("model.lost"),
            "runs with a changed prompt": int("prompt_changed" in story),
        }
        return super().counts() + Counter(seen)


class GuestShares(Shares):
    """The agent makes its calls at once, and they share the quotas."""

    def team(self):
        agent = {"python": self.guest, "model": "default", "concurrency": 3}
        return super().team() | {"tools": {}, "agents": {"a": agent}}

    async def guest(self, text, context: Context):
        asked = [{"role": "user", "content": text}]
        await asyncio.gather(*(complete(context, asked) for _ in range(1 + self.rounds)))
        return text
