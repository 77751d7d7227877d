"""Reads files of cases (YAML, CSV or JSON Lines), and appends finished tasks to them."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import UNSET, structs

from callboard._batch.attachments import read_attachment, with_attachments
from callboard._tasks.handle import TaskHandle
from callboard._teamfile.document import read_yaml
from callboard._teamfile.problems import Finding, Problem, located, refusal
from callboard.actors.rows import LINES_SUFFIXES, read_rows
from callboard.actors.runtime.keys import write_whole
from callboard.contracts.base import Json
from callboard.contracts.encodings import decoded
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import with_files
from callboard.contracts.status import ENDED
from callboard.contracts.values import as_text, digest, plain, suggestion
from callboard.observability.record import open_record

YAML_SUFFIXES = (".yaml", ".yml")
Verdict: TypeAlias = Literal["approve", "reject"]
Decision: TypeAlias = Verdict | dict[Verdict, Any]
_NOT_FOR_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


class _Strict(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


S = TypeVar("S", bound=_Strict)


class Judge(_Strict, frozen=True):
    agent: str
    question: str


class Faults(_Strict, frozen=True):
    models: list[str] = []
    tools: list[str] = []


class CaseSignal(_Strict, frozen=True):
    name: str
    value: Any = None
    after: float | str = 0
    """From the start of the turn that has the case's `input`."""


class CaseSpec(_Strict, frozen=True):
    name: str | int | None = None
    input: Any = UNSET
    earlier: list[Any] = []
    """The inputs of the turns before `input`, in one session."""
    attach: str | list[str] = []
    metadata: dict[str, Any] = {}
    expect: dict[str, Any] = {}
    check: str | list[str] = []
    python: str | None = None
    judge: Judge | None = None
    tools: dict[str, Any] = {}
    faults: Faults = Faults()
    person: Decision | list[Decision] | None = None
    signals: list[CaseSignal] = []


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
    """The expected values are spreadsheet text, which may stand for numbers or booleans."""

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


def read_suite(
    path: Path, env: Mapping[str, str], input_column: str | None = None, encoding: str | None = None
) -> Suite:
    if path.suffix.lower() not in YAML_SUFFIXES:
        return Suite(_named(_rows(path, input_column or "input", {}, CaseSpec(), encoding)))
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
        cases = _rows(path.parent / file.cases, column, file.expect_columns, defaults, encoding)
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
        unused = "--encoding is not used, as YAML is always UTF-8. Remove it."
        warnings += [Problem(*place("cases"), unused)] if encoding else []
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


def _rows(
    path: Path, column: str, expected: Mapping[str, str], defaults: CaseSpec, encoding: str | None
) -> list[Case]:
    from_cells, cases = path.suffix.lower() not in LINES_SUFFIXES, []
    for line, row in read_rows(path, encoding):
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
    """Match headings in any letter case, since an ignored `Check` column would pass every case."""
    ours = {name.lower(): name for name in ("name", "check", column, *others)}
    renamed = {}
    for heading, cell in row.items():
        name = ours.get(heading.lower()) or re.sub(r"(?i)^expect\.", "expect.", heading)
        renamed[heading if name in row or heading in ours.values() else name] = cell
    return renamed


def _named(cases: list[Case]) -> list[Case]:
    """Name each case independently of its position, so that baselines survive edits."""
    named: dict[str, Case] = {}
    seen: Counter[str] = Counter()
    for case in cases:
        spec = case.spec
        if spec.attach and spec.input is UNSET:
            spec = structs.replace(spec, input="")
        if spec.input is UNSET:
            raise bad_eval(Problem(case.file, case.line, "This case needs an `input`."))
        if spec.name is None:
            name = name_by_input(spec)
            seen[name] += 1
            name += f" ({seen[name]})" * (seen[name] > 1)
        else:
            name = str(spec.name)
        if name in named:
            cause = f"The name '{name}' is already on line {named[name].line}. Change one."
            raise bad_eval(Problem(case.file, case.line, cause))
        named[name] = replace(case, name=name, spec=_attached(case, spec))
    return list(named.values())


def name_by_input(spec: CaseSpec) -> str:
    known_by = [spec.input, spec.attach] if spec.attach else spec.input
    known_by = [spec.earlier, known_by] if spec.earlier else known_by
    said = map(as_text, [*spec.earlier, spec.input])
    name = " ".join(" ".join([*said, *_listed(spec.attach or [])]).split())
    return name if len(name) <= 60 else f"{name[:50]}… {digest(known_by)[:8]}"


def _attached(case: Case, spec: CaseSpec) -> CaseSpec:
    if not spec.attach:
        return spec
    try:
        files = [read_attachment(Path(case.file).parent / path) for path in _listed(spec.attach)]
        return structs.replace(spec, input=plain(with_attachments(spec.input, files), "The input"))
    except CallboardError as error:
        raise bad_eval(Problem(case.file, case.line, f"In `attach`: {error.message}")) from None


