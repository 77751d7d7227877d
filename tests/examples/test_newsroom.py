import json
from collections import defaultdict
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from ruamel.yaml import YAML

from callboard import Team
from callboard._cli import main
from support.model_server import ModelServer, calls

JOB = "Write an article on the closure of the river bridge."
DRAFTS = [{"headline": f"Bridge closes {n}", "body": f"Draft {n}."} for n in (1, 2, 3)]


def review(score):
    return {"critique": f"Worth {score}: give the date.", "score": score}


async def embeddings(http):
    topics = ("bridge", "library", "headline")
    texts = (await http.json())["input"]
    vectors = [[0.1, *(float(topic in text) for topic in topics)] for text in texts]
    data = [{"index": n, "embedding": vector} for n, vector in enumerate(vectors)]
    return web.json_response({"data": data})


@pytest.fixture
def newsroom(tmp_path, monkeypatch):
    """Gives a client, and the last message of each prompt by agent. Keywords replace scripts."""
    main(["init", str(tmp_path), "--example", "newsroom"])
    file = tmp_path / "team.yaml"
    agents = YAML(typ="safe").load(file)["agents"]

    @asynccontextmanager
    async def start(kind, **scripts):
        heard = defaultdict(list)
        usual = {
            "triage": [{"kind": kind}],
            "planner": [{"questions": ["When?", "Why?"]}],
            "writer": DRAFTS,
            "critic": [review(9)],
        }

        def model(request):
            system, *_, last = (message["content"] for message in request["messages"])
            [name] = [n for n, a in agents.items() if system.startswith(a.get("instructions", "?"))]
            heard[name].append(last)
            reply = (usual | scripts)[name][len(heard[name]) - 1]
            return json.dumps(reply) if isinstance(reply, dict) else reply

        app = web.Application()
        app.router.add_post("/embeddings", embeddings)
        async with TestServer(app) as embedder:
            hosted = f'{{name: mock, base_url: "{embedder.make_url("")}"}}'
            text = file.read_text()
            assert '{name: "${EMBEDDINGS_MODEL:-}"}' in text, "or a model would be downloaded"
            file.write_text(text.replace('{name: "${EMBEDDINGS_MODEL:-}"}', hosted))
            with ModelServer(model) as server:
                monkeypatch.setenv("MODEL", "hosted")
                monkeypatch.setenv("OPENAI_BASE_URL", server.url)
                monkeypatch.setenv("OPENAI_API_KEY", "test-key")
                async with Team.load(file).start() as client:
                    yield client, await client.submit(JOB), heard

    return start


def sent(folder):
    return [
        path.read_text() for name in ("published", "outbox") for path in folder.glob(f"{name}/*")
    ]


async def test_a_question_goes_to_one_agent(newsroom):
    script = [calls(("recall", {"query": "headline"})), "Ten words."]
    async with newsroom("question", assistant=script) as (_, task, heard):
        result = await task.result()

    assert (result.status, result.output) == ("completed", "Ten words.")
    assert set(heard) == {"triage", "assistant"}
    assert "at most 10 words" in heard["assistant"][1]


@pytest.mark.full
async def test_an_article_is_revised_and_published_only_once_approved(newsroom, tmp_path):
    scripts = {
        "triage": [{"kind": "article"}, {"kind": "question"}],
        "assistant": [calls(("recall", {"query": "bridge"})), "It closes."],
        "critic": [review(5), review(9)],
    }
    async with newsroom("article", **scripts) as (client, task, heard):
        [question] = (await task.result()).waiting_for
        assert sent(tmp_path) == []
        await client.approve(question.id)
        result = await task.result()
        await (await client.submit("What did we say of the bridge?")).result()

    assert (result.status, result.degraded) == ("completed", [])
    assert sent(tmp_path) == [
        "# Bridge closes 2\n\nDraft 2.\n",
        "Just published: Bridge closes 2\n",
    ]
    _, revision = map(json.loads, heard["writer"])
    assert (revision["draft"], revision["critique"]) == (DRAFTS[0], review(5)["critique"])
    assert [fact["source"] for fact in revision["facts"]] == ["notes/bridge.md"]
    assert "Draft 2." in heard["assistant"][1], "what was published can be recalled"


@pytest.mark.full
async def test_a_vague_job_waits_for_a_persons_brief(newsroom):
    async with newsroom("vague") as (client, task, heard):
        [question] = (await task.result()).waiting_for
        assert set(heard) == {"triage"}
        await client.approve(question.id, "Cover the library's hours.")
        await task.result()

    assert heard["planner"] == ["Cover the library's hours."]


@pytest.mark.full
async def test_after_three_weak_drafts_a_person_can_go_on_with_the_best(newsroom, tmp_path):
    scores = [review(4), review(7), review(5)]
    async with newsroom("article", critic=scores) as (client, task, _):
        for _ in ("go on", "publish"):
            [question] = (await task.result()).waiting_for
            await client.approve(question.id)
        result = await task.result()

    assert (tmp_path / result.output["path"]).read_text().endswith("Draft 2.\n")


@pytest.mark.full
async def test_the_writer_cannot_notify_and_a_rejection_sends_nothing(newsroom, tmp_path):
    script = [calls(("notify", {"message": "The bridge is falling!"})), DRAFTS[0]]
    async with newsroom("article", writer=script) as (client, task, heard):
        [question] = (await task.result()).waiting_for
        await client.reject(question.id, "Not yet.")
        result = await task.result()

    assert "not_allowed" in heard["writer"][1]
    assert ("writer", "not_allowed") in {(note.step, note.code) for note in result.degraded}
    assert (result.status, result.error.code) == ("failed", "rejected")
    assert sent(tmp_path) == []
