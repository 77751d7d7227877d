"""MCP clients of a `Gateway`, and a team for them to call.

    async with bank(tmp_path) as gateway, connected(gateway, "alice", revision) as client:
        task = await called(client, "teller", input="pay 1")

`connected` is the official client. `Wire` sends single requests, for what a test must time or
send to another replica. A person is a list of replies to forms.
"""

import asyncio
import itertools
from contextlib import aclosing, asynccontextmanager

import mcp_types as types
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from support.gateway import Gateway, read_events

CURRENT, EARLIER = REVISIONS = ("2026-07-28", "2025-11-25")
APPROVE = {"action": "accept", "content": {"decision": "approve"}}
CODE = '''
import asyncio
import subprocess
import sys
from pathlib import Path

from pydantic import BaseModel

from callboard import Context, File, ToolError

HERE = Path(__file__).parent


class Ticket(BaseModel):
    order: int
    photo: File | None = None


class Verdict(BaseModel):
    order: int
    size: int


def pay(order: int) -> str:
    with (HERE / "paid").open("a") as paid:
        print(order, file=paid)
    return f"paid {order}"


async def hold(context: Context) -> str:
    context.progress("Holding")
    (HERE / "held").touch()
    while not (HERE / "released").exists():
        await asyncio.sleep(0.01)
    return "held"


def noise() -> str:
    print("printed")
    subprocess.run(["sh", "-c", "echo spawned; cat"], check=True)
    return f"read {sys.stdin.read()!r}"


async def teller(text, context: Context) -> str:
    """Does what each of the text's clauses says, as in `pay 1, hold`."""
    done = []
    for word, *rest in map(str.split, text.split(",")):
        if word in ("pay", "refund"):
            done.append(await context.call(word, order=int(rest[0])))
        elif word in ("hold", "noise"):
            done.append(await context.call(word))
        elif word == "ask":
            done.append(await context.call("ask_human", question="Which colour?"))
        elif word == "sleep":
            await context.sleep("1h")
        elif word == "fail":
            raise ToolError("The till is empty.")
        else:
            done.append(word)
    return ", ".join(map(str, done))


def judge(ticket: Ticket) -> Verdict:
    return Verdict(order=ticket.order, size=len(ticket.photo.data) if ticket.photo else 0)


def mirror(given):
    return given["files"]


def broken(_):
    raise ToolError("Out of order.")


def mask(value):
    if "forbidden" in str(value):
        raise ToolError("Not here.")
    return value.replace("4111", "****") if isinstance(value, str) else value


def is_polite(text) -> bool:
    return text != "rude"
'''
TEAM = {
    "tools": {
        "pay": {"python": "bank.py:pay"},
        "refund": {"python": "bank.py:pay", "approval": "human"},
        "hold": {"python": "bank.py:hold", "effect": "read"},
        "noise": {"python": "bank.py:noise", "effect": "read"},
    },
    "agents": {
        "teller": {
            "python": "bank.py:teller",
            "tools": ["pay", "refund", "hold", "noise", "ask_human"],
        },
        "judge": {"python": "bank.py:judge", "output": "bank.py:Verdict"},
        "mirror": {"python": "bank.py:mirror"},
        "broken": {"python": "bank.py:broken", "fallback": "teller"},
    },
    "flows": {
        "main": ["teller"],
        "judged": ["judge"],
        "mirrored": ["mirror"],
        "shaky": ["broken"],
        "gated": [{"value": "secret {{ input }}"}, {"gate": "blocking"}],
        "both": [{"map": "['refund 1', 'refund 2']", "do": "teller"}],
        "hidden": ["teller"],
    },
    "expose": {
        "main": {"name": "teller", "description": "Pays."},
        "judged": {"accepts": "bank.py:Ticket"},
        **{flow: {} for flow in ("mirrored", "shaky", "gated", "both")},
    },
}


def bank(folder, bus=None, origins=(), actors=True, **team):
    (folder / "bank.py").write_text(CODE)
    return Gateway(folder, TEAM | team, bus=bus, origins=origins, actors=actors)


