"""The built-ins `recall` and `remember`. The team file chooses the collection, never the model."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice

from callboard.actors.context import Context
from callboard.actors.models.address import check_key_name
from callboard.actors.team_source import TeamSource
from callboard.actors.threads import in_thread
from callboard.actors.tools.base import BoundTool, Issues, ToolKind, ToolSetup
from callboard.actors.tools.memory.embeddings import open_embedder
from callboard.actors.tools.memory.notes import Passage, read_notes
from callboard.actors.tools.memory.search import ByWords, Fused, Memory, Search
from callboard.actors.tools.memory.store import PostgresStore, SqliteStore, Store
from callboard.actors.tools.memory.table import DEFAULT_COLUMN, Table, read_entries
from callboard.actors.tools.postgres import PostgresAddress, is_postgres
from callboard.actors.tools.python import bind_function
from callboard.contracts.base import Json
from callboard.contracts.encodings import encoding_fault
from callboard.contracts.errors import ToolError
from callboard.contracts.messages import Forget
from callboard.contracts.team import ToolSpec
from callboard.contracts.values import key_of

PER_TASK = "task"
STORE_FILE = "memory.db"
DEFAULT_RESULTS = 5
DEFAULT_SEARCH = "meaning"
MAX_QUERY_CHARACTERS = 2_000
MAX_TEXT_CHARACTERS = 20_000
MAX_INDEXED_CHARACTERS = 10_000_000


def _name_of(team: str, collection: str, task: str, tenant: str | None) -> str:
    """Each tenant remembers in a collection of its own. That of no tenant has the notes."""
    name = f"{team}/{collection}"
    if collection == PER_TASK:
        return f"{name}/{key_of(task)}"
    return name if tenant is None else f"{name}@{key_of(tenant)}"


def _open_store(setup: ToolSetup) -> Store:
    url = setup.spec.url
    if url and not is_postgres(url):
        raise setup.error("takes only a postgresql:// url. Leave it out to use SQLite.")
    setup.require("memory", *(["psycopg"] if url else ["apsw", "sqlite_vec"]))
    store = (
        PostgresStore(PostgresAddress.parse(setup, url))
        if url
        else SqliteStore(setup.team.home / STORE_FILE)
    )
    store.prepare()
    return store


def _tools_of_collection(setup: ToolSetup) -> list[ToolSpec]:
    """Each tool loads the files of them all, so that no load removes another tool's passages."""
    own = (setup.spec.collection, setup.spec.url or "")
    tools = setup.team.spec.tools.values()
    return [spec for spec in tools if (spec.collection, spec.url or "") == own]


def _read_files(setup: ToolSetup) -> tuple[list[Passage], Table]:
    tools, base = _tools_of_collection(setup), setup.team.base
    folders = sorted({spec.notes for spec in tools if spec.notes})
    files = dict.fromkeys(
        (spec.rows, spec.column or DEFAULT_COLUMN, spec.encoding) for spec in tools if spec.rows
    )
    table = Table(entry for file in files for entry in read_entries(base, *file))
    notes = [each for folder in folders for each in read_notes(base, folder)]
    return [*notes, *table.passages], table


@contextmanager
def _opening(setup: ToolSetup) -> Iterator[None]:
    for _, cause in _check(setup.spec):
        raise setup.error(f"has a mistake in its settings. {cause}")
    try:
        yield
    except OSError as error:
        raise setup.error(f"cannot open its collection. {error}") from None


def _collection_of(setup: ToolSetup, task: str = "", tenant: str | None = None) -> str:
    assert setup.spec.collection
    return _name_of(setup.team.spec.team, setup.spec.collection, task, tenant)


async def _open_memory(setup: ToolSetup, store: Store, loaded: list[Passage] | None) -> Memory:
    memory = Memory(store, await open_embedder(setup))
    if setup.spec.collection != PER_TASK:
        await memory.exists(_collection_of(setup))
        if loaded is not None:
            await memory.load(_collection_of(setup), loaded)
    return memory


def _open_words(setup: ToolSetup, store: Store, loaded: list[Passage]) -> ByWords:
    setup.require("memory", "numpy")
    if sum(len(passage.text) for passage in loaded) > MAX_INDEXED_CHARACTERS:
        limit = f"{MAX_INDEXED_CHARACTERS:,} characters"
        raise setup.error(f"can search only {limit} by words. Load less, or search by meaning.")
    return ByWords(store, loaded)


async def _open_search(setup: ToolSetup, by: str) -> tuple[Search, Table]:
    store = await in_thread(partial(_open_store, setup))
    has_rows = any(spec.rows for spec in _tools_of_collection(setup))
    loaded, table = None, Table(())
    if setup.spec.notes or has_rows or by != "meaning":
        loaded, table = await in_thread(partial(_read_files, setup))
    searches: list[Search] = []
    if by != "words":
        searches.append(await _open_memory(setup, store, loaded))
    if by != "meaning":
        searches.append(await in_thread(partial(_open_words, setup, store, loaded or [])))
    return Fused(searches) if by == "both" else searches[0], table


