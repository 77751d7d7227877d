"""Another agent that calls a `Gateway` with the A2A SDK's client, and a team for it to call.

    peer = await Peer.of(gateway, "alice", "HTTP+JSON")
    task = await peer.send("refund 1")
    task = await peer.send({"decision": "approve"}, taskId=task["id"])

Text is a text part, bytes are a file, and anything else is a data part. Replies come as JSON.
"""

import uuid
from base64 import b64encode

from a2a import types as a2a
from a2a.client import ClientConfig, ClientFactory
from google.protobuf.json_format import MessageToDict, ParseDict

from support import agui
from support.gateway import Gateway
from support.model_server import calls

BINDINGS = ("JSONRPC", "HTTP+JSON")
VERSION = {"A2A-Version": "1.0"}
ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
FLOWS = agui.TEAM["flows"] | {
    "echo": [{"value": "{{ input }}"}],
    "typed": [{"value": "{{ input }}"}],
    "first_file": [{"value": "{{ input.files[0] }}"}],
    "twice": [{"gate": "blocking"}, {"gate": "blocking"}],
    "both": [{"parallel": [{"gate": "blocking", "as": "a"}, {"gate": "blocking", "as": "b"}]}],
    "ask": ["asker"],
    "waits": [{"wait": "paid"}],
    "hidden": [{"value": "secret"}],
}
TEAM = agui.TEAM | {
    "agents": agui.TEAM["agents"] | {"asker": {"instructions": "Ask", "tools": ["ask_human"]}},
    "flows": FLOWS,
    "expose": {flow: {} for flow in FLOWS if flow != "hidden"}
    | {"main": {"name": "support", "description": "Helps."}, "typed": {"accepts": ORDER}},
}


def obey(request):
    """As AG-UI's script, but the asker asks twice before it answers."""
    if not request["messages"][0]["content"].startswith("Ask"):
        return agui.obey(request)
    told = [each["content"] for each in request["messages"] if each["role"] == "tool"]
    if len(told) < 2:
        return calls(("ask_human", {"question": ["Which size?", "Which colour?"][len(told)]}))
    return " and ".join(told)


def shop(folder, script=obey, *, bus=None, actors=True, origins=(), **team):
    (folder / "tools.py").write_text(agui.TOOLS)
    return Gateway(folder, TEAM | team, script, bus=bus, actors=actors, origins=origins)


def part(value):
    if isinstance(value, bytes):
        return {"raw": b64encode(value).decode(), "filename": "a.txt", "mediaType": "text/plain"}
    return {"text": value} if isinstance(value, str) else {"data": value}


def message(*values, skill=None, **fields):
    made = {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [*map(part, values)]}
    return made | ({"metadata": {"skill": skill}} if skill else {}) | fields


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_")


def output(task):
    [artifact] = task["artifacts"]
    return artifact["parts"]


def remark(task):
    return task["status"]["message"]["parts"][0]["text"]


def questions(task):
    return [each["data"]["question"] for each in task["status"]["message"]["parts"][1:]]


def assembled(events):
    """The artifact's parts as a client has them after these events."""
    parts = []
    for update in (each["artifactUpdate"] for each in events if "artifactUpdate" in each):
        parts = (parts if update.get("append") else []) + update["artifact"]["parts"]
    return parts


def text_of(events):
    return "".join(each.get("text", "") for each in assembled(events))


def rpc(gateway, method, by="operator", headers=None, **params):
    """A call with no SDK, which would hide the HTTP status and round numbers."""
    body = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
    return gateway.http(by).post("/a2a", json=body, headers=VERSION | (headers or {}))


def fault(reply):
    """The HTTP status, JSON-RPC's code and callboard's."""
    error = reply.json()["error"]
    return reply.status_code, error["code"], error["data"][0]["metadata"].get("code")


class Peer:
    def __init__(self, plain, streaming):
        self._plain, self._streaming = plain, streaming

    @classmethod
    async def of(cls, gateway, by="operator", binding="JSONRPC"):
        def client(streaming):
            config = ClientConfig(
                streaming=streaming,
                httpx_client=gateway.http(by),
                supported_protocol_bindings=[binding],
            )
            return ClientFactory(config).create_from_url(gateway.url)

        return cls(await client(False), await client(True))

    async def send(self, *values, wait=True, **fields):
        asked = {"message": message(*values, **fields)}
        asked["configuration"] = {"returnImmediately": not wait}
        replies = self._plain.send_message(ParseDict(asked, a2a.SendMessageRequest()))
        [reply] = [each async for each in replies]
        return MessageToDict(reply.task)

    async def stream(self, *values, **fields):
        asked = ParseDict({"message": message(*values, **fields)}, a2a.SendMessageRequest())
        async for event in self._streaming.send_message(asked):
            yield MessageToDict(event)

    async def subscribe(self, id):
        async for event in self._streaming.subscribe(a2a.SubscribeToTaskRequest(id=id)):
            yield MessageToDict(event)

    async def get(self, id):
        return MessageToDict(await self._plain.get_task(a2a.GetTaskRequest(id=id)))

    async def cancel(self, id):
        return MessageToDict(await self._plain.cancel_task(a2a.CancelTaskRequest(id=id)))

    async def list(self, **filters):
        page = await self._plain.list_tasks(ParseDict(filters, a2a.ListTasksRequest()))
        return {"tasks": []} | MessageToDict(page)
