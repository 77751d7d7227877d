"""Log lines for operators. They carry codes and counts, never prompts, arguments or results.

A failure's message may quote any of those, so only its code is logged.
"""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Literal

from callboard.contracts.entries import Entry, Event
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import assignment as agent
from callboard.contracts.events import quota
from callboard.contracts.events import task as router
from callboard.contracts.events.schedule import ScheduleAdvanced
from callboard.contracts.routing import own_journal
from callboard.contracts.schedules import SCHEDULE_PREFIX, in_utc
from callboard.contracts.usage import NANO, Amount, Usage
from callboard.contracts.values import one_line, suggestion
from callboard.observability.nodes import nonzero_parts

LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")
_CONTEXT = ("task", "trace_id", "actor", "step")
_WARNINGS = {router.BudgetWarned, quota.QuotaWarned, ScheduleAdvanced}
_Line = tuple[str, dict[str, object]]
_log = logging.getLogger("callboard.journal")


def configure_logs(format: Literal["json", "text"] = "text", level: str = "INFO") -> None:
    """Send the `callboard` logger to stderr. CALLBOARD_LOG_LEVEL, if set, overrides `level`."""
    level = (os.environ.get("CALLBOARD_LOG_LEVEL", "").strip() or level).upper()
    if level not in LEVELS:
        raise CallboardError(
            "bad_setting",
            f"CALLBOARD_LOG_LEVEL is {level!r}, which is not a level. {suggestion(level, LEVELS)}",
        )
    handler = _Stderr()
    handler.setFormatter(_JsonLines() if format == "json" else _TextLines())
    # Include the exporters' logger, or it would write plain lines among the JSON ones.
    for name, threshold in {"callboard": level, "opentelemetry.exporter": "ERROR"}.items():
        logger = logging.getLogger(name)
        logger.handlers = [*(h for h in logger.handlers if not isinstance(h, _Stderr)), handler]
        logger.setLevel(threshold)
        logger.propagate = False


def log_entry(entry: Entry, trace_id: str) -> None:
    """Log an entry's events. Call this once when the entry is appended, and not on replay."""
    if entry.takeover:
        taken: _Line = "Took over interrupted work", {"effects": len(entry.closes)}
        _write(logging.WARNING, taken, entry, trace_id)
    informing = _log.isEnabledFor(logging.INFO)
    if not informing and _WARNINGS.isdisjoint(map(type, entry.events)):
        return
    for event in entry.events:
        if type(event) is router.BudgetWarned:
            _write(logging.WARNING, _budget_line(event), entry, trace_id)
        elif type(event) is quota.QuotaWarned:
            _write(logging.WARNING, _quota_line(event), entry, trace_id)
        elif type(event) is ScheduleAdvanced and event.has_skipped:
            _write(logging.WARNING, _skipped_line(entry, event), entry, trace_id)
        elif informing and (line := _line_for(event, entry)):
            _write(logging.INFO, line, entry, trace_id)


def _write(level: int, line: _Line, entry: Entry, trace_id: str) -> None:
    message, facts = line
    step = facts.pop("step", entry.instance)
    context = {"task": entry.task, "trace_id": trace_id, "actor": entry.actor, "step": step}
    _log.log(level, message, extra={**context, "facts": facts})


def _budget_line(event: router.BudgetWarned) -> _Line:
    facts = {"step": event.assignment, "budget": event.pool}
    return "Budget nearly spent", facts | _amount_spent(event.spent)


def _quota_line(event: quota.QuotaWarned) -> _Line:
    facts = {"quota": event.account.owner, "renews": event.account.renewal}
    return "Quota nearly spent", facts | _amount_spent(event.spent)


def _skipped_line(entry: Entry, event: ScheduleAdvanced) -> _Line:
    first, last = map(in_utc, event.timetable.skipped or ())
    name = entry.task.removeprefix(SCHEDULE_PREFIX)
    return "Missed runs skipped", {"schedule": name, "first": first, "last": last}


def _amount_spent(spent: Amount) -> dict[str, object]:
    return {"spent_tokens": spent.tokens, "spent_usd": spent.nano_usd / NANO}


