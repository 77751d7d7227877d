"""Tells a dead process from a live one at once: each holds a lock that the OS frees with it."""

import fcntl
import secrets
from pathlib import Path


class Holder:
    def __init__(self, database: Path) -> None:
        self.name = secrets.token_hex(8)
        self._folder = Path(f"{database}-holders")
        self._folder.mkdir(exist_ok=True)
        # Locked before it takes its name, so that nobody can find it unlocked.
        draft = self._folder / f"{self.name}.new"
        self._file = draft.open("w")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        draft.rename(self._folder / f"{self.name}.lock")

    def dead_peers(self) -> list[str]:
        dead = []
        for path in self._folder.glob("*.lock"):
            try:
                with path.open() as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except (BlockingIOError, FileNotFoundError):
                continue
            dead.append(path.stem)
        return dead

    def is_known(self, name: str) -> bool:
        return (self._folder / f"{name}.lock").exists()

    def forget(self, name: str) -> None:
        (self._folder / f"{name}.lock").unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()
