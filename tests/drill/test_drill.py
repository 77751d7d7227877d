"""The short drill, and that it leaves no process behind."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from support.processes import until
from support.servers import ROOT

pytestmark = [pytest.mark.full, pytest.mark.timeout(400)]


@contextmanager
def drilling(folder, *options):
    with subprocess.Popen(
        [sys.executable, "-m", "drill", *options],
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests"), "TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize(
    "options", [["--bus", "sqlite"], [], ["--oldest"]], ids=["sqlite", "nats", "oldest-nats"]
)
def test_the_promises_hold_while_real_processes_are_killed_and_stopped(tmp_path, options):
    with drilling(tmp_path, "--tasks", "40", "--faults", "10", *options) as process:
        output, _ = process.communicate()

    assert process.returncode == 0, output
    table = {name: int(n) for name, n in re.findall(r"^(\w.*?)  +(\d+)$", output, re.MULTILINE)}
    assert table["Tasks accepted"] == 40
    assert table["Trips accepted"] == 10
    assert all(table[row] for row in ("Trips that slept", "Calls undone", "Due times")), output
    assert table["Actors killed"] == table["Actors stopped"] == 5
    assert table["Takeovers of open effects"], output
    if "sqlite" not in options:
        assert table["Stream leaders killed"] == table["Whole cluster killed"] == 1


def test_an_interrupted_drill_ends_its_actors_and_servers(tmp_path):
    with drilling(tmp_path) as process:
        until(lambda: list(tmp_path.glob("*/agents-*.log")), "an actor")
        process.terminate()
        output, _ = process.communicate()

    assert process.returncode == 130, output