def _line_for(event: Event, entry: Entry) -> _Line | None:
    facts: dict[str, object]
    match event:
        case router.TaskOpened():
            facts = {"flow": event.request.flow, "submitter": event.submitter}
            tenant = event.request.tenant
            return "Task opened", facts if tenant is None else facts | {"tenant": tenant}
        case router.TaskDecided(failure=Failure(code=code)):
            return "Task is ending", {"error": code}
        case router.TaskEnded():
            return f"Task {event.status}", {}
        case router.Degraded():
            return "Result degraded", {"step": event.step, "error": event.note.code}
        case router.HandedOff(step=step, handoff=handoff):
            return "Handed off", {"step": step, "by": handoff.by, "to": handoff.to}
        case router.QuestionAsked(question=question):
            facts = {"step": event.step, "question": question.id, "kind": question.kind}
            if question.signal:
                return "Waiting for a signal", {**facts, "signal": question.signal}
            return "Waiting for a person", {**facts, "tool": question.tool}
        case router.UndoEnded():
            return f"Undo {event.outcome}", {"action": event.action}
        case router.SignalReceived():
            return "Signal received", {"signal": event.signal.name, "by": event.by}
        case router.QuestionClosed():
            closed = {"question": event.question, "decision": event.shown_decision(entry.events)}
            return "Question closed", {**closed, "by": event.by}
        case agent.Assigned():
            return "Assignment started", {"model": event.brief.model_name or None}
        case agent.AssignmentEnded():
            return f"Assignment {event.status}", {"error": _code(event.failure)}
        case agent.ModelAnswered(usage=usage) | agent.ModelSettled(usage=usage):
            late = isinstance(event, agent.ModelSettled)
            facts = {"seconds": event.seconds, **_spent(usage)}
            return "Lost model call settled" if late else "Model answered", facts
        case agent.ModelFailed():
            unreported = {"unreported_calls": 1} if event.fault.maybe_billed else {}
            facts = {"seconds": event.seconds, "error": event.fault.kind}
            return "Model call failed", facts | (_spent(event.usage) if event.usage else unreported)
        case agent.ModelLost():
            return "Model call lost", {"error": event.reason, "unreported_calls": 1}
        case agent.Parked(outage=outage):
            return "Waiting out an outage", {"service": outage.service, "error": event.failure.code}
        case agent.ToolStopped():
            stopped = {"call": event.call, "outcome": event.outcome, "seconds": event.seconds}
            return "Tool stopped", {**stopped, "error": _code(event.failure)}
        case agent.CallEnded(failure=Failure(code=code)):
            return "Tool call failed", {"call": event.call, "error": code}
    return None


def _spent(usage: Usage) -> dict[str, object]:
    tokens = {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
    return {**tokens, "usd": usage.usd, **nonzero_parts(usage)}


def _code(failure: Failure | None) -> str | None:
    return failure.code if failure else None


def _fields(record: logging.LogRecord) -> dict[str, object]:
    fields = {name: getattr(record, name, None) for name in _CONTEXT}
    if journal := own_journal(str(fields["task"])):
        fields |= {"task": None, "journal": journal}
    fields |= getattr(record, "facts", {})
    return {name: value for name, value in fields.items() if value is not None}


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _traceback(formatter: logging.Formatter, record: logging.LogRecord) -> str:
    """Return the traceback. One from users' code is already text, with its secrets masked."""
    return formatter.formatException(record.exc_info) if record.exc_info else record.exc_text or ""


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = record.levelname.lower()
        line = {"time": _time(record), "level": level, "message": record.getMessage()}
        if traceback := _traceback(self, record):
            line["exception"] = traceback
        return json.dumps(line | _fields(record), default=str)


class _TextLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = (f"{name}={_quoted(str(value))}" for name, value in _fields(record).items())
        lines = [" ".join([_time(record), record.levelname, record.getMessage(), *fields])]
        lines += [f"  {line}" for line in _traceback(self, record).splitlines()]
        return "\n".join(map(one_line, lines))


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if " " in text or '"' in text else text


class _Stderr(logging.Handler):
    """Looks up `sys.stderr` for each line, since a live display replaces it while drawing."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)
