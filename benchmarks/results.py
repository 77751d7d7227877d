"""The file of results. A row that is measured again replaces the old one, and the rest stay."""

import json
import os
import platform
import sqlite3
import subprocess
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Self

from benchmarks.environments import REQUIREMENTS
from benchmarks.servers import ROOT, nats_version
from benchmarks.sites import Figures, scratch


@dataclass
class Results:
    runs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The circumstances of each run, by its time."""
    tables: dict[str, dict[str, dict[str, Figures]]] = field(default_factory=dict)
    """Figures by table, system and case."""

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def save(self, path: Path) -> None:
        cited = {row["run"] for table in self.tables for _, _, row in self.rows(table)}
        runs = {run: facts for run, facts in self.runs.items() if run in cited}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(_rounded(asdict(self) | {"runs": runs}), indent=1) + "\n")

    def cases(self, table: str, system: str) -> dict[str, Figures]:
        return self.tables.setdefault(table, {}).setdefault(system, {})

    def rows(self, table: str) -> list[tuple[str, str, Figures]]:
        systems = self.tables.get(table, {})
        return [(system, *case) for system, cases in systems.items() for case in cases.items()]


def circumstances(quick: bool) -> dict[str, Any]:
    describe = ["git", "describe", "--always", "--dirty"]
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0]
    return {
        "quick": quick,
        "commit": subprocess.run(describe, cwd=ROOT, capture_output=True, text=True).stdout.strip(),
        "cpu": cpu.strip("\t :") or platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gb": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30,
        "fsync_ms": _fsync_ms(),
        "system": platform.freedesktop_os_release()["PRETTY_NAME"],
        "python": platform.python_version(),
        "sqlite": sqlite3.sqlite_version,
        "nats": nats_version(),
        "peers": [pins[0] for pins in REQUIREMENTS.values() if pins],
    }


def _fsync_ms() -> float:
    times = []
    with scratch() as folder, open(folder / "probe", "wb", buffering=0) as file:
        for _ in range(100):
            start = time.perf_counter()
            file.write(bytes(4096))
            os.fsync(file.fileno())
            times.append(time.perf_counter() - start)
    return median(times) * 1000


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    return round(value, 4) if isinstance(value, float) else value
