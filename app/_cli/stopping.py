"""Runs a command's coroutine so that Ctrl-C and SIGTERM stop it cleanly."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from callboard._cli import terminal
from callboard._cli.exits import StoppedError
from callboard._hosting.deployment import run_loop

T = TypeVar("T")
NOTICE_SECONDS = 1.0


def run_until_stopped(work: Coroutine[Any, Any, T], advice: Callable[[], str] = str) -> T:
    """Run `work`.

    A signal cancels it, and after its cleanup raises StoppedError with the advice.
    """
    return run_loop(_stoppable(work, advice))


async def _stoppable(work: Coroutine[Any, Any, T], advice: Callable[[], str]) -> T:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    assert task
    received: list[int] = []

    def stop(number: int) -> None:
        if number == signal.SIGINT and terminal.is_interactive():
            terminal.say()  # The terminal has echoed ^C.
        if not received:
            note = "Letting actions that have started finish. Ctrl-C again abandons them."
            loop.call_later(NOTICE_SECONDS, terminal.say, note)
        received.append(number)
        task.cancel()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, stop, number)
    try:
        return await work
    except asyncio.CancelledError:
        if received:
            raise StoppedError(received[0], advice()) from None
        raise
