"""The team of the `conversations` scenario: its model and tools, and the turns that they serve."""

import asyncio
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from callboard import Context, ToolError
from callboard.contracts.models import ModelFault, ModelReply, ToolCall
from callboard.contracts.status import ENDED
from support.chats import said
from support.simulation.scenario import just_woke, work
from support.world import system, this_process

DESKS = ("triage", "billing", "repairs")
WORD = re.compile(r"<(t\d+)>")
WINDOW, MAX_HOPS, POLL_SECONDS = 2, 3, 3
STAMP = " (checked)"
_PAID_BEFORE = re.compile(r'called pay\(\{"key": ?"([^"]+)"\}\)\. Outcome: done')


@dataclass(eq=False)
class Turn:
    id: str
    flow: str
    if_busy: str
    calls: dict
    """For each agent, the tools that it calls in turn."""
    route: dict
    """For each agent, the one that it then hands off to."""
    quirk: str | None
    began_at: float = math.inf
    accepted_at: float = math.inf
    refused_at: float = math.inf
    known_at: float = math.inf
    """When its status first showed that the session had it."""
    started_at: float = math.inf
    ended_at: float = math.inf
    purge_began_at: float = math.inf
    purged_at: float = math.inf
    status: dict | None = None
    has_waited: bool = False
    is_resting: bool = False
    """It has done nothing since it last waited for a person."""
    is_cancelled: bool = False
    depth: int = -1
    """The most handoffs that a prompt of its has shown."""
    history: list | None = None
    billed: Counter = field(default_factory=Counter)

    @property
    def result(self):
        return self.status["result"] if self.status else {}

    @property
    def code(self):
        return (self.result.get("error") or {}).get("code")

    @property
    def has_ended(self):
        return self.result.get("status") in ENDED

    @property
    def is_over(self):
        return self.has_ended or self.refused_at < math.inf

    @property
    def has_started(self):
        return self.started_at < math.inf


def draw_turn(rng, id, modes):
    tools = [[], [], ["look"], ["pay"], ["refund"], ["look", "refund"], ["pay", "refund"]]
    calls = {name: rng.choice(tools) for name in DESKS} | {"spare": ["look"]}
    calls["repairs"] = ["watch", "watch", *calls["repairs"]]
    chance = rng.choice([0, 0.4, 0.4, 1])
    route = {
        name: rng.choice([each for each in DESKS if each != name])
        for name in DESKS
        if rng.random() < chance
    }
    quirks = ["promises", "keeps promising", "guesses", "breaks", "stubborn"]
    quirk = rng.choice([*quirks, None, None, None, None])
    return Turn(id, rng.choice(["main"] * 7 + ["gated"]), rng.choice(modes), calls, route, quirk)


async def no_promises(text: str):
    if "promise" in text:
        raise ToolError("Do not say that.")
    return text + STAMP


async def billing_instructions(input):
    await this_process.get().bus.breathe()
    return "billing"


