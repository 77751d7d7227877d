"""For tests of conversations: a shop's tools, and a model that obeys its last message."""

import asyncio
import json
from contextlib import contextmanager
from unittest.mock import patch

from callboard.bus.simulated import SimulatedBus
from callboard.contracts.signing import read_envelope
from support.model_server import calls
from support.world import system


def said(request, role="user"):
    return [message["content"] for message in request["messages"] if message["role"] == role]


def latest_results(request):
    """The results of this turn's calls, which follow its message."""
    messages = request["messages"]
    start = max(at for at, message in enumerate(messages) if message["role"] == "user")
    return [message["content"] for message in messages[start:] if message["role"] == "tool"]


def obedient(request):
    """In "pay 7, look 8", each part is a call, made in turn. "billing: …" is for one agent."""
    if system(request).startswith("Summarise"):
        return f"summary of {said(request)[0].count('User: ')}"
    parts = [part.rpartition(": ") for part in said(request)[-1].split(", ")]
    steps = [step.split() for agent, _, step in parts if agent in ("", system(request))]
    steps = [step for step in steps if len(step) == 2]
    if len(done := latest_results(request)) < len(steps):
        tool, key = steps[len(done)]
        return calls((f"transfer_to_{key}", {}) if tool == "to" else (tool, {"key": key}))
    return f"{system(request)} answers {said(request)[-1]}"


class Shop:
    def __init__(self):
        self.paid, self.lingering = [], asyncio.Event()

    def pay(self, key: str):
        self.paid.append(key)
        return f"receipt-{key}"

    async def linger(self, key: str):
        self.lingering.set()
        await asyncio.sleep(float(key))

    def team(self, agents, approval="human", **settings):
        tools = {
            "look": {"python": lambda key: f"parcel-{key}", "effect": "read"},
            "browse": {"python": lambda key: f"page-{key}", "effect": "read", "untrusted": True},
            "linger": {"python": self.linger, "effect": "read"},
            "pay": {"python": self.pay},
            "refund": {"python": self.pay, "approval": approval},
        }
        agents = {
            name: keys if "python" in keys else {"instructions": name, "tools": list(tools), **keys}
            for name, keys in agents.items()
        }
        return {"agents": agents, "tools": tools, "flows": {"main": next(iter(agents))}, **settings}


def last_prompt(world, agent=None):
    requests = (r for r in reversed(world.model.requests) if not system(r).startswith("Summarise"))
    return next(request for request in requests if agent in (None, system(request)))


@contextmanager
def held_back(world, kind, *tasks, only_once=False):
    """These tasks' messages of this kind reach their session only when the block ends."""
    send, held = SimulatedBus.send, []

    async def hold(bus, message):
        body = json.loads(bytes(read_envelope(message.data).payload))["body"]
        is_named = body["type"] == kind.__struct_config__.tag and body["task"] in tasks
        if is_named and not (only_once and held):
            held.append(message)
        else:
            await send(bus, message)

    with patch.object(SimulatedBus, "send", hold):
        yield
    assert held
    for message in held:
        world.bus._tasks.spawn(send(world.bus, message))
