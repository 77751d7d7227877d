"""What has been released is kept: surface.txt may gain lines, and never lose one."""

import ast
import dataclasses
import json
import shutil
from functools import partial

import msgspec
import pytest
from fastapi import FastAPI
from release import snapshot

import callboard
from callboard._cli import entry, terminal
from callboard._evals import cases
from callboard._operations.verification import Verification
from callboard.actors.tools import files
from callboard.actors.tools.builtin import BUILTINS
from callboard.actors.tools.sql import tool as sql_tool
from callboard.actors.watchdog import webhook
from callboard.contracts.team import TeamSpec
from support.error_codes import source_trees
from support.surface import Item, NotCoveredError, surface
from support.surface.builtin_tools import builtin_tools
from support.surface.commands import command_functions, command_line
from support.surface.fallbacks import fallback_constants, fallback_effects
from support.surface.gateway import routes
from support.surface.json_output import json_output
from support.surface.python import python_names
from support.surface.schemas import file_keys
from support.surface.webhook import webhook_events

# On one worker, so that the surface is collected once.
pytestmark = [pytest.mark.full, pytest.mark.xdist_group("surface")]


@pytest.fixture(scope="module")
def items():
    return surface()


@pytest.fixture
def breaks(items):
    """The breaks in some subjects, once a test has changed the code."""
    before = {item.name: item.traits for item in items}

    def found(*subjects):
        now = surface(*subjects)
        kinds = {item.name.split()[0] for item in now}
        kept = {name: traits for name, traits in before.items() if name.split()[0] in kinds}
        return set(snapshot.breaks(kept, now))

    return found


def test_nothing_public_has_been_removed_or_narrowed(items):
    if broken := snapshot.breaks(snapshot.read(), items):
        pytest.fail("\n".join(["Users rely on these. Put them back:", *broken]), pytrace=False)


def test_everything_public_is_in_the_snapshot(items):
    if new := snapshot.additions(snapshot.read(), items):
        advice = f"If these are to be public for good, run: {snapshot.COMMAND}"
        pytest.fail("\n".join([*new, advice]), pytrace=False)


def test_callboard_exports_few_names():
    assert len(callboard.__all__) <= 21


def test_each_kind_of_break_in_the_real_code_is_named(breaks, monkeypatch):
    async def tasks(self, limit=100, status=None): ...

    async def reject(self, id, reason, *, by): ...

    monkeypatch.delattr(callboard.Team, "run_sync")
    monkeypatch.setattr(callboard.Client, "tasks", tasks)
    monkeypatch.setattr(callboard.Client, "reject", reject)
    monkeypatch.delitem(entry.COMMANDS, "Decide")

    assert {
        "python callboard.Team.run_sync has been removed.",
        "python callboard.Client.tasks(limit) has moved from position 2.",
        "python callboard.Client.reject(reason) has become required.",
        "python callboard.Client.reject(by) is new and required. Give it a default.",
        "cli approve --retry has been removed.",
    } <= breaks(python_names, command_line)


def test_a_changed_default_is_named(breaks, monkeypatch):
    def limit_of_tasks(document):
        parameters = document["paths"]["/v1/tasks"]["get"]["parameters"]
        return next(each["schema"] for each in parameters if each["name"] == "limit")

    def changing(function, change):
        def changed(*arguments, **keywords):
            change(document := function(*arguments, **keywords))
            return document

        return changed

    def retry_more(schema):
        schema["$defs"]["AgentSpec"]["properties"]["retries"]["default"] = 3

    class FileSpec(cases._FileSpec, frozen=True):
        input_column: str = "text, mostly"

    openapi = changing(FastAPI.openapi, lambda made: limit_of_tasks(made).update(default=7))
    monkeypatch.setattr(FastAPI, "openapi", openapi)
    monkeypatch.setattr(
        TeamSpec, "model_json_schema", changing(TeamSpec.model_json_schema, retry_more)
    )
    monkeypatch.setattr(cases, "_FileSpec", FileSpec)
    monkeypatch.setattr(callboard.Client.tasks, "__defaults__", (None, 50))
    monkeypatch.setitem(command_functions()["serve"].__kwdefaults__, "port", 8080)
    monkeypatch.setattr(sql_tool, "DEFAULT_ROWS", 20)
    monkeypatch.setattr(sql_tool, "DEFAULT_SECONDS", 5.0)

    fallbacks = (fallback_constants, fallback_effects)
    assert breaks(python_names, file_keys, command_line, routes, *fallbacks) == {
        "python callboard.Client.tasks(limit) has changed its default from 100 to 50.",
        "team agents.*.retries has changed its default from 2 to 3.",
        'eval file input_column has changed its default from "input" to "text,mostly".',
        "cli serve --port has changed its default from 8000 to 8080.",
        "http GET /v1/tasks query.limit has changed its default from 100 to 7.",
        "fallback DEFAULT_ROWS has changed its default from 200 to 20.",
        "fallback DEFAULT_SECONDS has changed its default from 30.0 (2) to 5.0.",
    }


