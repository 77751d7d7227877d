"""Web search that keeps its results in a file, to answer from them when search is down."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from callboard import Context, ToolError

CACHE = Path(__file__).with_name("search-cache.db")
LEAST_OVERLAP = 0.5


async def search(request: dict[str, str], context: Context) -> dict[str, Any]:
    query = request["query"]
    try:
        results = await context.call("web_search", query=query)
    except ToolError:
        cached = await context.call("load_results", query=query)
        notice = (
            f"Search failed. These are cached results of {cached['day']} for: {cached['query']}"
        )
        # What is unresolved is listed in the result's `degraded`, whatever the models say.
        return {"summary": _listed(cached["results"]), "unresolved": [notice]}
    if results:
        await context.call("save_results", query=query, results=results)
    return {"summary": _listed(results) or "Nothing was found."}


def save_results(query: str, results: list[dict[str, str]]) -> str:
    """Keep a search's results."""
    with closing(_open()) as cache, cache:
        cache.execute("REPLACE INTO searches VALUES (?, date(), ?)", (query, json.dumps(results)))
    return "Saved."


def load_results(query: str) -> dict[str, Any]:
    """The results of the most similar earlier search, since a model varies its wording."""
    with closing(_open()) as cache:
        rows = cache.execute("SELECT query, day, results FROM searches ORDER BY day DESC")
        nearest = max(rows, key=lambda row: _overlap(query, row[0]), default=None)
    if nearest is None or _overlap(query, nearest[0]) < LEAST_OVERLAP:
        raise ToolError("Search failed, and no results are cached for a query like this.")
    return {"query": nearest[0], "day": nearest[1], "results": json.loads(nearest[2])}


def _open() -> sqlite3.Connection:
    cache = sqlite3.connect(CACHE)
    cache.execute("CREATE TABLE IF NOT EXISTS searches (query PRIMARY KEY, day, results)")
    return cache


def _overlap(one: str, other: str) -> float:
    ours, theirs = (set(re.findall(r"\w+", text.casefold())) for text in (one, other))
    return len(ours & theirs) / max(len(ours | theirs), 1)


def _listed(results: list[dict[str, str]]) -> str:
    return "\n".join(f"{each['title']} ({each['url']}): {each['snippet']}" for each in results)
