"""The only module that touches the openai SDK. Importing it takes about a second."""

import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from http.cookiejar import CookieJar
from typing import cast
from urllib.parse import urlsplit

import aiohttp
import httpx2
import msgspec
import openai

from callboard.actors.models.address import Address
from callboard.actors.models.complaints import read_complaint
from callboard.actors.models.faults import Mishap, Trouble
from callboard.actors.models.replies import error_in
from callboard.actors.models.streams import StreamedCompletion
from callboard.contracts.base import Json

_CONNECT_TIMEOUT_SECONDS = 15
# Below the 5 s after which common servers close an idle connection, perhaps as we write to it.
_KEEP_ALIVE_SECONDS = 4
_LARGEST_EVENT_BYTES = 64 * 2**20
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_EVENT_STREAM = "text/event-stream"
# Spelt out, since the SDK would deep-copy a default for each one on every call.
_OPTIONS: openai.RequestOptions = {
    "max_retries": 0,
    "timeout": httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
    "params": {},
    "idempotency_key": "never sent",
    "security": {},
}
_UNUSED_STREAM = openai.AsyncStream[object]  # Only the signature of `post` needs it.
_BEFORE_SENDING = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
    httpx2.InvalidURL,
)


@dataclass(frozen=True)
class Received:
    completion: Json
    streamed: bool = False


class _Client(openai.AsyncOpenAI):
    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        """Without the SDK's telemetry, and without the headers that it takes from the process's
        environment, which are meant for OpenAI alone. Each header costs CPU on every call."""
        return {"Content-Type": "application/json", "User-Agent": self.user_agent}


class _NoCookies(CookieJar):
    def extract_cookies(self, response: object, request: object) -> None:
        """Looking for cookies would copy every reply's headers into an email message."""


class Connection:
    """One pool of connections, of any size: agents have concurrency limits of their own."""

    def __init__(self, address: Address) -> None:
        pool = openai.DefaultAioHttpClient(
            limits=httpx2.Limits(max_connections=0, keepalive_expiry=_KEEP_ALIVE_SECONDS),
            cookies=_NoCookies(),
            follow_redirects=False,
            trust_env=urlsplit(address.base_url).hostname not in _LOOPBACK,
        )
        self._client = _Client(
            base_url=address.shown,
            api_key="set for each call",
            http_client=pool,
        )

    async def post(
        self, address: Address, body: bytes, stream: bool, on_text: Callable[[str], None]
    ) -> Received | Trouble:
        """Sends one request. Cancelling closes its connection."""
        headers: dict[str, str | openai.Omit] = {
            **address.headers,
            "Authorization": address.authorization or openai.omit,
            "x-stainless-retry-count": openai.omit,
            "x-stainless-read-timeout": openai.omit,
        }
        try:
            # A whole URL, encoded content and a raw response each skip a stage of the SDK.
            response = await self._client.post(
                address.chat_url,
                cast_to=httpx2.Response,
                content=body,
                options={**_OPTIONS, "headers": headers},
                stream=stream,
                stream_cls=_UNUSED_STREAM,
            )
            assert isinstance(response, httpx2.Response)
            try:
                return await _receive(response, stream, on_text)
            finally:
                if not response.is_closed:
                    await response.aclose()
        except openai.APIStatusError as error:
            failed = error.response
            return read_complaint(failed.status_code, failed.content, failed.headers, time.time())
        except (msgspec.DecodeError, RecursionError) as error:
            return Mishap("garbled", str(error))
        except (
            openai.OpenAIError,
            httpx2.HTTPError,
            httpx2.InvalidURL,
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
            OSError,
            ValueError,
        ) as error:
            return _mishap(error)

    async def close(self) -> None:
        await self._client.close()


async def _receive(
    response: httpx2.Response, stream: bool, on_text: Callable[[str], None]
) -> Received | Trouble:
    media_type = response.headers.get("content-type", "")
    if _EVENT_STREAM in media_type or (
        stream and not ("json" in media_type or "html" in media_type)
    ):
        return await _receive_stream(response, on_text)
    text = (await response.aread()).decode("utf-8-sig", "replace")
    if text.lstrip().startswith("<"):
        return Mishap("not_an_api", "a web page")
    completion = msgspec.json.decode(text)
    if error := error_in(completion):
        return read_complaint(200, error, response.headers, time.time())
    return Received(completion)


async def _receive_stream(
    response: httpx2.Response, on_text: Callable[[str], None]
) -> Received | Trouble:
    response.headers["content-type"] = _EVENT_STREAM  # EventSource insists on it; servers do not.
    source = aiter(httpx2.EventSource(response, _LARGEST_EVENT_BYTES))
    completion, saw_done = StreamedCompletion(), False
    try:
        async with aclosing(cast(AsyncGenerator[httpx2.ServerSentEvent, None], source)) as events:
            async for event in events:
                if saw_done := event.data.strip() == "[DONE]":
                    break
                if event.event == "ping" or not event.data.strip():
                    continue
                data = event.data.encode()
                chunk = None if event.event == "error" else msgspec.json.decode(data)
                if error := data if event.event == "error" else error_in(chunk):
                    complaint = read_complaint(200, error, {}, time.time())
                    return replace(complaint, maybe_billed=True)
                if text := completion.add(chunk):
                    on_text(text)
    except httpx2.TransportError:
        # After the finish reason only the usage is lost, which is no reason to buy the reply again.
        if not completion.is_finished(saw_done):
            raise
    if not completion.is_finished(saw_done):
        return Mishap("broken", "the stream ended without a finish reason")
    return Received(completion.whole(), streamed=True)


def _mishap(error: BaseException) -> Mishap:
    """Goes by aiohttp's own error: the SDK reports a dropped connection as a failure to connect."""
    causes = list(_causes(error))
    unsent = any(isinstance(cause, _BEFORE_SENDING) for cause in causes)
    root = causes[-1]
    if isinstance(root, ConnectionRefusedError):
        detail = "connection refused"
    else:
        detail = next((str(cause) for cause in reversed(causes) if str(cause)), repr(root))
    return Mishap("unreachable" if unsent else "broken", detail)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