def test_a_fields_changed_default_is_named_and_a_new_field_is_no_break(breaks, monkeypatch):
    class Usage(callboard.Usage, frozen=True):
        usd: float | None = None
        cached_tokens: int = 0

    Usage.__module__ = callboard.Usage.__module__
    monkeypatch.setattr(callboard, "Usage", Usage)
    # The class is defined here, and its source is looked for in the module that it claims.
    monkeypatch.setattr("support.surface.python._attributes", lambda kind: ())

    assert {each for each in breaks(python_names) if "Usage" in each} == {
        "python callboard.Usage(usd) has changed its default from 0.0 to None.",
        "python callboard.Usage.usd has changed its default from 0.0 to None.",
    }


def test_a_change_to_a_built_in_tool_is_named(breaks, monkeypatch):
    def read_file(file: str): ...

    def list_files(path: str = "notes"): ...

    bind, changed = files.bind_function, {"read_file": read_file, "list_files": list_files}
    monkeypatch.setattr(
        files, "bind_function", lambda name, real, about: bind(name, changed.get(name, real), about)
    )
    once = dataclasses.replace(BUILTINS["write_file"], effect="once")
    monkeypatch.setitem(BUILTINS, "write_file", once)
    monkeypatch.delitem(BUILTINS, "ask_human")

    assert breaks(builtin_tools) == {
        "builtin read_file path has been removed.",
        "builtin read_file file is new and required. Give it a default.",
        'builtin list_files path has changed its default from "." to "notes".',
        "builtin write_file was 'effect idempotent', and is now 'effect once'.",
        "builtin ask_human has been removed.",
        "builtin ask_human question has been removed.",
    }


def test_a_field_that_a_webhook_event_loses_is_named(breaks, monkeypatch):
    async def post_less(url, headers, body, post=webhook.post_once):
        event = json.loads(body)
        for question in event["data"].get("waiting_for", ()):
            del question["kind"]
        event["data"].pop("breaker", None)
        return await post(url, headers, json.dumps(event).encode())

    monkeypatch.setattr(webhook, "post_once", post_less)

    assert breaks(webhook_events) == {
        "webhook task.waiting data.waiting_for[].kind has been removed.",
        "webhook breaker.opened data.breaker has been removed.",
    }


def test_a_webhook_event_that_no_run_causes_is_refused(monkeypatch):
    monkeypatch.setitem(source_trees(), "callboard.new", ast.parse("Notify('task.paused', {})"))

    with pytest.raises(NotCoveredError, match=r"causes the event task\.paused"):
        surface(webhook_events)


def test_a_field_that_json_output_loses_is_named(breaks, monkeypatch):
    class Checked(msgspec.Struct, omit_defaults=True):
        id: str
        entries: int = 0

    def out_json(value, real=terminal.out_json):
        if isinstance(value, dict) and "dry_run" in value:
            del value["bytes"]
        elif isinstance(value, Verification):
            value = {"ok": value.ok, "tasks": [Checked("done", 1)]}
        real(value)

    monkeypatch.setattr(terminal, "out_json", out_json)

    assert {
        "json purge bytes has been removed.",
        "json verify tasks[].faults[].code has been removed.",
        "json verify tasks[].entries is no longer 'always there'.",
    } <= breaks(partial(json_output, services=False))


def test_json_output_that_no_run_reaches_is_refused(monkeypatch):
    commands = [*entry.COMMANDS["Look"], ("history", "tasks:tasks", "A new command.")]
    monkeypatch.setitem(entry.COMMANDS, "Look", commands)
    new_flag = ast.parse("if shared.json and new_flag:\n    terminal.out_json({})")
    monkeypatch.setitem(source_trees(), "callboard.new", new_flag)

    with pytest.raises(NotCoveredError, match=r"--json of: history, callboard\.new line 2\."):
        surface(partial(json_output, services=False))


def test_updating_adds_lines_and_drops_none_unless_told_to(items, tmp_path):
    file = shutil.copy(snapshot.FILE, tmp_path / "surface.txt")
    snapshot.update(file, items, allow_breaks=True)
    more = [*items, Item("cli run --new", ("optional",), "cli run")]

    assert snapshot.additions(snapshot.read(file), more) == ["cli run --new  # optional"]
    assert snapshot.update(file, more) is None
    assert "cli run --new has been removed." in snapshot.update(file, items)
    assert "cli run --new" in snapshot.read(file)
    assert snapshot.update(file, items, allow_breaks=True) is None
    assert "cli run --new" not in snapshot.read(file)
