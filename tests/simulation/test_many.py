"""A long run of `scripts/simulate` can be stopped without losing what it has done."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
SCRIPT = "import many; many.PROGRESS_SECONDS = 0; exit(many.run(range(7, 9007), 'flows', 2))"


@pytest.mark.full
@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)]
)
def test_a_stopped_run_gives_its_totals_and_the_seed_to_carry_on_from(send, number):
    with subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        env=os.environ | {"PYTHONPATH": f"{FOLDER}:{FOLDER.parent}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        progress = run.stderr.readline()
        send(run.pid, number)
        output, errors = run.communicate()  # It ends only once the workers have too.

    assert progress.startswith("1 of 9,000 seeds, 0 failed")
    done = int(re.search(r"(\d+) seeds, 0 failed", output)[1])
    assert done > 0
    assert " model calls\n" in output
    assert output.endswith(f"scripts/simulate {9000 - done} --start {7 + done} --only flows\n")
    assert run.returncode == 130, errors
