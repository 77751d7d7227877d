"""Adds a finished task to a file of cases, keeping every byte that was there."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from callboard._batch.rows import LINES_SUFFIXES
from callboard._evals.cases import YAML_SUFFIXES, read_document, read_suite
from callboard._tasks.handle import TaskHandle
from callboard.actors.runtime.keys import write_whole
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import ENDED
from callboard.observability.record import open_record

_NOT_FOR_YAML = re.compile(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]")


async def case_of(task: TaskHandle) -> tuple[str, dict[str, Json]]:
    """The task's flow, and a case that expects what it answered."""
    id, result = task.id, await task.status()
    opened = open_record(await task.record()).opened
    if result.status not in ENDED or opened is None:
        raise CallboardError("bad_request", f"Task {id!r} is {result.status}. Add it once it ends.")
    request = opened.request
    case = {"name": id, "input": request.input}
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
    suite = read_suite(path, env) if old.removeprefix(BOM_UTF8).strip() else None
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
    """JSON is YAML. A `${` in a task's text must not be read as one of our variables."""
    text = json.dumps(value, ensure_ascii=False)
    text = re.sub(r"\$\$\{|\$\{(?!\{)", lambda found: f"${found[0]}", text)
    return _NOT_FOR_YAML.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _cannot(path: Path, cause: str) -> CallboardError:
    return CallboardError("bad_eval", f"Nothing was added to {path}. {cause}")
