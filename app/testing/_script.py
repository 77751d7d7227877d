"""The parts of a test's script: model replies, people's decisions and MCP servers."""

import asyncio
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from msgspec import UNSET, structs

from callboard._api.declare import Agent
from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.shapes import JsonShape
from callboard.contracts.base import Json
from callboard.contracts.conversation import transfer_tool
from callboard.contracts.errors import Failure
from callboard.contracts.files import Files
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest, ToolCall
from callboard.contracts.packing import encode
from callboard.contracts.values import as_text

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal
REAL_CALL_SECONDS = 60
MOST_FILE_TOKENS = 1000


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """Script a model reply that calls a tool or delegate. A list of these makes several calls."""
    return ToolCall(tool, Files().take_from(arguments, "The arguments"))


def handoff(to: Agent | str, note: str = "") -> ToolCall:
    """Script a model reply that hands the step to one of the agent's `handoffs`."""
    tool = transfer_tool(to.name if isinstance(to, Agent) else to)
    return call(tool, note=note) if note else call(tool)


def outage(retry_after: float | None = None) -> ModelFault:
    """Script a model call that fails and is retried, as after an HTTP 503."""
    return ModelFault("transient", "The scripted model is down.", retry_after, cause="down")


def reply_from(reply: object, request: ModelRequest) -> ModelReply | ModelFault:
    """Build a model's reply. Usage is one token for every four bytes, so that budgets apply."""
    if isinstance(reply, ModelFault):
        return reply
    items = reply if isinstance(reply, list) else [reply]
    calls = tuple(item for item in items if isinstance(item, ToolCall))
    text = "" if calls else as_text(Files().take_from(reply, "A scripted reply"))
    written = min(len(encode(calls or text)) // 4, request.max_output_tokens)
    return ModelReply(text, calls, input_tokens=_tokens_in(request), output_tokens=written)


def _tokens_in(request: ModelRequest) -> int:
    files = [file for message in request.messages for file in message.get("files", ())]
    texts = [{k: v for k, v in message.items() if k != "files"} for message in request.messages]
    for_files = sum(min(file["size"] // 4, MOST_FILE_TOKENS) for file in files)
    return len(encode(structs.replace(request, messages=texts))) // 4 + int(for_files)


@dataclass(frozen=True)
class Decision:
    verdict: Literal["approve", "reject", "retry"]
    value: Any = UNSET
    reason: str = ""


def approve(value: Any = UNSET) -> Decision:
    """Script an approval, optionally with an edit, an answer or an uncertain call's result."""
    return Decision("approve", value)


def reject(reason: str = "") -> Decision:
    return Decision("reject", reason=reason)


def retry() -> Decision:
    """Script a decision to run a call again when its outcome is unknown."""
    return Decision("retry")


class Responses:
    """Scripted responses, used in order. A function among them answers every later call."""

    def __init__(self, responses: tuple[object, ...] = (), seconds: float = 0) -> None:
        self.left, self.seconds = list(responses), seconds

    async def next(self, *arguments: Any, **named: Any) -> object:
        if not callable(self.left[0]):
            return self.left.pop(0)
        response = self.left[0](*arguments, **named)
        return await response if inspect.isawaitable(response) else response


class Servers:
    """A team's MCP servers, each scripted or really started.

    A real server runs on its own event loop in real time, while virtual time stands still.
    """

    def __init__(self, definition: Definition) -> None:
        self._definition = definition
        used = {tool for agent in definition.spec.agents.values() for tool in agent.tools}
        self.names = {name for name in used if definition.tool_spec(name).mcp is not None}
        self.scripted: dict[str, set[str]] = defaultdict(set)
        self._listed: dict[str, set[str]] = {}
        self.notes: dict[str, list[Failure]] = {}
        """What each server that was started lacked then."""
        self._started = ExitStack()
        self._real: tuple[BlockingPortal, Toolbox] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Stop, at the end of the block, any server that was started in it."""
        try:
            with self._started:
                yield
        finally:
            self._real = None

    def tool_names(self) -> set[str]:
        """Return every server's tool names, starting the unscripted servers to ask them."""
        with self.running():
            for name in self.names - self.scripted.keys() - self._listed.keys():
                self.tools_of(name)
        return set().union(*(self._listed | self.scripted).values())

    def tools_of(self, server: str) -> list[BoundTool]:
        if server in self.scripted:
            anything = JsonShape({"type": "object"})
            names = sorted(self.scripted[server])
            return [BoundTool(name, "", anything, _unscripted, untrusted=True) for name in names]
        portal, toolbox = self._real = self._real or self._start()
        tools = portal.call(toolbox.open, server)
        self.notes[server] = toolbox.notes(server)
        self._listed[server] = {tool.name for tool in tools}
        seconds = self._definition.tool_spec(server).timeout or REAL_CALL_SECONDS
        return [replace(tool, run=partial(_run, portal, tool, seconds)) for tool in tools]

    def _start(self) -> tuple["BlockingPortal", Toolbox]:
        from anyio.from_thread import start_blocking_portal

        portal = self._started.enter_context(start_blocking_portal())
        toolbox = Toolbox(self._definition)
        self._started.callback(portal.call, toolbox.close)
        return portal, toolbox


async def _run(
    portal: "BlockingPortal",
    tool: BoundTool,
    seconds: float,
    arguments: dict[str, Json],
    context: Context,
) -> object:
    return portal.call(lambda: asyncio.wait_for(tool.run(arguments, context), seconds))


async def _unscripted(arguments: dict[str, Json], context: Context) -> object:
    raise AssertionError("A scripted server offers only the tools that have a script.")
