"""The built-ins `recall` and `remember`. The team file chooses the collection, never the model."""

import re
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial

from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.threads import in_thread
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.builtin import bad_tool, require
from callboard.actors.tools.memory.embeddings import Embedder, open_embedder
from callboard.actors.tools.memory.notes import Passage, read_notes, split
from callboard.actors.tools.memory.store import PostgresStore, SqliteStore, Store
from callboard.actors.tools.postgres import PostgresAddress, is_postgres
from callboard.actors.tools.python import bind_function
from callboard.contracts.base import Json
from callboard.contracts.errors import ToolError
from callboard.contracts.values import key_of

PER_TASK = "task"
DEFAULT_RESULTS = 5
MAX_QUERY_CHARACTERS = 2_000
MAX_TEXT_CHARACTERS = 20_000
_BATCH = 32
_NAME = re.compile(r"[a-z][a-z0-9_]*")


@dataclass(frozen=True)
class Memory:
    store: Store
    embedder: Embedder
    team: str
    collection: str

    def collection_for(self, task_id: str) -> str:
        name = f"{self.team}/{self.collection}"
        return f"{name}/{key_of(task_id)}" if self.collection == PER_TASK else name

    async def exists(self, collection: str) -> bool:
        return await in_thread(partial(self.store.exists, collection, self.embedder.name))

    async def recall(self, collection: str, query: str, count: int) -> list[Json]:
        if not await self.exists(collection):
            return []
        (vector,) = await self.embedder.embed([query], query=True)
        search = partial(self.store.nearest, collection, self.embedder.name, vector, count)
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
        """Embeds only what is new. An interrupted load keeps its batches, and removes nothing."""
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


def _open_store(name: str, definition: Definition) -> Store:
    url = definition.tool_spec(name).url
    if url and not is_postgres(url):
        raise bad_tool(name, "takes only a postgresql:// url. Leave it out to use SQLite.")
    require(name, "memory", *(["psycopg"] if url else ["apsw", "sqlite_vec"]))
    store = (
        PostgresStore(PostgresAddress.parse(name, url))
        if url
        else SqliteStore(definition.home / "memory.db")
    )
    store.prepare()
    return store


def _notes_of(name: str, definition: Definition) -> list[Passage]:
    """From every tool of the same collection, so that one's load does not undo another's."""
    own = definition.tool_spec(name)
    folders = {
        spec.notes
        for spec in definition.spec.tools.values()
        if spec.notes and (spec.collection, spec.url or "") == (own.collection, own.url or "")
    }
    return [each for folder in sorted(folders) for each in read_notes(definition.base, folder)]


async def _open(name: str, definition: Definition, resources: AsyncExitStack) -> Memory:
    spec = definition.tool_spec(name)
    if not spec.collection or not _NAME.fullmatch(spec.collection):
        raise bad_tool(name, "needs a `collection` in a-z, 0-9 and _, or `task` for one per task.")
    if spec.notes and spec.collection == PER_TASK:
        raise bad_tool(name, "cannot load `notes` into each task. Give the `collection` a name.")
    try:
        store = await in_thread(partial(_open_store, name, definition))
        embedder = await open_embedder(name, definition, resources)
        memory = Memory(store, embedder, definition.spec.team, spec.collection)
        if spec.collection != PER_TASK:
            collection = memory.collection_for("")
            await memory.exists(collection)
            if spec.notes:
                await memory.load(collection, await in_thread(partial(_notes_of, name, definition)))
    except OSError as error:
        raise bad_tool(name, f"cannot open its collection. {error}") from None
    return memory


def _checked(text: str, what: str, limit: int) -> str:
    if not text.strip() or len(text) > limit or "\0" in text:
        raise ToolError(f"The {what} must be 1 to {limit:,} characters, not blank and without NUL.")
    return text


async def open_recall(
    name: str, definition: Definition, resources: AsyncExitStack
) -> list[BoundTool]:
    spec, memory = definition.tool_spec(name), await _open(name, definition, resources)

    async def recall(query: str, context: Context) -> list[Json]:
        return await memory.recall(
            memory.collection_for(context.task_id),
            _checked(query, "query", MAX_QUERY_CHARACTERS),
            spec.max_results or DEFAULT_RESULTS,
        )

    scope = "what was remembered in this task" if spec.collection == PER_TASK else "stored notes"
    about = f"Search {scope} by meaning. The closest passages come first, relevant or not."
    # What an agent remembered may have come from a page that it read.
    return [replace(bind_function(name, recall, spec.description or about), untrusted=True)]


async def open_remember(
    name: str, definition: Definition, resources: AsyncExitStack
) -> list[BoundTool]:
    spec, memory = definition.tool_spec(name), await _open(name, definition, resources)

    async def remember(text: str, context: Context) -> str:
        collection = memory.collection_for(context.task_id)
        await memory.remember(collection, _checked(text, "text", MAX_TEXT_CHARACTERS))
        return "Remembered."

    scope = "the rest of this task" if spec.collection == PER_TASK else "this and later tasks"
    about = f"Keep a fact for {scope}. Write it so that it makes sense on its own."
    return [bind_function(name, remember, spec.description or about)]
