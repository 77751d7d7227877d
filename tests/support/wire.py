"""Puts hand-made messages on a World's bus, and looks at what is stored there."""

import msgspec

from callboard.bus.base import Outgoing
from callboard.contracts.messages import AgentMessage
from callboard.contracts.signals import DeadLetter


def message(sender, receiver, body, *, task="task0", step="task", id="made-up"):
    return AgentMessage(
        version=1,
        id=f"{sender}/{id}",
        task=task,
        step=step,
        sender=sender,
        receiver=receiver,
        body=body,
        trace_id="a" * 32,
        span_id="b" * 16,
        time=0,
    )


def sealed(world, signer, message, **changes):
    payload = msgspec.json.encode(msgspec.to_builtins(message) | changes)
    return world.keys.signer(signer).seal("message", payload)


async def put(world, actor, data, lane="work"):
    await world.bus.send(Outgoing(actor, lane, "test", "test", data))


async def dead_letters(world, actor):
    records = await world.bus.read(f"dead.{actor}")
    return [msgspec.json.decode(record.data, type=DeadLetter) for record in records]


def crash_before(process, verb, when=lambda *_: True):
    """Kills a simulated process just as it is about to use this verb of the bus."""
    proceed = getattr(process.bus, verb)

    async def intercept(*arguments):
        if when(*arguments):
            process.bus.kill()
        return await proceed(*arguments)

    setattr(process.bus, verb, intercept)
