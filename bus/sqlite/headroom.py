"""Stops the store from growing just before its disk is full, so that a purge can still run.

Even a deletion is written to the log first, and the log can be emptied only if the file has room
for all that is in it. A store that had taken the disk's last byte could do neither.
"""

import resource
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

PAGE_BYTES = 4096
SPARE_BYTES = 8 * 2**20
"""Twice the log's usual size."""
PLENTY_BYTES = 2**30
MOST_PAGES = 2**30
CHECK_SECONDS = 0.2
PURGE_SECONDS = 10.0


class Headroom:
    def __init__(self, path: Path, execute: Callable[[str], Any]) -> None:
        self._path, self._execute = path, execute
        self._due, self._is_tight = 0.0, False

    def check(self) -> None:
        """Set how many pages the store may have. Call it at the start of each transaction."""
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + CHECK_SECONDS
        try:
            disk, size = shutil.disk_usage(self._path), self._path.stat().st_size
        except OSError:
            return
        # A new page takes room twice: in the log, and then in the file.
        room = max(disk.free - min(SPARE_BYTES, disk.total // 2), 0) // 2
        largest_file = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if largest_file != resource.RLIM_INFINITY:
            room = min(room, largest_file - size)
        is_tight = disk.total > 0 and room < PLENTY_BYTES
        if is_tight or self._is_tight:
            pages = max((size + room) // PAGE_BYTES, 1) if is_tight else MOST_PAGES
            self._execute(f"PRAGMA max_page_count = {pages}").fetchall()
        self._is_tight = is_tight

    def keep(self) -> None:
        """Leave the limit as it is for a while, so that tombstones can use what a purge frees."""
        self._due = time.monotonic() + PURGE_SECONDS