async def case_of(task: TaskHandle) -> tuple[str, dict[str, Json]]:
    """Return the task's flow, and a case that expects the task's output."""
    id, result = task.id, await task.status()
    opened = open_record(await task.record()).opened
    if result.status not in ENDED or opened is None:
        raise CallboardError("bad_request", f"Task {id!r} is {result.status}. Add it once it ends.")
    request = opened.request
    files = {each["ref"]: await task.file(each["ref"]) for each in request.files}
    case = {"name": id, "input": plain(with_files(request.input, files), "The input")}
    if request.metadata:
        case["metadata"] = request.metadata
    if result.status == "completed":
        case["expect"] = {"output": result.output}
    return request.flow, case


def add_case(path: Path, flow: str, case: dict[str, Json], env: Mapping[str, str]) -> None:
    suffix = path.suffix.lower()
    if suffix not in (*YAML_SUFFIXES, *LINES_SUFFIXES):
        raise _cannot(path, "A table has no place for all of a task. Name a .yaml or .jsonl file.")
    old = path.read_bytes() if path.is_file() else b""
    try:
        text = decoded(old, None)
    except UnicodeError:
        raise _cannot(path, "It is not UTF-8 text. Save it with the encoding UTF-8.") from None
    if suffix in LINES_SUFFIXES and text.lstrip().startswith("["):
        raise _cannot(path, "It is one JSON list. Name a .yaml or .jsonl file.")
    suite = read_suite(path, env) if text.strip() else None
    if suite and any(each.name == case["name"] for each in suite.cases):
        raise _cannot(path, f"It already has a case named {case['name']!r}.")
    lines = old.splitlines(keepends=True)
    if suffix in LINES_SUFFIXES:
        at, added = len(lines), [json.dumps(case, ensure_ascii=False)]
    elif suite is None:
        at, added = len(lines), [f"flow: {_yaml(flow)}", "cases:", *_item(case, "  ")]
    elif suite.agent or (suite.flow or "main") != flow:
        raise _cannot(path, f"Its cases are not for the task's flow, {flow}. Name another file.")
    else:
        at, indent = _end_of_cases(path, lines, env)
        added = _item(case, indent)
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    head = b"".join(lines[:at])
    head += newline if head and not head.endswith(b"\n") else b""
    new = head + b"".join(line.encode() + newline for line in added) + b"".join(lines[at:])
    if suite and suffix in YAML_SUFFIXES:
        _check_reads_back(path, new, case, env)
    try:
        write_whole(path.resolve(), new, path.stat().st_mode & 0o777 if path.exists() else 0o644)
    except OSError as error:
        raise _cannot(path, f"It cannot be written: {error.strerror}.") from None


def _end_of_cases(path: Path, lines: list[bytes], env: Mapping[str, str]) -> tuple[int, str]:
    _, places = read_document(path, env)
    start = places["cases",]
    later = [line for where, line in places.items() if len(where) == 1 and line > start]
    end = min(later, default=len(lines) + 1) - 1
    dash = re.search(rb"(?m)^( *)-\s", b"".join(lines[start:end]))
    if dash is None:
        raise _cannot(path, "Its `cases` is not a list with a dash for each. Name another file.")
    while not lines[end - 1].strip() or lines[end - 1].startswith(b"#"):
        end -= 1
    return end, dash[1].decode()


def _check_reads_back(path: Path, new: bytes, case: Json, env: Mapping[str, str]) -> None:
    before, _ = read_document(path, env)
    with TemporaryDirectory() as folder:
        (draft := Path(folder, path.name)).write_bytes(new)
        try:
            after, _ = read_document(draft, env)
        except CallboardError as error:
            raise _cannot(path, error.message.replace(str(draft), "With the case, line")) from None
    if after != before | {"cases": [*before["cases"], case]}:
        raise _cannot(path, "That would change its other cases. Name another file.")


def _item(case: Mapping[str, Json], indent: str) -> list[str]:
    pairs = enumerate(case.items())
    return [f"{indent}{' ' if n else '-'} {key}: {_yaml(value)}" for n, (key, value) in pairs]


def _yaml(value: Json) -> str:
    """Write a value as JSON, which is valid YAML, with `${` escaped so that it is not expanded."""
    text = json.dumps(value, ensure_ascii=False)
    text = re.sub(r"\$\$\{|\$\{(?!\{)", lambda found: f"${found[0]}", text)
    return _NOT_FOR_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _cannot(path: Path, cause: str) -> CallboardError:
    return CallboardError("bad_eval", f"Nothing was added to {path}. {cause}")
