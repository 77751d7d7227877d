import asyncio
import json
import re
import sqlite3
import sys
import zlib
from contextlib import closing

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from callboard.actors import tool_data
from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.memory.notes import PASSAGE_CHARACTERS, Passage, split
from callboard.actors.tools.memory.search import fused
from callboard.contracts.errors import CallboardError, ToolError
from callboard.contracts.messages import Forget
from callboard.contracts.team import TeamSpec
from support.model_server import calls
from support.postgres import execute, postgres, postgres_url  # noqa: F401
from support.stores import files_with
from support.world import World, in_turn, tool_results

OPEN_IN_A_PROCESS = """
import asyncio, pathlib, sys
from callboard.actors.definition import Definition
from callboard.actors.toolbox import Toolbox
from callboard.contracts.team import TeamSpec

async def main():
    toolbox = Toolbox(Definition(TeamSpec.model_validate_json(sys.argv[1]), pathlib.Path.cwd(), {}))
    print("ready", flush=True)
    sys.stdin.read()
    await toolbox.open("recall")
    await toolbox.close()

asyncio.run(main())
"""


class Endpoint:
    """Embeds a text as the words in it, and answers in reverse order, as a server may."""

    def __init__(self):
        self.texts, self.headers, self.dimensions, self.reply = [], [], 256, None

    async def handle(self, request):
        self.headers.append(request.headers)
        if self.reply:
            return web.json_response(self.reply[1], status=self.reply[0])
        texts = (await request.json())["input"]
        self.texts += texts
        data = [{"index": n, "embedding": self._vector(text)} for n, text in enumerate(texts)]
        return web.json_response({"data": data[::-1]})

    def _vector(self, text):
        slots = {zlib.crc32(w.encode()) % self.dimensions for w in re.findall(r"\w+", text.lower())}
        return [float(n in slots) for n in range(self.dimensions)]


@pytest.fixture
async def endpoint():
    endpoint, app = Endpoint(), web.Application()
    app.router.add_post("/v1/embeddings", endpoint.handle)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    endpoint.settings = {"name": "words", "base_url": url}
    yield endpoint
    await runner.cleanup()


class Library:
    """Every call opens its tool anew, as after a restart."""

    def __init__(self, base, **settings):
        self.base, self.settings, self.env = base, {"collection": "facts", **settings}, {}

    def spec(self, team="t", others=None, **settings):
        tools = dict.fromkeys(("recall", "remember"), self.settings | settings) | (others or {})
        return {"team": team, "agents": {"a": {}}, "tools": tools}

    async def call(self, name, arguments, task="t1", tenant=None, **settings):
        toolbox = Toolbox(Definition(TeamSpec(**self.spec(**settings)), self.base, self.env))
        try:
            (tool,) = await toolbox.open(name)
            return await tool.run(arguments, Context(task, tenant=tenant))
        finally:
            await toolbox.close()

    async def remember(self, text, **settings):
        return await self.call("remember", {"text": text}, **settings)

    async def recall(self, query="anything", **settings):
        return await self.call("recall", {"query": query}, **settings)

    async def texts(self, query="anything", **settings):
        return [hit["text"] for hit in await self.recall(query, **settings)]

    def write(self, path, content):
        (self.base / path).parent.mkdir(parents=True, exist_ok=True)
        (self.base / path).write_bytes(content.encode() if isinstance(content, str) else content)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.full)])
def url(request):
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None


@pytest.fixture
def library(tmp_path, url, endpoint):
    return Library(tmp_path, url=url, embeddings=endpoint.settings)


@pytest.fixture
def lite(tmp_path, endpoint):
    return Library(tmp_path, embeddings=endpoint.settings)


@pytest.mark.full
async def test_the_closest_of_what_was_remembered_comes_first(library):
    assert await library.recall() == []
    odd = "It's 50% ü; ? %s :name"
    for text in ("red kettle", "red lantern", odd):
        await library.remember(text)

    assert await library.recall("red lantern", max_results=2) == [
        {"text": "red lantern", "source": None, "score": 1.0},
        {"text": "red kettle", "source": None, "score": 0.5},
    ]
    assert await library.texts(odd, max_results=1) == [odd]


