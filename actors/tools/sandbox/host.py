"""A program that runs one piece of code in Monty, and prints a short outcome as JSON.

Monty copies a result out in full, with the GIL held, before its size can be checked. A separate
process keeps that from stalling an agent. This file is run by its path and imports nothing from
callboard, so that it starts quickly.

Its input is one line of JSON, with the arguments of `run`. Closing its input stops the code.
"""

import json
import math
import os
import signal
import sys
import threading
from typing import Any

from pydantic_monty import (
    CollectString,
    Monty,
    MontyClassProxy,
    MontyCrashedError,
    MontyRuntimeError,
    MontySyntaxError,
)

_MAX_DEPTH = 32
_MAX_INT_BITS = 14_000  # Python will not write out an integer of more than 4,300 digits.
_QUOTED_CHARACTERS = 700


def run(code: str, seconds: float, megabytes: int, max_output: int) -> dict[str, Any]:
    """`printed`, and either `value` or an `error` with the name of its `kind`."""
    printed = CollectString(max_output)
    try:
        value = _Converter(max_output).convert(_evaluate(code, seconds, megabytes, printed))
        return {"value": value, "printed": printed.output}
    except (MontySyntaxError, MontyRuntimeError) as error:
        kind, text = type(error.exception()).__name__, error.display()
    except MontyCrashedError:
        kind, text = "", "The code crashed the sandbox. Do less work, or do it another way."
    except _TooLargeError as error:
        kind, text = "", str(error)
    return {"kind": kind, "error": _shortened(text), "printed": _shortened(printed.output)}


def _evaluate(code: str, seconds: float, megabytes: int, printed: CollectString) -> object:
    with (
        # Code that overruns Monty's own limit is stopped by the caller.
        Monty(min_processes=0, feed_duration_limit_grace=None) as pool,
        pool.checkout(
            limits={
                "max_feed_duration_secs": seconds,
                "max_memory": megabytes * 2**20,
                "max_total_sleep_secs": 0,  # Monty's clock stops during sleep.
            }
        ) as session,
    ):
        threading.Thread(
            target=_kill_when_stdin_closes, args=[session.worker_pid], daemon=True
        ).start()
        return session.feed_run(code, print_callback=printed)


def _kill_when_stdin_closes(worker: int) -> None:
    """Stdin closes when the call is cancelled, and also when the agent's process dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(worker, signal.SIGKILL)


def _shortened(text: str) -> str:
    half = _QUOTED_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"


class _TooLargeError(Exception):
    pass


class _Converter:
    """Turns a value into JSON, and gives up as soon as it is too large.

    Lists that share their parts are small in the sandbox, but can be huge when serialised.
    """

    def __init__(self, max_characters: int) -> None:
        self._limit = self._left = max_characters

    def convert(self, value: object, depth: int = 0) -> object:
        if depth > _MAX_DEPTH:
            raise _TooLargeError(
                f"The value is nested more than {_MAX_DEPTH} levels deep. Flatten it."
            )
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
                raise _TooLargeError(
                    "The value has too many digits. Return a part or a summary of it."
                )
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
            raise _TooLargeError(
                f"The value is longer than {self._limit:,} characters. "
                "Return a part or a summary of it."
            )


if __name__ == "__main__":
    print(json.dumps(run(**json.loads(sys.stdin.buffer.readline()))))
