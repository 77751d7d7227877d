"""Reads cases from YAML, CSV or JSON Lines. Every mistake has its file and line."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import UNSET

from callboard._batch.rows import LINES_SUFFIXES, read_rows
from callboard._teamfile.document import read_yaml
from callboard._teamfile.problems import Finding, Problem, located, refusal
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import as_text, digest, suggestion

YAML_SUFFIXES = (".yaml", ".yml")
Verdict: TypeAlias = Literal["approve", "reject"]
Decision: TypeAlias = Verdict | dict[Verdict, Any]


class _Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


S = TypeVar("S", bound=_Strict)


class Judge(_Strict, frozen=True):
    agent: str
    question: str


class Faults(_Strict, frozen=True):
    models: list[str] = []
    tools: list[str] = []


class CaseSpec(_Strict, frozen=True):
    name: str | int | None = None
    input: Any = UNSET
    metadata: dict[str, Any] = {}
    expect: dict[str, Any] = {}
    check: str | list[str] = []
    python: str | None = None
    judge: Judge | None = None
    tools: dict[str, Any] = {}
    faults: Faults = Faults()
    person: Decision | list[Decision] | None = None


class _FileSpec(_Strict, frozen=True):
    cases: str | list[Any]
    flow: str | None = None
    agent: str | None = None
    defaults: dict[str, Any] = {}
    input_column: str = "input"
    expect_columns: dict[str, str] = {}


@dataclass(frozen=True)
class Case:
    name: str
    spec: CaseSpec
    file: str
    line: int | None
    from_cells: bool = False
    """What it expects was a spreadsheet's text, which may stand for a number or a boolean."""

    @property
    def checks(self) -> list[str]:
        return _listed(self.spec.check)


@dataclass(frozen=True)
class Suite:
    cases: list[Case]
    flow: str | None = None
    agent: str | None = None
    warnings: tuple[Problem, ...] = ()


def bad_eval(*problems: Problem) -> CallboardError:
    return CallboardError("bad_eval", refusal(*dict.fromkeys(problems)).message)


def read_suite(path: Path, env: Mapping[str, str], input_column: str | None = None) -> Suite:
    if path.suffix.lower() not in YAML_SUFFIXES:
        return Suite(_named(_rows(path, input_column or "input", {}, CaseSpec())))
    data, lines = read_document(path, env)
    if data is None:
        raise bad_eval(Problem(str(path), 1, "This file is empty. It needs `cases`."))

    def place(*where: object) -> tuple[str, int | None]:
        return str(path), located([Finding(where, "")], path, lines)[0].line

    def parsed(value: Json, kind: type[S], *where: object) -> S:
        try:
            return _converted(value, kind)
        except _InvalidCaseError as invalid:
            raise bad_eval(Problem(*place(*where, *invalid.keys), invalid.cause)) from None

    file = parsed(data, _FileSpec)
    defaults = parsed(file.defaults, CaseSpec, "defaults")
    if file.flow and file.agent:
        raise bad_eval(Problem(*place("agent"), "Give `flow` or `agent`, and not both."))
    if {"name", "input"} & file.defaults.keys():
        raise bad_eval(Problem(*place("defaults"), "Each case has its own `name` and `input`."))
    if not file.cases:
        raise bad_eval(Problem(*place("cases"), "There are no cases. Add one, with an `input`."))
    warnings: list[Problem] = []
    if isinstance(file.cases, str):
        column = input_column or file.input_column
        cases = _rows(path.parent / file.cases, column, file.expect_columns, defaults)
    else:
        cases = [
            Case(
                "",
                _with_defaults(defaults, parsed(each, CaseSpec, "cases", n), each),
                *place("cases", n),
            )
            for n, each in enumerate(file.cases)
        ]
        cause = "is not used, as these cases have no columns. Remove it, or name a file in `cases`."
        for key in ("input_column", "expect_columns"):
            warnings += [Problem(*place(key), f"`{key}` {cause}")] if key in data else []
        warnings += [Problem(*place("cases"), f"--input-column {cause}")] if input_column else []
    return Suite(_named(cases), file.flow, file.agent, tuple(warnings))


def read_document(path: Path, env: Mapping[str, str]) -> tuple[Any, dict[tuple[object, ...], int]]:
    try:
        return read_yaml(path, env)[:2]
    except CallboardError as error:
        raise CallboardError("bad_eval", error.message) from None


class _InvalidCaseError(Exception):
    def __init__(self, cause: str, *keys: object) -> None:
        self.cause, self.keys = cause, keys


