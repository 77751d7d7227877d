"""The team of the `trips` scenario, and the log of what its tools and functions did.

Every step of a flow has a `place`, which it puts in whatever it books or notes.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from callboard import Context, ToolError
from support.simulation.scenario import just_woke, work
from support.world import this_process

TIMEOUT_SECONDS = 4
SIGNALS = ("parcel", "reply")
MISHAPS = ["refused", "hung", "answered late", "answered late"]


@dataclass
class Act:
    """One run of a tool or of its undo. Only one that was `refused` did nothing."""

    task: str
    tool: str
    what: str
    key: str
    ref: str
    at: float
    just_woke: bool
    ending: str
    returned_at: float | None = None


class Wake(NamedTuple):
    """How a sleep or a wait ended. `value` is the signal's, or None if time ran out."""

    signal: str | None
    value: str | None
    due: float
    at: float


def draw_flow(rng):
    """Return the steps, and whether a branch among them may lose a race."""
    flow, has_race = [], False
    for number in range(rng.choice([2, 3, 4])):
        kind = rng.choice(["book", "book", "both", "race", "race", "function", "sleep", "wait"])
        job = {"place": f"p{number}", "seconds": rng.choice([2, 6, 15])}
        job["signal"] = rng.choice([SIGNALS[0], *SIGNALS])
        if kind == "book":
            flow.append({"agent": rng.choice(["booker", "boss"]), "input": job})
        elif kind == "both":
            first = rng.random() < 0.4
            has_race |= first
            branches = [
                {"agent": agent, "input": {"place": f"p{number}{agent}"}}
                for agent in ("booker", "boss")
            ]
            flow.append({"parallel": branches, "join": {"first": first}})
        elif kind in ("race", "function"):
            flow.append({"agent": "racer" if kind == "race" else "waiter", "input": job})
        else:
            flow += _timed_steps(kind, job)
    return [*flow, {"agent": "cashier", "input": {}}], has_race


def _timed_steps(kind, job):
    began = f"began_{job['place']}"
    wait = {"wait": job["signal"], "timeout": job["seconds"], "else": {"value": 0}}
    noted = job | {"began": f"{{{{ {began} }}}}", "value": "{{ previous }}"}
    return [
        {"agent": "clock", "as": began},
        {"sleep": job["seconds"]} if kind == "sleep" else wait,
        {"agent": "noter", "input": noted | ({"signal": None} if kind == "sleep" else {})},
    ]


async def now():
    return this_process.get().bus.now()


class Agency:
    def __init__(self, rng):
        self.rng = rng
        self.mishap_chance = rng.choice([0, 0.2, 0.4])
        self.holds_need_approval = rng.random() < 0.4
        self.acts, self.undos = [], []
        self.wakes = defaultdict(list)
        """By task and place. A replay notes the same one again."""
        self.declined = set()
        self.running_late = 0

    def team(self, flow):
        both = {"undo": self.undo, "timeout": TIMEOUT_SECONDS}
        hold = {"python": self.hold, "effect": "idempotent", **both}
        tools = {"tools": ["book", "hold"]}
        return {
            "tools": {
                "book": {"python": self.book, **both},
                "hold": hold | ({"approval": "human"} if self.holds_need_approval else {}),
            },
            "agents": {
                "booker": {"python": self.booker, **tools},
                "boss": {"python": self.boss, "delegates": ["booker"]},
                "racer": {"python": self.racer, **tools},
                "waiter": {"python": self.waiter},
                "clock": {"python": self.clock},
                "noter": {"python": self.noter},
                "cashier": {"python": self.cashier},
            },
            "flows": {"main": flow},
            "breaker": {"failures": 100, "window": 100},
        }

    # Tools

    async def book(self, what: str, context: Context):
        return await self._act(self.acts, "book", what, context, self.mishap_chance)

    async def hold(self, what: str, context: Context):
        return await self._act(self.acts, "hold", what, context, 0, context.idempotency_key)

    async def undo(self, arguments, result, context: Context):
        chance = self.mishap_chance / 2
        await self._act(self.undos, "undo", arguments["what"], context, chance, result)

    async def _act(self, log, tool, what, context, mishap_chance, ref=None):
        rng, bus = self.rng, this_process.get().bus
        await bus.breathe()
        ending = rng.choice(MISHAPS) if rng.random() < mishap_chance else "returned"
        call = context.task_id, tool, what, context.idempotency_key, ref or f"ref{len(log)}"
        log.append(act := Act(*call, bus.now(), just_woke(bus), ending))
        await work(rng)
        if ending == "refused":
            raise ToolError("Nothing was done.")
        if ending != "returned":
            try:
                await asyncio.Event().wait()
            except asyncio.CancelledError:
                if ending == "hung":
                    raise
                self.running_late += 1
                try:
                    await asyncio.sleep(rng.choice([0.1, 4, 9]))  # As a thread goes on.
                finally:
                    self.running_late -= 1
                await bus.breathe()
        act.returned_at = bus.now()
        return act.ref

    # Function agents

    async def _draw(self):
        return f"{self.rng.getrandbits(32):x}"

    async def booker(self, job, context: Context):
        """What it books has a part drawn in a step, which a replay must not draw again."""
        place, drawn = job["place"], await context.step(self._draw)
        await asyncio.gather(
            context.call("hold", what=f"{place}.seat/{drawn}"),
            context.call("book", what=f"{place}.room/{drawn}"),
            return_exceptions=True,
        )
        await context.call("book", what=f"{place}.car/{drawn}")
        return place

    async def boss(self, job, context: Context):
        return await context.ask("booker", job)

    async def racer(self, job, context: Context):
        """The wait stays open at the router if it loses, and a signal may yet come for it."""
        began = await context.step(now)
        waiting = asyncio.create_task(context.wait(job["signal"]))
        sleeping = asyncio.create_task(context.sleep(job["seconds"]))
        await asyncio.wait([waiting, sleeping], return_when=asyncio.FIRST_COMPLETED)
        value = waiting.result() if waiting.done() else None
        waiting.cancel()
        sleeping.cancel()
        # With no signal's name, since a sleep can beat a signal that was sent in time.
        await self.noter(job | {"began": began, "value": value, "signal": None}, context)
        await context.call("book", what=f"{job['place']}.{'won' if value else 'lost'}/")
        await context.sleep(job["seconds"] / 2)
        return job["place"]

    async def waiter(self, job, context: Context):
        began = await context.step(now)
        try:
            value = await context.wait(job["signal"], timeout=job["seconds"])
        except TimeoutError:
            value = None
        return await self.noter(job | {"began": began, "value": value}, context)

    async def clock(self, _, context: Context):
        return await context.step(now)

    async def noter(self, job, context: Context):
        value = job["value"] if isinstance(job["value"], str) else None
        wake = Wake(job["signal"], value, job["began"] + job["seconds"], await now())
        self.wakes[context.task_id, job["place"]].append(wake)
        return job["place"]

    async def cashier(self, _, context: Context):
        if context.task_id in self.declined:
            raise ToolError("Payment declined.", code="declined")
        return "paid"