def _checked(text: str, what: str, limit: int) -> str:
    if not text.strip() or len(text) > limit or "\0" in text:
        raise ToolError(f"The {what} must be 1 to {limit:,} characters, not blank and without NUL.")
    return text


async def _open_recall(setup: ToolSetup) -> list[BoundTool]:
    spec = setup.spec
    by, count = spec.search or DEFAULT_SEARCH, spec.max_results or DEFAULT_RESULTS
    with _opening(setup):
        search, table = await _open_search(setup, by)

    async def recall(query: str, context: Context) -> list[Json]:
        matches = await search.nearest(
            _collection_of(setup, context.task_id, context.tenant),
            _collection_of(setup, context.task_id),
            _checked(query, "query", MAX_QUERY_CHARACTERS),
            count * table.most_passages,
        )
        return list(islice(table.results(matches), count))

    scope = "what was remembered in this task" if spec.collection == PER_TASK else "stored notes"
    how = "meaning and words" if by == "both" else by
    about = f"Search {scope} by {how}. The closest passages come first, relevant or not."
    # Results are untrusted, because an agent may have remembered text from a web page.
    return [replace(bind_function(setup.name, recall, spec.description or about), untrusted=True)]


async def _open_remember(setup: ToolSetup) -> list[BoundTool]:
    spec = setup.spec
    with _opening(setup):
        store = await in_thread(partial(_open_store, setup))
        loaded = (await in_thread(partial(_read_files, setup)))[0] if spec.notes else None
        memory = await _open_memory(setup, store, loaded)

    async def remember(text: str, context: Context) -> str:
        collection = _collection_of(setup, context.task_id, context.tenant)
        await memory.remember(collection, _checked(text, "text", MAX_TEXT_CHARACTERS))
        return "Remembered."

    scope = "the rest of this task" if spec.collection == PER_TASK else "this and later tasks"
    about = f"Keep a fact for {scope}. Write it so that it makes sense on its own."
    return [bind_function(setup.name, remember, spec.description or about)]


def _keeps(spec: ToolSpec, whose: Forget) -> bool:
    return bool(whose.tasks if spec.collection == PER_TASK else whose.tenant)


def _forget(setup: ToolSetup, whose: Forget) -> None:
    spec, team = setup.spec, setup.team.spec.team
    assert spec.collection
    if spec.url or (setup.team.home / STORE_FILE).exists():
        tasks = whose.tasks if spec.collection == PER_TASK else ("",)
        names = [_name_of(team, spec.collection, task, whose.tenant) for task in tasks]
        _open_store(setup).drop(names)


def clear_default_store(source: TeamSource, whose: Forget) -> None:
    """Delete their memory whichever tool kept it, since that may have left the team. Blocks."""
    path, team = source.home / STORE_FILE, source.spec.team
    if not path.exists():
        return
    store = SqliteStore(path)
    store.prepare()
    names = [_name_of(team, PER_TASK, task, None) for task in whose.tasks]
    if whose.tenant:
        theirs = store.ending_in(f"@{key_of(whose.tenant)}")
        names += [name for name in theirs if name.startswith(f"{team}/")]
    store.drop(names)


def _check(spec: ToolSpec) -> Issues:
    if spec.collection and not re.fullmatch(r"[a-z][a-z0-9_]*", spec.collection):
        yield (
            ("collection",),
            "A `collection` is a name in a-z, 0-9 and _, or `task` for one per task.",
        )
    for key in ("notes", "rows"):
        if getattr(spec, key) and spec.collection == PER_TASK:
            yield (key,), f"`{key}` cannot be loaded into each task. Give the `collection` a name."
    if spec.encoding is not None and (fault := encoding_fault(spec.encoding)):
        yield ("encoding",), fault
    if model := spec.embeddings:
        yield from check_key_name(model.api_key_env, "embeddings")
        if model.name and model.local:
            yield ("embeddings",), "`embeddings` takes `name` (hosted) or `local`, not both."
        elif not model.name and (model.base_url or model.api_key_env):
            yield ("embeddings",), "`embeddings` at an endpoint needs the model's `name`."


def _ignored(spec: ToolSpec) -> Issues:
    for key in ("column", "encoding"):
        if getattr(spec, key) and not spec.rows:
            yield (key,), f"`{key}` is for a file of `rows`, and this tool has none. Remove it."
    if spec.embeddings and spec.search == "words":
        yield ("embeddings",), "A search by words uses no `embeddings`. Remove it."


_OPTIONAL = ("url", "notes", "embeddings")
_RECALL_ONLY = ("rows", "column", "encoding", "search", "max_results")
RECALL = ToolKind("read", _open_recall, ("collection",), _OPTIONAL + _RECALL_ONLY, _check, _ignored)
REMEMBER = ToolKind(
    "idempotent", _open_remember, ("collection",), _OPTIONAL, _check, keeps=_keeps, forget=_forget
)
