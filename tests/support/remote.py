"""A remote agent that speaks A2A's JSON-RPC in memory, so that the real client runs in any time.

    remote = FakeRemote(monkeypatch)          # every agent with `a2a` now reaches it
    remote.work = coroutine function of (remote task), whose return value is the artifact's parts

Like many real servers, it starts a task for every message, even one that it has seen before.
"""

import asyncio
import contextvars
import json
from functools import partial

import httpx2

from callboard.actors.tools.a2a import http

URL = "http://legal.test"


async def shout(task):
    return [{"text": task.text.upper()}]


class RemoteTask:
    def __init__(self, id, message):
        self.id, self.message, self.text = id, message, message["parts"][0].get("text")
        self.status, self.artifacts, self.metadata = {"state": "TASK_STATE_WORKING"}, [], {}
        self.replies, self.asked, self.running = asyncio.Queue(), 0, None

    @property
    def state(self):
        return self.status["state"].removeprefix("TASK_STATE_")

    @property
    def is_open(self):
        return self.state in ("WORKING", "INPUT_REQUIRED")

    def set(self, state, *parts):
        self.asked += 1
        said = {"messageId": f"m{self.asked}", "role": "ROLE_AGENT", "parts": list(parts)}
        self.status = {"state": f"TASK_STATE_{state}"} | ({"message": said} if parts else {})

    async def ask(self, *parts):
        self.set("INPUT_REQUIRED", *parts)
        reply = await self.replies.get()
        self.set("WORKING")
        return reply

    async def do(self, work):
        if (parts := await work(self)) is not None:
            self.artifacts = [{"artifactId": "a", "parts": parts}]
            self.set("COMPLETED")

    def shown(self):
        fields = {"status": self.status, "artifacts": self.artifacts, "metadata": self.metadata}
        return {"id": self.id, "contextId": "c", **fields}


class FakeRemote:
    def __init__(self, monkeypatch=None, work=shout):
        self.work, self.tasks, self.requests = work, [], []
        self.is_down = False
        self.before, self.after = {}, {}
        """By method: a coroutine function of the request, which may raise or return a Response."""
        self.card = {
            "name": "legal",
            "supportedInterfaces": [
                {"url": f"{URL}/rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
            ],
            "defaultInputModes": ["text/plain", "application/json"],
            "skills": [{"id": "contracts"}],
        }
        if monkeypatch:
            monkeypatch.setattr(http, "new_client", self.http_client)

    @property
    def http_client(self):
        return partial(httpx2.AsyncClient, transport=httpx2.MockTransport(self._handle))

    def count(self, method):
        return sum(method == each for each, _ in self.requests)

    async def _handle(self, request):
        if self.is_down:
            raise httpx2.ConnectError("refused")
        call = json.loads(request.content) if request.method == "POST" else {"method": "card"}
        self.requests.append((method := call["method"], request))
        if method in self.before and (response := await self.before[method](request)):
            return response
        if method == "card":
            return httpx2.Response(200, json=self.card)
        body = getattr(self, method)(**call["params"])
        if method in self.after and (response := await self.after[method](request)):
            return response
        text = json.dumps({"jsonrpc": "2.0", "id": call["id"], **body})
        return httpx2.Response(200, stream=httpx2.ByteStream(text.encode()))

    def _task(self, id):
        return next((task for task in self.tasks if task.id == id), None)

    def SendMessage(self, message, **_):  # noqa: N802
        if task := self._task(message.get("taskId")):
            task.replies.put_nowait(message["parts"][0])
        else:
            self.tasks.append(task := RemoteTask(f"r{len(self.tasks)}", message))
            # It must outlive the process that called it.
            task.running = asyncio.create_task(task.do(self.work), context=contextvars.Context())
        return {"result": {"task": task.shown()}}

    def GetTask(self, id):  # noqa: N802
        task = self._task(id)
        return {"result": task.shown()} if task else error(-32001, "Task not found")

    def CancelTask(self, id):  # noqa: N802
        if (task := self._task(id)) and not task.is_open:
            return error(-32002, "Task cannot be canceled")
        if task:
            task.running.cancel()
            task.set("CANCELED")
        return self.GetTask(id)


def error(code, message):
    return {"error": {"code": code, "message": message}}


def answering(status=200, **body):
    async def respond(_):
        return httpx2.Response(status, json={"jsonrpc": "2.0", "id": "1", **body})

    return respond
