"""The built-in `run_python`: a model's code, in a Monty process that is given nothing."""

import asyncio
import math
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from callboard.actors.definition import Definition
from callboard.actors.tools.base import BoundTool
from callboard.actors.tools.limits import own_limit_seconds
from callboard.actors.tools.python import bind_function
from callboard.contracts.base import Json
from callboard.contracts.errors import ToolError, missing_extra

if TYPE_CHECKING:
    from pydantic_monty import AsyncMonty, MontyError, ResourceLimits

DEFAULT_SECONDS = 10.0
DEFAULT_MEMORY_MB = 128
MAX_CODE_CHARACTERS = 100_000
MAX_OUTPUT = 100_000
"""In bytes for what is printed, and again in characters for the value."""
MODULES = (
    *("base64", "bisect", "collections", "copy", "csv", "dataclasses", "datetime", "decimal"),
    *("functools", "hashlib", "itertools", "json", "math", "random", "re", "statistics"),
    *("typing", "unicodedata"),
)
_MAX_DEPTH = 32
_MAX_INT_BITS = 14_000  # Python will not write out an integer of more than 4,300 digits.
_QUOTED_CHARACTERS = 700
_SETTLE_SECONDS = 0.05
_SUBSET = (
    "It is a subset of Python: functions, classes, comprehensions, f-strings and exceptions work, "
    f"but not `yield` or `del`. Import only from: {', '.join(MODULES)}. There are no files, "
    "network, environment, input or sleep, and nothing is kept between calls."
)


class _Converter:
    """Turns a value into JSON, and gives up as soon as it is too large.

    Lists that share their parts are tiny in the sandbox, yet can be endless when written out.
    """

    def __init__(self) -> None:
        self._left = MAX_OUTPUT

    def convert(self, value: object, depth: int = 0) -> Json:
        from pydantic_monty import MontyClassProxy

        if depth > _MAX_DEPTH:
            raise ToolError(f"The value is nested more than {_MAX_DEPTH} levels deep. Flatten it.")
        self._spend(1)
        inner = depth + 1
        match value:
            case MontyClassProxy():
                return self.convert(value.attributes, inner)
            case dict():
                return {
                    str(self.convert(k, inner)): self.convert(v, inner) for k, v in value.items()
                }
            case list() | tuple() | set() | frozenset():
                return [self.convert(each, inner) for each in value]
            case int() if value.bit_length() > _MAX_INT_BITS:
                raise ToolError("The value has too many digits. Return a part or a summary of it.")
        text = str(value)
        self._spend(len(text))
        match value:
            case None:
                return None
            case int() if -(2**63) <= value < 2**63:
                return value
            case float() if math.isfinite(value):
                return value
        return text

    def _spend(self, characters: int) -> None:
        self._left -= characters
        if self._left < 0:
            raise ToolError(
                f"The value is longer than {MAX_OUTPUT:,} characters. "
                "Return a part or a summary of it."
            )


async def _run(pool: "AsyncMonty", code: str, seconds: float, megabytes: int) -> dict[str, Json]:
    from pydantic_monty import CollectString, MontyCrashedError, MontyRuntimeError, MontySyntaxError

    if len(code) > MAX_CODE_CHARACTERS:
        raise ToolError(f"The code is longer than {MAX_CODE_CHARACTERS:,} characters. Shorten it.")
    limits: ResourceLimits = {
        "max_feed_duration_secs": seconds,
        "max_memory": megabytes * 2**20,
        "max_total_sleep_secs": 0,  # Monty's clock stops during sleep.
    }
    printed = CollectString(MAX_OUTPUT)
    async with pool.checkout(limits=limits) as session:
        try:
            value = await session.feed_run(code, print_callback=printed)
        except MontySyntaxError as error:
            raise ToolError(error.display()[-_QUOTED_CHARACTERS:]) from None
        except MontyRuntimeError as error:
            trace = _shortened(error.display())
            failure = f"{trace}\n{_advice(error, seconds, megabytes)}".strip()
        except MontyCrashedError as error:
            cause = f"ran for more than {seconds:g} s" if error.timed_out else "crashed the sandbox"
            failure = f"The code {cause}. Do less work, or do it another way."
        else:
            return {"value": _Converter().convert(value), "printed": printed.output}
    before = f"\nPrinted before that:\n{_shortened(printed.output)}" if printed.output else ""
    raise ToolError(failure + before)


def _shortened(text: str) -> str:
    half = _QUOTED_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"


def _advice(error: "MontyError", seconds: float, megabytes: int) -> str:
    match error.exception():
        case TimeoutError():
            return f"Code may run for {seconds:g} s, and may not sleep. Do less work."
        case MemoryError():
            return f"Code may use {megabytes} MB of memory, and print {MAX_OUTPUT:,} bytes."
        case ImportError() | NotImplementedError() | PermissionError():
            return _SUBSET
    return ""


async def open_run_python(
    name: str, definition: Definition, stack: AsyncExitStack
) -> list[BoundTool]:
    try:
        from pydantic_monty import AsyncMonty
    except ImportError:
        raise missing_extra("sandbox", f"The tool '{name}'") from None
    spec = definition.tool_spec(name)
    seconds = own_limit_seconds(spec, DEFAULT_SECONDS)
    megabytes = spec.max_memory_mb or DEFAULT_MEMORY_MB
    # The thread that reports the pool closed is still inside Python for a moment afterwards, and
    # aborts the process if it exits then. There is nothing to join: PyO3/pyo3-async-runtimes#40.
    stack.push_async_callback(asyncio.sleep, _SETTLE_SECONDS)
    # A process for each call, so that no task's code meets what another's left behind.
    pool = await stack.enter_async_context(
        AsyncMonty(
            min_processes=0,
            max_checkouts_per_worker=1,
            feed_duration_limit_grace=min(seconds / 10, 0.5),
            request_timeout=seconds + 1,
        )
    )

    async def run_python(code: str) -> dict[str, Json]:
        return await _run(pool, code, seconds, megabytes)

    about = spec.description or "Run Python code."
    returns = "Returns the value of the last expression, and what was printed."
    limits = f"Limits: {seconds:g} s and {megabytes} MB."
    return [bind_function(name, run_python, f"{about} {returns} {_SUBSET} {limits}")]