@pytest.mark.full
async def test_a_tenant_recalls_the_notes_and_only_what_its_own_tasks_remembered(library):
    library.write("notes/hours.md", "open on Monday")
    library.settings["notes"] = "notes"
    for tenant in ("acme", "globex", None):
        await library.remember(f"kept by {tenant}", tenant=tenant)

    for tenant in ("acme", "globex", None):
        recalled = await library.texts("kept by", task="t2", tenant=tenant)
        assert recalled == [f"kept by {tenant}", "open on Monday"]
    assert await library.texts(tenant="new") == ["open on Monday"]


@pytest.mark.full
async def test_remembering_twice_stores_and_embeds_once(library, endpoint):
    assert await library.remember("red kettle") == await library.remember("red kettle", task="t2")
    assert endpoint.texts == ["red kettle"]
    assert await library.texts() == ["red kettle"]


@pytest.mark.full
async def test_tasks_collections_and_teams_do_not_see_each_other(library):
    await library.remember("mine", collection="task", task="a/b")
    await library.remember("ours")

    assert await library.texts(collection="task", task="a/b") == ["mine"]
    assert await library.texts(task="another") == ["ours"]
    assert await library.texts(collection="task", task="a") == []
    assert await library.texts(collection="other") == []
    assert await library.texts(team="other") == []


@pytest.mark.full
async def test_a_purge_forgets_one_tasks_or_one_tenants_memory_and_no_other(library):
    for task in ("t1", "t2"):
        await library.remember(f"kept by {task}", collection="task", task=task)
    for tenant in ("acme", "globex", None):
        await library.remember(f"kept by {tenant}", tenant=tenant)
    own = {"builtin": "remember", **library.settings, "collection": "task"}
    team = Definition(TeamSpec(**library.spec(others={"jot": own})), library.base, {})

    await tool_data.forget(team, Forget(tasks=("t1",)))
    await tool_data.forget(team, Forget(tenant="acme"))

    assert await library.texts(collection="task", task="t1") == []
    assert await library.texts(tenant="acme") == []
    assert not files_with(library.base, "kept by t1") + files_with(library.base, "kept by acme")
    assert await library.texts(collection="task", task="t2") == ["kept by t2"]
    for tenant in ("globex", None):
        assert await library.texts(tenant=tenant) == [f"kept by {tenant}"]


@pytest.mark.full
async def test_a_purge_clears_the_default_store_after_the_tool_has_left_the_team(
    tmp_path, endpoint
):
    library = Library(tmp_path, embeddings=endpoint.settings)
    for task in ("t1", "t2"):
        await library.remember(f"kept by {task}", collection="task", task=task)
    for tenant in ("acme", "globex"):
        await library.remember(f"kept by {tenant}", tenant=tenant)
    await library.remember("another team's", tenant="acme", team="other")
    team = Definition(TeamSpec(team="t", agents={"a": {}}), tmp_path, {})

    await tool_data.forget(team, Forget(tasks=("t1",)))
    await tool_data.forget(team, Forget(tenant="acme"))

    assert not files_with(tmp_path, "kept by t1") + files_with(tmp_path, "kept by acme")
    assert await library.texts(collection="task", task="t2") == ["kept by t2"]
    assert await library.texts(tenant="globex") == ["kept by globex"]
    assert await library.texts(tenant="acme", team="other") == ["another team's"]


@pytest.mark.full
async def test_notes_follow_edits_and_deletions_and_only_changes_are_embedded(library, endpoint):
    library.write("notes/a.md", "red kettle")
    library.write("notes/deep/b.TXT", b"\xef\xbb\xbfblue\r\nlantern")
    library.write("notes/c.md", "green cup")
    library.write("notes/.hidden/d.md", "hidden")
    library.write("notes/e.png", b"\xff")
    await library.remember("a fact", notes="notes")
    library.write("notes/a.md", "black kettle")
    (library.base / "notes/c.md").unlink()
    endpoint.texts.clear()

    hits = await library.recall("blue lantern", notes="notes")

    assert (hits[0]["source"], hits[0]["text"]) == ("notes/deep/b.TXT", "blue\nlantern")
    assert {hit["text"] for hit in hits[1:]} == {"black kettle", "a fact"}
    assert endpoint.texts == ["black kettle", "blue lantern"]


