"""What each command prints with `--json`, found by running every one.

Two checks keep the runs complete. Every command must have been run, and so must every place in the
source that prints JSON, which catches a new flag with an output of its own.
"""

import ast
import json
import os
import signal
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from unittest import mock

from callboard._cli import terminal
from callboard.contracts.files import File, Files
from support.cli import Cli
from support.error_codes import source_trees
from support.model_server import echo
from support.processes import MAIN, Process, PythonProcess, until
from support.receiver import receiving
from support.servers import NatsServer
from support.surface.commands import command_functions
from support.surface.items import Item, NotCoveredError
from support.surface.running import calls, scratch_team, succeed
from support.surface.shapes import shapes

_TEAM = {
    "agents": {"my_writer": {"instructions": "writer"}},
    "flows": {"main": ["my_writer"], "gated": [{"gate": "blocking"}]},
    "schedules": {"my_report": {"cron": "0 3 29 2 *"}},
    "expose": {"main": {}},
}
# These run until they are stopped, so each gets a process. The text in its log says it is ready.
_SERVICES = {
    "up": ((), "All actors are ready"),
    "actor": (("router",), "Ready"),
    "serve": (("--port", "0"), "Serving on"),
    "mcp": ((), "Serving over stdio"),
}


class _Runs:
    """Runs commands with `--json`, and keeps what they print."""

    def __init__(self, cli: Cli):
        self.cli = cli
        self.commands = command_functions()
        self.ran = set()
        self.samples = []
        self.reached = set()
        """The module and line of each call on the way to printing JSON."""
        self._values = {}

    def __call__(self, command: str, *arguments, code=0, form=""):
        """`form` names an output that is unlike the command's usual one."""
        with mock.patch.object(terminal, "json_text", self._watching(terminal.json_text)):
            ran = succeed(self.cli, *command.split(), *arguments, "--json", code=code)
        self.keep(command, ran.out, form)
        return ran

    def keep(self, command: str, printed: str, form=""):
        self.ran.add(command)
        name = "json error" if form == "error" else f"json {command} {form}".strip()
        for line in printed.splitlines():
            self.samples.append((name, self._values.get(line) or json.loads(line)))

    def _watching(self, json_text):
        """Keeps the value behind each text, as its types give fields that the text leaves out."""

        def watched(value, *arguments, **options):
            frame = sys._getframe()
            while frame := frame.f_back:
                self.reached.add((frame.f_globals.get("__name__"), frame.f_lineno))
            self._values[text := json_text(value, *arguments, **options)] = value
            return text

        return watched


def json_output(*, services: bool = True) -> Iterator[Item]:
    """Without `services` it is quicker, and leaves out the commands that need a process."""
    with scratch_team(_TEAM, echo) as (cli, _), ExitStack() as stack:
        run = _Runs(cli)
        _building(run)
        started = {name: _start(cli, name, stack) for name in _SERVICES if services}
        for steps in (_running, _deciding, _chatting, _improving, _operating, _keys):
            steps(run)
        for name, process in started.items():
            run.keep(name, _printed_by(process, _SERVICES[name][1]))
    _require_all(run)
    yield from shapes(run.samples)


def _building(run):
    (run.cli.folder / "new").mkdir()
    run.cli.write("new/.gitignore", "Mine.")
    run("init", "new")
    team = json.loads((run.cli.folder / "team.yaml").read_text())
    team["models"]["default"]["api_key_env"] = "CALLBOARD_NOT_SET"
    run.cli.write("warned.yaml", json.dumps(team))
    run("check", "--team", "warned.yaml", "--graph", "--permissions")
    run("keys")


def _running(run):
    run("run", "go", "--id", "done")
    run("submit", "go", "--id", "queued")
    run("resume")
    run("resume", "done", form="ID")
    run.cli.write("rows.jsonl", '"one"\n')
    run("run", "--each", "rows.jsonl", form="--each")
    run("submit", "--each", "rows.jsonl", form="--each")
    run("tasks")
    run("usage", "--by", "flow")
    run("show", "done")
    run("show", "done", "--prompts", form="--prompts")
    run("show", "unknown", code=2, form="error")
    run("health")
    run("schedules")
    run("verify")


