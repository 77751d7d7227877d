"""Fetches a page as text for `http_get`, checking every redirect and address."""

import asyncio
import re
import socket
from dataclasses import dataclass

import aiohttp

from callboard.actors.threads import in_thread
from callboard.actors.tools.web.client import (
    cause_of,
    is_outage,
    new_session,
    read_body,
)
from callboard.actors.tools.web.hosts import Hosts, Target, is_public
from callboard.contracts.errors import ToolError

MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HTML = ("text/html", "application/xhtml+xml")
_TEXT = re.compile(r"text/.+|application/(.+[+-])?(json|ndjson|xml|yaml|toml|javascript)")


@dataclass(frozen=True)
class _Page:
    url: str
    kind: str
    content_type: str | None
    """The whole header, which may name a charset."""
    body: bytes


class _CheckedSockets:
    """Makes one request's sockets, so that the address checked is the one connected to."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._allowed: list[bool] = []

    def __call__(self, info: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, address = info
        self._allowed.append(self._target.named or is_public(str(address[0])))
        if not self._allowed[-1]:
            raise PermissionError("not a public address")
        return socket.socket(family, kind, protocol)

    @property
    def refused_all(self) -> bool:
        return bool(self._allowed) and not any(self._allowed)


def _unreachable(target: Target, cause: str) -> Exception:
    """Only a host listed by name has outages. Otherwise any dead link could open the breaker."""
    fault = ConnectionError if target.named else ToolError
    return fault(f"{target.host} could not be read: {cause}.")


async def fetch_text(hosts: Hosts, url: str, max_bytes: int, seconds: float) -> str:
    target = hosts.admit(url)
    try:
        async with asyncio.timeout(seconds):
            for _ in range(MAX_REDIRECTS + 1):
                answer = await _request(target, max_bytes)
                if isinstance(answer, _Page):
                    break
                target = hosts.admit(answer, after=target.url)
            else:
                raise ToolError(f"The page redirects more than {MAX_REDIRECTS} times.")
            page = answer
            return await in_thread(lambda: _text_of(page))
    except TimeoutError:
        raise _unreachable(target, f"it took more than {seconds:g} s") from None


async def _request(target: Target, max_bytes: int) -> _Page | str:
    """The page, or where it redirects to. Each request has a connection of its own."""
    sockets = _CheckedSockets(target)
    try:
        async with (
            new_session(aiohttp.TCPConnector(socket_factory=sockets)) as session,
            session.get(target.url, allow_redirects=False) as response,
        ):
            if response.status in _REDIRECTS and "Location" in response.headers:
                return response.headers["Location"]
            if is_outage(response.status):
                raise _unreachable(target, f"it answered HTTP {response.status}")
            if response.status >= 300:
                raise ToolError(f"{target.host} answered HTTP {response.status} for that URL.")
            kind = response.content_type if "Content-Type" in response.headers else "text/plain"
            if not _TEXT.fullmatch(kind):
                raise ToolError(f"That URL holds {kind[:80]}, and this tool reads only text.")
            body = await read_body(response, max_bytes)
            return _Page(str(target.url), kind, response.headers.get("Content-Type"), body)
    except aiohttp.InvalidURL:
        raise ToolError("The URL has no valid host and port.") from None
    except aiohttp.ClientError as error:
        if sockets.refused_all:
            raise ToolError(
                f"{target.host} is at a private address. "
                "This tool may reach one only if `hosts` lists that host by name."
            ) from None
        raise _unreachable(target, cause_of(error)) from None


def _text_of(page: _Page) -> str:
    import trafilatura
    from w3lib.encoding import html_to_unicode

    # Decoded first, because trafilatura would decompress bytes past the size limit.
    _, text = html_to_unicode(page.content_type, page.body)
    if page.kind not in _HTML:
        return text
    main = trafilatura.extract(
        text, page.url, output_format="markdown", include_links=True, include_comments=False
    )
    if found := main or trafilatura.html2txt(text):
        return found
    raise ToolError("The page has no text. It may need JavaScript, which this tool does not run.")
