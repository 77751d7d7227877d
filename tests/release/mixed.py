"""The model of mixed_team/, and tasks for it that can be left half done."""

import asyncio
from collections import Counter

from support.model_server import calls, echo
from support.processes import until

AGENTS = ("writer", "critic", "clerk", "herald", "finder", "cashier", "teller", "pricer", "origin")
_TOOLS = {
    "clerk": "refund",
    "herald": "notify",
    "finder": "lookup",
    "cashier": "charge",
    "teller": "account",
}


def answer(request):
    agent, last = request["messages"][0]["content"], request["messages"][-1]
    if agent.startswith("pricer"):
        corrected = "three-letter" in last["content"]
        return '{"currency": "eur"}' if corrected else '{"currency": "euros"}'
    if last["role"] == "tool":
        return f"{agent} saw {last['content']}"
    if agent in _TOOLS:
        return calls((_TOOLS[agent], {"text" if agent == "herald" else "order": last["content"]}))
    return echo(request)


def model_calls(model) -> Counter:
    """How often each agent has been asked each thing."""
    return Counter(_asked(request) for request in model.requests)


def _asked(request):
    return request["messages"][0]["content"], request["messages"][-1]["content"]


def acted(site) -> list[str]:
    log = site.folder / "acted.txt"
    return sorted(log.read_text().splitlines()) if log.exists() else []


def submit(client, id, flow, text, *options, code=0):
    """Returns the result, once the task ends or waits if `options` has --wait."""
    return client("submit", text, "--id", id, "--flow", flow, "--json", *options, code=code).json


def result(client, id):
    return client("show", id, "--wait", "--json", code=None).json


class TasksUnderWay:
    """A task in each state that a change of versions can find one in."""

    HELD = Counter([("critic", "writer(half)"), ("writer", "c")])
    OUTPUTS = {
        "in-a-model-call": "critic(writer(half))",
        "in-a-tool": "herald saw sent",
        "awaiting-approval": "writer(clerk saw paid)",
        "chat-1": "critic(writer(one))",
        "queued-in-a-session": "critic(writer(two))",
        "in-a-map": [f"writer({item})" for item in "abcd"],
    }
    CALLS = Counter(
        [("writer", text) for text in ("half", "one", "two", "clerk saw paid", *"abcd")]
        + [("critic", f"writer({text})") for text in ("half", "one", "two")]
        + [("herald", "hello"), ("herald", "sent"), ("clerk", "17"), ("clerk", "paid")]
    )

    def __init__(self, site, model):
        self._site, self._model, self._hold = site, model, site.folder / "hold"

    def begin(self, client):
        """Returns when each task has got as far as it can."""
        self._hold.touch()
        self._model.script = self._answer
        (self._site.folder / "items.json").write_text('["a", "b", "c", "d"]')
        submit(client, "in-a-model-call", "main", "half")
        submit(client, "in-a-tool", "notify", "hello")
        client("submit", "--input-file", "items.json", "--id", "in-a-map", "--flow", "each")
        submit(client, "awaiting-approval", "refund", "17", "--wait", code=3)
        submit(client, "chat-1", "review", "one", "--session", "chat", "--wait", code=3)
        submit(client, "queued-in-a-session", "main", "two", "--session", "chat")
        until(lambda: model_calls(self._model) >= self.HELD, "the model calls")
        until(lambda: acted(self._site) == ["notify hello"], "the tool")
        assert ("writer", "two") not in model_calls(self._model)

    def finish(self, client, *, agents_were_killed):
        """Checks that each task ends well, and that only a model call cut short was repeated."""
        self._hold.unlink()
        client("approve", "awaiting-approval")
        client("approve", "chat-1")
        if agents_were_killed:
            [doubt] = result(client, "in-a-tool")["waiting_for"]
            assert doubt["kind"] == "unknown_outcome"
            client("approve", doubt["id"], "--value", '"sent"')

        assert {id: result(client, id)["output"] for id in self.OUTPUTS} == self.OUTPUTS
        assert acted(self._site) == ["notify hello", "refund 17"]
        repeated = self.HELD if agents_were_killed else Counter()
        assert model_calls(self._model) == self.CALLS + repeated
        said = [[message["content"] for message in r["messages"]] for r in self._model.requests]
        assert ["writer", "one", "critic(writer(one))", "two"] in said

    async def _answer(self, request):
        while _asked(request) in self.HELD and self._hold.exists():
            await asyncio.sleep(0.02)
        return answer(request)


def assert_all_read_alike(site, versions, ids):
    """Each version verifies just these tasks, draws them, and shows what the first one shows."""
    first = site.client(versions[0])
    shown = {id: first("show", id, "--json", code=None) for id in ids}
    for client in map(site.client, versions):
        verified = client("verify", "--json").json["tasks"]
        assert sorted(task["id"] for task in verified if task["entries"]) == sorted(ids)
        for id, expected in shown.items():
            assert _has(client("show", id, "--json", code=expected.code).json, expected.json)
            # Only the timeline reads the events. With --json, `show` reads the status alone.
            assert id in client("show", id, code=expected.code).out
        health = client("health", "--json", code=None).json
        assert (health["dead_letters"], health["overdue"]) == ([], [])


def _has(found, expected):
    """Equal, but for fields that a later version has added."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return all(key in found and _has(found[key], each) for key, each in expected.items())
    if isinstance(expected, list) and isinstance(found, list):
        return len(found) == len(expected) and all(map(_has, found, expected))
    return found == expected