def _deciding(run):
    for command in ("approve", "reject", "cancel"):
        run("run", "go", "--flow", "gated", "--id", command, code=3)
        run("approvals")
        run(command, command)
    run("signal", "done", "parcel")


def _chatting(run):
    for lines, flow, code, form in (
        (b"go\n", "main", 0, ""),
        (b"go\n", "gated", 3, ""),
        (b"\xff\n", "main", 1, "error"),
    ):
        (file := run.cli.folder / "lines").write_bytes(lines)
        with file.open() as stdin, mock.patch.object(sys, "stdin", stdin):
            run("chat", "--flow", flow, code=code, form=form)


def _improving(run):
    cli = run.cli
    record = succeed(cli, "export", "done", "--format", "record", "--json").out
    # What is inside is a stored format, which the stored releases hold.
    run.keep("export", json.dumps(dict.fromkeys(json.loads(record))), "--format record")
    cli.write("record.json", record)
    run("replay", "record.json")
    team = (cli.folder / "team.yaml").read_text()
    cli.write("changed.yaml", team.replace('"writer"', '"poet"'))
    run("replay", "record.json", "--team", "changed.yaml", code=1)
    run("fork", "done", "--from", "my_writer")
    succeed(cli, "run", "go", "--id", "poor", "--budget", '{"tokens": 1}', code=1)
    run("retry", "poor")
    cli.write("cases.yaml", "cases:\n  - {input: hello}\n")
    run("eval", "cases.yaml")
    run("eval", "cases.yaml", "--add", "done", form="--add")


def _operating(run):
    run("export", "done", form="--format audit")
    run.cli.write("note.txt", "A note.")
    succeed(run.cli, "submit", "--attach", "note.txt", "--id", "filed")
    ref = Files().add(File(b"A note.", name="note.txt"))["$file"]["ref"]
    run("export", "filed", "--file", ref, form="--file")
    otlp = ("export", "done", "--format", "otlp")
    with receiving() as collector:
        where = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": collector.url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf",
        }
        with mock.patch.dict(os.environ, where):
            run(*otlp, form="--format otlp")
    run("purge", "--older-than", "30d", "--dry-run")
    with closing(sqlite3.connect(run.cli.folder / ".callboard/store.db")) as store, store:
        store.execute("DELETE FROM status")
    run(*otlp, code=1, form="--format otlp")


def _keys(run):
    run("keys add", "my_clerk", "--role", "submit")
    run("keys token", "my_clerk")
    run("keys rotate", "my_clerk")
    run("keys revoke", "my_clerk")
    run("keys export", "exported")
    with NatsServer(run.cli.folder / "nats") as server:
        run("keys provision", "--bus", server.url)


def _start(cli: Cli, name: str, stack: ExitStack) -> Process:
    """With keys and a store of its own, so that it takes none of the other commands' work."""
    command = [MAIN, name, *_SERVICES[name][0], "--json"]
    env = os.environ | {"CALLBOARD_HOME": str(cli.folder / f"home-{name}")}
    process = PythonProcess(command, cli.folder, env)
    stack.callback(process.kill)
    return process


def _printed_by(process: Process, ready: str) -> str:
    until(lambda: ready in process.stderr or process.popen.poll() is not None, repr(ready))
    process.send(signal.SIGTERM)
    process.wait()
    assert ready in process.stderr, process.stderr
    return process.stdout


def _require_all(run: _Runs) -> None:
    missed = sorted(run.commands.keys() - run.ran - _SERVICES.keys())
    apart = {run.commands[name].__module__ for name in _SERVICES}
    places = [
        (module, node.lineno)
        for module, tree in source_trees().items()
        for node in ast.walk(tree)
        if calls(node, terminal.out_json.__name__) and module not in apart
    ]
    missed += [
        f"{module} line {line}" for module, line in places if (module, line) not in run.reached
    ]
    if missed:
        raise NotCoveredError(f"Add a run to {__name__} for the --json of: {', '.join(missed)}.")
