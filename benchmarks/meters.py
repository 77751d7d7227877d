"""What a process or a store has used. Linux only: it reads /proc."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def memory_mb(pid: int, *, peak: bool = False) -> float:
    """Resident memory."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) * 1024 / 1e6


def stored_bytes(database: Path) -> int:
    """Bytes in live pages, indexes included, so that neither the WAL nor free pages count."""
    query = "SELECT * FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
    with closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
        pages, free, size = connection.execute(query).fetchone()
    return int((pages - free) * size)
