"""Team files that differ in how their tools are declared, and which of two is the stricter."""

from typing import NamedTuple

from support.simulation.bank import TIMEOUT_SECONDS

EFFECTS = ["read", "idempotent", "once"]
APPROVALS = ["never", "when untrusted", "always"]
_WRITTEN = {
    "never": None,
    "when untrusted": {"by": "human", "when": "untrusted"},
    "always": "human",
}


class Rule(NamedTuple):
    effect: str
    approval: str = "never"


USUAL = {
    "pay": Rule("once"),
    "file": Rule("idempotent"),
    "wire": Rule("once", "always"),
    "post": Rule("idempotent", "when untrusted"),
}


def strictest(rules):
    effects, approvals = zip(*rules, strict=True)
    return Rule(max(effects, key=EFFECTS.index), max(approvals, key=APPROVALS.index))


def draw_edition(rng):
    """Each tool's rule: the usual, one that needs nothing of the router, or any other."""
    every = [Rule(effect, approval) for effect in EFFECTS for approval in APPROVALS]
    return {
        tool: rng.choice([usual, Rule("read"), rng.choice(every), rng.choice(every)])
        for tool, usual in USUAL.items()
    }


def team_of(bank, edition, flow, retries):
    tools = {"fetch": {"python": bank.fetch, "effect": "read", "untrusted": True}} | {
        name: {
            "python": bank.tool(name),
            "effect": rule.effect,
            "approval": _WRITTEN[rule.approval],
            "timeout": TIMEOUT_SECONDS,
            "retries": None if rule.effect == "once" else retries,
        }
        for name, rule in edition.items()
    }
    agents = {
        name: {"tools": [errand.tool for errand in errands]}
        | ({"instructions": name, "history": 1} if name == "clerk" else {"python": bank.function})
        | ({"delegates": ["scout"]} if name == "boss" else {})
        for name, errands in bank.errands.items()
    }
    used = {tool for agent in agents.values() for tool in agent["tools"]}
    return {
        "tools": {name: tool for name, tool in tools.items() if name in used},
        "agents": agents,
        "flows": {"main": flow},
        "breaker": {"failures": 100, "window": 100},
    }
