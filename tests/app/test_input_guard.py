"""The team's input guard runs in the submitting process, before anything is stored."""

import asyncio
import json
import logging
import threading
import traceback
from base64 import b64encode

import pytest
from pydantic import BaseModel

from callboard import Agent, CallboardError, Context, File, Team
from callboard.actors import input_guard
from callboard.contracts.values import digest, key_of, sha256
from callboard.testing import Stage
from support.cards import CARD, SOURCE, mask
from support.cli import Cli
from support.erasure import everything
from support.gateway import Gateway, refusal
from support.receiver import receiving
from support.stores import files_with, store  # noqa: F401
from support.world import World, until, virtual

AGENTS = {"a": {"instructions": "a", "history": {"turns": 5}}}

FUNCTIONS = """
def echo(value):
    return value

def judge(asked):
    return asked["input"] == "pay [card]" and asked["question"] == "Not rude?"
"""


def team(guard=mask):
    return {"agents": AGENTS, "guard": {"input": guard}}


def cli_in(folder, bus=None):
    (cli := Cli(folder, bus)).write("cards.py", SOURCE + FUNCTIONS)
    data = {"team": "t", "agents": {"a": {"python": "cards.py:echo"}}, "flows": {"main": "a"}}
    data["agents"]["judge"] = {"python": "cards.py:judge"}
    cli.write("team.yaml", json.dumps(data | {"guard": {"input": "cards.py:mask"}}))
    return cli


async def test_a_masked_card_is_in_no_byte_of_the_store_by_any_way_in(store, tmp_path, caplog):  # noqa: F811
    bus, data, _ = store
    caplog.set_level(logging.DEBUG, "callboard")
    (tmp_path / "cards.py").write_text(SOURCE)
    async with Gateway(tmp_path, team("cards.py:mask"), bus=bus) as gateway:
        file = File(CARD.encode(), name="card.txt")
        large = {"text": f"{CARD} {'x' * 50_000}", "file": file}
        task = await gateway.client.submit(large, history=[(CARD, CARD)])
        assert (await task.result()).status == "completed"
        await gateway.run(f"pay {CARD}", session="s")
        await gateway.run("again", session="s")
        assert "pay [card]" in str(gateway.model.requests[-1])
        refused, failed = [await gateway.submit(f"{word} {CARD}") for word in ("rude", "crash")]
        assert (refusal(refused), refusal(failed)) == (
            (422, "input_refused"),
            (503, "guard_failed"),
        )

        said = [{"role": role, "content": CARD} for role in ("user", "assistant", "user")]
        body, replies = json.dumps({"model": "main", "messages": said}).encode(), []
        for count in "01":
            headers = {"x-stainless-retry-count": count, "content-type": "application/json"}
            reply = await gateway.http().post("/v1/chat/completions", content=body, headers=headers)
            replies.append(reply.raise_for_status().json()["id"])
        assert replies[0] == replies[1]

        hour = int(gateway.client._service.now() // 3600)
        guessable = key_of(f"\x1fattempts {digest('operator', sha256(body))} {hour}")
        assert files_with(data, "pay [card]")
        for trace in (CARD, b64encode(CARD.encode()).decode(), guessable):
            assert files_with(data, trace) == []
        assert CARD not in f"{gateway.model.requests}{caplog.text}{refused.text}{failed.text}"


@pytest.mark.full
async def test_a_masked_card_is_in_no_trace_webhook_or_page(tmp_path, monkeypatch):
    (tmp_path / "cards.py").write_text(SOURCE)
    with receiving() as receiver:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiver.url)
        monkeypatch.setenv("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true")
        monkeypatch.setenv("HOOK", f"whsec_{b64encode(bytes(32)).decode()}")
        hook = {"webhook": {"url": f"{receiver.url}/hook", "secret_env": "HOOK"}}

        def posted(path):
            return str([post.body for post in receiver.posts if post.path == path])

        async with Gateway(tmp_path, team("cards.py:mask") | hook) as gateway:
            await gateway.run(f"pay {CARD}", id="t", session="s")
            page = await gateway.http().get("/console/api/node", params={"task": "t", "node": "0"})
            await until(lambda: "completed" in posted("/hook") and "[card]" in posted("/v1/traces"))

    assert "pay [card]" in page.text
    assert CARD not in page.text + posted("/hook") + posted("/v1/traces")


class Order(BaseModel):
    number: list[int]


def typed(order: Order):
    return order


async def hangs(value):
    await asyncio.Future()


async def cancels_itself(value):
    raise asyncio.CancelledError


def needs_deps(value, context: Context[dict]):
    return value


@pytest.mark.parametrize(
    ("guard", "words", "code", "reason"),
    [
        (mask, "rude", "input_refused", "Be polite."),
        (typed, "", "input_refused", "does not fit"),
        (mask, "crash", "guard_failed", "ValueError (cards.py, line"),
        (lambda value: None, "", "guard_failed", "returned None"),
        (lambda value: {value: object()}, "", "guard_failed", "raised"),
        (hangs, "", "guard_failed", "took over 30 s"),
        (cancels_itself, "", "guard_failed", "CancelledError"),
        (needs_deps, "", "guard_failed", "needs `deps`"),
    ],
)
@virtual
async def test_what_does_not_pass_is_neither_stored_nor_quoted(guard, words, code, reason):
    async with World(team(guard), start=False) as world:
        before = everything(world)
        with pytest.raises(CallboardError) as raised:
            await world.submit(f"{words} {CARD}", session="s")

        error = raised.value
        assert (error.code, error.__context__, everything(world)) == (code, None, before)
        assert reason in error.message
        assert CARD not in "".join(traceback.format_exception(error))


