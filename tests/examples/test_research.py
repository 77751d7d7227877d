import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from callboard import Team
from callboard._cli import main
from support.model_server import ModelServer

HIT = {"title": "Heat pumps", "url": "https://example.org/pumps", "content": "They give 3.2 units."}


def relay(request):
    """The helpers choose, and the coordinator repeats what it is given."""
    system, given = (each["content"] for each in request["messages"])
    if system.startswith("Write a web search"):
        return json.dumps({"query": given})
    if system.startswith("Choose"):
        return json.dumps({"files": ["notes/heat_pump_quote.md", "notes/made_up.md"]})
    return given


@pytest.fixture
async def research(tmp_path, monkeypatch):
    """Each run starts its actors afresh, as `callboard run` does."""
    main(["init", str(tmp_path), "--example", "research"])
    statuses = []

    async def searxng(_):
        return web.json_response({"results": [HIT]}, status=statuses[-1])

    async def run(question, search_status=200):
        statuses.append(search_status)
        return await Team.load(tmp_path / "team.yaml").run(question), models.requests

    app = web.Application()
    app.router.add_route("*", "/search", searxng)
    async with TestServer(app) as search:
        with ModelServer(relay) as models:
            monkeypatch.setenv("MODEL", "large")
            monkeypatch.setenv("HELPER_MODEL", "small")
            monkeypatch.setenv("OPENAI_BASE_URL", models.url)
            monkeypatch.setenv("OPENAI_API_KEY", "test-key")
            monkeypatch.setenv("SEARXNG_URL", str(search.make_url("")))
            yield run


async def test_a_coordinator_on_one_model_merges_what_helpers_on_another_find(research):
    result, requests = await research("heat pump cost")

    assert (result.status, result.degraded) == ("completed", [])
    assert HIT["url"] in result.output
    assert "18,000" in result.output
    assert "solar panels" not in result.output, "only the chosen notes are read"
    assert [each["model"] for each in requests] == ["small", "small", "large"]


@pytest.mark.full
async def test_when_search_is_down_a_known_query_gets_its_last_results(research):
    await research("heat pump cost")

    known, _ = await research("heat pump cost", search_status=503)
    other, _ = await research("solar panels", search_status=503)

    assert known.status == other.status == "completed"
    assert HIT["content"] in known.output
    assert [note.code for note in known.degraded] == ["stale"]
    assert HIT["content"] not in other.output
    assert "18,000" in other.output, "the notes are still used"
    assert "The web search failed" in other.output
    assert any("web_search" in note.message for note in other.degraded)