async def test_two_folders_of_one_collection_do_not_undo_each_other(lite):
    lite.write("one/a.md", "kettle")
    lite.write("two/a.md", "lantern")
    await lite.recall(notes="one", others={"remember": lite.settings | {"notes": "two"}})
    assert sorted(await lite.texts()) == ["kettle", "lantern"]


@pytest.mark.full
async def test_processes_that_start_together_load_each_note_once(library):
    for n in range(70):
        library.write(f"notes/{n}.md", f"note {n}")
    command = [sys.executable, "-c", OPEN_IN_A_PROCESS, json.dumps(library.spec(notes="notes"))]
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    processes = [
        await asyncio.create_subprocess_exec(*command, cwd=library.base, **pipes) for _ in range(3)
    ]
    for process in processes:
        await process.stdout.readline()
    for process in processes:
        process.stdin.close()

    assert [await process.wait() for process in processes] == [0, 0, 0]
    assert sorted(await library.texts(max_results=500)) == sorted(f"note {n}" for n in range(70))


@pytest.mark.full
async def test_writers_that_race_on_a_new_store_all_succeed(library):
    await asyncio.gather(*(library.remember(f"fact {n % 3}") for n in range(6)))
    assert sorted(await library.texts()) == ["fact 0", "fact 1", "fact 2"]


@pytest.mark.full
@pytest.mark.parametrize("content", ["café".encode("latin-1"), "cup".encode("utf-16-le"), None])
async def test_a_note_that_cannot_be_used_is_named_and_nothing_is_lost(lite, content):
    lite.write("notes/a.md", "kettle")
    await lite.recall(notes="notes")
    if content:
        lite.write("notes/a.md", content)
    else:
        lite.write(".env", "KEY=1")
        (lite.base / "notes/a.md").unlink()
        (lite.base / "notes/a.md").symlink_to(lite.base / ".env")

    with pytest.raises(CallboardError, match=r"a\.md is (not UTF-8|a link)"):
        await lite.recall(notes="notes")
    assert await lite.texts() == ["kettle"]


@pytest.mark.full
@pytest.mark.parametrize("collection", ["facts", "task"])
async def test_another_embedding_model_is_a_clear_error(library, endpoint, collection):
    library.settings["collection"] = collection
    await library.remember("kettle")

    for use in (library.recall, library.remember):
        with pytest.raises(CallboardError, match=r"embedded with words .* with letters"):
            await use("cup", embeddings=endpoint.settings | {"name": "letters"})
        endpoint.dimensions = 8
        with pytest.raises(CallboardError, match=r"256 dimensions.*8 dimensions"):
            await use("cup")
        endpoint.dimensions = 256
    assert await library.texts() == ["kettle"]


@pytest.mark.full
@pytest.mark.parametrize("collection", ["facts", "task"])
async def test_a_collection_of_a_later_format_is_refused_and_unchanged(library, url, collection):
    def change(sql):
        if url:
            return execute(url, sql)
        with closing(sqlite3.connect(library.base / ".callboard/memory.db")) as connection:
            return connection.executescript(sql)

    library.settings["collection"] = collection
    await library.remember("kettle")
    change("UPDATE callboard_collections SET format = format + 1")
    change("ALTER TABLE callboard_collections RENAME model TO embedder")

    for use in (library.recall, library.remember):
        with pytest.raises(CallboardError, match=r"has format 2.*up to 1\. Upgrade") as raised:
            await use("cup")
        assert raised.value.code == "store_too_new"

    change("UPDATE callboard_collections SET format = 1")
    change("ALTER TABLE callboard_collections RENAME embedder TO model")
    assert await library.texts() == ["kettle"]


