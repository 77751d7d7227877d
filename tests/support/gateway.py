"""The gateway on a real uvicorn on loopback, in the test's own event loop.

    async with Gateway(tmp_path, {"agents": {"a": {"instructions": "A"}}}) as gateway:
        reply = await gateway.http("alice").post("/v1/tasks", json={"input": "hi"})
        gateway.url, gateway.tokens["operator"], gateway.client, gateway.model.requests

A team is the team file as a dict; `team` and `models` are filled in, and `model` adds settings to
the default model, which is a ModelServer with this script. The identities are operator, alice and
bob (submit), boss (approve) and auditor (read). A second Gateway on the same folder, with no team,
is a replica. With `actors=False` it only connects.
"""

import json
import socket
import ssl
import uuid
from contextlib import AsyncExitStack, suppress

import httpx2

from callboard import Team
from callboard._identities import changes
from callboard._serve.app import create_app
from callboard._serve.server import listen, serving, url_of
from callboard.contracts.roster import CLIENT_ROLES
from support.model_server import ModelServer, echo

ROLES = {"alice": ["submit"], "bob": ["submit"], "boss": ["approve"], "auditor": ["read"]}
NO_ROOTS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
"""For a client of plain HTTP, which would otherwise spend 30 ms loading root certificates."""
STOPPED = set()
"""The URLs, each with a final slash, of the gateways that have begun to stop."""


class _LeftError(Exception):
    pass


def _leave_at_once(kind, *_):
    """After an exception, a team does not wait for its model calls."""
    if kind is None:
        raise _LeftError


class Gateway:
    def __init__(self, folder, team=None, script=echo, *, bus=None, actors=True, origins=()):
        self.folder, self.bus, self._origins = folder, bus, origins
        self._data, self._script, self._actors = team, script, actors
        self._stack, self._clients = AsyncExitStack(), {}

    async def __aenter__(self):
        async with AsyncExitStack() as stack:
            if self._data:
                self.model = stack.enter_context(ModelServer(self._script))
                write_team(self.folder, self._data, self.model.url)
            self.team = Team.load(self.folder / "team.yaml")
            self.keys = self.team._deployment.keys()
            self.tokens = issue_tokens(self.keys)
            opening = self.team.start if self._actors else self.team.connect
            stack.enter_context(suppress(_LeftError))
            self.client = await stack.enter_async_context(opening(self.bus))
            stack.push(_leave_at_once)
            self.app = create_app(self.client._service, self._origins)
            listener = stack.enter_context(listen("127.0.0.1", 0))
            # As uvloop does in the command. Without it, each reply waits 40 ms for a delayed ACK.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.url = url_of(listener)
            await stack.enter_async_context(serving(self.app, listener, grace_seconds=0))
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *error):
        STOPPED.add(f"{self.url}/")
        await self._stack.__aexit__(*error)

    async def submit(self, input="hi", *, by="operator", headers=None, **fields):
        return await self.http(by).post(
            "/v1/tasks", json={"input": input, **fields}, headers=headers
        )

    async def run(self, input="hi", **options):
        """Submits over HTTP, and gives the Result once the task ends or waits."""
        reply = await self.submit(input, **options)
        assert reply.status_code == 202, reply.text
        return await self.client.task(reply.json()["id"]).result()

    def bind(self, name, tenant, roles=CLIENT_ROLES):
        """Adds an identity that is bound to a tenant, with a token."""
        changes.add_client(self.keys, name, roles, tenant)
        self.tokens[name] = changes.issue_token(self.keys, name)

    def http(self, identity="operator"):
        """An async HTTP client with that identity's token, or with none for None."""
        if identity not in self._clients:
            headers = {"Authorization": f"Bearer {self.tokens[identity]}"} if identity else {}
            client = httpx2.AsyncClient(
                base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=NO_ROOTS
            )
            self._stack.push_async_callback(client.aclose)
            self._clients[identity] = client
        return self._clients[identity]


def write_team(folder, team, model_url):
    model = {"name": "scripted", "base_url": model_url, "price": {"input": 1, "output": 2}}
    data = {"team": f"t{uuid.uuid4().hex}", "models": {"default": model | team.get("model", {})}}
    data |= {key: value for key, value in team.items() if key != "model"}
    (folder / "team.yaml").write_text(json.dumps(data))


def issue_tokens(keys):
    for name in ROLES.keys() - keys.roster.identities.keys():
        changes.add_client(keys, name, ROLES[name])
    return {name: changes.issue_token(keys, name) for name in ["operator", *ROLES]}


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


async def read_events(reply):
    """The events of a streamed reply, as dicts of `id`, `event` and `data`; comments as `""`."""
    fields = {}
    async for line in reply.aiter_lines():
        if line:
            name, _, value = line.partition(":")
            fields[name] = json.loads(value) if name == "data" else value.strip()
        elif fields:
            yield fields
            fields = {}
