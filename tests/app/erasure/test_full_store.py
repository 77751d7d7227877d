"""A purge needs room for its tombstones, and makes it."""

import resource
import secrets
import subprocess
import sys

import pytest

from support.cli import COMMAND, Cli, finish
from support.servers import NatsServer

LIMIT = 2**20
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


@pytest.fixture(params=["sqlite", "nats"])
def run(request, tmp_path):
    """Runs a program against a store that can hold LIMIT bytes."""

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (LIMIT, LIMIT))

    limit = limit_files if request.param == "sqlite" else None

    def run(*command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=tmp_path, preexec_fn=limit, **pipes) as process:
            return finish(process)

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
    filled = run(sys.executable, "-c", FILL, str(size))
    assert filled.out.strip() == "store_full", filled.err

    purged = run(COMMAND, "purge", chosen, "--json")

    assert purged.code in (0, 1) and purged.json["tasks"], purged
    assert run(COMMAND, "purge", "--older-than=0").code == 0
    assert run(COMMAND, "resume").code == 0
    text = secrets.token_hex(size // 2)
    assert run(COMMAND, "run", text, "--json").json["output"] == text
    assert run(COMMAND, "verify").code == 0
