import json
import logging

import pytest

from callboard.contracts.errors import CallboardError
from callboard.contracts.events.task import BudgetWarned, TaskEnded
from callboard.contracts.quotas import QUOTA_PREFIX
from callboard.contracts.routing import session_task
from callboard.contracts.schedules import SCHEDULE_PREFIX
from callboard.contracts.usage import Amount
from callboard.observability.logs import configure_logs, log_entry
from callboard.observability.record import open_record
from support.scribe import ROUTER, TRACE_ID, Scribe, eventful_task


@pytest.fixture(autouse=True)
def _loggers_as_they_were(monkeypatch):
    monkeypatch.delenv("CALLBOARD_LOG_LEVEL", raising=False)
    levels = {
        log: log.level for log in map(logging.getLogger, ["callboard", "opentelemetry.exporter"])
    }
    for logger in levels:
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", logger.propagate)
    yield
    for logger, level in levels.items():
        logger.setLevel(level)


def log_a_task():
    journals = open_record(eventful_task().sealed).journals.values()
    for entry in sorted((e for entries in journals for e in entries), key=lambda e: e.time):
        log_entry(entry, TRACE_ID)


def test_json_lines_tell_a_tasks_story_without_its_text(capsys):
    configure_logs("text")
    configure_logs("json", "debug")
    log_a_task()

    out, err = capsys.readouterr()
    lines = [json.loads(line) for line in err.splitlines()]
    assert [line["message"] for line in lines] == [
        *("Task opened", "Assignment started", "Took over interrupted work", "Model call lost"),
        *("Model call failed", "Model answered", "Tool call failed", "Tool stopped"),
        *("Tool stopped", "Model answered", "Assignment completed", "Task completed"),
    ]
    assert {(line["task"], line["trace_id"]) for line in lines} == {("t1", TRACE_ID)}
    assert lines[5].items() >= {("actor", "clerk"), ("step", "0-0-a0"), ("input_tokens", 100)}
    assert out == ""
    assert "secret" not in err


def test_at_warning_only_takeovers_and_budgets_are_told(capsys, monkeypatch):
    monkeypatch.setenv("CALLBOARD_LOG_LEVEL", "warning")
    configure_logs("json", "INFO")
    log_a_task()
    log_entry(
        Scribe().write(ROUTER, BudgetWarned("task", Amount(80), Amount(100), "0-a0", 0)), TRACE_ID
    )

    told = [json.loads(line)["message"] for line in capsys.readouterr().err.splitlines()]
    assert told == ["Took over interrupted work", "Budget nearly spent"]


@pytest.mark.parametrize("format", ["text", "json"])
def test_a_task_id_cannot_forge_a_line_or_drive_the_terminal(format, capsys):
    configure_logs(format)
    log_entry(Scribe("a\nERROR\x1b[2J\x9b%s").write(ROUTER, TaskEnded("failed")), TRACE_ID)

    assert capsys.readouterr().err.removesuffix("\n").isprintable()


@pytest.mark.parametrize(
    ("id", "name"),
    [
        (f"{SCHEDULE_PREFIX}nightly", "schedule nightly"),
        (f"{QUOTA_PREFIX}team day 2027-01-15T00", "quota team day 2027-01-15T00"),
        (session_task("chat", None), "session chat"),
    ],
)
def test_a_journal_that_is_no_tasks_is_named_in_plain_words(id, name, capsys):
    configure_logs("json")
    logging.getLogger("callboard.runtime").warning("Something", extra={"task": id})

    line = json.loads(capsys.readouterr().err)
    assert (line.get("task"), line["journal"]) == (None, name)


def test_a_mistyped_level_gets_the_nearest_one(monkeypatch):
    monkeypatch.setenv("CALLBOARD_LOG_LEVEL", "warn")

    with pytest.raises(CallboardError, match="Did you mean 'WARNING'"):
        configure_logs("json")
