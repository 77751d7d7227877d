"""The built-in file tools."""

import errno
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

from callboard.actors.context import Context
from callboard.actors.tools.base import BoundTool, Issues, ToolKind, ToolSetup
from callboard.actors.tools.media import FORMATS, media_type_of, storable
from callboard.actors.tools.python import bind_function
from callboard.actors.tools.roots import Roots
from callboard.contracts.encodings import decoded, encoding_fault
from callboard.contracts.errors import ToolError
from callboard.contracts.files import File
from callboard.contracts.messages import Forget
from callboard.contracts.plan import ToolEffect
from callboard.contracts.team import ToolSpec
from callboard.contracts.values import key_of

MAX_FILE_BYTES = 16 * 2**20
MAX_ENTRIES = 10_000
_TASK_ID = re.compile(r"\{\{\s*task_id\s*\}\}")
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)
_UNFINISHED = ".callboard-unfinished-"
log = logging.getLogger("callboard.runtime")


def for_task(text: str, task_id: str) -> str:
    """A root, or a description that names one, with `{{ task_id }}` filled in."""
    return _TASK_ID.sub(key_of(task_id), text)


def read_file(setup: ToolSetup, path: str, context: Context) -> str | File:
    roots, path = _scope(setup, path, context)
    target = roots.locate(path)
    try:
        if not target.is_file():
            raise ToolError(f"There is no file '{path}'.{roots.hint(path)}")
        if (size := target.stat().st_size) > MAX_FILE_BYTES:
            raise ToolError(f"'{path}' is {size:,} bytes, and this tool reads up to 16 MiB.")
        if media_type := media_type_of(data := target.read_bytes()):
            return File(data, media_type, storable(Path(path).name))
        return decoded(data, setup.spec.encoding)
    except UnicodeError:
        raise ToolError(
            f"'{path}' is not {setup.spec.encoding or 'UTF-8'} text, {FORMATS}, which is all that "
            "this tool reads. For other text, the team must set the tool's `encoding`."
        ) from None
    except OSError as error:
        raise ToolError(f"'{path}' cannot be read: {error.strerror}.") from None


def list_files(setup: ToolSetup, context: Context, path: str = ".") -> list[str]:
    """Paths that the other file tools accept. `.` stands for all the roots."""
    roots, path = _scope(setup, path, context)
    if Path(path) == Path() and not roots.contains(roots.real(path)):
        return sorted({entry for name in roots.names for entry in _entries(roots, name)})
    return sorted(_entries(roots, path))


def _entries(roots: Roots, path: str) -> list[str]:
    target = roots.locate(path)
    try:
        if target in roots.folders and not target.exists():
            return []  # A root such as a task's workspace is created with its first file.
        if target.is_file():
            return [path]
        if not target.is_dir():
            raise ToolError(f"There is no folder '{path}'.{roots.hint(path)}")
        with os.scandir(target) as scan:
            found = list(islice(scan, MAX_ENTRIES + 1))
    except OSError as error:
        raise ToolError(f"'{path}' cannot be listed: {error.strerror}.") from None
    if len(found) > MAX_ENTRIES:
        raise ToolError(f"'{path}' has more than {MAX_ENTRIES:,} entries, too many to list.")
    return [
        # A file's name may not be valid UTF-8, but the result must be.
        f"{Path(path, each.name)}{'/' * os.path.isdir(each)}".encode(errors="replace").decode()
        for each in found
        if roots.allows(each.path) and not each.name.startswith(_UNFINISHED)
    ]


def write_file(setup: ToolSetup, path: str, text: str, context: Context) -> str:
    roots, path = _scope(setup, path, context)
    target, data = roots.locate_for_writing(path), text.encode()
    if len(data) > MAX_FILE_BYTES:
        raise ToolError(f"The text is {len(data):,} bytes, and this tool writes up to 16 MiB.")
    try:
        exists = target.exists() or target in roots.folders
        if path.endswith("/") or (exists and not target.is_file()):
            raise ToolError(f"'{path}' is not a file. Give a path that ends in a file's name.")
        # Checked here, because a rename ignores the old file's permissions.
        if exists and not os.access(target, os.W_OK):
            raise ToolError(f"'{path}' is read-only.")
        _write_atomically(target, data)
    except (FileExistsError, NotADirectoryError):
        raise ToolError(f"'{path}' cannot be written: one of its folders is a file.") from None
    except OSError as error:
        fault = OSError if error.errno in _DISK_FAULTS else ToolError
        raise fault(f"'{path}' cannot be written: {error.strerror}.") from None
    return f"Wrote {len(data):,} bytes to {path}."


def _write_atomically(target: Path, data: bytes) -> None:
    """Write atomically: even after a power cut, the file is either the old or the new one."""
    missing = list(takewhile(lambda folder: not folder.exists(), target.parents))
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f"{_UNFINISHED}{uuid.uuid4().hex}")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                shutil.copymode(target, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
    for changed in (target, *missing):
        descriptor = os.open(changed.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _scope(setup: ToolSetup, path: str, context: Context) -> tuple[Roots, str]:
    """The tool's roots and the path, for this task."""
    names = tuple(for_task(each, context.task_id) for each in setup.spec.roots or ())
    return Roots(setup.team, names), for_task(path, context.task_id)


def _has_workspace(spec: ToolSpec, whose: Forget) -> bool:
    return bool(whose.tasks) and any(map(_TASK_ID.search, spec.roots or ()))


def _remove_workspaces(setup: ToolSetup, whose: Forget) -> None:
    """Remove each root's outermost folder that is named after the task."""
    roots = Roots(setup.team, ())
    for root in filter(_TASK_ID.search, setup.spec.roots or ()):
        parts = Path(root).parts
        depth = next(n for n, part in enumerate(parts, 1) if _TASK_ID.search(part))
        for task in whose.tasks:
            place = setup.team.base / for_task(str(Path(*parts[:depth])), task)
            if place.is_symlink() or (place.exists() and roots.has_team_files(place)):
                log.warning("%s is a link or holds the team's own files, so it is kept.", place)
                continue
            with suppress(FileNotFoundError):  # Another process may be removing it too.
                shutil.rmtree(place) if place.is_dir() else place.unlink()


def _check(spec: ToolSpec) -> Issues:
    for n, root in enumerate(spec.roots or ()):
        if not root.strip() or re.search(r"\{[{%]|\\|\x00", for_task(root, "id")):
            cause = "A root is a path, with / between folders and no template but {{ task_id }}."
            yield ("roots", n), cause


def _check_reader(spec: ToolSpec) -> Issues:
    yield from _check(spec)
    if spec.encoding is not None and (fault := encoding_fault(spec.encoding)):
        yield ("encoding",), fault


def _kind(
    effect: ToolEffect, function: Callable[..., object], default_description: str
) -> ToolKind:
    async def open_tool(setup: ToolSetup) -> list[BoundTool]:
        about, roots = setup.spec.description or default_description, setup.spec.roots or ()
        description = f"{about} The path must start with {' or '.join(roots)}."
        return [bind_function(setup.name, partial(function, setup), description)]

    return ToolKind(effect, open_tool, required=("roots",), check=_check)


READ_FILE = replace(
    _kind("read", read_file, "Read a text file."), optional=("encoding",), check=_check_reader
)
LIST_FILES = _kind("read", list_files, "List what is in a folder. Folders end in /.")
# A root that is only read holds the user's own files, so a purge leaves it.
WRITE_FILE = replace(
    _kind("idempotent", write_file, "Create or replace a text file. Missing folders are made."),
    keeps=_has_workspace,
    forget=_remove_workspaces,
)
