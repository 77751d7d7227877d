"""Values beyond NATS's 1 MiB, and ids that no subject could hold, between real processes."""

import asyncio
import hashlib
import random

import pytest

from callboard import CallboardError
from support.model_server import ModelServer
from support.processes import SYSTEM, Site

MIB = 2**20
ODD_IDS = [
    "a b",
    " ",
    "a.b",
    ".",
    "*",
    ">",
    "a.*.>",
    "../../up",
    "a/b\\c",
    "🦊 é",
    "a\nb",
    "a\r\nb",
]
ODD_IDS += ["a\tb\x00", "$JS.API.INFO", "-x", "x" * 1024, "A", "a"]


@pytest.fixture(scope="module")
def site(tmp_path_factory, nats_url):
    with ModelServer() as model, Site(tmp_path_factory.mktemp("team"), model.url) as site:
        (site.folder / "mirror.py").write_text(
            "def reverse(text):\n    return text[::-1]\n\n"
            "def inflate(size):\n    return 'x' * size\n"
        )
        site.model["context_window"] = 10_000_000
        agents = {
            "clerk": {},
            "mirror": {"python": "mirror.py:reverse"},
            "pump": {"python": "mirror.py:inflate"},
        }
        flows = {"main": ["clerk", "mirror"], "mirror": ["mirror"], "pump": ["pump"]}
        site.write(agents, flows=flows, bus=nats_url)
        site.actors(SYSTEM, list(agents))
        yield site


@pytest.fixture
async def client(site):
    async with site.team().connect() as client:
        yield client


def noise(size):
    return random.Random(size).randbytes(size // 2).hex()


def digest(text):
    """Compared in place of the text, whose difference would take pytest minutes to draw."""
    return hashlib.sha256(text.encode()).hexdigest()


async def test_inputs_and_outputs_of_several_mib_pass_through_a_model(client):
    text = noise(5 * MIB) + "🦊"

    result = await (await client.submit(text)).result()

    assert (result.status, result.error, result.degraded) == ("completed", None, [])
    assert digest(result.output) == digest(f"clerk({text})"[::-1])


@pytest.mark.full
async def test_an_input_and_an_output_of_exactly_the_limit_work(client):
    text = noise(64 * MIB)

    result = await (await client.submit(text, flow="mirror")).result()

    assert (result.status, result.error) == ("completed", None)
    assert digest(result.output) == digest(text[::-1])


async def test_an_input_over_the_limit_is_refused_before_anything_is_stored(client):
    with pytest.raises(CallboardError, match="64 MiB") as refusal:
        await client.submit("x" * (64 * MIB + 1), id="huge")

    assert refusal.value.code == "too_large"
    with pytest.raises(CallboardError, match="no task"):
        await client.task("huge").status()


async def test_an_output_over_the_limit_fails_its_task_and_names_the_limit(client):
    result = await (await client.submit(64 * MIB + 1, flow="pump")).result()

    assert result.status == "failed"
    assert "64 MiB" in result.error.message


async def test_any_text_works_as_an_id(site, client):
    tasks = [await client.submit(f"for {id}", id=id) for id in ODD_IDS]
    results = await asyncio.gather(*(task.result() for task in tasks))

    assert [(r.id, r.output) for r in results] == [(i, f"clerk(for {i})"[::-1]) for i in ODD_IDS]
    assert {each.id for each in await client.tasks()} >= set(ODD_IDS)
    assert site.start("show", "a\nb", "--json").result()["output"] == "clerk(for a\nb)"[::-1]