async def test_a_sync_guard_that_hangs_is_left_behind(monkeypatch):
    monkeypatch.setattr(input_guard, "GUARD_SECONDS", 0.05)
    release = threading.Event()
    async with World(team(lambda value: release.wait() and value), start=False) as world:
        with pytest.raises(CallboardError, match="took over"):
            await world.submit()
    release.set()


@virtual
async def test_ids_compare_guarded_values_and_nothing_is_guarded_twice():
    async with World(team(lambda text: f"<{mask(text)}>")) as world:
        assert (await world.run(CARD, id="t")).output == "a(<[card]>)"
        assert (await world.run("1" * 16, id="t")).output == "a(<[card]>)"
        assert (await (await world.fork("t", "f", "a")).result()).output == "a(<[card]>)"
        with pytest.raises(CallboardError) as raised:
            await world.submit("other", id="t")
        assert raised.value.code == "id_conflict"


async def test_the_guard_has_its_runs_context_or_else_the_teams_deps(tmp_path, monkeypatch):
    async def guard(text: str, context: Context[str]):
        return f"{text} {context.deps} {context.tenant} {context.metadata.pop('user')}"

    def answer(text, context: Context):
        return f"{text} {context.metadata['user']}"

    monkeypatch.chdir(tmp_path)
    shop = Team("t", agents=[Agent("a", python=answer)], guard={"input": guard}, deps=lambda: "own")
    options = {"tenant": "acme", "metadata": {"user": 7}}

    assert (await shop.run("hi", deps="mine", **options)).output == "hi mine acme 7 7"
    assert Stage(shop, deps="fake").run("hi", **options).output == "hi fake acme 7 7"
    async with shop.connect() as client:
        await client.submit("hi", id="later", **options)
    assert (await shop.run("hi", id="later", **options)).output == "hi own acme 7 7"


@pytest.mark.full
@pytest.mark.parametrize("key", [(), ("--key", "note")])
def test_a_batch_names_rows_by_guarded_values_and_outlasts_a_refusal(tmp_path, key):
    cli, printed = cli_in(tmp_path), []
    for card in (CARD, "1" * 16):
        cli.write("rows.csv", f"note\nrude {card}\npay {card}\ncrash {card}\nhello\n")
        ran = cli("run", "--each", "rows.csv", *key)
        printed.append(list(map(json.loads, ran.out.splitlines())))
        assert card not in ran.out + ran.err

    assert printed[0] == printed[1]
    assert [row["output"] or (row["id"], row["error"]["code"]) for row in printed[0]] == [
        ("rows.csv:2", "input_refused"),
        {"note": "pay [card]"},
        ("rows.csv:4", "guard_failed"),
        {"note": "hello"},
    ]
    assert files_with(tmp_path / ".callboard", CARD) == []


def test_an_eval_grades_guarded_and_refused_cases(tmp_path):
    cli = cli_in(tmp_path)
    cases = [
        {"input": f"pay {CARD}", "judge": {"agent": "judge", "question": "Not rude?"}},
        {"name": "masks", "input": f"pay {CARD}", "expect": {"output": "pay [card]"}},
        {
            "input": "rude",
            "expect": {"result.status": "failed", "result.error.code": "input_refused"},
        },
    ]
    cli.write("cases.yaml", json.dumps({"cases": cases}))
    ran = cli("eval", "cases.yaml")

    assert (ran.code, "100.0% (" in ran.out) == (0, True), ran


@pytest.mark.full
def test_an_evals_reports_name_cases_by_guarded_values(tmp_path):
    cli = cli_in(tmp_path)
    cli.write("card.txt", CARD)
    cases = [
        {"input": f"pay {CARD}"},
        {"input": f"pay {CARD[::-1]}"},
        {"input": "pay [card]"},
        {"earlier": [CARD], "input": "again"},
        {"input": f"rude {CARD}"},
        {"input": f"crash {CARD}"},
        {"name": "mine", "input": CARD},
        {"input": CARD, "attach": "card.txt"},
    ]
    cli.write("cases.jsonl", "".join(f"{json.dumps(case)}\n" for case in cases))
    ran = cli("eval", "cases.jsonl", "--save", "saved.json", "--html", "page.html")

    saved, page = ((tmp_path / name).read_text() for name in ("saved.json", "page.html"))
    assert CARD[:8] not in ran.out + ran.err + saved + page
    assert list(json.loads(saved)["runs"][0]["cases"])[:-1] == [
        *("pay [card] (2)", "pay [card] (3)", "pay [card]", "[card] again"),
        *("cases.jsonl:5", "cases.jsonl:6", "mine"),
    ]


@pytest.mark.parametrize(
    ("guard", "words"),
    [
        ({"input": lambda: 1}, "no parameter"),
        ({"input": "missing.py:mask"}, "missing.py"),
        ({"inptu": mask}, "Did you mean 'input'"),
    ],
)
def test_a_wrong_guard_is_found_when_the_team_is_loaded(guard, words):
    with pytest.raises(CallboardError, match=words):
        World({"agents": AGENTS, "guard": guard})
