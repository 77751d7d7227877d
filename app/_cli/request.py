"""What `run` and `submit` are told about a task."""

import io
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from cyclopts import Parameter

from callboard._client import Client
from callboard._task import Task
from callboard.contracts.errors import CallboardError
from callboard.contracts.values import MAX_VALUE_BYTES


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    input_file: Path | None = None
    """Read the input from this file: parsed if it ends in .json, and otherwise as text."""
    flow: str = "main"
    """The flow to run."""
    id: str | None = None
    """The task's id. A known id carries on with that task, and never starts it twice."""
    session: str | None = None
    """Tasks that share a session run in order."""
    metadata: str | None = None
    """A JSON object for tools and function agents. No model sees it."""

    def read(self, text: str | None) -> "Request":
        return self.request(_input(text, self.input_file), self.id)

    def request(self, input: Any, id: str | None) -> "Request":
        metadata = None if self.metadata is None else parse_json(self.metadata, "--metadata")
        if not isinstance(metadata, dict | None):
            raise CallboardError("usage", '--metadata is a JSON object, such as {"user": 17}.')
        return Request(input, id, self.flow, self.session, metadata)


NO_OPTIONS = TaskOptions()


@dataclass(frozen=True)
class Request:
    input: Any
    id: str | None
    flow: str
    session: str | None
    metadata: dict[str, Any] | None

    async def submit(self, client: Client) -> Task:
        return await client.submit(
            self.input, id=self.id, flow=self.flow, session=self.session, metadata=self.metadata
        )


def parse_json(text: str, what: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except RecursionError:
        raise CallboardError("too_deep", f"{what} is nested too deeply. Flatten it.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        cause = str(error).removeprefix("JSON is malformed: ")
        raise CallboardError(
            "not_json", f'{what} is not JSON: {cause}. In JSON, text takes "double quotes".'
        ) from None


def _input(text: str | None, file: Path | None) -> Any:
    if text is not None and file is None:
        return _read(sys.stdin.buffer, "Standard input") if text == "-" else text
    if text is not None or file is None:
        raise CallboardError(
            "usage", "Give one input: text in quotes, - for standard input, or --input-file FILE."
        )
    try:
        if file.stat().st_size > MAX_VALUE_BYTES:
            raise _too_large(str(file))
        with file.open("rb") as stream:
            content = _read(stream, str(file))
    except OSError as error:
        raise CallboardError("bad_input", f"Cannot read {file}: {error.strerror}.") from None
    return parse_json(content, str(file)) if file.suffix.lower() == ".json" else content


def _read(stream: BinaryIO, what: str) -> str:
    data = stream.read(MAX_VALUE_BYTES + 1)
    if len(data) > MAX_VALUE_BYTES:
        raise _too_large(what)
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise CallboardError(
            "bad_input", f"{what} is not UTF-8 text (at byte {error.start}). Save it as UTF-8."
        ) from None


def _too_large(what: str) -> CallboardError:
    return CallboardError(
        "too_large",
        f"{what} is over the limit of 64 MiB. Pass a file's name, and let a tool read it.",
    )
