"""The files through which a model's helper process and its clients find each other.

They detect each other only through file locks, which the system releases however a process ends:

- `clients.lock` is shared by the clients. If the helper can lock it exclusively, none is left.
- `helper.lock` is held by the helper from before it starts, so there is never a second one.
- `endpoint.json` is locked by the helper that wrote it. Unlocked, it is left over from a dead one.
"""

import fcntl
import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from callboard.contracts.errors import CallboardError


def try_lock(path: Path, mode: int) -> BinaryIO | None:
    """The open file, locked until it is closed; None if another lock conflicts."""
    file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")  # noqa: SIM115
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


class Rendezvous:
    def __init__(self, source: str) -> None:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        digest = hashlib.sha256(os.fsencode(source)).hexdigest()[:16]
        self.folder = cache / "callboard" / "models" / digest
        self.clients_lock = self.folder / "clients.lock"
        self.helper_lock = self.folder / "helper.lock"
        self.endpoint = self.folder / "endpoint.json"
        self.failure = self.folder / "failure.json"
        self.progress = self.folder / "progress.log"
        self.log = self.folder / "helper.log"

    def create(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def publish(self, url: str, key: str) -> BinaryIO:
        """Publish the endpoint for as long as the returned file stays open."""
        draft = self.endpoint.with_suffix(".draft")
        file = try_lock(draft, fcntl.LOCK_EX)
        assert file, "only the holder of helper.lock publishes"
        file.truncate()
        file.write(json.dumps({"url": url, "key": key, "pid": os.getpid()}).encode())
        file.flush()
        draft.replace(self.endpoint)
        return file

    def live_endpoint(self) -> tuple[str, str] | None:
        """The URL and key, if the helper that published them still holds its lock."""
        with suppress(FileNotFoundError), self.endpoint.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                published = json.load(file)
                return published["url"], published["key"]
        return None

    def report(self, line: str) -> None:
        with self.progress.open("a", encoding="utf-8") as file:
            print(line, file=file)

    def record_failure(self, error: CallboardError) -> None:
        self.failure.write_text(json.dumps([error.code, error.message]))

    def recorded_failure(self) -> CallboardError | None:
        try:
            return CallboardError(*json.loads(self.failure.read_text()))
        except FileNotFoundError:
            return None
