"""A purge needs room for its tombstones, and makes it."""

import os
import secrets

import pytest

from support.cli import Cli, Ran
from support.marks import BUSES
from support.processes import MAIN, PythonProcess
from support.servers import NatsServer

LIMIT = 2**20
LIMIT_FILES = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({LIMIT}, {LIMIT}))"
TEAM = """
team: shop
agents:
  same: {python: same.py:same}
"""
FILL = """
import asyncio, secrets, sys
from callboard import CallboardError, Team

async def main():
    team = Team.load("team.yaml")
    for n in range(10_000):
        await team.run(secrets.token_hex(int(sys.argv[1])), id=f"t{n}", tenant="acme")

try:
    asyncio.run(asyncio.wait_for(main(), 60))
except CallboardError as error:
    print(error.code)
"""


@pytest.fixture(params=BUSES)
def run(request, tmp_path):
    """Runs a program against a store that can hold LIMIT bytes."""
    prelude = LIMIT_FILES if request.param == "sqlite" else ""

    def run(program, *arguments):
        process = PythonProcess([f"{prelude}\n{program}", *arguments], tmp_path, os.environ)
        try:
            return Ran(process.wait(), process.stdout, process.stderr)
        finally:
            process.kill()

    cli = Cli(tmp_path)
    cli.write("same.py", "def same(input):\n    return input\n")
    if request.param == "sqlite":
        cli.write("team.yaml", TEAM)
        yield run
    else:
        with NatsServer(tmp_path / "nats", jetstream=f"max_file_store: {LIMIT}") as nats:
            cli.write("team.yaml", f"{TEAM}bus: {nats.url}\n")
            yield run


@pytest.mark.parametrize(
    ("size", "chosen"),
    [
        (30_000, "--tenant=acme"),
        pytest.param(4000, "--older-than=0", marks=pytest.mark.full),
        pytest.param(4000, "acme/t1", marks=pytest.mark.full),
    ],
)
def test_purge_frees_a_full_store(run, size, chosen):
    filled = run(FILL, str(size))
    assert filled.out.strip() == "store_full", filled.err

    purged = run(MAIN, "purge", chosen, "--json")

    assert purged.code in (0, 1) and purged.json["tasks"], purged
    assert run(MAIN, "purge", "--older-than=0").code == 0
    assert run(MAIN, "resume").code == 0
    text = secrets.token_hex(size // 2)
    assert run(MAIN, "run", text, "--json").json["output"] == text
    assert run(MAIN, "verify").code == 0
