"""Makes an agent's requests of a remote one, and says of each failure what it proves."""

import asyncio
import logging
from base64 import b64encode
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import NamedTuple

import httpx2
from a2a import types as a2a
from a2a.client import A2ACardResolver, A2AClientError, Client, ClientConfig, ClientFactory
from a2a.client.errors import AgentCardResolutionError
from a2a.utils import errors
from msgspec.structs import replace
from opentelemetry import trace

from callboard.actors.context import Context
from callboard.actors.secrets import Secrets, remote_credentials
from callboard.actors.tools.a2a.http import TooLargeError, http_client
from callboard.actors.tools.a2a.parts import JSON, actions_in, parts_of, report_of
from callboard.contracts.base import Json
from callboard.contracts.errors import ToolError, shortened
from callboard.contracts.remote import NOT_REACHED, RemoteReport, as_result
from callboard.contracts.team import AgentSpec
from callboard.contracts.values import digest, suggestion

CARD_PATH = "/.well-known/agent-card.json"
FIRST_LOOK_SECONDS = 0.05
REFUSED = "remote_refused"
_BINDINGS = ["JSONRPC", "HTTP+JSON"]
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_MAY_HAVE_ACTED = (303, 409, 499)
"""See Other follows a success, a conflict may be with this very message, and 499 is a timeout."""
_UNCLEAR = (A2AClientError, errors.InternalError, errors.InvalidAgentResponseError)

# With no handler, the SDK's warnings would go to stderr, and they quote what servers send.
logging.getLogger("a2a").addHandler(logging.NullHandler())


class _Link(NamedTuple):
    client: Client
    streaming_client: Client
    card: a2a.AgentCard


class RemoteAgent:
    """A ToolError proves that a request did nothing. After a ConnectionError, nobody knows."""

    def __init__(self, team: str, name: str, spec: AgentSpec) -> None:
        assert spec.a2a
        self._team, self._name, self._skill = team, name, spec.skill
        self._url = url = httpx2.URL(spec.a2a)
        # A name and password in the URL are sent in this form.
        basic = [b64encode(f"{url.username}:{url.password}".encode()).decode()] * bool(url.userinfo)
        self._secrets = Secrets([*remote_credentials(spec), *basic])
        self._http = http_client(spec.headers)
        self._link: _Link | None = None

    async def close(self) -> None:
        await self._http.aclose()

    async def card(self, *_: object) -> None:
        url = self._url
        path = url.path if url.path.endswith(".json") else url.path.rstrip("/") + CARD_PATH
        resolver = A2ACardResolver(self._http, str(url.copy_with(raw_path=b"/")), path)
        with self._explained():
            card = await resolver.get_agent_card(http_kwargs={"params": url.params})
        skills = [skill.id for skill in card.skills]
        if self._skill and self._skill not in skills:
            hint = suggestion(self._skill, skills)
            raise ToolError(f"{self._name} has no skill {self._skill!r}. {hint}", code=REFUSED)
        try:
            card = _on_origin(card, url)
            self._link = _Link(self._client(card, False), self._client(card, True), card)
        except (ValueError, httpx2.InvalidURL):
            message = f"The card of {self._name} offers neither JSON-RPC nor REST at a valid URL."
            raise ToolError(message, code=REFUSED) from None

    async def send(self, arguments: dict[str, Json], context: Context) -> Json:
        message = a2a.Message(metadata={"skill": self._skill} if self._skill else None)
        return await self._send(message, arguments["input"], arguments.get("earlier", ""), context)

    async def reply(self, arguments: dict[str, Json], context: Context) -> Json:
        message = a2a.Message(task_id=arguments["task"], context_id=arguments["context"])
        return await self._send(message, arguments["answer"], "", context)

    async def check(self, arguments: dict[str, Json], _: Context) -> Json:
        """With `hold`, wait that long for the task to end or to ask something new."""
        client, streaming_client, card = await self._connected()
        request, pause = a2a.GetTaskRequest(id=arguments["task"]), FIRST_LOOK_SECONDS
        until = asyncio.get_running_loop().time() + arguments.get("hold", 0)
        if "hold" in arguments and card.capabilities.streaming:
            await _await_change(streaming_client, request.id, until, arguments["answered"])
        while True:
            with self._explained(is_following=True):
                report = report_of(_as_task(request.id, await client.get_task(request)))
            left = until - asyncio.get_running_loop().time()
            if left <= 0 or _has_news(report, arguments["answered"]):
                return self._stored(report)
            await asyncio.sleep(min(pause := pause * 2, left))

    async def cancel(self, arguments: dict[str, Json], _: Context) -> Json:
        client, id = (await self._connected()).client, arguments["task"]
        with self._explained():
            try:
                task = await client.cancel_task(a2a.CancelTaskRequest(id=id))
            except errors.TaskNotFoundError:
                task = a2a.Task(id=id, status={"state": a2a.TaskState.TASK_STATE_CANCELED})
            except errors.TaskNotCancelableError:
                if report_of(task := await client.get_task(a2a.GetTaskRequest(id=id))).is_open:
                    raise
        return self._stored(RemoteReport(report_of(task).status, id, actions=actions_in(task)))

    async def _send(
        self, message: a2a.Message, value: Json, earlier: str, context: Context
    ) -> Json:
        try:
            client, _, card = await self._connected()
        except ConnectionError as error:
            raise ToolError(str(error), code=NOT_REACHED) from None
        value = context._refs.with_files(value) if context._refs else value  # noqa: SLF001
        takes_data = bool(message.task_id) or _takes_data(card, self._skill)
        message.parts.extend(parts_of(value, takes_data=takes_data, earlier=earlier))
        # The same for a retry that a person allows, which some servers will then drop.
        run = trace.get_current_span().get_span_context().trace_id
        message.message_id = digest(self._team, context.task_id, str(run), context.idempotency_key)
        message.role = a2a.Role.ROLE_USER
        request = a2a.SendMessageRequest(
            message=message, configuration={"return_immediately": True}
        )
        with self._explained(acts=True):
            [response] = [each async for each in client.send_message(request)]
            if message.task_id and not response.HasField("task"):
                # Words in return for an answer do not end the task, so a check must tell.
                return self._stored(RemoteReport("working", message.task_id, message.context_id))
            answer = response.task if response.HasField("task") else response.message
            report = report_of(answer)
            report = replace(report, task=message.task_id or report.task)
            if report.is_open and not report.task:
                raise errors.InvalidAgentResponseError("a task with no id")
            if not (response.HasField("task") or response.message.parts):
                raise errors.InvalidAgentResponseError("a message with no parts")
            return self._stored(report)

    def _client(self, card: a2a.AgentCard, streaming: bool) -> Client:
        config = ClientConfig(
            streaming, httpx_client=self._http, supported_protocol_bindings=_BINDINGS
        )
        return ClientFactory(config).create(card)

    async def _connected(self) -> _Link:
        """Another replica may have read the card."""
        if self._link is None:
            try:
                await self.card()
            except ToolError as error:
                raise ConnectionError(error.message) from None
        assert self._link
        return self._link

    def _stored(self, report: RemoteReport) -> Json:
        return self._secrets.hide(as_result(report))

    @contextmanager
    def _explained(self, *, acts: bool = False, is_following: bool = False) -> Iterator[None]:
        """While a task is followed, a refusal is an outage: a token may be about to be renewed."""
        try:
            yield
        except Exception as error:
            cause, name = error.__cause__, self._name
            status = cause.response.status_code if isinstance(cause, httpx2.HTTPStatusError) else 0
            said = shortened(self._secrets.hide_in_error(_said(error, status)), 1000)
            if isinstance(error, errors.TaskNotFoundError):
                raise ToolError(f"{name} does not know the task.", code="remote_failed") from None
            if isinstance(error, TooLargeError) and not acts:
                raise ToolError(
                    f"{name}'s answer is unusable: {said}.", code="remote_failed"
                ) from None
            if isinstance(cause, _NEVER_SENT) or status in (408, 429):
                message = f"{name} cannot be reached ({said})."
                raise (
                    ToolError(message, code=NOT_REACHED) if acts else ConnectionError(message)
                ) from None
            is_named = isinstance(error, errors.A2AError) and not isinstance(error, _UNCLEAR)
            is_turned_away = 0 < status < 500 and not (acts and status in _MAY_HAVE_ACTED)
            if (is_turned_away or is_named) and not is_following:
                cure = " Check its `a2a` and `headers`." * (0 < status < 405 and status != 400)
                raise ToolError(f"{name} refused ({said}).{cure}", code=REFUSED) from None
            raise ConnectionError(f"{name} gave no usable answer ({said}).") from None


