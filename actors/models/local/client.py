"""Finds or starts the one helper process that serves a local model to this user."""

import asyncio
import fcntl
import importlib.util
import re
import subprocess
import sys
import threading
from pathlib import Path
from typing import BinaryIO

from callboard.actors.models.local.rendezvous import Rendezvous, try_lock
from callboard.contracts.errors import CallboardError, missing_extra

POLL_SECONDS = 0.1
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def locate(source: str, base: Path) -> str:
    """The absolute path of a model's folder, or else its name on the hub."""
    folder = base / Path(source).expanduser()
    if folder.is_dir():
        return str(folder.resolve())
    if _HUB_NAME.fullmatch(source):
        return source
    raise CallboardError(
        "model_not_found",
        f"The local model {source!r} is not a folder (there is no {folder}). Name a folder, or a "
        "model on Hugging Face such as HuggingFaceTB/SmolLM2-1.7B-Instruct.",
    )


class LocalModel:
    """A model that runs on this machine. `source` is a hub name, or a folder relative to `base`.

    It stays loaded from the first `endpoint()` until `close()` or the end of this process, and for
    as long as any other process of this user needs it.
    """

    def __init__(self, source: str, base: Path) -> None:
        self._source = source
        self._base = base
        self._connecting = asyncio.Lock()
        self._session: _Session | None = None

    async def endpoint(self) -> tuple[str, str]:
        """The base URL and API key of a helper that is ready, starting one if there is none.

        Cancelling does not stop a download or a load, and the next call waits for the same one.
        """
        if self._session and (found := self._session.rendezvous.live_endpoint()):
            return found
        async with self._connecting:
            try:
                self._session = session = self._session or _Session(self._source, self._base)
                while not (found := await asyncio.to_thread(session.advance)):
                    await asyncio.sleep(POLL_SECONDS)
            except OSError as error:
                raise CallboardError(
                    "model_unavailable",
                    f"Cannot start the local model {self._source}: {error}. "
                    "If that is the cache folder, set XDG_CACHE_HOME to one that you can write to.",
                ) from error
        return found

    async def close(self) -> None:
        session, self._session = self._session, None
        if session:
            await asyncio.to_thread(session.close)


class _Session:
    """Registers this process as a client of a model's helper. Its methods block briefly."""

    def __init__(self, source: str, base: Path) -> None:
        if not all(map(importlib.util.find_spec, ("mistralrs", "huggingface_hub", "PIL"))):
            raise missing_extra("local", f"The local model {source}")
        self._source = locate(source, base)
        self.rendezvous = Rendezvous(self._source)
        self._lock = threading.Lock()  # A cancelled call's thread may still be running.
        self._closed = False
        self._clients_lock: BinaryIO | None = None
        self._starting: subprocess.Popen[bytes] | None = None
        self._shown_bytes = 0

    def advance(self) -> tuple[str, str] | None:
        """Start or poll the helper. Returns its endpoint once it is ready."""
        with self._lock:
            if self._closed:
                raise CallboardError("model_unavailable", f"{self._source} has been closed.")
            self.rendezvous.create()
            self._clients_lock = self._clients_lock or try_lock(
                self.rendezvous.clients_lock, fcntl.LOCK_SH
            )
            if not self._clients_lock:
                return None  # The helper is checking for clients, or exiting.
            found = self.rendezvous.live_endpoint()
            if self._starting:
                status = self._starting.poll()
                self._show_progress()
                if found or status is not None:
                    self._starting = None
                if not found and status is not None:
                    raise self.rendezvous.recorded_failure() or self._exit_error(status)
            elif not found:
                self._start_unless_running()
            return found

    def close(self) -> None:
        with self._lock:
            self._closed = True
            if self._clients_lock:
                self._clients_lock.close()

    def _start_unless_running(self) -> None:
        lock = try_lock(self.rendezvous.helper_lock, fcntl.LOCK_EX)
        if lock is None:
            return
        with lock, self.rendezvous.log.open("wb") as log:
            self.rendezvous.failure.unlink(missing_ok=True)
            self.rendezvous.progress.write_bytes(b"")
            self._shown_bytes = 0
            # The helper inherits the lock. A new session shields it from this client's Ctrl-C.
            self._starting = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.helper", self._source],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        threading.Thread(target=self._starting.wait, daemon=True).start()  # Reaps the process.

    def _show_progress(self) -> None:
        new_output = self.rendezvous.progress.read_bytes()[self._shown_bytes :]
        self._shown_bytes += len(new_output)
        print(new_output.decode(errors="replace"), end="", file=sys.stderr, flush=True)

    def _exit_error(self, status: int) -> CallboardError:
        return CallboardError(
            "model_unavailable",
            f"The process for the local model {self._source} ended with status {status} while "
            "starting. Status -9 usually means too little memory: choose a smaller model. "
            f"Its log is {self.rendezvous.log}.",
        )
