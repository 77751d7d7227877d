"""A whole team in the test's own process, on any bus, with a scripted model and no HTTP.

    @virtual                                  # the simulated bus, where a year passes at once
    async def test_something():
        async with World({"agents": {"a": {"instructions": "A"}}}) as world:
            assert (await world.run("hi")).output == "A(hi)"

A team is the team file as a dict; `team` and `models` are filled in. Pass `bus=` a path or a NATS
URL for a real bus, without `@virtual`; the `bus` fixture gives each. A script is as for
ModelServer, and may also return a ModelReply or ModelFault. On leaving, every task that was
submitted through the world must verify, and have a timeline.
"""

import asyncio
import contextvars
import functools
import inspect
import json
import uuid
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import msgspec

from callboard._api.client import Client, Task
from callboard._hosting.connection import Connection
from callboard._hosting.deployment import Deployment
from callboard._tasks.service import TaskService
from callboard._teamfile import compile_plans, define
from callboard.actors.host import Host
from callboard.actors.runtime.keys import Keyring, founding_roles
from callboard.actors.runtime.records import read_record
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.address import open_bus
from callboard.bus.simulated import Broker, SimulatedBus
from callboard.bus.virtual_time import VirtualLoop, run_in_virtual_time, within_limit
from callboard.contracts.messages import SYSTEM_ACTORS
from callboard.contracts.models import ModelFault, ModelReply, ToolCall
from callboard.contracts.roster import CLIENT_ROLES
from callboard.observability.record import open_record
from callboard.observability.timeline import timeline
from callboard.observability.verify import verify
from support.model_server import HANG, Calls, echo

MODEL = {"name": "scripted", "base_url": "http://127.0.0.1:1/v1", "max_output_tokens": 100}
PRICE = {"input": 1, "output": 2}
TENANTS = ("acme", "globex")
"""Each has an identity of the same name, bound to it, with every role."""
VIRTUAL_LIMIT_SECONDS = 3 * 3600
"""Of time that is not skipped. A test may also sleep for years."""
SHORTEST_SKIP_SECONDS = 1800
"""Through a shorter wait, heartbeats and other chores go on as they really do."""
this_process = contextvars.ContextVar("this_process")
"""In a script or a tool: the Process that is calling it."""


