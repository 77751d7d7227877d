"""Usage: PYTHONPATH=tests python -m release.freeze NAME

Stores tasks in every state with today's code, kills it, and keeps what is on disk in stored/NAME.
Run it when a release changes a stored format. A released set is never made again.
"""

import asyncio
import json
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
import time
from contextlib import closing
from pathlib import Path

from release.freezing.outside import Outside
from release.freezing.tasks import NAP_SECONDS, leave_tasks

from support.cli import Cli
from support.servers import NatsServer, nats_binary

STORED = Path(__file__).with_name("stored")
TEAM = Path(__file__).with_name("freezing") / "team"
EXPORTED = ("desk-9", "landed", "guest", "undone", "scanned", "remote")
LEFT_OUT = ("__pycache__", "server.log", "server.conf", "store.db-holders", "store.db-lock")
LONGEST_SECONDS = 120


def fill(folder, bus):
    """Beside the store, leave the team, what the tasks looked like, and some exported records."""
    shutil.copytree(TEAM, folder, dirs_exist_ok=True)
    cli = Cli(folder, bus)
    with Outside(is_freezing=True) as outside:
        os.environ |= outside.env
        asyncio.run(asyncio.wait_for(leave_tasks(cli, outside), LONGEST_SECONDS))
    seen = {name: cli(name, "--json").json for name in ("tasks", "schedules")}
    seen |= {"usage": cli("usage", "--by", "tenant", "--json").json, "time": time.time()}
    (folder / "seen.json").write_text(json.dumps(seen))
    for id in EXPORTED:
        (folder / f"{id}.record.json").write_text(cli("export", id, "--format", "record").out)


def keep(folder, archive):
    def anonymous(member):
        if Path(member.name).name not in LEFT_OUT:
            return member.replace(uid=0, gid=0, uname="", gname="", deep=False)
        return None

    for path in folder.glob(".callboard/*.db"):
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with tarfile.open(archive, "x:xz") as tar:
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=anonymous)


def freeze(target, scratch):
    if target.exists():
        raise SystemExit(f"{target} exists. If it has not been released, delete it first.")
    fill(scratch / "sqlite", None)
    with NatsServer(scratch / "nats/server", binary=nats_binary(oldest=True)) as server:
        fill(scratch / "nats", server.url)
        server.stop()
    target.mkdir()
    for backend in ("sqlite", "nats"):
        keep(scratch / backend, target / f"{backend}.tar.xz")
    time.sleep(NAP_SECONDS)  # The tests expect the short timers to be due, and runs to be missed.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        freeze(STORED / sys.argv[1], Path(scratch))
