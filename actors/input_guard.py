"""The team's input guard, which turns a submission into one that may be stored.

The submitting process runs it and marks the request as `guarded`. The router runs it on a request
that arrives without that mark (`router/arrival.py`). Forks and replays keep the mark, so no value
is guarded twice.
"""

import asyncio
import copy
import traceback
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from sysconfig import get_path
from typing import Any, NoReturn

from msgspec.structs import replace

from callboard.actors.context import Context, Validation
from callboard.actors.definition import Definition
from callboard.actors.tools.callee import Callee
from callboard.actors.tools.python import bind_guard
from callboard.bus.concurrency import Supervisor
from callboard.contracts.base import Json
from callboard.contracts.conversation import Exchange
from callboard.contracts.errors import CallboardError, ToolError, shortened
from callboard.contracts.files import (
    File,
    Files,
    blob_of,
    file_in_blob,
    files_in,
    marks_for,
    with_files,
)
from callboard.contracts.messages import Guarded, Submit

GUARD_SECONDS = 30
"""For the input and the whole of `history` together."""
GUARD_ERRORS = ("input_refused", "guard_failed")
ReadBlob = Callable[[str], Awaitable[bytes]]
_LIBRARIES = (get_path("stdlib"), get_path("purelib"), str(Path(__file__).parent), "<")


def input_guard(definition: Definition) -> "InputGuard | None":
    guard = definition.spec.guard
    return InputGuard(definition, definition.function(guard.input)) if guard else None


class InputGuard:
    def __init__(self, definition: Definition, function: Callable[..., Any]) -> None:
        self._definition, self._guard = definition, bind_guard(function)
        self.needs_deps = Callee(function).needs_deps

    async def apply(
        self, task: str, request: Submit, read_blob: ReadBlob, deps: object
    ) -> tuple[Submit, Files]:
        """Return the guarded request and the files left in it, or raise one of `GUARD_ERRORS`."""
        if self.needs_deps and deps is None:
            raise _failed("needs `deps`, and this process has none. Set the team's `deps` key")
        listed = [*request.files, *(file for past in request.history for file in past.files)]
        marks = marks_for(listed)
        values = [request.input, *([past.input, past.output] for past in request.history)]
        loaded = {
            each["ref"]: file
            for each in files_in(values, marks)
            if (file := file_in_blob(await read_blob(blob_of(each["ref"]))))
        }
        context = Context(
            task,
            metadata=copy.deepcopy(request.metadata),
            tenant=request.tenant,
            deps=deps,
            _validation=Validation(marks),
            _refs=_LoadedFiles(loaded),
        )
        # In a task of its own, since waiting for a thread swallows the first cancellation.
        guarding = (owner := Supervisor()).spawn(self._guarded(request, context))
        try:
            done, _ = await asyncio.wait([guarding], timeout=GUARD_SECONDS)
        finally:
            await owner.stop()
        if not done:
            raise _failed(f"took over {GUARD_SECONDS} s. Make it quicker")
        if isinstance(outcome := guarding.result(), CallboardError):
            raise outcome
        return outcome

    async def _guarded(
        self, request: Submit, context: Context
    ) -> tuple[Submit, Files] | CallboardError:
        """An error is returned, so that it is not chained to one that may quote the input."""
        files, where = Files(), "The input"

        async def passed(value: Json) -> Json:
            returned = await self._guard(value, context)
            if returned is None and value is not None:
                raise _ReturnedNoneError
            return files.take_from(returned, "Its result")

        try:
            input, history = await passed(request.input), []
            where = "A message in `history`"
            for past in request.history:
                pair = [v if v is None else await passed(v) for v in (past.input, past.output)]
                held = tuple(files_in(pair, files.marks))
                history.append(Exchange(pair[0], pair[1], past.untrusted, held))
        except ToolError as error:
            return CallboardError("input_refused", f"{where} is refused: {self._reason(error)}")
        except _ReturnedNoneError:
            return _failed("returned None. Return the value, changed or not")
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return _failed(f"raised {_named(error)}. To refuse an input, raise ToolError")
        held = tuple(files_in(input, files.marks))
        guarded = replace(request, input=input, history=tuple(history), files=held)
        return replace(guarded, guarded=Guarded()), files

    def _reason(self, error: ToolError) -> str:
        if error.code == "bad_input":  # Validation's own message quotes the value.
            return "It does not fit the type of the guard's parameter."
        reason = self._definition.secrets.hide_in_error(str(error.message))
        return shortened(reason, 2000).encode(errors="replace").decode()


def refused(request: Submit, guarded: Guarded) -> Submit:
    """Return a request that holds nothing of the input, and whose task fails as `guarded` says."""
    return replace(request, input=None, history=(), files=(), guarded=guarded)


class _ReturnedNoneError(Exception):
    pass


@dataclass
class _LoadedFiles:
    """Gives the guard its files. It can have no references, since its task is not yet stored."""

    loaded: Mapping[str, File]

    def with_files(self, value: Any) -> Any:
        return with_files(value, self.loaded)

    async def open(self, ref: str) -> NoReturn:
        await self.keep(ref)

    async def keep(self, value: Any) -> NoReturn:
        raise CallboardError("no_task", "References exist only inside a running task.")


def _named(error: BaseException) -> str:
    """Return the exception's type and place. Its text is left out, since it may quote the input."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    where = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
    return type(error).__name__ + where


def _failed(what: str) -> CallboardError:
    return CallboardError("guard_failed", f"Nothing was let through: the input guard {what}.")