@asynccontextmanager
async def replica(gateway):
    """Another gateway on the same bus. Entering it issues new tokens, which both then use."""
    async with Gateway(gateway.folder, bus=gateway.bus, actors=False) as other:
        gateway.tokens, gateway._clients = other.tokens, {}
        yield other


def paid(folder):
    return sorted((folder / "paid").read_text().split()) if (folder / "paid").exists() else []


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def held(folder):
    await until((folder / "held").exists)


def release(folder):
    (folder / "released").touch()


async def only_task(gateway):
    [status] = await gateway.client.tasks()
    return gateway.client.task(status.id)


class Person:
    def __init__(self, *replies):
        self.replies, self.forms = list(replies), []

    async def __call__(self, _, form):
        self.forms.append(form)
        return types.ElicitResult(**self.replies.pop(0))


def client_of(server, revision, person=None):
    mode = "auto" if revision == CURRENT else "legacy"
    return Client(server, mode=mode, elicitation_callback=person)


@asynccontextmanager
async def connected(gateway, by="operator", revision=CURRENT, person=None):
    transport = streamable_http_client(f"{gateway.url}/mcp", http_client=gateway.http(by))
    async with client_of(transport, revision, person) as client:
        assert client.protocol_version == revision
        yield client


async def called(client, tool, **arguments):
    """The task as JSON, which the client has checked against the tool's output schema."""
    result = await client.call_tool(tool, arguments)
    assert result.structured_content, result.content
    return result.structured_content


def words_of(result):
    return "\n".join(each.text for each in result.content if each.type == "text")


class Wire:
    """One client's requests. `to` names the HTTP client of another replica or identity."""

    def __init__(self, http, revision, forms=False):
        self.http, self.revision, self._ids = http, revision, itertools.count(1)
        self._capabilities = {"elicitation": {}} if forms else {}
        self.headers = {
            "Accept": "application/json, text/event-stream",
            "MCP-Protocol-Version": revision,
        }

    async def start(self):
        if self.revision == EARLIER:
            hello = {"protocolVersion": EARLIER, "capabilities": self._capabilities}
            hello["clientInfo"] = {"name": "test", "version": "1"}
            reply = await self.post({"id": 0, "method": "initialize", "params": hello})
            self.headers["Mcp-Session-Id"] = reply.headers["Mcp-Session-Id"]
        return self

    async def post(self, message, to=None, **headers):
        body = {"jsonrpc": "2.0", **message}
        return await (to or self.http).post("/mcp", json=body, headers=self.headers | headers)

    def calling(self, tool, arguments, to=None, **params):
        """The messages of a call's response. Leaving the block closes the connection."""
        return aclosing(self._messages(tool, arguments, to or self.http, params))

    async def call(self, tool, arguments, to=None, **params):
        async with self.calling(tool, arguments, to, **params) as messages:
            return [each async for each in messages][-1]

    async def _messages(self, tool, arguments, http, params):
        meta, headers = {"progressToken": "p"}, dict(self.headers)
        if self.revision == CURRENT:
            meta["io.modelcontextprotocol/protocolVersion"] = CURRENT
            meta["io.modelcontextprotocol/clientCapabilities"] = self._capabilities
            headers |= {"Mcp-Method": "tools/call", "Mcp-Name": tool}
        self.last_id = next(self._ids)
        params = {"name": tool, "arguments": arguments, "_meta": meta, **params}
        body = {"jsonrpc": "2.0", "id": self.last_id, "method": "tools/call", "params": params}
        async with http.stream("POST", "/mcp", json=body, headers=headers) as reply:
            if reply.headers["Content-Type"] == "application/json":
                await reply.aread()
                yield reply.json()
                return
            async for event in read_events(reply):
                if "data" in event:
                    yield event["data"]


async def next_with(messages, method):
    async for each in messages:
        if each.get("method") == method:
            return each
    raise AssertionError(f"The response ended with no {method}.")


def task_in(message):
    return message["result"]["structuredContent"]