def virtual(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        return run_in_virtual_time(within_limit(test(*args, **kwargs), VIRTUAL_LIMIT_SECONDS))

    return run


def system(request):
    return next((m["content"] for m in request["messages"] if m["role"] == "system"), "")


def user(request):
    return next(m["content"] for m in request["messages"] if m["role"] == "user")


def tool_results(request):
    return [m["content"] for m in request["messages"] if m["role"] == "tool"]


def in_turn(*replies):
    """A script that gives these replies to one conversation, by how far it has got."""

    def script(request):
        said = sum(message["role"] == "assistant" for message in request["messages"])
        reply = replies[min(said, len(replies) - 1)]
        return reply(request) if callable(reply) else reply

    return script


def by_agent(**scripts):
    """Chooses a script, or a fixed reply, by the system message. Others echo."""

    def script(request):
        chosen = scripts.get(system(request), echo)
        return chosen(request) if callable(chosen) else chosen

    return script


async def until(condition):
    while not (await met if inspect.isawaitable(met := condition()) else met):
        await asyncio.sleep(0.01)


class ScriptedModel:
    def __init__(self, script):
        self.script = script
        self.requests = []
        self.aborted = []

    async def complete(self, request, on_text):
        body = msgspec.to_builtins(request)
        self.requests.append(body)
        try:
            reply = self.script(body)
            reply = await reply if inspect.isawaitable(reply) else reply
            if reply is HANG:
                await asyncio.Event().wait()
        except asyncio.CancelledError:
            self.aborted.append(body)
            raise
        if isinstance(reply, ModelReply | ModelFault):
            return reply
        tokens = {"input_tokens": len(json.dumps(body["messages"])) // 4, "output_tokens": 10}
        if isinstance(reply, Calls):
            return ModelReply(calls=tuple(ToolCall(*call) for call in reply.calls), **tokens)
        return ModelReply(reply if isinstance(reply, str) else json.dumps(reply), **tokens)

    async def close(self):
        pass


class Process:
    """Some actors, with a connection of their own."""

    def __init__(self, world, actors, definition=None):
        self.world, self.actors, self.definition = world, actors, definition
        self.host = self.bus = None
        self.started = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._live())

    async def _live(self):
        world = self.world
        this_process.set(self)
        self.bus = await world.open_bus(on_crash=self._die)
        definition = self.definition or world.definition
        plans = compile_plans(definition) if self.definition else world.plans
        models = dict.fromkeys(definition.spec.models, world.model)
        signed = SignedBus(self.bus, world.keys)
        replica = f"r{world.processes.index(self)}"
        self.host = Host(
            definition,
            plans,
            signed,
            self.actors,
            world.deps,
            models,
            replica=replica,
            keeps_schedules=True,
        )
        if not world.address and world.slow_heartbeats:
            # Signing heartbeats is most of what a long wait in virtual time costs.
            self.host.presence.beat_seconds = definition.spec.silence / 4
        try:
            async with self.host.running():
                self.started.set_result(None)
                raise await asyncio.shield(self.host.failure)
        finally:
            await self.bus.close()

    def _die(self):
        self.task.cancel()

    async def stop(self):
        """On the simulated bus this is a kill: nothing is handed back or said."""
        if isinstance(self.bus, SimulatedBus):
            self.bus.kill()
        else:
            self.task.cancel()
        await asyncio.wait([self.task])
        if not self.task.cancelled():
            self.task.result()


class World:
    slow_heartbeats = True

    def __init__(
        self, team, script=echo, *, bus=None, start=True, deps=None, broker=None, base=None
    ):
        self.address, self.deps = bus, deps
        self.name = f"t{uuid.uuid4().hex}" if bus else "test"
        self.base = base or Path.cwd()
        self.edit(team)
        self.model = ScriptedModel(script)
        self.broker = broker or Broker()
        roles = founding_roles(self.definition.spec.agents)
        roles |= {"alice": ("submit",), "bob": ("submit",), "reviewer_one": ("approve", "read")}
        roles |= {name: tuple(f"{role}@{name}" for role in CLIENT_ROLES) for name in TENANTS}
        self.keys = Keyring.for_tests(self.name, roles)
        self.actors = [*SYSTEM_ACTORS, *self.definition.spec.agents]
        self.processes, self.tasks = [], []
        self._start, self._stack = start, AsyncExitStack()

    def edit(self, team):
        """Processes started from now on have this team."""
        self.definition = self.define(team)
        self.plans = compile_plans(self.definition)

    def define(self, team):
        models = {"default": MODEL | {"price": PRICE} | team.get("model", {})}
        data = {"team": self.name, "models": models} | {
            k: v for k, v in team.items() if k != "model"
        }
        return define(data, self.base)

    async def open_bus(self, on_crash=None):
        if self.address:
            return await open_bus(str(self.address), self.name, "test", patient=True)
        return SimulatedBus(self.broker, on_crash)

    async def __aenter__(self):
        if isinstance(loop := asyncio.get_running_loop(), VirtualLoop):
            loop.skip_idle_time(2 * self.definition.spec.silence, SHORTEST_SKIP_SECONDS)
        self.bus = await self.open_bus()
        self._stack.push_async_callback(self.bus.close)
        self._stack.push_async_callback(self.stop)
        self.signed = SignedBus(self.bus, self.keys)
        self.client = self.client_of("operator")
        if self._start:
            await self.start()
        return self

    async def __aexit__(self, kind, *_):
        async with self._stack:
            await self.stop()
            for id in self.tasks if kind is None else ():
                record = await read_record(self.signed, id)
                if record.status and not record.status.endswith(b'"purged":true}}'):
                    assert verify(record, self.keys.roster) == []
                    assert timeline(open_record(record)).kind == "task"

    def client_of(self, identity):
        return Client(self.service_of(identity))

    def service_of(self, identity):
        deployment = Deployment(self.definition, self.plans)
        return TaskService(deployment, Connection(self.signed, identity))

    @property
    def service(self):
        return self.service_of("operator")

    async def fork(self, of, id, step=None):
        return Task(await self.service.fork(of, id, step))

    def spawn(self, *actors, definition=None):
        """With a `definition`, from `define`, this process alone has another team file."""
        self.processes.append(process := Process(self, list(actors or self.actors), definition))
        return process

    async def start(self, *actors):
        process = self.spawn(*actors)
        await asyncio.wait([process.started, process.task], return_when=asyncio.FIRST_COMPLETED)
        if process.task.done():
            process.task.result()
        return process

    async def stop(self):
        for process in self.processes:
            await process.stop()

    async def submit(self, input="go", *, by="operator", **options):
        options.setdefault("id", f"task{len(self.tasks)}")
        task = await self.client_of(by).submit(input, **options)
        self.tasks.append(task._handle.full_id)
        return task

    async def run(self, input="go", **options):
        return await self.result(await self.submit(input, **options))

    async def result(self, task):
        """The task's result, or the error that has stopped a process."""
        waiting = asyncio.ensure_future(task.result())
        try:
            while not waiting.done():
                living = [p.task for p in self.processes if not p.task.cancelled()]
                await asyncio.wait([waiting, *living], return_when=asyncio.FIRST_COMPLETED)
                for ended in filter(asyncio.Task.done, living):
                    with suppress(asyncio.CancelledError):
                        ended.result()
            return waiting.result()
        finally:
            waiting.cancel()

    async def approve(self, result, *value, **options):
        return await self.result(
            await self.client.approve(result.waiting_for[0].id, *value, **options)
        )

    async def reject(self, result, reason=""):
        return await self.result(await self.client.reject(result.waiting_for[0].id, reason))

    async def record(self, id):
        return open_record(await read_record(self.signed, id))

    async def events(self, id, kind):
        """Every stored event of this type, from all the task's journals."""
        journals = (await self.record(id)).journals.values()
        return [
            e for entries in journals for entry in entries for e in entry.events if type(e) is kind
        ]