class HelpDesk:
    def __init__(self, run):
        self.run, self.rng = run, run.rng
        self.timeout, self.budget = self.rng.choice([None, 12]), self.rng.choice([None, None, 4000])
        self.summaries_fail = self.rng.choice([0, 0.4])
        self.ledger, self.approvals = Counter(), Counter()
        self.answers, self.polls = defaultdict(list), defaultdict(list)

    def team(self):
        approval = {"by": "human", "timeout": self.timeout} if self.timeout else "human"
        tools = {
            "look": {"python": self.look, "effect": "read"},
            "watch": {"python": self.watch, "effect": "read", "poll": POLL_SECONDS},
            "pay": {"python": self.pay},
            "refund": {"python": self.refund, "approval": approval},
        }
        history = {"turns": WINDOW, "tools": True, "summary": True}
        agents = {
            name: {
                "instructions": name,
                "tools": list(tools),
                "handoffs": [each for each in DESKS if each != name],
            }
            for name in DESKS
        }
        agents["triage"] |= {"history": history, "guard": {"output": no_promises}}
        agents["triage"] |= {"budget": {"tokens": self.budget}} if self.budget else {}
        agents["billing"] |= {"instructions": billing_instructions, "fallback": ["spare"]}
        agents["repairs"] |= {"history": history | {"turns": WINDOW + 1}, "must_use": ["watch"]}
        agents["spare"] = {"instructions": "spare", "tools": ["look"]}
        flows = {"main": "triage", "gated": [{"gate": "blocking"}, "triage"]}
        return {"agents": agents, "tools": tools, "flows": flows, "max_hops": MAX_HOPS}

    async def model(self, request):
        bus, agent = this_process.get().bus, system(request)
        await bus.breathe()
        if agent.startswith("Summarise"):
            return await self.summarise(said(request)[0])
        messages = request["messages"]
        at = max(n for n, each in enumerate(messages) if _word_of(each))
        turn = self.run.turns[_word_of(messages[at])]
        depth = sum(text.count(" handed it to ") for text in said(request))
        place = turn.id, agent, depth, len(messages)
        self.run.rules.check_holder(turn, agent, depth)
        if not just_woke(bus):
            self.run.rules.check_prompt(turn, agent, depth, messages[:at], self.answers[place])
        tokens = sum(len(each["content"] or "") for each in messages) // 4
        await work(self.rng)
        if turn.quirk == "breaks" and agent == "billing":
            return ModelFault("rejected", "No.")
        turn.billed[agent] += tokens + 10
        self.answers[place].append(mark := f"answer-{self.rng.getrandbits(48):x}")
        text, call = self.reply(turn, agent, depth, messages[:at], messages[at:])
        calls = (ToolCall(*call),) if call else ()
        return ModelReply(f"{text} {mark}", calls, False, tokens, 10)

    def reply(self, turn, agent, depth, before, own):
        results = [each["content"] for each in own if each["role"] == "tool"]
        corrections = sum(each["role"] == "user" for each in own) - 1
        calls = [(tool, f"{turn.id} {tool} {agent} {depth}") for tool in turn.calls[agent]]
        if not depth and agent != "spare":  # It ignores what it is told not to repeat.
            paid = _PAID_BEFORE.findall("".join(each["content"] or "" for each in before))
            calls += [("pay", key) for key in paid[-1:]]
        if turn.quirk == "guesses" and agent == "repairs" and not corrections:
            return "A guess.", None
        if len(results) < len(calls):
            tool, key = calls[len(results)]
            return "", (tool, {"key": key})
        to = turn.route.get(agent)
        if to and (len(results) == len(calls) or turn.quirk == "stubborn"):
            self.run.rules.may_hand_off(turn, to)
            return "", (f"transfer_to_{to}", {"note": "Yours."})
        self.run.seen["ping-pong ended by `max_hops`"] += "max_hops" in str(results)
        promises = turn.quirk == "keeps promising" or (turn.quirk == "promises" and not corrections)
        return "I promise." if promises else f"{agent} answers.", None

    async def summarise(self, text):
        if "secret" in text:
            self.run.violated("A shared summary was given an agent's results", text)
        await work(self.rng)
        if self.rng.random() < self.summaries_fail:
            return ModelFault("rejected", "No.")
        return " ".join(f"<{id}>" for id in dict.fromkeys(WORD.findall(text)))

    async def use(self, context, ledger_key=None):
        bus, turn = this_process.get().bus, self.run.turns[context.task_id]
        await bus.breathe()
        if not just_woke(bus):
            self.run.rules.check_work(turn)
        if ledger_key:
            self.ledger[ledger_key] += 1
            self.run.rules.check_payment(turn, ledger_key)
        await work(self.rng)
        return f"secret of {context.agent} in {turn.id}"

    async def look(self, key: str, context: Context):
        return await self.use(context)

    async def watch(self, key: str, context: Context):
        self.polls[key].append(asyncio.get_running_loop().time())
        return await self.use(context)

    async def pay(self, key: str, context: Context):
        return await self.use(context, key)

    async def refund(self, key: str, context: Context):
        return await self.use(context, key)


def _word_of(message):
    found = message["role"] == "user" and WORD.fullmatch(message["content"])
    return found and found[1]
