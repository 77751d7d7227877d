"""The built-in `web_search`, on SearXNG or the Brave Search API."""

import asyncio
import html
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field, replace

import aiohttp
import msgspec
from yarl import URL

from callboard.actors.definition import Definition
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.builtin import own_limit_seconds
from callboard.actors.tools.python import bind_function
from callboard.actors.tools.web.client import (
    DEFAULT_SECONDS,
    cause_of,
    is_outage,
    new_session,
    read_body,
)
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.team import ToolSpec

BRAVE_URL = "https://api.search.brave.com/res/v1/web/search"
DEFAULT_RESULTS = 5
MAX_QUERY_CHARACTERS = 400
MAX_QUERY_WORDS = 50
_BRAVE_MAX_RESULTS = 20
_MAX_ANSWER_BYTES = 4 * 2**20


class _Hit(msgspec.Struct):
    url: str | None = None
    title: str | None = None
    content: str | None = None
    description: str | None = None


class _SearxngAnswer(msgspec.Struct):
    results: list[_Hit]
    unresponsive_engines: list[object] = []


class _BraveResults(msgspec.Struct):
    results: list[_Hit] = []


class _BraveAnswer(msgspec.Struct):
    type: str
    web: _BraveResults | None = None


@dataclass(frozen=True, repr=False)
class _Searxng:
    url: URL
    headers: dict[str, str] = field(default_factory=dict)
    name = "SearXNG"
    cure = "Check its `url`, and that `search.formats` in its settings.yml includes json."

    def hits(self, body: bytes) -> list[_Hit]:
        answer = msgspec.json.decode(body, type=_SearxngAnswer)
        # It answers 200 even when every engine behind it has failed.
        if answer.unresponsive_engines and not answer.results:
            raise ConnectionError("SearXNG found nothing, and some of its engines did not answer.")
        return answer.results


@dataclass(frozen=True, repr=False)
class _Brave:
    url: URL
    headers: dict[str, str]
    name = "Brave Search"
    cure = "Check the key that `api_key_env` names, and its plan."

    def hits(self, body: bytes) -> list[_Hit]:
        web = msgspec.json.decode(body, type=_BraveAnswer).web
        return web.results if web else []


def _provider(name: str, spec: ToolSpec, env: Mapping[str, str]) -> _Searxng | _Brave:
    if spec.provider == "searxng":
        url = _endpoint(name, spec.url or "")
        path = url.path.rstrip("/").removesuffix("/search") + "/search"
        return _Searxng(url.with_path(path, keep_query=True).update_query(format="json"))
    count = min(spec.max_results or DEFAULT_RESULTS, _BRAVE_MAX_RESULTS)
    url = _endpoint(name, spec.url or BRAVE_URL).update_query(count=count, text_decorations="false")
    key = _key(name, spec.api_key_env or "BRAVE_API_KEY", env)
    return _Brave(url, {"X-Subscription-Token": key, "Accept": "application/json"})


def _endpoint(name: str, text: str) -> URL:
    with suppress(ValueError):
        if (url := URL(text)).scheme in ("http", "https") and url.host:
            return url
    raise CallboardError(
        "bad_team", f"The tool '{name}' needs its server's `url`, such as http://localhost:8888."
    )


def _key(name: str, variable: str, env: Mapping[str, str]) -> str:
    key = env.get(variable, "").strip()
    if re.fullmatch(r"[!-~]+", key):
        return key
    # People paste the key itself where its variable's name belongs.
    is_name = re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable)
    raise CallboardError(
        "missing_key",
        f"The tool '{name}' needs a Brave Search key, on one line, in "
        f"{variable if is_name else 'the variable that `api_key_env` names'}. "
        "Set it in the environment, or in a .env beside the team file.",
    )


async def _search(provider: _Searxng | _Brave, query: str, seconds: float) -> list[_Hit]:
    """Errors never quote the server, which may echo the key."""
    url = provider.url.update_query(q=query)
    try:
        async with (
            asyncio.timeout(seconds),
            new_session() as session,
            # A redirect would take the key to another server.
            session.get(url, headers=provider.headers, allow_redirects=False) as response,
        ):
            if is_outage(response.status):
                raise ConnectionError(f"{provider.name} answered HTTP {response.status}.")
            if response.status != 200:
                raise ToolError(f"{provider.name} answered HTTP {response.status}. {provider.cure}")
            return provider.hits(await read_body(response, _MAX_ANSWER_BYTES))
    except TimeoutError:
        raise TimeoutError(f"{provider.name} took more than {seconds:g} s.") from None
    except aiohttp.ClientError as error:
        raise ConnectionError(f"{provider.name} failed: {cause_of(error)}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ConnectionError(f"{provider.name} sent no search results. Check `url`.") from None


def _result(hit: _Hit) -> dict[str, str]:
    return {
        "title": html.unescape(hit.title or ""),
        "url": hit.url or "",
        "snippet": html.unescape(hit.content or hit.description or ""),
    }


async def open_web_search(name: str, definition: Definition, _: AsyncExitStack) -> list[BoundTool]:
    spec = definition.tool_spec(name)
    try:
        provider = _provider(name, spec, definition.env)
    except CallboardError as error:
        raise definition.blame(error, "tools", name) from None

    async def web_search(query: str) -> list[dict[str, str]]:
        if len(query) > MAX_QUERY_CHARACTERS or not 0 < len(query.split()) <= MAX_QUERY_WORDS:
            raise ToolError(
                f"Give a query of 1 to {MAX_QUERY_WORDS} words, "
                f"in at most {MAX_QUERY_CHARACTERS} characters."
            )
        hits = await _search(provider, query, own_limit_seconds(spec, DEFAULT_SECONDS))
        return [_result(hit) for hit in hits if hit.url][: spec.max_results or DEFAULT_RESULTS]

    about = spec.description or "Search the web. Gives each result's title, URL and snippet."
    return [replace(bind_function(name, web_search, about), untrusted=True)]
