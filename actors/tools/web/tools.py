"""The built-ins `http_get` and `web_search`. Their HTTP code is imported when one is opened."""

import warnings
from dataclasses import replace

from callboard.actors.threads import in_thread
from callboard.actors.tools.base import HTTP_URL, BoundTool, Issues, ToolKind, ToolSetup
from callboard.actors.tools.python import bind_function
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.files import MAX_FILE_BYTES, File
from callboard.contracts.team import ToolSpec

DEFAULT_SECONDS = 30.0
DEFAULT_MAX_BYTES = 2 * 2**20
DEFAULT_MAX_FILE_BYTES = 16 * 2**20
DEFAULT_RESULTS = 5
MAX_QUERY_CHARACTERS = 400
MAX_QUERY_WORDS = 50
_BRAVE_MAX_RESULTS = 20


async def _open_http_get(setup: ToolSetup) -> list[BoundTool]:
    from callboard.actors.tools.web.fetch import Limits, fetch
    from callboard.actors.tools.web.hosts import Hosts

    # Importing trafilatura warns of a proxy library that only its own downloader would use.
    warnings.filterwarnings("ignore", "SOCKS support in urllib3")
    await in_thread(lambda: setup.require("web", "trafilatura", "w3lib"))
    spec, seconds = setup.spec, setup.time_limit_seconds(DEFAULT_SECONDS)
    hosts = Hosts(spec.hosts or ())
    file_bytes = min(spec.max_bytes or DEFAULT_MAX_FILE_BYTES, MAX_FILE_BYTES)
    limits = Limits(spec.max_bytes or DEFAULT_MAX_BYTES, file_bytes)

    async def http_get(url: str) -> str | File:
        return await fetch(hosts, url, limits, seconds)

    about = (
        spec.description or "Fetch an http or https URL. A web page comes back as its main text."
    )
    tool = bind_function(setup.name, http_get, f"{about} It may reach: {hosts}.")
    return [replace(tool, untrusted=True)]


def _check_hosts(spec: ToolSpec) -> Issues:
    from callboard.actors.tools.web.hosts import Hosts

    for n, host in enumerate(spec.hosts or ()):
        try:
            Hosts([host])
        except CallboardError as error:
            yield ("hosts", n), error.message


HTTP_GET = ToolKind(
    "read", _open_http_get, required=("hosts",), optional=("max_bytes",), check=_check_hosts
)


async def _open_web_search(setup: ToolSetup) -> list[BoundTool]:
    from callboard.actors.tools.web.search import provider_of, search

    spec, count = setup.spec, setup.spec.max_results or DEFAULT_RESULTS
    try:
        provider = provider_of(setup.name, spec, setup.team.env, min(count, _BRAVE_MAX_RESULTS))
    except CallboardError as error:
        raise setup.team.blame(error, "tools", setup.name) from None

    async def web_search(query: str) -> list[dict[str, str]]:
        if len(query) > MAX_QUERY_CHARACTERS or not 0 < len(query.split()) <= MAX_QUERY_WORDS:
            raise ToolError(
                f"Give a query of 1 to {MAX_QUERY_WORDS} words, "
                f"in at most {MAX_QUERY_CHARACTERS} characters."
            )
        hits = await search(provider, query, setup.time_limit_seconds(DEFAULT_SECONDS))
        return [hit.as_result() for hit in hits if hit.url][:count]

    about = spec.description or "Search the web. Gives each result's title, URL and snippet."
    return [replace(bind_function(setup.name, web_search, about), untrusted=True)]


def _check_search(spec: ToolSpec) -> Issues:
    if spec.provider == "searxng" and not spec.url:
        yield (), "searxng needs `url`, the address of your SearXNG server."
    elif spec.url is not None and not HTTP_URL.fullmatch(spec.url):
        yield ("url",), "`url` must start with http:// or https://."


def _ignored_by_provider(spec: ToolSpec) -> Issues:
    if spec.provider == "searxng" and spec.api_key_env:
        yield (
            ("api_key_env",),
            "SearXNG is sent no key, so `api_key_env` is not used. Remove it. A user and "
            "password can go in `url`.",
        )
    if spec.provider == "brave" and (spec.max_results or 0) > _BRAVE_MAX_RESULTS:
        yield (
            ("max_results",),
            f"Brave gives at most {_BRAVE_MAX_RESULTS} results. Lower `max_results`.",
        )


WEB_SEARCH = ToolKind(
    "read",
    _open_web_search,
    required=("provider",),
    optional=("url", "api_key_env", "max_results"),
    check=_check_search,
    ignored=_ignored_by_provider,
)