@pytest.mark.full
@pytest.mark.parametrize("text", [" \n", "a\0b", "x" * 20_001], ids=["blank", "nul", "long"])
async def test_unusable_text_is_the_input_s_fault(lite, text):
    for use in (lite.recall, lite.remember):
        with pytest.raises(ToolError, match="must be 1 to"):
            await use(text)


async def test_an_endpoint_gets_only_the_key_that_is_named_for_it(lite, endpoint, monkeypatch):
    lite.env = {"OPENAI_API_KEY": "sk-other", "OPENAI_ORG_ID": "org-other", "OWN": "sk-own"}
    lite.env["OPENAI_CUSTOM_HEADERS"] = "X-Token: other"
    for name, value in lite.env.items():
        monkeypatch.setenv(name, value)
    await lite.remember("one")
    await lite.remember("two", embeddings=endpoint.settings | {"api_key_env": "OWN"})

    assert [each.get("Authorization") for each in endpoint.headers] == [None, "Bearer sk-own"]
    assert "other" not in str(endpoint.headers)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ((401, {"error": "Wrong key sk-own"}), ConnectionError),
        ((503, {}), ConnectionError),
        ((200, {"data": []}), ConnectionError),
        ((200, {"data": [{"embedding": [0, 0]}]}), ConnectionError),
        ((200, "a page"), ConnectionError),
        ((400, {"error": "Too long"}), ToolError),
    ],
)
async def test_an_endpoint_s_failure_is_an_outage_unless_the_text_caused_it(
    lite, endpoint, reply, kind
):
    lite.env, endpoint.reply = {"OWN": "sk-own"}, reply
    with pytest.raises(kind, match="embeddings endpoint") as raised:
        await lite.remember("one", embeddings=endpoint.settings | {"api_key_env": "OWN"})
    assert "sk-own" not in str(raised.value)
    assert len(endpoint.headers) == 1


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"collection": "task/t1"}, "A `collection` is a name"),
        ({"collection": "task", "notes": "."}, "`notes` cannot be loaded"),
        ({"notes": "nowhere"}, "no folder of notes"),
        ({"collection": "task", "rows": "a.csv"}, "`rows` cannot be loaded"),
        ({"rows": "nowhere.csv"}, "nowhere.csv: This cannot be read"),
        ({"url": "memory.db"}, "only a postgresql"),
        ({"embeddings": {"name": "a", "local": "b"}}, "not both"),
        ({"embeddings": {"local": "BAAI/bge-smal-en-v1.5"}}, "Did you mean 'BAAI/bge-small"),
    ],
)
async def test_a_mistake_in_the_settings_is_explained(lite, settings, says):
    with pytest.raises(CallboardError, match=says):
        await lite.recall(**settings)


