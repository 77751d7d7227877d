"""Grades a run's result and record against its case. No I/O."""

import re
from collections.abc import Collection, Mapping

import msgspec
from msgspec import UNSET

from callboard._evals.cases import Case
from callboard.actors.expressions import evaluate
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import assignment as a
from callboard.contracts.events import task as t
from callboard.contracts.status import Result
from callboard.contracts.values import as_text
from callboard.observability.record import TaskRecord

Names = Mapping[str, Json]
_YES_OR_NO = re.compile(r"\W*(yes|no)\b", re.IGNORECASE)


def names_of(case: Case, result: Result, record: TaskRecord, steps: Collection[str]) -> Names:
    """Return the names that checks can use. A step has its last output, or null if it has none."""
    names: dict[str, Json] = dict.fromkeys(steps)
    labels = {}
    for event in record.router_events():
        if isinstance(event, t.StepStarted) and event.name in names:
            labels[event.step] = event.name
        elif (
            isinstance(event, t.StepEnded) and event.status == "completed" and event.step in labels
        ):
            names[labels[event.step]] = event.output
    return names | {
        "input": case.spec.input,
        "metadata": case.spec.metadata,
        "output": result.output,
        "result": msgspec.json.decode(msgspec.json.encode(result)),
    }


def misses(case: Case, result: Result, names: Names) -> list[str]:
    found = []
    if result.status != "completed" and "result.status" not in case.spec.expect:
        why = result.error.message if result.error else "Give the case a `person` to decide."
        found.append(f"The task is {result.status}. {why}")
    for path, expected in case.spec.expect.items():
        actual = _at(path, names)
        if not _matches(actual, expected, case.from_cells):
            found.append(f"{path} is {_shown(actual)}, not {_shown(expected)}.")
    for check in case.checks:
        try:
            if not evaluate(check, names):
                found.append(f"This is not true: {check}")
        except CallboardError as error:
            found.append(error.message)
    return found


def claims(case: Case, names: Names, passed: bool) -> list[tuple[float, bool]]:
    """Pair each output's `confidence` with whether the expectations on that output held.

    If there are none, pair the final output's confidence with whether the case passed.
    """
    held: dict[str, bool] = {}
    for path, expected in case.spec.expect.items():
        root = _keys(path, names)[0]
        right = _matches(_at(path, names), expected, case.from_cells)
        held[root] = held.get(root, True) and right
    return _confident(held, names) or _confident({"output": passed}, names)


def _confident(held: Mapping[str, bool], names: Names) -> list[tuple[float, bool]]:
    claimed = [(_at(f"{root}.confidence", names), right) for root, right in held.items()]
    return [(float(p), right) for p, right in claimed if type(p) in (int, float) and 0 <= p <= 1]


def schema_counts(record: TaskRecord) -> tuple[int, int, int]:
    """Count the answers that had a schema: all, valid at once, and valid in the end."""
    asked = at_once = finally_ = 0
    for entries in record.journals.values():
        events = [event for entry in entries for event in entry.events]
        if not any(
            isinstance(e, a.Assigned) and e.brief.model and e.brief.output_schema for e in events
        ):
            continue
        end = next((e for e in events if isinstance(e, a.AssignmentEnded)), None)
        valid = end is not None and end.status == "completed"
        invalid = bool(end and end.failure and end.failure.code == "invalid_output")
        corrected = any(isinstance(e, a.ReplyRefused) for e in events)
        # An outage says nothing about the schema.
        asked += valid or invalid or corrected
        at_once += valid and not corrected
        finally_ += valid
    return asked, at_once, finally_


def needed_person(record: TaskRecord) -> bool:
    return any(
        isinstance(e, t.QuestionAsked) and not e.question.advisory for e in record.router_events()
    )


def needed_fallback(record: TaskRecord) -> bool:
    return any(
        (isinstance(e, t.Dispatched) and e.attempt > 0)
        or (isinstance(e, t.QuestionAsked) and e.purpose == "fallback")
        for e in record.router_events()
    )


def verdict_in(output: Json) -> bool | None:
    verdict = output.get("passed") if isinstance(output, dict) else output
    if isinstance(verdict, str) and (word := _YES_OR_NO.match(verdict)):
        return word[1].lower() == "yes"
    return verdict if isinstance(verdict, bool) else None


def _keys(path: str, names: Names) -> list[str]:
    keys = path.split(".")
    return keys if keys[0] in names else ["output", *keys]


def _at(path: str, names: Names) -> Json:
    value: Json = names
    for key in _keys(path, names):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(key, UNSET) if isinstance(value, dict) else UNSET
    return value


def _matches(actual: Json, expected: Json, from_cells: bool) -> bool:
    if from_cells and isinstance(expected, str):
        if isinstance(actual, str):
            return expected.strip() == actual.strip()
        try:
            # Spreadsheets write TRUE.
            expected = msgspec.json.decode(expected.lower() if type(actual) is bool else expected)
        except msgspec.DecodeError:
            return False
    return bool(actual == expected) and isinstance(actual, bool) == isinstance(expected, bool)


def _shown(value: Json) -> str:
    if value is UNSET:
        return "missing"
    text = repr(value) if isinstance(value, str) else as_text(value)
    return text if len(text) <= 200 else f"{text[:199]}…"
