"""Checks the settings that say what a tool may reach. Nothing is started or connected to."""

import re
from collections.abc import Iterator

from callboard._teamfile.problems import Finding
from callboard._teamfile.tree import Where
from callboard.actors.tools.files import for_task
from callboard.actors.tools.toolbox import BUILTINS
from callboard.contracts.errors import CallboardError
from callboard.contracts.team import ToolSpec

_MCP_KEYS = ("allow", "env", "headers")
_WEB_URL = re.compile(r"(?i)https?://[^\s/?#]+\S*")
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")


def check_settings(where: Where, tool: ToolSpec) -> Iterator[Finding]:
    builtin = BUILTINS.get(tool.builtin or "")
    own = builtin.keys if builtin else _MCP_KEYS if tool.mcp is not None else ()
    for key in sorted(tool.model_fields_set - set(own)):
        takers = [name for name, each in BUILTINS.items() if key in each.keys]
        if takers := takers + ["an `mcp` server"] * (key in _MCP_KEYS):
            yield Finding((*where, key), f"`{key}` is only for {', '.join(takers)}. Remove it.")
    for key in builtin.required if builtin else ():
        if not getattr(tool, key):
            yield Finding(where, f"{tool.builtin} needs `{key}`, which says what it may reach.")
    for n, root in enumerate(tool.roots or ()):
        if not root.strip() or re.search(r"\{[{%]|\\|\x00", for_task(root, "id")):
            cause = "A root is a path, with / between folders and no template but {{ task_id }}."
            yield Finding((*where, "roots", n), cause)
    if builtin and builtin.factory is None and tool.approval:
        cause = f"{tool.builtin} does not act, and takes no `approval`. Remove it."
        yield Finding((*where, "approval"), cause)
    yield from check_key_name(where, tool.api_key_env)
    yield from _check_search(where, tool)
    yield from _check_hosts(where, tool)
    yield from _check_memory(where, tool)
    if tool.mcp is not None:
        yield from _check_server(where, tool)


def check_key_name(where: Where, api_key_env: str | None) -> Iterator[Finding]:
    if api_key_env and not re.fullmatch(r"[A-Za-z_]\w*", api_key_env):
        yield Finding(
            (*where, "api_key_env"),
            "`api_key_env` is the name of a variable, such as OPENAI_API_KEY, and not the key.",
        )


def _check_search(where: Where, tool: ToolSpec) -> Iterator[Finding]:
    if tool.builtin != "web_search":
        return
    if tool.provider == "searxng" and not tool.url:
        yield Finding(where, "searxng needs `url`, the address of your SearXNG server.")
    elif tool.url is not None and not _WEB_URL.fullmatch(tool.url):
        yield Finding((*where, "url"), "`url` must start with http:// or https://.")


def _check_hosts(where: Where, tool: ToolSpec) -> Iterator[Finding]:
    for n, host in enumerate(tool.hosts or ()):
        from callboard.actors.tools.web.hosts import Hosts

        try:
            Hosts([host])
        except CallboardError as error:
            yield Finding((*where, "hosts", n), error.message)


def _check_memory(where: Where, tool: ToolSpec) -> Iterator[Finding]:
    if tool.collection and not re.fullmatch(r"[a-z][a-z0-9_]*", tool.collection):
        cause = "A `collection` is a name in a-z, 0-9 and _, or `task` for one per task."
        yield Finding((*where, "collection"), cause)
    if tool.notes and tool.collection == "task":
        cause = "`notes` cannot be loaded into each task. Give the `collection` a name."
        yield Finding((*where, "notes"), cause)
    if model := tool.embeddings:
        where = (*where, "embeddings")
        yield from check_key_name(where, model.api_key_env)
        if model.name and model.local:
            yield Finding(where, "`embeddings` takes `name` (hosted) or `local`, not both.")
        elif not model.name and (model.base_url or model.api_key_env):
            yield Finding(where, "`embeddings` at an endpoint needs the model's `name`.")


def _check_server(where: Where, tool: ToolSpec) -> Iterator[Finding]:
    """No value is quoted, since any of them may be a secret."""
    if isinstance(tool.mcp, str):
        if not _WEB_URL.fullmatch(tool.mcp):
            cause = "`mcp` is an http:// or https:// URL, or a command as a list: [uvx, a-server]."
            yield Finding((*where, "mcp"), cause)
        elif tool.env:
            cause = "`env` is for a server that is started here. One at a URL takes `headers`."
            yield Finding((*where, "env"), cause)
    elif not tool.mcp or not tool.mcp[0].strip():
        yield Finding((*where, "mcp"), "The command is empty. Write it as [uvx, a-server].")
    elif tool.headers:
        cause = "`headers` is for a server at a URL. One that is started here takes `env`."
        yield Finding((*where, "headers"), cause)
    if tool.allow == []:
        cause = "`allow` is empty, so nothing would be offered. List tools, or remove it for all."
        yield Finding((*where, "allow"), cause)
    for name in tool.env or ():
        if not re.fullmatch(r"[^=\x00]+", name):
            yield Finding((*where, "env"), "Write each variable as NAME: value, with no = sign.")
    for name, value in (tool.headers or {}).items():
        if not _HEADER_NAME.fullmatch(name):
            yield Finding((*where, "headers"), "Write each header as Name: value.")
        elif not _HEADER_VALUE.fullmatch(value):
            yield Finding(
                (*where, "headers", name),
                f"The header {name} must be one line of ASCII, not empty and with no space at "
                "either end. If it comes from a variable, check that variable's value.",
            )
