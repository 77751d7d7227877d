"""A model chooses what to look for, and code fetches it, so no figure is retold on its way."""

from typing import Any

from callboard import Context


async def search(question: str, context: Context) -> Any:
    chosen = await context.ask("keywords", question)
    return await context.call("web_search", query=chosen["query"])


async def read_notes(question: str, context: Context) -> dict[str, str]:
    paths = await context.call("list_files")
    chosen = await context.ask("librarian", {"files": paths, "question": question})
    wanted = [path for path in paths if path in chosen["files"]]
    return {path: await context.call("read_file", path=path) for path in wanted}