def _said(error: Exception, status: int) -> str:
    """The SDK's own messages quote the URL. A card's errors are left out, being outside text."""
    if isinstance(error, errors.A2AError) and not isinstance(error, A2AClientError):
        return f"HTTP {status}" if status == 404 else error.message.rstrip(".")
    if isinstance(cause := error.__cause__, httpx2.HTTPStatusError):
        with suppress(ValueError, LookupError, TypeError):
            if not isinstance(error, AgentCardResolutionError):
                return f"HTTP {status}: {cause.response.json()['error']['message']}".rstrip(".")
        return f"HTTP {status}"
    if isinstance(error, TooLargeError) or str(error).startswith("JSON-RPC Error"):
        return str(error)
    return type(error.__cause__ or error).__name__


def _on_origin(card: a2a.AgentCard, url: httpx2.URL) -> a2a.AgentCard:
    """A card says which path to call, but cannot send `headers` and the task to another host."""
    for interface in card.supported_interfaces:
        if interface.protocol_binding in _BINDINGS:
            interface.url = str(url.copy_with(raw_path=httpx2.URL(interface.url).raw_path))
    return card


def _takes_data(card: a2a.AgentCard, skill: str | None) -> bool:
    own = next((each.input_modes for each in card.skills if each.id == skill), None)
    return not {JSON, "*/*"}.isdisjoint(own or card.default_input_modes)


def _as_task(id: str, task: a2a.Task) -> a2a.Task:
    """The SDK reads what it does not know as blank, and a cancel must still find the task."""
    if task.id not in ("", id):
        raise errors.InvalidAgentResponseError("another task than was asked for")
    if task.status.state not in a2a.TaskState.values() or not task.status.state:
        raise errors.InvalidAgentResponseError("a task in no state that A2A 1.0 has")
    task.id = id
    return task


def _has_news(report: RemoteReport, answered: str) -> bool:
    return not report.is_open or bool(report.question and report.question.key != answered)


async def _await_change(client: Client, id: str, until: float, answered: str) -> None:
    """This only saves polling, so whatever goes wrong is left for the next request to find."""
    with suppress(Exception):
        stream = client.subscribe(a2a.SubscribeToTaskRequest(id=id))
        async with asyncio.timeout_at(until), aclosing(stream) as events:  # type: ignore[type-var]
            async for event in events:
                if event.HasField("task") or event.HasField("status_update"):
                    status = (event.task if event.HasField("task") else event.status_update).status
                    if _has_news(report_of(a2a.Task(status=status)), answered):
                        return
