"""The official conformance suite and the official JavaScript client, on loopback."""

import asyncio
import json
import os
import re
import subprocess
from fnmatch import fnmatch
from pathlib import Path

import pytest

from support.cli import COMMAND
from support.files import png
from support.gateway import Gateway
from support.manual import ROOT
from support.mcp_clients import REVISIONS, bank, paid

pytestmark = pytest.mark.full
FIXTURES = f"""
from callboard import Context, File, ToolError

IMAGE = File({png()!r})
NOTE = File(b"A note.", "text/plain")


def text(_): return "This is a simple text response for testing."
def image(_): return IMAGE
def audio(_): return File(b"RIFF", "audio/wav")
def resource(_): return NOTE
def mixed(_): return [IMAGE, NOTE]
def error(_): raise ToolError("This tool intentionally returns an error for testing")
async def ask(_, context: Context): return await context.call("ask_human", question="Name?")
"""
AGENTS = ("text", "image", "audio", "resource", "mixed", "error", "ask")
ASKS = "test_input_required_result_"
FLOWS = {
    "test_simple_text": ["text"],
    "test_image_content": ["image"],
    "test_audio_content": ["audio"],
    "test_embedded_resource": ["resource"],
    "test_multiple_content_types": ["mixed"],
    "test_error_handling": ["error"],
    "test_tool_with_progress": ["text"],
    "test_elicitation": ["ask"],
    "test_streaming_elicitation": ["ask"],
    "test_logging_tool": ["text"],
    f"{ASKS}elicitation": [{"agent": "ask", "as": "user_name"}],
    f"{ASKS}request_state": ["ask"],
    f"{ASKS}tampered_state": ["ask"],
    f"{ASKS}multi_round": ["ask", {"agent": "ask", "as": "again"}],
    "json_schema_2020_12_tool": ["text"],
    "with_header": ["text"],
}
"""The tools that the suite calls, each as an ordinary flow."""
ACCEPTS = {
    "json_schema_2020_12_tool": {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "$defs": {"address": {"$anchor": "place", "type": "string"}},
        "properties": {"to": {"$ref": "#/$defs/address"}, "fax": {}, "urgent": {}},
        "allOf": [{"anyOf": [{"required": ["to"]}, {"required": ["fax"]}]}],
        "if": {"required": ["urgent"]},
        "then": {"required": ["fax"]},
        "else": {"required": ["to"]},
        "additionalProperties": False,
    },
    "with_header": {
        "type": "object",
        "properties": {"region": {"type": "string", "x-mcp-header": "Region"}},
    },
}
SUITE_TEAM = {
    "agents": {name: {"python": f"fixtures.py:{name}", "tools": ["ask_human"]} for name in AGENTS},
    "flows": {"main": ["text"], **FLOWS},
    "expose": {name: {"accepts": ACCEPTS.get(name, {"type": "object"})} for name in FLOWS},
    "limits": {"requests_per_minute": 10_000},
}


async def node(*arguments, input=""):
    tools = Path(os.environ["NODE_TOOLS"])
    return await asyncio.to_thread(
        subprocess.run,
        [tools / "node", *arguments],
        input=input,
        env=os.environ | {"NODE_PATH": str(tools / "node_modules")},
        capture_output=True,
        text=True,
        timeout=110,
    )


def with_token(app, token):
    """The suite has no option for a header, so its requests get one as a proxy would add it."""

    async def adding(scope, receive, send):
        headers = [*scope["headers"], (b"authorization", f"Bearer {token}".encode())]
        await app(scope | {"headers": headers}, receive, send)

    return adding


def exclusions():
    """The manual's table: patterns of scenarios, or of `scenario:check`."""
    table = (ROOT / "docs/reference/mcp.md").read_text().partition("| Excluded |")[2]
    cells = [row.split("|")[1] for row in table.splitlines()[2:] if row.startswith("|")]
    return [name for cell in cells for name in re.findall(r"`([^`]+)`", cell)]


def _covers(exclusion, check):
    return exclusion == check or fnmatch(check.partition(":")[0], exclusion)


async def test_the_conformance_suite_passes_but_for_what_the_manual_excludes(tmp_path):
    suite = Path(os.environ["NODE_TOOLS"], "node_modules/@modelcontextprotocol/conformance")
    (tmp_path / "fixtures.py").write_text(FIXTURES)
    async with Gateway(tmp_path, SUITE_TEAM) as gateway:
        gateway.app.add_middleware(with_token, token=gateway.tokens["operator"])
        for revision in REVISIONS:
            options = ["--url", f"{gateway.url}/mcp", "--spec-version", revision, "--suite", "all"]
            options += ["--timeout", "100000", "--output-dir", tmp_path / revision]
            ran = await node(suite / "dist/index.js", "server", *options)
            assert "SUMMARY" in ran.stdout, ran.stdout + ran.stderr

    passed, failed = set(), {}
    for file in tmp_path.glob("*/*/checks.json"):
        scenario = re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.*", file.parent.name)[1]
        for check in json.loads(file.read_text()):
            if check["status"] == "SUCCESS":
                passed.add((file.parts[-3], scenario, check["id"]))
            elif check["status"] in ("FAILURE", "WARNING"):
                failed[f"{scenario}:{check['id']}"] = check.get("errorMessage")
    excused = {name: [n for n in failed if _covers(name, n)] for name in exclusions()}
    assert {n: why for n, why in failed.items() if not any(n in e for e in excused.values())} == {}
    assert [name for name, checks in excused.items() if not checks] == []
    assert {revision for revision, _, check in passed if check == "tools-list"} == {*REVISIONS}
    print(f"{len(passed)} checks passed, and {len(failed)} are excluded.")


async def test_the_javascript_client_runs_a_task_over_stdio_and_http(tmp_path):
    async with bank(tmp_path) as gateway:
        http = {"url": f"{gateway.url}/mcp", "token": gateway.tokens["operator"]}
        stdio = {
            "command": {"command": COMMAND, "args": ["mcp", "--no-actors"], "cwd": str(tmp_path)}
        }
        runs = [way | {"revision": revision} for way in (http, stdio) for revision in REVISIONS]
        runs = [run | {"input": f"refund {order}"} for order, run in enumerate(runs)]

        ran = await node(Path(__file__).with_name("client.cjs"), input=json.dumps(runs))

    assert (ran.returncode, ran.stderr, paid(tmp_path)) == (0, "", ["0", "1", "2", "3"])
    for order, (run, seen) in enumerate(zip(runs, json.loads(ran.stdout), strict=True)):
        assert (seen["revision"], len(seen["forms"])) == (run["revision"], 1)
        assert seen["outputs"] == [f"paid {order}", {"order": 7, "size": 0}]
        assert "teller calls refund." in seen["progress"]
