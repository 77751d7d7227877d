"""Defaults that no schema or signature shows, because the key is None until the code uses it."""

import ast
import re
from collections import Counter
from collections.abc import Iterator
from importlib import import_module

from support.error_codes import source_trees
from support.surface.items import Item
from support.surface.python import python_default
from support.surface.running import scratch_team, succeed


def fallback_constants() -> Iterator[Item]:
    """Each constant named DEFAULT_…, such as the rows of `sql_query`. Its module may change."""
    found = {}
    for module, tree in source_trees().items():
        for name in _assigned(tree):
            if re.fullmatch(r"_?DEFAULT_\w+", name):
                value = python_default(getattr(import_module(module), name))
                found.setdefault(name.lstrip("_"), Counter())[value] += 1
    for name, values in found.items():
        # Two modules may give one name the same value, and a change to either must show.
        again = [f"{value} ({n})" for value, count in values.items() for n in range(2, count + 1)]
        yield Item(f"fallback {name}", tuple(sorted([*values, *again])))


def _assigned(tree: ast.Module) -> Iterator[str]:
    for node in tree.body:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                yield name


def fallback_effects() -> Iterator[Item]:
    """The effect of a tool that declares none."""
    tools = {"python": {"python": "tools.py:act"}, "mcp": {"mcp": ["never-started"]}}
    team = {"tools": tools, "agents": {"user": {"instructions": "user", "tools": list(tools)}}}
    with scratch_team(team) as (cli, _):
        cli.write("tools.py", 'def act() -> None:\n    """Act."""\n')
        rights = succeed(cli, "check", "--permissions", "--json").json["permissions"]["tools"]
    for kind in tools:
        yield Item(f"fallback effect of {kind} tools", (python_default(rights[kind]["effect"]),))
