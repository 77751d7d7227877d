"""The targets are judged from the figures, and only from those that fit them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def against_dbos(folder, rates, quick=False):
    def row(workload, rate):
        level = dict.fromkeys(["runs_per_s", "slowest_window", "fastest_window"], rate)
        level |= {"median_ms": 1.0, "cpu_ms_per_step": 1.0}
        return {workload: {"at_1": level, "at_64": level, "peak_mb": 1.0, "run": "noon"}}

    facts = dict.fromkeys(["commit", "cpu", "system", "python", "sqlite", "nats"], "some")
    facts |= {"quick": quick, "cores": 2, "memory_gb": 8, "fsync_ms": 1.0, "peers": []}
    tables = {
        workload: {"callboard": row(workload, rate), "dbos": row(workload, 10.0)}
        for workload, rate in zip(["chain5", "fan8", "tool1"], rates, strict=False)
    }
    results, page = folder / "results.json", folder / "page.md"
    results.write_text(json.dumps({"runs": {"noon": facts}, "tables": tables}))
    page.write_text("<!-- targets -->\n| Runs/s at 64 against DBOS, stale |\n<!-- end -->\n")

    report = [sys.executable, "-m", "benchmarks", "--report", "--results", results, "--page", page]
    subprocess.run(report, cwd=ROOT, check=True)

    [line] = [each for each in page.read_text().splitlines() if "/s at 64 against DBOS" in each]
    return [cell.strip() for cell in line.split("|")[3:5]]


@pytest.mark.full
@pytest.mark.parametrize(
    ("rates", "judged"),
    [
        ([30.0, 40.0, 50.0], ["3.00, 4.00, 5.00", "yes"]),
        ([30.0, 9.0, 50.0], ["3.00, 0.90, 5.00", "**2 of 3**"]),
        ([10.0, 2.0, 5.0], ["1.00, 0.20, 0.50", "**no**"]),
        ([30.0, 40.0], ["", "not measured"]),
    ],
)
def test_a_target_is_met_only_if_every_figure_reaches_it(tmp_path, rates, judged):
    assert against_dbos(tmp_path, rates) == judged


def test_a_quick_run_meets_no_target(tmp_path):
    assert against_dbos(tmp_path, [90.0] * 3, quick=True) == ["", "not measured"]