@pytest.mark.parametrize("module", ["apsw", "sqlite_vec", "fastembed"])
async def test_without_the_extra_the_error_says_how_to_get_it(lite, monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(CallboardError, match=r"\[memory\]"):
        await lite.recall(embeddings=None)


async def test_the_store_is_in_the_team_s_home(lite):
    await lite.remember("kettle")
    lite.env = {"CALLBOARD_HOME": str(lite.base / "home")}
    assert await lite.texts() == []
    assert {path.parent.name for path in lite.base.glob("*/memory.db")} == {".callboard", "home"}


@pytest.mark.full
async def test_a_plain_role_is_told_about_pgvector_and_later_needs_no_right_to_create(
    lite, request
):
    admin = request.getfixturevalue("postgres_url")
    execute(admin, "CREATE ROLE plain LOGIN PASSWORD 'pw-plain'")
    plain = re.sub(r"//.*@", "//plain:pw-plain@", admin)
    with pytest.raises(CallboardError, match="superuser run CREATE EXTENSION vector"):
        await lite.recall(url=plain)

    await lite.remember("kettle", url=admin)
    execute(admin, "GRANT SELECT ON callboard_collections, callboard_passages TO plain")
    assert await lite.texts(url=plain) == ["kettle"]


async def test_an_agent_gets_what_it_recalls_as_untrusted_data(lite):
    team = {"tools": lite.spec()["tools"], "agents": {"a": {"tools": ["recall", "remember"]}}}
    script = in_turn(
        calls(("remember", {"text": "red kettle"})),
        calls(("recall", {"query": "kettle"})),
        lambda request: tool_results(request)[-1],
    )
    async with World(team, script, base=lite.base) as world:
        result = await world.run()
    assert "red kettle" in result.output
    assert "untrusted" in result.output


@pytest.mark.full
async def test_the_default_model_finds_a_note_that_shares_no_word_with_the_query(tmp_path, url):
    library = Library(tmp_path, url=url, notes="notes")
    library.write("notes/refunds.md", "Customers are refunded within fourteen days.")
    library.write("notes/shipping.md", "Parcels leave the warehouse by courier each morning.")
    library.write("notes/login.md", "Passwords are reset from the account page.")

    for query, note in [("I want my money back", "refunds"), ("can't sign in", "login")]:
        assert (await library.recall(query))[0]["source"] == f"notes/{note}.md"


def test_each_passage_of_a_section_starts_with_its_heading():
    first, second = "a " * 300 + "a", "b " * 300 + "b"
    assert split(f"# Shop\n## Refunds\n{first}\n\n{second}\n## SignedBus\n\nDaily.\n\nBy van.") == [
        f"# Shop\n\n## Refunds\n\n{first}",
        f"## Refunds\n\n{second}",
        "## SignedBus\n\nDaily.\n\nBy van.",
    ]


@given(st.lists(st.sampled_from(["\n", "\n\n", " ", "\n# " + "h" * 140, "x" * 450, "x", "# "])))
def test_passages_are_short_and_never_blank(parts):
    assert all(0 < len(each.strip()) <= PASSAGE_CHARACTERS for each in split("".join(parts)))


@given(st.lists(st.sampled_from(["\n", "\n\n", " ", "x" * 450, "y", "-"])))
def test_splitting_loses_no_text(parts):
    text = "".join(parts)
    assert "".join("".join(split(text)).split()) == "".join(text.split())


TICKETS = "Text;category\r\nred kettle; kitchen \r\nred lantern;garden\r\nred kettle;gift\r\n"


@pytest.mark.full
@pytest.mark.parametrize("search", ["meaning", "words", "both"])
async def test_each_row_comes_with_its_fields_even_if_another_has_its_text(library, search):
    library.write("past.csv", TICKETS)

    hits = await library.recall("red kettle", rows="past.csv", search=search)

    first = {"text": "red kettle", "source": "past.csv", "score": 1.0}
    assert hits[:2] == [first | {"fields": {"category": each}} for each in ("kitchen", "gift")]
    assert hits[2]["fields"] == {"category": "garden"}
    assert 0 < hits[2]["score"] < 1
    assert await library.recall("red kettle", rows="past.csv", search=search, max_results=1) == [
        hits[0]
    ]


async def test_rows_follow_their_file_and_only_new_texts_are_embedded(library, endpoint):
    library.write("past.csv", TICKETS)
    await library.recall(rows="past.csv")
    library.write("past.csv", "text,category\nblue cup,kitchen\nred kettle,camping\n")
    endpoint.texts.clear()

    hits = await library.recall("kettle", rows="past.csv")

    assert [hit["fields"]["category"] for hit in hits] == ["camping", "kitchen"]
    assert endpoint.texts == ["blue cup", "kettle"]


async def test_rows_notes_and_memories_share_a_collection_whichever_tool_names_them(lite):
    lite.write("past.jsonl", '{"title": "red kettle", "price": 3, "tags": ["a"]}\n')
    lite.write("notes/a.md", "kettle care")
    others = {
        "past": {"builtin": "recall", **lite.settings, "rows": "past.jsonl", "column": "title"},
        "remember": lite.settings | {"notes": "notes"},
    }
    await lite.remember("kettle sold", others=others)

    for search in ("meaning", "words"):
        hits = await lite.recall("kettle", others=others, search=search)
        assert {hit["source"]: hit.get("fields") for hit in hits} == {
            "past.jsonl": {"price": 3, "tags": ["a"]},
            "notes/a.md": None,
            None: None,
        }


@pytest.mark.parametrize("search", ["meaning", "words"])
async def test_a_long_row_is_found_by_its_end_and_appears_once(lite, search):
    lite.write("past.csv", f"text,id\n{'kettle ' * 400}lantern,1\nkettle and a blue cup,2\n")
    settings = {"rows": "past.csv", "search": search, "max_results": 2}

    assert [hit["fields"]["id"] for hit in await lite.recall("kettle", **settings)] == ["1", "2"]
    assert (await lite.texts("lantern", **settings))[0].endswith("kettle lantern")


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "content", "says"),
    [
        ("past.csv", "body,id\ncup,1\n", r"past.csv:2: There is no column 'text'.*`column`"),
        ("past.csv", "text,id\ncup,1\n ,2\n", "past.csv:3: 'text' must be text"),
        ("past.csv", "text,id\ncafé,1\n".encode("cp1252"), "past.csv:2: .*the tool's `encoding`"),
        ("past.csv", f"text\n{'x' * 20_001}\n", "limit of 20,000 characters"),
        ("past.csv", "text\n" + "x\n" * 100_001, "limit of 100,000 rows"),
        ("past.jsonl", '{"text": 3}\n', "past.jsonl:1: 'text' must be text"),
        ("past.jsonl", '"cup"\n', "past.jsonl:1: Each row must be an object"),
    ],
    ids=["column", "blank", "encoding", "long", "many", "number", "bare"],
)
async def test_a_row_that_cannot_be_used_is_named_and_nothing_is_lost(lite, name, content, says):
    lite.write("good.csv", "text\nkettle\n")
    await lite.recall(rows="good.csv")
    lite.write(name, content)

    with pytest.raises(CallboardError, match=says) as raised:
        await lite.recall(rows=name)
    assert raised.value.code == "bad_rows"
    assert await lite.texts() == ["kettle"]


