"""Fetches a page as text, or an image or PDF as a File, for `http_get`.

Every redirect and address is checked.
"""

import asyncio
import re
import socket
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp

from callboard.actors.threads import in_thread
from callboard.actors.tools.media import FORMATS, media_type_of, storable
from callboard.actors.tools.web.client import (
    cause_of,
    is_outage,
    new_session,
    read_body,
)
from callboard.actors.tools.web.hosts import Hosts, Target, is_public
from callboard.contracts.errors import ToolError
from callboard.contracts.files import File

MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_HTML = ("text/html", "application/xhtml+xml")
_TEXT = re.compile(r"text/.+|application/(.+[+-])?(json|ndjson|xml|yaml|toml|javascript)")
_SVG = "image/svg+xml"
_MAYBE_FILE = re.compile(r"image/.+|application/(x-)?pdf|(application|binary)/octet-stream")


class Limits(NamedTuple):
    text_bytes: int
    file_bytes: int


@dataclass(frozen=True)
class _Page:
    url: str
    kind: str
    content_type: str | None
    """The whole header, which may name a charset."""
    body: bytes
    name: str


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


async def fetch(hosts: Hosts, url: str, limits: Limits, seconds: float) -> str | File:
    target = hosts.admit(url)
    try:
        async with asyncio.timeout(seconds):
            for _ in range(MAX_REDIRECTS + 1):
                answer = await _request(target, limits)
                if isinstance(answer, _Page):
                    break
                target = hosts.admit(answer, after=target.url)
            else:
                raise ToolError(f"The page redirects more than {MAX_REDIRECTS} times.")
            page = answer
            return await in_thread(lambda: _content_of(page))
    except TimeoutError:
        raise _unreachable(target, f"it took more than {seconds:g} s") from None


async def _request(target: Target, limits: Limits) -> _Page | str:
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
            if not (_is_text(kind) or _MAYBE_FILE.fullmatch(kind)):
                raise _unreadable(kind)
            most = limits.text_bytes if _is_text(kind) else limits.file_bytes
            body, header = await read_body(response, most), response.headers.get("Content-Type")
            return _Page(str(target.url), kind, header, body, response.url.name)
    except aiohttp.InvalidURL:
        raise ToolError("The URL has no valid host and port.") from None
    except aiohttp.ClientError as error:
        if sockets.refused_all:
            raise ToolError(
                f"{target.host} is at a private address. "
                "This tool may reach one only if `hosts` lists that host by name."
            ) from None
        raise _unreachable(target, cause_of(error)) from None


def _is_text(kind: str) -> bool:
    return kind == _SVG or bool(_TEXT.fullmatch(kind))


def _unreadable(kind: str) -> ToolError:
    return ToolError(f"That URL holds {kind[:80]} that is not text, {FORMATS}. Try another URL.")


def _content_of(page: _Page) -> str | File:
    if media_type := media_type_of(page.body):
        return File(page.body, media_type, storable(page.name))
    if not _is_text(page.kind):
        raise _unreadable(page.kind)
    return _text_of(page)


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
