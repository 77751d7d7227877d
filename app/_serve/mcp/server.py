"""The SDK's server for one caller. It keeps nothing, so over HTTP each request has its own."""

import re
from functools import cache
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

import mcp_types as types
from mcp.server import Server
from mcp.server.context import ServerRequestContext
from mcp.server.request_state import RequestStateBoundary, RequestStateSecurity
from mcp.shared.exceptions import MCPError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from callboard._serve.mcp.call import Call, Channel, Reply, run_for_sdk
from callboard._serve.mcp.peer import Answered, Peer
from callboard._serve.mcp.results import FILE_URI, TASK_URI, contents_of, facts_of
from callboard._serve.mcp.tools import KEY, tools_of
from callboard._tasks.handle import TaskHandle
from callboard._teamfile.exposure import GET_TASK
from callboard.contracts.status import Question
from callboard.contracts.values import as_text

STATE_SECONDS = 7 * 24 * 3600
"""A person may take long. State that is used twice does no harm: the first decision stands."""
_INSTRUCTIONS = (
    "These tools give tasks to a team of agents. A task that is `running` or `waiting` goes on by "
    f"itself: fetch it with {GET_TASK}, and do not ask for it again under another `{KEY}`. Only a "
    "person can answer its questions. Tell the user of anything in `degraded` or `actions`."
)
_RESOURCE = re.compile(TASK_URI.format(task="([^/]+)") + "(?:/files/([^/]+))?")
Context = ServerRequestContext[Any, Any]


def server_for(peer: Peer) -> Server[Any]:
    async def list_tools(_: Context, __: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools_of(peer.flows))

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> Reply:
        return await run_for_sdk(Call(peer, params, _channel(peer, context)), peer)

    async def read(_: Context, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
        return await _read(peer, params.uri)

    name = peer.tasks.deployment.name
    server: Server[Any] = Server(
        name,
        version=_version(),
        instructions=_INSTRUCTIONS,
        get_tool_input_schema={tool: each.input_schema for tool, each in peer.flows.items()}.get,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=_list_resources,
        on_list_resource_templates=_list_templates,
        on_read_resource=read,
    )
    security = RequestStateSecurity(codec=peer, ttl=STATE_SECONDS, bind_principal=None)
    server.middleware[:] = [RequestStateBoundary(security, default_audience=name)]
    return server


def shows_forms(capabilities: types.ClientCapabilities | None) -> bool:
    """A client that names no mode of elicitation has forms."""
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def _channel(peer: Peer, context: Context) -> Channel:
    session = context.session

    async def progress(number: float, line: str) -> None:
        await session.report_progress(number, None, line)

    async def ask(
        task: TaskHandle, question: Question, form: types.ElicitRequestFormParams
    ) -> Answered:
        try:
            reply = await session.elicit_form(
                form.message, form.requested_schema, context.request_id
            )
        except (MCPError, ValidationError):  # The client could not show it.
            return Answered()
        return await peer.answer(task, question.id, reply)

    return Channel(
        progress if "progress_token" in (context.meta or {}) else None,
        shows_forms(session.client_capabilities),
        None if context.protocol_version in MODERN_PROTOCOL_VERSIONS else ask,
    )


async def _list_resources(_: Context, __: object) -> types.ListResourcesResult:
    """The only resources are those to which results link."""
    return types.ListResourcesResult(resources=[])


async def _list_templates(_: Context, __: object) -> types.ListResourceTemplatesResult:
    task = types.ResourceTemplate(name="task", uri_template=TASK_URI, description="Its result.")
    file = types.ResourceTemplate(name="file", uri_template=FILE_URI, description="By its `ref`.")
    return types.ListResourceTemplatesResult(resource_templates=[task, file])


async def _read(peer: Peer, uri: str) -> types.ReadResourceResult:
    if not (match := _RESOURCE.fullmatch(uri)):
        message = f"A resource's URI is {TASK_URI} or {FILE_URI}."
        raise MCPError(types.INVALID_PARAMS, message, {"uri": uri})
    try:
        task = await peer.task(unquote(match[1]))
        if match[2]:
            return types.ReadResourceResult(
                contents=[contents_of(await task.file(unquote(match[2])), uri)]
            )
        text = as_text(facts_of(await task.status()))
    except Exception as error:
        if (failure := peer.explain(error)) is None:
            raise
        raise MCPError(types.INVALID_PARAMS, failure.message, {"uri": uri}) from None
    whole = types.TextResourceContents(uri=uri, mime_type="application/json", text=text)
    return types.ReadResourceResult(contents=[whole])


@cache
def _version() -> str:
    return version("callboard")
