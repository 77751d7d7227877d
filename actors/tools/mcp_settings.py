"""The names under which an MCP server's tools are offered."""

import re


def offered_name(name: str) -> str:
    """Providers take fewer characters in a tool's name than MCP does."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:64] or "_"
