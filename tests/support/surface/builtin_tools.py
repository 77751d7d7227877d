"""Each built-in tool: the arguments that a model is sent, and the effect that `check` gives."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing

from callboard.actors.tools.builtin import BUILTINS
from support.surface.items import Item
from support.surface.running import scratch_team, succeed
from support.surface.schemas import schema_fields

_FILES = {"roots": ["notes"]}
_MEMORY = {"collection": "task", "embeddings": {"name": "unused", "base_url": "${MODEL_URL}"}}
# Enough to open each tool. None is called. One that needs settings and is not here fails the run.
_SETTINGS = {
    "read_file": _FILES,
    "list_files": _FILES,
    "write_file": _FILES,
    "http_get": {"hosts": ["127.0.0.1"]},
    "web_search": {"provider": "searxng", "url": "${MODEL_URL}"},
    "sql_query": {"url": "shop.db"},
    "recall": _MEMORY,
    "remember": _MEMORY,
}


def builtin_tools() -> Iterator[Item]:
    team = {
        "tools": {name: _SETTINGS[name] for name in BUILTINS if name in _SETTINGS},
        "agents": {"user": {"instructions": "user", "tools": list(BUILTINS)}},
    }
    with scratch_team(team) as (cli, model):
        (cli.folder / "notes").mkdir()
        with closing(sqlite3.connect(cli.folder / "shop.db")) as database:
            database.execute("CREATE TABLE orders (id)")
        rights = succeed(cli, "check", "--permissions", "--json").json["permissions"]["tools"]
        succeed(cli, "run", "go")
    for offered in (tool["function"] for tool in model.requests[0]["tools"]):
        path, schema = f"builtin {offered['name']}", offered["parameters"]
        yield Item(path, (f"effect {rights[offered['name']]['effect']}",))
        yield from schema_fields(path, schema, schema.get("$defs", {}), given=True, joint=" ")
