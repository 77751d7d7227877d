"""An MCP server's settings. The MCP SDK is imported only when a server is opened."""

import re

from callboard.actors.tools.base import HTTP_URL, BoundTool, Issues, ToolKind, ToolSetup
from callboard.contracts.team import ToolSpec

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[!-~]([ -~]*[!-~])?")
_PREFIX = re.compile(r"[A-Za-z0-9_-]{1,32}")
_COMPARED_WITH_TOOL = re.compile(
    r"""(?<![\w.])tool\s*(?:[=!]=|(?:not\s+)?in\b|\.startswith\()\s*('[^']*'|"[^"]*"|[\[(][^\])]*)"""
    r"""|('[^']*'|"[^"]*")\s*[=!]=\s*tool\b(?![.\[])"""
)


async def _open(setup: ToolSetup) -> list[BoundTool]:
    setup.require("mcp", "mcp")
    from callboard.actors.tools.mcp_tools import open_server

    return await open_server(setup)


def _check(spec: ToolSpec) -> Issues:
    """No message quotes a value, since any of them may be a secret."""
    if isinstance(spec.mcp, str):
        if not HTTP_URL.fullmatch(spec.mcp):
            cause = "`mcp` is an http:// or https:// URL, or a command as a list: [uvx, a-server]."
            yield ("mcp",), cause
        elif spec.env:
            yield (
                ("env",),
                "`env` is for a server that is started here. One at a URL takes `headers`.",
            )
    elif not spec.mcp or not spec.mcp[0].strip():
        yield ("mcp",), "The command is empty. Write it as [uvx, a-server]."
    elif spec.headers:
        yield (
            ("headers",),
            "`headers` is for a server at a URL. One that is started here takes `env`.",
        )
    if spec.allow == []:
        yield (
            ("allow",),
            "`allow` is empty, so nothing would be offered. List tools, or remove it for all.",
        )
    if spec.prefix is not None:
        yield from _check_prefix(spec.prefix, spec)
    if not all(re.fullmatch(r"[^=\x00]+", name) for name in spec.env or ()):
        yield ("env",), "Write each variable as NAME: value, with no = sign."
    yield from check_headers(spec.headers or {})


def check_headers(headers: dict[str, str]) -> Issues:
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            yield ("headers",), "Write each header as Name: value."
        elif not _HEADER_VALUE.fullmatch(value):
            yield (
                ("headers", name),
                f"The header {name} must be one line of ASCII, not empty and with no space at "
                "either end. If it comes from a variable, check that variable's value.",
            )


def _check_prefix(prefix: str, spec: ToolSpec) -> Issues:
    if not _PREFIX.fullmatch(prefix):
        yield ("prefix",), "`prefix` is 1 to 32 letters, digits, _ or -, such as crm_."
        return
    when = (spec.approval.when if spec.approval else None) or ""
    for compared in _COMPARED_WITH_TOOL.findall(when):
        for name in re.findall(r"""['"]([^'"]*)['"]""", "".join(compared)):
            # Such a test is never true, so the call would go through without approval.
            if not name.startswith(prefix) and not prefix.startswith(name):
                cause = f"`tool` starts with the `prefix`. Write '{prefix}{name}' for '{name}'."
                yield ("approval", "when"), cause


MCP = ToolKind(
    "once", _open, optional=("allow", "env", "headers", "prefix", "optional"), check=_check
)
