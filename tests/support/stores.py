"""A store of its own for a test that looks at its bytes."""

import subprocess

import pytest

from support.marks import BUSES
from support.servers import NatsServer


@pytest.fixture(params=BUSES)
def store(request, tmp_path):
    """A bus of its own, the folder that holds all its data, and its server if it has one."""
    (folder := tmp_path / "data").mkdir()
    if request.param == "sqlite":
        yield str(folder / "store.db"), folder, None
    else:
        with NatsServer(folder) as server:
            yield server.url, folder, server


def files_with(folder, text):
    """Another process reads them, since closing a file drops this one's SQLite locks on it."""
    found = subprocess.run(["grep", "-rlaF", text, folder], capture_output=True, text=True)
    return found.stdout.splitlines()
