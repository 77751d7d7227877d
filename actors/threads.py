"""Runs blocking functions off the event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[[], T], on_cancel: threading.Event | None = None) -> T:
    """Run the function in a new daemon thread, which cannot delay the process's exit.

    A thread cannot be interrupted. So a first cancellation only sets `on_cancel`, and the caller
    still gets the outcome, which may matter; a second one abandons the thread.
    """
    if getattr(asyncio.get_running_loop(), "virtual", False):
        return function()  # A simulation has no threads, so that a seed always runs the same way.
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except (SystemExit, StopIteration, GeneratorExit) as error:
            # Through a future, these would stop the event loop or never arrive.
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if on_cancel is None:
            raise
        on_cancel.set()
        return await asyncio.wrap_future(future)
