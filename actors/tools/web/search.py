"""The providers behind `web_search`: SearXNG and the Brave Search API."""

import asyncio
import html
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
import msgspec
from yarl import URL

from callboard.actors.tools.web.client import (
    cause_of,
    is_outage,
    new_session,
    read_body,
)
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.team import ToolSpec

BRAVE_URL = "https://api.search.brave.com/res/v1/web/search"
_MAX_ANSWER_BYTES = 4 * 2**20


class _Hit(msgspec.Struct):
    url: str | None = None
    title: str | None = None
    content: str | None = None
    description: str | None = None

    def as_result(self) -> dict[str, str]:
        return {
            "title": html.unescape(self.title or ""),
            "url": self.url or "",
            "snippet": html.unescape(self.content or self.description or ""),
        }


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
    advice = "Check its `url`, and that `search.formats` in its settings.yml includes json."

    def hits(self, body: bytes) -> list[_Hit]:
        answer = msgspec.json.decode(body, type=_SearxngAnswer)
        # SearXNG answers 200 even when every engine behind it has failed.
        if answer.unresponsive_engines and not answer.results:
            raise ConnectionError("SearXNG found nothing, and some of its engines did not answer.")
        return answer.results


@dataclass(frozen=True, repr=False)
class _Brave:
    url: URL
    headers: dict[str, str]
    name = "Brave Search"
    advice = "Check the key that `api_key_env` names, and its plan."

    def hits(self, body: bytes) -> list[_Hit]:
        web = msgspec.json.decode(body, type=_BraveAnswer).web
        return web.results if web else []


def provider_of(name: str, spec: ToolSpec, env: Mapping[str, str], count: int) -> _Searxng | _Brave:
    if spec.provider == "searxng":
        url = _endpoint(name, spec.url or "")
        path = url.path.rstrip("/").removesuffix("/search") + "/search"
        return _Searxng(url.with_path(path, keep_query=True).update_query(format="json"))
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
    # `api_key_env` may wrongly hold the key itself, which must not be shown.
    is_name = re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable)
    raise CallboardError(
        "missing_key",
        f"The tool '{name}' needs a Brave Search key, on one line, in "
        f"{variable if is_name else 'the variable that `api_key_env` names'}. "
        "Set it in the environment, or in a .env beside the team file.",
    )


async def search(provider: _Searxng | _Brave, query: str, seconds: float) -> list[_Hit]:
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
                raise ToolError(
                    f"{provider.name} answered HTTP {response.status}. {provider.advice}"
                )
            return provider.hits(await read_body(response, _MAX_ANSWER_BYTES))
    except TimeoutError:
        raise TimeoutError(f"{provider.name} took more than {seconds:g} s.") from None
    except aiohttp.ClientError as error:
        raise ConnectionError(f"{provider.name} failed: {cause_of(error)}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ConnectionError(f"{provider.name} sent no search results. Check `url`.") from None