async def test_rows_can_be_in_another_encoding(lite):
    lite.write("past.csv", "text;id\ncafé; 1\n".encode("cp1252"))

    assert await lite.texts(rows="past.csv", encoding="cp1252") == ["café"]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("REFUNDED", ["the refund"]),
        ("the pasword", ["the password", "the refund"]),
        ("e-4012", ["error E4012"]),
        ("退款", ["我要退款了"]),
        ("zzz", []),
        ("?!", []),
    ],
)
async def test_a_search_by_words_forgives_spelling_and_embeds_nothing(lite, endpoint, query, found):
    lite.write("past.csv", "text\nthe refund\nthe password\nerror E4012\n我要退款了\n...\n")

    assert await lite.texts(query, rows="past.csv", search="words") == found
    assert not endpoint.headers


async def test_an_open_search_by_words_finds_new_memories_of_its_own_tenant_only(library):
    toolbox = Toolbox(Definition(TeamSpec(**library.spec(search="words")), library.base, {}))
    (tool,) = await toolbox.open("recall")

    async def found(tenant):
        hits = await tool.run({"query": "kettle"}, Context("t2", tenant=tenant))
        return [hit["text"] for hit in hits]

    assert await found("acme") == []
    await library.remember("red kettle", tenant="acme")
    assert [await found(each) for each in ("acme", "globex", None)] == [["red kettle"], [], []]
    await tool_data.forget(
        Definition(TeamSpec(**library.spec()), library.base, {}), Forget(tenant="acme")
    )
    assert await found("acme") == []
    await toolbox.close()


@pytest.mark.full
async def test_too_much_text_for_the_index_of_words_is_refused(lite):
    lite.write("past.csv", "text\n" + "".join(f"{n:0800}\n" for n in range(12_501)))
    with pytest.raises(CallboardError, match="only 10,000,000 characters by words"):
        await lite.recall(rows="past.csv", search="words")


def test_what_both_searches_find_comes_before_what_one_does():
    a, b, c = map(Passage, "abc")
    assert fused([[(a, 0.9), (b, 0.8)], [(c, 0.3), (b, 0.1)]]) == [
        (b, pytest.approx(61 / 62)),
        (a, 0.5),
        (c, 0.5),
    ]
