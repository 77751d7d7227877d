"""A chat front end that speaks AG-UI to a `Gateway`, and a team for it to talk to.

    chat = Chat(gateway, "alice")
    events = await chat.say("hi")
    chat.messages, chat.interrupts, await chat.resume({"approved": True})

It keeps the thread's messages as a client does, and checks that what is opened is closed.
"""

import asyncio
import json
import uuid
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

from support.gateway import Gateway, read_events
from support.model_server import calls

TOOLS = """
import time
from pathlib import Path

from callboard import Context, ToolError


def look_up(order: int, context: Context) -> dict:
    context.progress("Looking it up")
    while order == 0 and not Path(__file__).with_name("seen").exists():
        time.sleep(0.01)
    if order < 0:
        raise ToolError("No such order.")
    return {"order": order, "total": 30}


def refund(order: int) -> str:
    with Path(__file__).with_name("paid").open("a") as paid:
        print(order, file=paid)
    return f"refunded {order}"


def mask(value):
    if "forbidden" in str(value):
        raise ToolError("Not here.")
    return value.replace("4111", "****") if isinstance(value, str) else value


def is_polite(text) -> bool:
    return text != "rude"


def no_promises(answer: str) -> str:
    return answer.replace("guarantee", "hope")
"""
TEAM = {
    "model": {"stream": True},
    "tools": {
        "look_up": {"python": "tools.py:look_up", "effect": "read"},
        "refund": {"python": "tools.py:refund", "approval": "human"},
    },
    "agents": {
        "clerk": {
            "instructions": "Clerk",
            "history": 5,
            "tools": ["look_up", "refund"],
            "handoffs": ["expert"],
        },
        "expert": {"instructions": "Expert", "description": "Knows more."},
        "careful": {"instructions": "Careful", "guard": {"output": "tools.py:no_promises"}},
    },
    "flows": {
        "main": ["clerk"],
        "guarded": ["careful"],
        "gated": ["expert", {"gate": "blocking"}],
        "fan": [{"map": "[1, 2, 3]", "do": "expert"}],
    },
}


def obey(request):
    """`refund 1 2` calls that tool for each order, and the answer repeats the results."""
    messages = request["messages"]
    said = max(at for at, each in enumerate(messages) if each["role"] == "user")
    if results := [each["content"] for each in messages[said:] if each["role"] == "tool"]:
        return "Done: " + "; ".join(results)
    word, *orders = str(messages[said]["content"]).split() or [""]
    if word in ("look_up", "refund"):
        return calls(*((word, {"order": int(order)}) for order in orders))
    if word == "transfer" and request.get("tools"):
        return calls(("transfer_to_expert", {}))
    return f"You said: {messages[said]['content']}"


@asynccontextmanager
async def drafting():
    """A model that speaks and calls `look_up`, breaks off in a draft, and then answers.

    Yields its settings, and a URL to post to on seeing text. Each reply waits for that.
    """
    seen, replies = asyncio.Queue(), iter(["One moment.", "It is 99", "It is 30"])
    call = {"index": 0, "id": "c", "function": {"name": "look_up", "arguments": '{"order":0}'}}

    def chunk(delta, finish=None):
        data = json.dumps({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})
        return f"data: {data}\n\n".encode() + b"data: [DONE]\n\n" * bool(finish)

    async def model(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(chunk({"content": (text := next(replies))}))
        await seen.get()
        if text == "One moment.":
            await response.write(chunk({"tool_calls": [call]}, "tool_calls"))
        elif text == "It is 30":
            await response.write(chunk({"content": "."}, "stop"))
        return response

    async def note(_):
        seen.put_nowait(True)
        return web.Response()

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", model), web.post("/seen", note)])
    async with TestServer(app) as site:
        yield {"stream": True, "base_url": str(site.make_url("/v1"))}, str(site.make_url("/seen"))


def shop(folder, script=obey, bus=None, origins=(), **team):
    (folder / "tools.py").write_text(TOOLS)
    return Gateway(folder, TEAM | team, script, bus=bus, origins=origins)


def paid(folder):
    return sorted((folder / "paid").read_text().split()) if (folder / "paid").exists() else []


def named(events, name):
    return [each["value"] for each in events if each.get("name") == f"callboard.{name}"]


def kinds(events):
    return [each["type"] for each in events]


class Chat:
    def __init__(self, gateway, by="operator", flow="main", thread="thread"):
        self.gateway, self.by, self.flow, self.thread = gateway, by, flow, thread
        self.messages, self.interrupts = [], []

    @property
    def answers(self):
        spoken = [each for each in self.messages if each["role"] == "assistant"]
        return [each["content"] for each in spoken if each.get("content")]

    def add(self, content, role="user"):
        self.messages.append({"id": uuid.uuid4().hex, "role": role, "content": content})

    async def say(self, content, **fields):
        self.add(content)
        return await self.run(**fields)

    async def resume(self, *payloads, **fields):
        """Gives a payload for each interrupt. None cancels it."""
        entries = [
            {"interruptId": each["id"], "status": "cancelled"}
            | ({} if payload is None else {"status": "resolved", "payload": payload})
            for each, payload in zip(self.interrupts, payloads, strict=True)
        ]
        return await self.run(resume=entries, **fields)

    async def run(self, **fields):
        return [each async for each in self.stream(**fields)]

    async def post(self, **fields):
        return await self.gateway.http(self.by).post(**self._request(fields))

    async def stream(self, **fields):
        opened = set()
        async with self.gateway.http(self.by).stream("POST", **self._request(fields)) as reply:
            assert reply.status_code == 200, await reply.aread()
            async for frame in read_events(reply):
                if event := frame.get("data"):
                    _check(event, opened)
                    self._apply(event)
                    yield event

    def _request(self, fields):
        body = {"threadId": self.thread, "runId": uuid.uuid4().hex, "messages": self.messages}
        return {"url": f"/v1/ag-ui/{self.flow}", "content": json.dumps(body | fields)}

    def _message(self, id):
        if not any(each["id"] == id for each in self.messages):
            self.messages.append({"id": id, "role": "assistant", "content": ""})
        return next(each for each in self.messages if each["id"] == id)

    def _apply(self, event):
        match event["type"]:
            case "TEXT_MESSAGE_CONTENT":
                self._message(event["messageId"])["content"] += event["delta"]
            case "TOOL_CALL_START":
                function = {"name": event["toolCallName"], "arguments": ""}
                self._call = {"id": event["toolCallId"], "type": "function", "function": function}
                made = self._message(event["parentMessageId"]).setdefault("toolCalls", [])
                made.append(self._call)
            case "TOOL_CALL_ARGS":
                self._call["function"]["arguments"] += event["delta"]
            case "TOOL_CALL_RESULT":
                fields = {key: event[key] for key in ("role", "toolCallId", "content")}
                self.messages.append({"id": event["messageId"], **fields})
            case "MESSAGES_SNAPSHOT":
                self.messages = event["messages"]
            case "RUN_FINISHED":
                self.interrupts = event["outcome"].get("interrupts", [])


def _check(event, opened):
    kind, _, phase = event["type"].rpartition("_")
    key = kind, event.get("stepName") or event.get("messageId") or event.get("toolCallId")
    if phase in ("START", "STARTED"):
        assert key not in opened, event
        opened.add(key)
    elif phase in ("END", "FINISHED"):
        opened.remove(key)
        assert kind != "RUN" or not opened
    else:
        assert (key if phase in ("CONTENT", "ARGS") else ("RUN", None)) in opened, event
