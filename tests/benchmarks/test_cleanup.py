"""A benchmark that a test gives up on leaves no server behind."""

import signal
import sys
from pathlib import Path

import pytest

from support.processes import is_alive, run_with_children, until

ROOT = Path(__file__).parents[2]
STUCK = """
import os, pathlib, signal, sys, time
from benchmarks.servers import running

with running([sys.executable, "-c", "import time; time.sleep(100)"]) as server:
    pathlib.Path(sys.argv[1]).write_text(str(server.pid))
    os.kill(os.getppid(), signal.SIGUSR1)
    time.sleep(100)
"""


def test_a_timeout_ends_the_benchmarks_servers_too(tmp_path):
    def time_out(*_):  # As pytest-timeout does, from its own signal.
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            run_with_children([sys.executable, "-c", STUCK, tmp_path / "pid"], cwd=ROOT)
    finally:
        signal.signal(signal.SIGUSR1, before)

    until(lambda: not is_alive(int((tmp_path / "pid").read_text())), "the server to end")
