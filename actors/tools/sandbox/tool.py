"""The built-in `run_python`: a model's code, in a Monty process with no files or network."""

import asyncio
import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE

from callboard.actors.tools.base import BoundTool, ToolKind, ToolSetup
from callboard.actors.tools.python import bind_function
from callboard.contracts.base import Json
from callboard.contracts.errors import ToolError, missing_extra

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
_HOST = Path(__file__).with_name("host.py")
_SUBSET = (
    "It is a subset of Python: functions, classes, comprehensions, f-strings and exceptions work, "
    f"but not `yield` or `del`. Import only from: {', '.join(MODULES)}. There are no files, "
    "network, environment, input or sleep, and nothing is kept between calls."
)


async def _open(setup: ToolSetup) -> list[BoundTool]:
    if not find_spec("pydantic_monty"):
        raise missing_extra("sandbox", f"The tool '{setup.name}'")
    seconds = setup.time_limit_seconds(DEFAULT_SECONDS)
    megabytes = setup.spec.max_memory_mb or DEFAULT_MEMORY_MB
    slots = asyncio.Semaphore(os.cpu_count() or 1)

    async def run_python(code: str) -> dict[str, Json]:
        async with slots:
            return await _run(code, seconds, megabytes)

    about = setup.spec.description or "Run Python code."
    returns = "Returns the value of the last expression, and what was printed."
    limits = f"Limits: {seconds:g} s and {megabytes} MB."
    return [bind_function(setup.name, run_python, f"{about} {returns} {_SUBSET} {limits}")]


RUN_PYTHON = ToolKind("read", _open, optional=("max_memory_mb",))


async def _run(code: str, seconds: float, megabytes: int) -> dict[str, Json]:
    if len(code) > MAX_CODE_CHARACTERS:
        raise ToolError(f"The code is longer than {MAX_CODE_CHARACTERS:,} characters. Shorten it.")
    arguments = {"code": code, "seconds": seconds, "megabytes": megabytes, "max_output": MAX_OUTPUT}
    try:
        # Slightly later than Monty's own limit, whose error says which line was running.
        async with asyncio.timeout(seconds + min(seconds / 10, 0.5)):
            outcome = await _run_in_subprocess(arguments)
    except TimeoutError:
        raise ToolError(f"The code ran for more than {seconds:g} s. Do less work.") from None
    if "value" in outcome:
        return outcome
    failure = f"{outcome['error']}\n{_advice(outcome['kind'], seconds, megabytes)}".strip()
    printed = outcome["printed"]
    raise ToolError(f"{failure}\nPrinted before that:\n{printed}" if printed else failure)


async def _run_in_subprocess(arguments: dict[str, Json]) -> dict[str, Json]:
    """Run in a new process, so that calls share no state. It ends even on cancellation."""
    # A new session shields the process from Ctrl-C, so that a running call can finish.
    host = await asyncio.create_subprocess_exec(
        sys.executable, "-P", _HOST, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True
    )
    assert host.stdin and host.stdout
    try:
        host.stdin.write(json.dumps(arguments).encode() + b"\n")
        answer = await host.stdout.read()
    finally:
        host.stdin.close()
        _, stderr = await host.communicate()
    if not answer.endswith(b"\n"):
        last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise ConnectionError(f"The sandbox ended with status {host.returncode}. {last_line}")
    return dict(json.loads(answer))


def _advice(kind: str, seconds: float, megabytes: int) -> str:
    match kind:
        case "TimeoutError":
            return f"Code may run for {seconds:g} s, and may not sleep. Do less work."
        case "MemoryError":
            return f"Code may use {megabytes} MB of memory, and print {MAX_OUTPUT:,} bytes."
        case "ImportError" | "ModuleNotFoundError" | "NotImplementedError" | "PermissionError":
            return _SUBSET
    return ""
