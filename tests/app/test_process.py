"""The collector's settings belong to the program, so only our own commands change them."""

import subprocess
import sys

import pytest

RUN = """
import gc, callboard
before = gc.get_threshold()
callboard.Team("t", agents=[callboard.Agent("same", python=lambda input: input)]).run_sync(1)
print(gc.get_threshold() == before)
"""
COMMAND = """
import atexit, gc, sys
from callboard._cli import entry
atexit.register(lambda: print(gc.get_threshold()[0] == entry.GC_YOUNG_OBJECTS, file=sys.stderr))
sys.argv = ["callboard", "--version"]
entry.main()
"""


def output_of(program, folder):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


@pytest.mark.full
def test_running_a_team_leaves_the_threshold_alone(tmp_path):
    assert output_of(RUN, tmp_path).stdout == "True\n"


def test_a_command_raises_the_threshold(tmp_path):
    assert output_of(COMMAND, tmp_path).stderr == "True\n"
