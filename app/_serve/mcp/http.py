"""MCP over streamable HTTP. The SDK answers each request, but for what needs a session."""

from fastapi import Request, Response
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Message, Receive, Scope, Send

from callboard._serve.auth import Bearer
from callboard._serve.errors import RefusalError, refusal_of
from callboard._serve.exposed import exposed_flows
from callboard._serve.mcp.peer import Peer
from callboard._serve.mcp.results import EVENT_BYTES, MESSAGE_BYTES
from callboard._serve.mcp.server import server_for
from callboard._serve.mcp.sessions import Sessions, is_of_a_session
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.large import check_parsed_size


async def respond(request: Request, caller: Bearer) -> Response:
    state = request.app.state
    if not hasattr(state, "mcp_sessions"):
        state.mcp_flows, state.mcp_sessions = exposed_flows(caller.tasks.deployment), Sessions()
    check_parsed_size(body := await request.body(), "The body")
    has_session = is_of_a_session(request)
    # A call with nothing to send before its result gets plain JSON, which clients take more of.
    is_streamed = has_session or b"progressToken" in body
    peer = Peer(
        caller.tasks,
        state.mcp_flows,
        caller.submit,
        caller.unguessable,
        caller.confirm,
        _explain,
        state.closing,
        is_http=True,
        result_bytes=EVENT_BYTES if is_streamed else MESSAGE_BYTES,
        traceparent=request.headers.get("traceparent", ""),
    )
    if not has_session:
        return _BySdk(peer, body, is_streamed=is_streamed)
    sessions: Sessions = state.mcp_sessions
    return await sessions.respond(request, peer, body, _BySdk(peer, body, is_streamed=False))


def _explain(error: Exception) -> Failure | None:
    if not isinstance(error, CallboardError | RefusalError):
        return None
    refusal = refusal_of(error)
    return Failure(refusal.code, refusal.detail)


class _BySdk(Response):
    """The SDK's answer to a request whose body has been read, with any headers set here."""

    def __init__(self, peer: Peer, body: bytes, *, is_streamed: bool) -> None:
        super().__init__()
        self.raw_headers = []
        self._peer, self._body, self._is_streamed = peer, body, is_streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        unread: list[Message] = [{"type": "http.request", "body": self._body}]

        async def receiving() -> Message:
            return unread.pop() if unread else await receive()

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *self.raw_headers]
            await send(message)

        manager = StreamableHTTPSessionManager(
            server_for(self._peer),
            json_response=not self._is_streamed,
            json_cancel_on_disconnect=True,
            stateless=True,
            max_request_body_size=len(self._body) + 1,  # The team's limit has been applied.
        )
        async with manager.run():
            await manager.handle_request(scope, receiving, sending)
