import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def no_settings_of_the_developer(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("MODEL", "LOCAL_", "MAX_OUTPUT_", "OPENAI_", "CALLBOARD_")):
            monkeypatch.delenv(name)


@pytest.fixture
def callboard(tmp_path):
    def run(*arguments):
        command = [Path(sys.executable).with_name("callboard"), *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return run
