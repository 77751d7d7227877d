"""The team under test, and the world around it: the model, the ledger and the person."""

import asyncio
import json
import re
import secrets
import time
from collections import Counter

from drill.evidence import Call

from support.model_server import HANG, raw

BUDGET = 15_000
TENANT = "acme"
OUTPUT_TOKENS = 2000
MODEL_AGENTS = ("boss", "clerk", "writer")
FUNCTION_AGENTS = ("porter", "napper", "cashier", "ticker")
AGENTS = MODEL_AGENTS + FUNCTION_AGENTS
SLEEP_SECONDS = 2
TICK_SECONDS = 5
AWAKE_SECONDS = 4
"""Time enough for a process that was about to start the tool to show in the ledger."""


def quotas_for(tasks):
    """Tokens for the team and for the tenant. Each runs out before its last tasks."""
    return {None: 6500 * tasks + BUDGET, TENANT: 800 * tasks + BUDGET}


def tenant_of(id):
    return TENANT if int(id.removeprefix("t")) % 5 == 4 else None


def team_file(model_url, quotas):
    def writer(name):
        return {"agent": "writer", "input": f"{{{{ input }}}}/{name}", "as": name}

    def beside_clerk(*writers):
        return [{"parallel": ["clerk", *map(writer, writers)]}, {"value": "{{ previous.clerk }}"}]

    # More retries, shorter waits and breakers that stay closed, so that tasks get through.
    agents = {name: {"instructions": name, "retries": 9} for name in MODEL_AGENTS}
    agents |= {name: {"python": f"bank.py:{name}"} for name in FUNCTION_AGENTS}
    agents["porter"]["tools"] = ["book"]
    agents["ticker"]["tools"] = ["pay"]
    agents["clerk"]["tools"] = ["pay"]
    agents["boss"]["delegates"] = ["clerk"]
    bill = {"values": ["{{ porter.first }}", "{{ previous }}"], "ending": "{{ input }}"}
    trip = [
        {"agent": "porter", "input": {"seconds": SLEEP_SECONDS}},
        {"sleep": SLEEP_SECONDS},
        "napper",
        {"wait": "parcel"},
        {"agent": "cashier", "input": bill},
    ]
    flows = {"main": beside_clerk("a"), "delegate": "boss", "greedy": beside_clerk(*"abcdef")}
    model = {
        "name": "scripted",
        "base_url": model_url,
        "max_output_tokens": OUTPUT_TOKENS,
        "timeout": 3,
        "options": {"user": "${DRILL_PROCESS:-nobody}"},
    }
    return {
        "team": "drill",
        "models": {"default": model},
        "tools": {
            "pay": {"python": "bank.py:pay", "effect": "once"},
            "book": {"python": "bank.py:pay", "effect": "once", "undo": "bank.py:refund"},
        },
        "agents": agents,
        "flows": flows | {"trip": trip, "tick": "ticker"},
        "schedules": {
            "tick": {"cron": f"*/{TICK_SECONDS} * * * * *", "flow": "tick", "missed": "all"}
        },
        "budget": {"tokens": BUDGET},
        "quotas": {
            "team": {"tokens": quotas[None], "per": "month"},
            "tenant": {"tokens": quotas[TENANT], "per": "month"},
        },
        "backoff": {"first": 0.1, "longest": 0.5},
        "breaker": {"failures": 1000, "window": 1000},
    }


def draw_task(rng, id):
    """A flow and its right output. `greedy` needs eight calls, and the budget pays for seven."""
    flow = rng.choices(["main", "delegate", "greedy"], [50, 42, 8])[0]
    return flow, f"{id} by {'boss' if flow == 'delegate' else 'clerk'}"


def nonce_in(reply):
    return reply.extra["nonce"]


class Model:
    """Bills a token for each byte of text and the whole output limit. Only a 500 is free."""

    def __init__(self, rng, calls):
        self._rng, self._calls = rng, calls

    async def answer(self, request):
        arrived, messages = time.time(), request["messages"]
        agent, text = messages[0]["content"], messages[1]["content"]
        fate = self._rng.choices(["answered", "refused", "hung"], [89, 8, 3])[0]
        read = sum(len(message["content"] or "") for message in messages)
        nonce = secrets.token_hex(8) if fate == "answered" else None
        billed = 0 if fate == "refused" else read + OUTPUT_TOKENS
        task, place = re.match(r"t\d+", text)[0], (agent, text, len(messages))
        self._calls.append(Call(task, place, request["user"], arrived, fate, billed, nonce))
        if fate != "answered":
            return HANG if fate == "hung" else raw(500, {"error": {"message": "Try later."}})
        await asyncio.sleep(self._rng.uniform(0.02, 0.5))
        message = {"role": "assistant", "nonce": nonce, **_reply(agent, text, len(messages) == 2)}
        usage = {"prompt_tokens": read, "completion_tokens": OUTPUT_TOKENS}
        return raw(200, {"choices": [{"message": message}], "usage": usage})


def _reply(agent, text, is_first):
    if agent == "writer" or not is_first:
        return {"content": f"{text} by {agent}"}
    name, parameter = ("pay", "order") if agent == "clerk" else ("clerk", "task")
    function = {"name": name, "arguments": json.dumps({parameter: text})}
    return {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}


class Ledger:
    """Follows the file that the tool appends to."""

    def __init__(self, path):
        self._path, self._offset = path, 0
        path.touch()
        self.lines = []
        self.starts, self.payments = Counter(), Counter()
        self.inside = set()
        """The process and the order of each call that has not returned."""

    def refresh(self):
        with self._path.open("rb") as file:
            file.seek(self._offset)
            *whole, _ = file.read().split(b"\n")
        for text in whole:
            self._offset += len(text) + 1
            self.lines.append(line := json.loads(text))
            if line["what"] == "entered":
                self.starts[line["order"]] += 1
                self.inside.add((line["process"], line["order"]))
            elif line["what"] == "paid":
                self.payments[line["order"]] += 1
            elif line["what"] == "left":
                self.inside.discard((line["process"], line["order"]))
        return self


async def investigate(order, ledger, processes):
    """The person's word on an unknown outcome: `paid`, or `retry` once nobody can still pay."""
    suspects = {each: each.seconds_awake() for each in processes if each.pays and each.alive}
    while True:
        # The processes first: whatever one did before it died is then in the ledger.
        living = [each for each in suspects if each.alive]
        drowsy = any(each.seconds_awake() < suspects[each] + AWAKE_SECONDS for each in living)
        if ledger.refresh().payments[order]:
            return "paid"
        if not drowsy and not any((each.name, order) in ledger.inside for each in living):
            return "retry"
        await asyncio.sleep(0.1)
