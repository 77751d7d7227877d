"""The names under which an MCP server's tools are offered. Providers allow fewer than MCP does."""

import re
from collections import Counter
from collections.abc import Iterable

from callboard.contracts.values import digest

LONGEST_NAME = 64
_SUFFIX_CHARACTERS = 8


def usual_name(name: str, prefix: str | None) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", (prefix or "") + name)[:LONGEST_NAME] or "_"


def offered_names(names: Iterable[str], prefix: str | None) -> dict[str, str]:
    """Map each of a server's names to a distinct one, whatever their order.

    Of tools that would share a name, one that needed no change keeps it. Each other gets a digest
    of its own name at the end, so every process gives it the same.
    """
    usual = {name: usual_name(name, prefix) for name in names}
    uses = Counter(usual.values())
    for name, offered in usual.items():
        if uses[offered] > 1 and offered != (prefix or "") + name:
            suffix = "_" + digest(name)[:_SUFFIX_CHARACTERS]
            usual[name] = offered[: LONGEST_NAME - len(suffix)] + suffix
    return usual
