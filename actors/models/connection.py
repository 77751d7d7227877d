"""HTTP and server-sent events for every protocol. Importing the openai SDK takes about a second."""

import ssl
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import lru_cache
from http.cookiejar import CookieJar
from typing import cast
from urllib.parse import urlsplit

import aiohttp
import httpx2
import msgspec
import openai

from callboard.actors.models.adapter import Adapter
from callboard.actors.models.address import Address
from callboard.actors.models.failures import CallFailure, TransportFailure, read_error
from callboard.contracts.base import Json
from callboard.contracts.values import well_formed_json

_CONNECT_TIMEOUT_SECONDS = 15
# Common servers close an idle connection after 5 s, which could race with a new request.
_KEEP_ALIVE_SECONDS = 4
_LARGEST_EVENT_BYTES = 64 * 2**20
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_EVENT_STREAM = "text/event-stream"
_EXTENSIONS = {"timeout": httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS).as_dict()}
_HEADERS = {
    "Accept": "application/json",
    "Content-Type": "application/json",
    "User-Agent": "callboard",
}
_BEFORE_SENDING = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
    aiohttp.InvalidURL,
    httpx2.InvalidURL,
)


@dataclass(frozen=True)
class Received:
    body: Json
    streamed: bool = False


class _NoCookies(CookieJar):
    def extract_cookies(self, response: object, request: object) -> None:
        """Skip cookie parsing, which copies every response's headers into an email message."""


class Connection:
    """The openai SDK's connection pool, with no size limit: agents limit their own concurrency.

    Requests go straight to it: the SDK's layers above it cost CPU, and we use none of them.
    """

    def __init__(self, address: Address) -> None:
        url = urlsplit(address.base_url)
        is_local = url.hostname in _LOOPBACK
        # Loading the trusted certificates is slow, and a local server without TLS needs none.
        trusts_nobody = is_local and url.scheme == "http"
        self._pool = openai.DefaultAioHttpClient(
            limits=httpx2.Limits(max_connections=0, keepalive_expiry=_KEEP_ALIVE_SECONDS),
            headers=_HEADERS,
            cookies=_NoCookies(),
            follow_redirects=False,
            trust_env=not is_local,
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if trusts_nobody else True,
        )
        self._target = lru_cache(8)(self._parse_target)

    def _parse_target(
        self, url: str, *headers: tuple[str, str]
    ) -> tuple[httpx2.URL, httpx2.Headers]:
        merged = httpx2.Headers(self._pool.headers)
        merged.update(headers)
        return httpx2.URL(url), merged

    async def post(
        self, address: Address, body: bytes, stream: bool, on_text: Callable[[str], None]
    ) -> Received | CallFailure:
        """Send one request. Cancelling closes its connection."""
        try:
            url, headers = self._target(address.url, *address.headers.items())
            # Given `content`, it would work out Host and Content-Length, which aiohttp does too.
            request = httpx2.Request(
                "POST", url, headers=headers, stream=httpx2.ByteStream(body), extensions=_EXTENSIONS
            )
            request.read()
            response = await self._pool.send(request, stream=True)
            try:
                if 200 <= response.status_code < 300:
                    return await _receive(address.adapter, response, stream, on_text)
                said = await response.aread()
                return read_error(response.status_code, said, response.headers, time.time())
            finally:
                if not response.is_closed:
                    await response.aclose()
        except (msgspec.DecodeError, RecursionError) as error:
            return TransportFailure("garbled", str(error))
        except (
            httpx2.HTTPError,
            httpx2.InvalidURL,
            aiohttp.ClientError,
            aiohttp.http.HttpProcessingError,
            OSError,
            ValueError,
        ) as error:
            return _transport_failure(error)

    async def close(self) -> None:
        await self._pool.aclose()


async def _receive(
    adapter: Adapter, response: httpx2.Response, stream: bool, on_text: Callable[[str], None]
) -> Received | CallFailure:
    media_type = response.headers.get("content-type", "")
    if _EVENT_STREAM in media_type or (
        stream and not ("json" in media_type or "html" in media_type)
    ):
        return await _receive_stream(adapter, response, on_text)
    text = (await response.aread()).decode("utf-8-sig", "replace")
    if text.lstrip().startswith("<"):
        return TransportFailure("not_an_api", "a web page")
    body = msgspec.json.decode(well_formed_json(text.encode()))
    if error := adapter.error_in(body):
        return read_error(200, error, response.headers, time.time())
    return Received(body)


async def _receive_stream(
    adapter: Adapter, response: httpx2.Response, on_text: Callable[[str], None]
) -> Received | CallFailure:
    response.headers["content-type"] = _EVENT_STREAM  # EventSource needs it; some servers omit it.
    source = aiter(httpx2.EventSource(response, _LARGEST_EVENT_BYTES))
    assembler, saw_end_marker = adapter.new_stream(), False
    has_begun = False
    try:
        async with aclosing(cast(AsyncGenerator[httpx2.ServerSentEvent, None], source)) as events:
            async for event in events:
                if saw_end_marker := event.data.strip() == adapter.stream_end_marker:
                    break
                if event.event == "ping" or not event.data.strip():
                    continue
                data = well_formed_json(event.data.encode())
                chunk = None if event.event == "error" else msgspec.json.decode(data)
                if error := data if event.event == "error" else adapter.error_in(chunk):
                    failure = read_error(200, error, {}, time.time())
                    was_turned_away = not has_begun and failure.status in (429, 503, 529)
                    return replace(failure, maybe_billed=not was_turned_away)
                has_begun = True
                if text := assembler.add(chunk):
                    on_text(text)
    except httpx2.TransportError:
        # A finished reply lacks only its usage, which is not worth paying for a second call.
        if not assembler.is_finished(saw_end_marker):
            raise
    if not assembler.is_finished(saw_end_marker):
        return TransportFailure("broken", "the stream ended without a finish reason")
    return Received(assembler.whole(), streamed=True)


def _transport_failure(error: BaseException) -> TransportFailure:
    """Classify by aiohttp's error, since httpx reports a drop as a failure to connect."""
    causes = list(_causes(error))
    unsent = any(isinstance(cause, _BEFORE_SENDING) for cause in causes)
    root = causes[-1]
    if isinstance(root, ConnectionRefusedError):
        detail = "connection refused"
    else:
        detail = next((str(cause) for cause in reversed(causes) if str(cause)), repr(root))
    return TransportFailure("unreachable" if unsent else "broken", detail)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
