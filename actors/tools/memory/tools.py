"""The built-ins `recall` and `remember`. The team file chooses the collection, never the model."""

import re
from dataclasses import dataclass, replace
from functools import partial

from callboard.actors.context import Context
from callboard.actors.models.address import check_key_name
from callboard.actors.team_source import TeamSource
from callboard.actors.threads import in_thread
from callboard.actors.tools.base import BoundTool, Issues, ToolKind, ToolSetup
from callboard.actors.tools.memory.embeddings import Embedder, open_embedder
from callboard.actors.tools.memory.notes import Passage, read_notes, split
from callboard.actors.tools.memory.store import PostgresStore, SqliteStore, Store
from callboard.actors.tools.postgres import PostgresAddress, is_postgres
from callboard.actors.tools.python import bind_function
from callboard.contracts.base import Json
from callboard.contracts.errors import ToolError
from callboard.contracts.messages import Forget
from callboard.contracts.team import ToolSpec
from callboard.contracts.values import key_of

PER_TASK = "task"
STORE_FILE = "memory.db"
DEFAULT_RESULTS = 5
MAX_QUERY_CHARACTERS = 2_000
MAX_TEXT_CHARACTERS = 20_000
_BATCH = 32


@dataclass(frozen=True)
class Memory:
    store: Store
    embedder: Embedder
    team: str
    collection: str

    def collection_for(self, task_id: str, tenant: str | None = None) -> str:
        return _name_of(self.team, self.collection, task_id, tenant)

    async def exists(self, collection: str) -> bool:
        return await in_thread(partial(self.store.exists, collection, self.embedder.name))

    async def recall(self, context: Context, query: str, count: int) -> list[Json]:
        own = self.collection_for(context.task_id, context.tenant)
        shared = self.collection_for(context.task_id)
        if not any([await self.exists(each) for each in {own, shared}]):
            return []
        (vector,) = await self.embedder.embed([query], query=True)
        search = partial(self.store.nearest, own, shared, self.embedder.name, vector, count)
        return [
            {"text": passage.text, "source": passage.source, "score": round(score, 3)}
            for passage, score in await in_thread(search)
        ]

    async def remember(self, collection: str, text: str) -> None:
        await self.exists(collection)
        passages = [Passage(each) for each in split(text)]
        if new := await in_thread(partial(self.store.missing, collection, passages)):
            await self._add(collection, new)

    async def load(self, collection: str, notes: list[Passage]) -> None:
        """Embed new notes, then remove old ones. An interrupted load keeps its finished batches."""
        wanted = {passage.id: passage for passage in notes}
        held = await in_thread(partial(self.store.note_ids, collection))
        new = [passage for id, passage in wanted.items() if id not in held]
        for start in range(0, len(new), _BATCH):
            await self._add(collection, new[start : start + _BATCH])
        if gone := held - wanted.keys():
            await in_thread(partial(self.store.remove, collection, gone))

    async def _add(self, collection: str, passages: list[Passage]) -> None:
        vectors = await self.embedder.embed([passage.text for passage in passages])
        await in_thread(partial(self.store.add, collection, self.embedder.name, passages, vectors))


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


def _notes_of(setup: ToolSetup) -> list[Passage]:
    """The notes of every tool with this collection, so that no load removes another tool's."""
    own = setup.spec
    folders = {
        spec.notes
        for spec in setup.team.spec.tools.values()
        if spec.notes and (spec.collection, spec.url or "") == (own.collection, own.url or "")
    }
    return [each for folder in sorted(folders) for each in read_notes(setup.team.base, folder)]


async def _open(setup: ToolSetup) -> Memory:
    spec = setup.spec
    assert spec.collection
    for _, cause in _check(spec):
        raise setup.error(f"has a mistake in its settings. {cause}")
    try:
        store = await in_thread(partial(_open_store, setup))
        memory = Memory(store, await open_embedder(setup), setup.team.spec.team, spec.collection)
        if spec.collection != PER_TASK:
            collection = memory.collection_for("")
            await memory.exists(collection)
            if spec.notes:
                await memory.load(collection, await in_thread(partial(_notes_of, setup)))
    except OSError as error:
        raise setup.error(f"cannot open its collection. {error}") from None
    return memory


def _checked(text: str, what: str, limit: int) -> str:
    if not text.strip() or len(text) > limit or "\0" in text:
        raise ToolError(f"The {what} must be 1 to {limit:,} characters, not blank and without NUL.")
    return text


async def _open_recall(setup: ToolSetup) -> list[BoundTool]:
    spec, memory = setup.spec, await _open(setup)

    async def recall(query: str, context: Context) -> list[Json]:
        return await memory.recall(
            context,
            _checked(query, "query", MAX_QUERY_CHARACTERS),
            spec.max_results or DEFAULT_RESULTS,
        )

    scope = "what was remembered in this task" if spec.collection == PER_TASK else "stored notes"
    about = f"Search {scope} by meaning. The closest passages come first, relevant or not."
    # Results are untrusted, because an agent may have remembered text from a web page.
    return [replace(bind_function(setup.name, recall, spec.description or about), untrusted=True)]


async def _open_remember(setup: ToolSetup) -> list[BoundTool]:
    spec, memory = setup.spec, await _open(setup)

    async def remember(text: str, context: Context) -> str:
        collection = memory.collection_for(context.task_id, context.tenant)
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
    if spec.notes and spec.collection == PER_TASK:
        yield ("notes",), "`notes` cannot be loaded into each task. Give the `collection` a name."
    if model := spec.embeddings:
        yield from check_key_name(model.api_key_env, "embeddings")
        if model.name and model.local:
            yield ("embeddings",), "`embeddings` takes `name` (hosted) or `local`, not both."
        elif not model.name and (model.base_url or model.api_key_env):
            yield ("embeddings",), "`embeddings` at an endpoint needs the model's `name`."


_OPTIONAL = ("url", "notes", "embeddings")
RECALL = ToolKind("read", _open_recall, ("collection",), (*_OPTIONAL, "max_results"), _check)
REMEMBER = ToolKind(
    "idempotent", _open_remember, ("collection",), _OPTIONAL, _check, keeps=_keeps, forget=_forget
)
