"""Grades a run's result and record against its case. No I/O."""

import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import msgspec
from msgspec import UNSET

from callboard._evals.cases import Case
from callboard._evals.gates import Measure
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
    return {
        **dict.fromkeys(steps),
        **_outputs(record.router_events(), steps),
        "input": case.spec.input,
        "metadata": case.spec.metadata,
        "output": result.output,
        "result": msgspec.json.decode(msgspec.json.encode(result)),
    }


def _outputs(events: Iterable[object], steps: Collection[str]) -> dict[str, Json]:
    outputs, labels = {}, {}
    for event in events:
        if isinstance(event, t.StepStarted) and event.name in steps:
            labels[event.step] = event.name
        elif (
            isinstance(event, t.StepEnded) and event.status == "completed" and event.step in labels
        ):
            outputs[labels[event.step]] = event.output
    return outputs


def names_at_gate(case: Case, record: TaskRecord, steps: Collection[str]) -> Names | None:
    """Return the names as they stood at the first gate that did not let its input pass unchanged.

    That input stands for the gate's output, and the task's. Steps that had not run are absent.
    """
    events = list(record.router_events())
    ends = {e.step: e for e in events if isinstance(e, t.StepEnded) and e.status == "completed"}
    for at, event in enumerate(events):
        if isinstance(event, t.QuestionAsked) and _is_at_gate(event):
            guess, end = event.question.input, ends.get(event.step)
            if end is None or end.output != guess:
                passed_on = t.StepEnded(event.step, "completed", guess)
                given = {"input": case.spec.input, "metadata": case.spec.metadata, "output": guess}
                return _outputs([*events[:at], passed_on], steps) | given
    return None


def guess_is_right(case: Case, at_gate: Names, names: Names) -> bool | None:
    """Grade by the expectations and checks that could be tested at the gate. None if none could."""
    verdicts = []
    for path, expected in case.spec.expect.items():
        actual = _at(".".join(_keys(path, names)), at_gate)
        if _keys(path, names)[0] in at_gate and actual is not UNSET:
            verdicts.append(_matches(actual, expected, case.from_cells))
    for check in case.checks:
        with suppress(CallboardError):
            verdicts.append(bool(evaluate(check, at_gate)))
    return all(verdicts) if verdicts else None


def measured(measures: Iterable[Measure], names: Names) -> dict[str, float]:
    """Return each measure's value, where that is a number."""
    values = {}
    for expression, _ in measures:
        with suppress(CallboardError):
            if type(value := evaluate(expression, names)) in (int, float):
                values[expression] = value
    return values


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


def was_escalated(record: TaskRecord) -> bool:
    return any(
        isinstance(e, t.QuestionAsked) and not e.question.advisory and not _is_at_gate(e)
        for e in record.router_events()
    )


def _is_at_gate(asked: t.QuestionAsked) -> bool:
    return asked.purpose == "gate" and not asked.question.advisory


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
