"""Restarts child processes that die, and makes sure that none outlives its supervisor.

A child's stdin is a socket to the supervisor. The child uses it to report that it is ready, or why
it cannot run. The child stops when the socket closes, which happens even if the supervisor gets
SIGKILL.
"""

import asyncio
import logging
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from callboard.bus.concurrency import background
from callboard.contracts.errors import CallboardError, Failure

SUPERVISED = "_CALLBOARD_SUPERVISED"
FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 30.0
STEADY_SECONDS = 30.0
"""A child that has been ready for this long is no longer in a crash loop."""
STOP_SECONDS = 28.0
"""A little more than an actor takes to drain."""
log = logging.getLogger("callboard.up")


class Readiness(msgspec.Struct):
    """A child's message to its supervisor: the error that stops it, or None if it is ready."""

    error: Failure | None


@dataclass
class Child:
    name: str
    command: Sequence[str]
    env: Mapping[str, str] | None = field(default=None, repr=False)
    folder: Path | None = None
    probe: Callable[[], Awaitable[None]] | None = None
    """For a child that sends no Readiness: returns once the child is ready."""
    advice: str = "Its own output is above."
    ready: asyncio.Event = field(default_factory=asyncio.Event)
    """Stays set across restarts."""


@dataclass
class _Attempt:
    ready_at: float | None = None
    error: CallboardError | None = None
    status: int = 0

    @property
    def ending(self) -> str:
        if self.status < 0:
            return f"was ended by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exited with status {self.status}"


def next_pause(last_pause: float, ready_seconds: float) -> float:
    if not last_pause or ready_seconds >= STEADY_SECONDS:
        return FIRST_PAUSE_SECONDS
    return min(2 * last_pause, LONGEST_PAUSE_SECONDS)


def with_shutdown_watch(*command: str) -> list[str]:
    """Wrap a command in a shell that kills it when the supervisor's socket closes."""
    watch = 'exec 3<&0 </dev/null; (read -r _ <&3; kill 0) & exec "$@" 3<&-'
    return ["/bin/sh", "-c", watch, "sh", *command]


class Supervisor:
    def __init__(self) -> None:
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        """Resolves if a child exits without ever having been ready: a restart would not help."""
        self._processes: set[asyncio.subprocess.Process] = set()
        self._forced = False

    @asynccontextmanager
    async def running(self, children: Sequence[Child]) -> AsyncIterator[None]:
        """Keep the children running for the block, and wait for them to end when it is left."""
        async with background(*map(self._keep_running, children)):
            yield

    def kill_all(self) -> None:
        """Kill every child without letting it drain."""
        self._forced = True
        for process in self._processes:
            _send(process, signal.SIGKILL)

    async def _keep_running(self, child: Child) -> None:
        pause = 0.0
        try:
            while True:
                attempt = await self._run_once(child)
                if attempt.status >= 0 and not child.ready.is_set():
                    why = f"{child.name} {attempt.ending} before it was ready. {child.advice}"
                    raise attempt.error or CallboardError("start_failed", why)
                pause = next_pause(pause, time.monotonic() - (attempt.ready_at or time.monotonic()))
                facts = {"process": child.name, "error": attempt.error, "restart_seconds": pause}
                log.warning("%s %s", child.name, attempt.ending, extra={"facts": facts})
                await asyncio.sleep(pause)
        except Exception as error:
            if not self.failure.done():
                self.failure.set_result(error)

    async def _run_once(self, child: Child) -> _Attempt:
        attempt = _Attempt()
        ours, theirs = socket.socketpair()
        with ours, theirs:
            # A new session shields the child from Ctrl-C, so the supervisor controls the stop
            # order.
            process = await asyncio.create_subprocess_exec(
                *child.command,
                stdin=theirs.fileno(),
                env=child.env,
                cwd=child.folder,
                start_new_session=True,
            )
            self._processes.add(process)
            theirs.close()
            ours.setblocking(False)
            try:
                async with background(
                    _read_readiness(child, attempt, process.pid, ours)
                ) as reading:
                    attempt.status = await process.wait()
                    await asyncio.wait(reading, timeout=0.1)  # Its last message may be unread.
            finally:
                await self._end(process)
        return attempt

    async def _end(self, process: asyncio.subprocess.Process) -> None:
        _send(process, signal.SIGKILL if self._forced else signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), STOP_SECONDS)
        _send(process, signal.SIGKILL)
        await process.wait()
        self._processes.discard(process)


async def _read_readiness(child: Child, attempt: _Attempt, pid: int, pipe: socket.socket) -> None:
    def ready() -> None:
        attempt.ready_at = time.monotonic()
        child.ready.set()
        log.info("%s is ready", child.name, extra={"facts": {"process": child.name, "pid": pid}})

    if child.probe:
        await child.probe()
        return ready()
    unread = b""
    while data := await asyncio.get_running_loop().sock_recv(pipe, 65536):
        *lines, unread = (unread + data).split(b"\n")
        for report in (msgspec.json.decode(each, type=Readiness) for each in lines):
            if report.error:
                attempt.error = CallboardError(report.error.code, report.error.message)
            else:
                ready()
    return None


def _send(process: asyncio.subprocess.Process, number: int) -> None:
    if process.returncode is None:
        with suppress(ProcessLookupError):
            process.send_signal(number)


class SupervisorPipe:
    """The child's end of the socket."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=os.dup(0))
        # Replace stdin, so that programs started by tools do not inherit the socket.
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)

    @classmethod
    def to_supervisor(cls) -> "SupervisorPipe | None":
        return cls() if os.environ.pop(SUPERVISED, None) else None

    def report(self, error: CallboardError | None) -> None:
        report = Readiness(Failure(error.code, error.message) if error else None)
        with suppress(OSError):
            self._socket.sendall(msgspec.json.encode(report) + b"\n")

    def when_closed(self, then: Callable[[], None]) -> None:
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()

        def closed() -> None:
            loop.remove_reader(descriptor)
            then()

        loop.add_reader(descriptor, closed)