def _converted(value: Json, kind: type[S]) -> S:
    keys = kind.__struct_fields__
    if not isinstance(value, dict):
        raise _InvalidCaseError(f"This must be a mapping, with keys from: {', '.join(keys)}.")
    for key in value:
        if key not in keys:
            raise _InvalidCaseError(f"There is no key '{key}'. {suggestion(str(key), keys)}", key)
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$.")
        key = next((each for each in keys if path.startswith(each)), None)
        raise _InvalidCaseError(
            f"In `{path[:-1]}`: {cause}." if path else f"{cause}.", key
        ) from None


def _listed(check: str | list[str]) -> list[str]:
    return [check] if isinstance(check, str) else check


def _with_defaults(defaults: CaseSpec, own: CaseSpec, given: Mapping[str, Json]) -> CaseSpec:
    merged = {key: getattr(own, key) for key in given} | {
        "expect": defaults.expect | own.expect,
        "tools": defaults.tools | own.tools,
        "check": [*_listed(defaults.check), *_listed(own.check)],
    }
    return msgspec.structs.replace(defaults, **merged)


def _rows(path: Path, column: str, expected: Mapping[str, str], defaults: CaseSpec) -> list[Case]:
    from_cells, cases = path.suffix.lower() not in LINES_SUFFIXES, []
    for line, row in read_rows(path):
        try:
            given = _keys_of(row, column, expected, from_cells)
            spec = _with_defaults(defaults, _converted(given, CaseSpec), given)
        except _InvalidCaseError as invalid:
            raise bad_eval(Problem(str(path), line, invalid.cause)) from None
        cases.append(Case("", spec, str(path), line, from_cells))
    return cases


def _keys_of(
    row: Json, column: str, expected: Mapping[str, str], from_cells: bool
) -> dict[str, Json]:
    if not isinstance(row, dict):
        raise _InvalidCaseError('Each line is an object, such as {"input": "Hello"}.')
    if from_cells:
        row = _with_normal_headings(row, column, expected.values())
    for needed in (column, *expected.values()):
        if needed not in row:
            cure = " Name the input's with --input-column." * (needed == column)
            raise _InvalidCaseError(
                f"There is no column '{needed}'. {suggestion(needed, row)}{cure}"
            )
    filled = {key: cell for key, cell in row.items() if not from_cells or cell.strip()}
    if column not in filled:
        raise _InvalidCaseError(
            f"The cell under '{column}' is empty. Fill it in, or remove the row."
        )
    keys = ("name", "check") if from_cells else CaseSpec.__struct_fields__
    given = {key: filled[key] for key in keys if key in filled and key != column}
    paths = {key[len("expect.") :]: key for key in row if key.startswith("expect.")} | {**expected}
    if not isinstance(own := given.get("expect", {}), dict):
        raise _InvalidCaseError('`expect` is an object, such as {"intent": "refund"}.')
    expect = own | {path: filled[key] for path, key in paths.items() if key in filled}
    return given | {"input": row[column], "expect": expect}


def _with_normal_headings(
    row: dict[str, str], column: str, others: Iterable[str]
) -> dict[str, str]:
    """Headings get capitals, and a `Check` that was ignored would let every case pass."""
    ours = {name.lower(): name for name in ("name", "check", column, *others)}
    renamed = {}
    for heading, cell in row.items():
        name = ours.get(heading.lower()) or re.sub(r"(?i)^expect\.", "expect.", heading)
        renamed[heading if name in row or heading in ours.values() else name] = cell
    return renamed


def _named(cases: list[Case]) -> list[Case]:
    """A name does not depend on a case's place in the file, so baselines survive edits."""
    named: dict[str, Case] = {}
    seen: Counter[str] = Counter()
    for case in cases:
        spec = case.spec
        if spec.input is UNSET:
            raise bad_eval(Problem(case.file, case.line, "This case needs an `input`."))
        if spec.name is None:
            name = " ".join(as_text(spec.input).split())
            name = name if len(name) <= 60 else f"{name[:50]}… {digest(spec.input)[:8]}"
            seen[name] += 1
            name += f" ({seen[name]})" * (seen[name] > 1)
        else:
            name = str(spec.name)
        if name in named:
            cause = f"The name '{name}' is already on line {named[name].line}. Change one."
            raise bad_eval(Problem(case.file, case.line, cause))
        named[name] = replace(case, name=name)
    return list(named.values())
