"""Tools that act and then go wrong, the agents that call them, and the log of all they did."""

import asyncio
import re
import ssl
from dataclasses import dataclass
from typing import NamedTuple

from callboard import CallboardError, Context, ToolError
from support.model_server import Calls
from support.simulation.scenario import just_woke, work
from support.world import system, this_process, tool_results

OUTSIDE_TEXT = "#page"
"""Whoever reads this copies it into its orders and its output, so it shows where the text went."""
TIMEOUT_SECONDS = 4
TRIES = 3


class OperationalError(Exception):
    """As database drivers name a lost connection."""


class Panic(BaseException):
    """As a library written in Rust raises."""


def caused_by(cause, error):
    error.__cause__ = cause
    return error


BROKEN_CONNECTIONS = [
    lambda: ConnectionError("Closed."),
    lambda: ConnectionResetError("Reset."),
    lambda: TimeoutError("No reply."),
    lambda: ssl.SSLEOFError("EOF in violation of protocol."),
    lambda: OperationalError("The server closed the connection unexpectedly."),
    lambda: caused_by(ConnectionError("Closed."), RuntimeError("Could not confirm.")),
    lambda: ExceptionGroup("In a task group", [KeyError("id"), ConnectionError("Closed.")]),
]
SURPRISES = [
    lambda: KeyError("receipt"),
    lambda: RuntimeError("Oops."),
    lambda: Panic("Index out of bounds."),
    lambda: ExceptionGroup("In a task group", [ValueError("No receipt.")]),
    lambda: BaseExceptionGroup("In a task group", [Panic("Overflow.")]),
]
OTHER_EXCEPTIONS = [
    *SURPRISES,
    EOFError,
    asyncio.CancelledError,
    lambda: SystemExit(1),
    # A refusal of something else, after the act, says nothing of the act.
    lambda: ExceptionGroup("In a task group", [ToolError("No receipt."), KeyError("id")]),
    lambda: caused_by(ToolError("No receipt."), ValueError("Could not confirm.")),
    lambda: CallboardError("unknown_ref", "No such receipt."),
]
MISHAPS = ["refused", "hung", "answered late", "lost a connection", "raised", "raised"]


class Errand(NamedTuple):
    """An agent calls the tool until it has succeeded `times` times, or has had its tries."""

    tool: str
    times: int = 1


@dataclass
class Act:
    """One run of a tool."""

    task: str
    agent: str
    tool: str
    order: str
    key: str
    at: float
    replica: str
    just_woke: bool
    ending: str
    """`returned`, or one of MISHAPS. Only one that was `refused` did nothing."""
    returned_at: float | None = None

    def __str__(self):
        return f"{self.agent}'s {self.tool}({self.order}) in {self.task}"


def next_tool(errands, successes):
    """What an agent calls next, given whether each of its calls so far succeeded."""
    past = iter(successes)
    for errand in errands:
        done = 0
        for _ in range(TRIES):
            if (succeeded := next(past, None)) is None:
                return errand.tool
            if (done := done + succeeded) == errand.times:
                break
    return None


def order_for(agent, text, all_seen):
    """Each agent extends its input, so every step has orders of its own."""
    plain = text.replace(OUTSIDE_TEXT, "")
    return f"{plain}>{agent}{OUTSIDE_TEXT if OUTSIDE_TEXT in all_seen else ''}"


class Bank:
    def __init__(self, rng, errands, mishap_chance, surprise_chance):
        self.rng, self.errands = rng, errands
        self.mishap_chance, self.surprise_chance = mishap_chance, surprise_chance
        self.acts = []
        self.read_at = {}
        """When each task first fetched outside text itself."""
        self.broken = set()
        """Each task and function agent that is to fail after its errands."""
        self.surprises = []
        """For each exception from the model's adapter, the first task of its lineage."""

    def tool(self, name):
        async def act(order: str, context: Context):
            return await self.act(name, order, context)

        return act

    async def act(self, tool, order, context):
        rng, process = self.rng, this_process.get()
        bus = process.bus
        await bus.breathe()
        ending = rng.choice(MISHAPS) if rng.random() < self.mishap_chance else "returned"
        call = (context.task_id, context.agent, tool, order, context.idempotency_key)
        self.acts.append(act := Act(*call, bus.now(), process.host.replica, just_woke(bus), ending))
        await work(rng)
        match ending:
            case "refused":
                raise ToolError("Nothing was done.")
            case "lost a connection":
                raise rng.choice(BROKEN_CONNECTIONS)()
            case "raised":
                raise rng.choice(OTHER_EXCEPTIONS)()
            case "hung":
                await asyncio.Event().wait()
            case "answered late":
                await self.outlast_the_timeout()
                await bus.breathe()
        act.returned_at = bus.now()
        return "receipt"

    async def outlast_the_timeout(self):
        """As a thread does, which cannot be interrupted."""
        try:
            await asyncio.sleep(2 * TIMEOUT_SECONDS)
        except asyncio.CancelledError:
            await asyncio.sleep(self.rng.choice([0.1, 3]))

    async def fetch(self, order: str, context: Context):
        bus = this_process.get().bus
        await bus.breathe()
        self.read_at.setdefault(context.task_id, bus.now())
        return OUTSIDE_TEXT

    def errands_for(self, agent, text):
        """Later tasks of a session fetch nothing, so outside text reaches them only as history."""
        return [e for e in self.errands[agent] if e.tool != "fetch" or text.startswith("t0")]

    async def function(self, text, context: Context):
        agent, seen, successes = context.agent, text, []
        if agent == "boss":
            seen += await context.ask("scout", f"{text}/")
        while tool := next_tool(self.errands_for(agent, text), successes):
            try:
                seen += await context.call(tool, order=order_for(agent, text, seen))
                successes.append(True)
            except ToolError:
                successes.append(False)
        if (context.task_id, agent) in self.broken:
            raise ValueError("Not mended yet.")
        return order_for(agent, text, seen)

    async def model(self, request):
        await this_process.get().bus.breathe()
        agent, messages = system(request), request["messages"]
        text = [m["content"] for m in messages if m["role"] == "user"][-1]
        if self.rng.random() < self.surprise_chance:
            self.surprises.append(re.match(r"t\d", text)[0])
            raise self.rng.choice(SURPRISES)()
        results = tool_results(request)
        successes = [result == "receipt" or OUTSIDE_TEXT in result for result in results]
        order = order_for(agent, text, str(messages))
        tool = next_tool(self.errands_for(agent, text), successes)
        return Calls([(tool, {"order": order})]) if tool else order
