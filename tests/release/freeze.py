"""Usage: PYTHONPATH=tests python -m release.freeze NAME

Stores tasks in every state with today's code, kills it, and keeps what is on disk in stored/NAME.
Run it when a release changes a stored format. What is already there is never made again.
"""

import asyncio
import json
import os
import shutil
import sqlite3
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

from release.model import answer

from callboard import Team
from support.cli import Cli
from support.model_server import HANG, ModelServer
from support.servers import NatsServer, nats_binary
from support.world import until

STORED = Path(__file__).with_name("stored")
HANGING = [("critic", "writer(half)"), ("writer", "c")]


def asked(request):
    return request["messages"][0]["content"], request["messages"][-1]["content"]


async def leave_tasks(cli, model):
    async with Team.load(cli.folder / "team.yaml").connect(cli.bus) as client:

        async def run(id, flow, input="go", **options):
            return await (await client.submit(input, id=id, flow=flow, **options)).result()

        actors = "router synthesizer watchdog writer critic clerk herald lead broken shaky"
        with cli.spawn("actor", *actors.split(), env={"HANG": "1"}):
            await run("purged", "main")
            assert cli.process("purge", "--older-than", "0s").code == 0
            await run("finished", "everything", metadata={"user": 17})
            await run("failed", "broken")
            await run("cancelled", "review")
            await (await client.cancel("cancelled")).result()
            await run("waiting for approval", "refund")
            await run("chat-1", "main", "one", session="chat")
            await run("chat-2", "review", "two", session="chat")
            await run("chat-3", "main", "three", session="chat")
            await client.submit("half", id="in-a-model-call")
            await client.submit(["a", "b", "c", "d"], id="in-a-map", flow="each")
            await client.submit("go", id="in-a-tool", flow="notify")
            await until(lambda: set(HANGING) <= set(map(asked, model.requests)))
            await until((cli.folder / "acted.txt").exists)
        await client.submit("late", id="unopened")


def fill(folder, bus, model):
    shutil.copytree(STORED / "team", folder, dirs_exist_ok=True)
    cli = Cli(folder, bus)
    model.requests.clear()
    asyncio.run(leave_tasks(cli, model))
    return cli


def keep(folder, names, archive):
    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "x:xz") as tar:
        for name in names:
            tar.add(folder / name, name, filter=anonymous)


def freeze(target, scratch, model):
    keys = [".callboard/keys", ".callboard/roster.json", "acted.txt"]
    folder = scratch / "sqlite"
    cli = fill(folder, None, model)
    (target / "record.json").write_text(cli("export", "finished", "--format", "record").out)
    (target / "finished.json").write_text(json.dumps(cli("show", "finished", "--json").json))
    with closing(sqlite3.connect(folder / ".callboard/store.db")) as store:
        store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    keep(folder, [*keys, ".callboard/store.db"], target / "sqlite.tar.xz")

    folder = scratch / "nats"
    with NatsServer(folder / "server", binary=nats_binary(oldest=True)) as server:
        fill(folder, server.url, model)
        server.stop()
    keep(folder, [*keys, "server/store"], target / "nats.tar.xz")


if __name__ == "__main__":
    (target := STORED / sys.argv[1]).mkdir()
    script = ModelServer(lambda request: HANG if asked(request) in HANGING else answer(request))
    with tempfile.TemporaryDirectory() as scratch, script as model:
        os.environ["MODEL_URL"] = model.url
        freeze(target, Path(scratch), model)
