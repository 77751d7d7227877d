import errno
import os
import sys

import pytest

from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools import files
from callboard.bus.address import open_bus
from callboard.contracts.errors import ToolError
from callboard.contracts.team import TeamSpec
from support.model_server import calls
from support.world import World, in_turn, tool_results, virtual


@pytest.fixture
def base(tmp_path):
    base = tmp_path / "team"
    for name in ("out/a.md", "out2/b.md", "secret.txt", ".env", ".callboard/key", "team.yaml"):
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_text("original")
    links = {"link": "secret.txt", "dangling": "new.txt", "up": ".", "loop": "out/loop"}
    for name, target in links.items():
        (base / "out" / name).symlink_to(base / target)
    return base


async def call(base, tool, root="out", task="t1", env=None, team=None, **arguments):
    spec = TeamSpec(
        **{"team": "t", "agents": {"a": {}}} | (team or {}), tools={tool: {"roots": [root]}}
    )
    (bound,) = await Toolbox(Definition(spec, base, env or {}, base / "team.yaml")).open(tool)
    return await bound.run(bound.parameters.check(arguments), Context(task))


def write(base, path, text="changed", **options):
    return call(base, "write_file", path=path, text=text, **options)


def everything(base):
    return {p: p.is_file() and p.read_bytes() for p in base.parent.rglob("*")}


async def refused(base, path, match=None, **options):
    before = everything(base)
    with pytest.raises(ToolError, match=match):
        await write(base, path, **options)
    assert everything(base) == before


async def test_a_write_makes_its_folders_and_can_be_repeated(base):
    for _ in range(2):
        assert await write(base, "out/x/y/é.md", "é\r\n") == "Wrote 4 bytes to out/x/y/é.md."
    assert [p.read_bytes() for p in (base / "out/x/y").iterdir()] == ["é\r\n".encode()]


async def test_a_replaced_file_keeps_its_permissions(base):
    (base / "out/a.md").chmod(0o640)
    await write(base, "out/a.md")
    assert (base / "out/a.md").read_text() == "changed"
    assert (base / "out/a.md").stat().st_mode & 0o777 == 0o640


async def test_a_full_disk_is_an_outage_and_leaves_the_old_file(base, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = everything(base)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        await write(base, "out/a.md")
    assert everything(base) == before


async def test_the_file_and_every_changed_folder_are_synced(base, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    await write(base, "out/x/y/z")
    assert synced == {(base / p).stat().st_ino for p in ("out", "out/x", "out/x/y", "out/x/y/z")}


ESCAPES = [
    *("new.txt", "out/../secret.txt", "out/new/../../new.txt", "{base}/secret.txt", "out2/b.md"),
    *("out/link", "out/dangling", "out/dangling/x", "out/up/new.txt", "out/loop/../link"),
    *("out/loop", "out/\0", "out/" + "x" * 300),
]


@pytest.mark.parametrize("path", ESCAPES, ids=lambda path: repr(path[:30]))
async def test_nothing_outside_the_roots_is_written_or_listed(base, path):
    await refused(base, path.format(base=base))
    with pytest.raises(ToolError):
        await call(base, "list_files", path=path.format(base=base))


@pytest.mark.parametrize("path", ["out", "out/new/", "out/a.md/x", "out/a.md/x/y", "out/pipe"])
async def test_only_a_file_is_written(base, path):
    os.mkfifo(base / "out/pipe")
    await refused(base, path, "file")


async def test_a_text_past_the_limit_is_refused(base):
    await refused(base, "out/a.md", "16 MiB", text="é" * (files.MAX_FILE_BYTES // 2 + 1))


@pytest.mark.parametrize(
    "path",
    [
        *(".env", ".env.local", ".callboard/key", ".callboard/new", "home/roster.json"),
        *(
            "s.db",
            "s.db-wal",
            "s.db-holders/x",
            "env.db",
            "team.yaml",
            "TEAM.yaml",
            "out/up/team.yaml",
        ),
        *(".git/config", "lib/rules.py", "pkg/shapes.py", "unrelated.py", "__pycache__/x.pyc"),
    ],
)
async def test_the_teams_own_files_are_never_written(base, path):
    env = {"CALLBOARD_HOME": str(base / "home"), "CALLBOARD_BUS": str(base / "env.db")}
    agents = {"a": {"python": "lib/rules.py:f", "output": "pkg.shapes:Shape"}}
    await refused(base, path, "team", root=".", env=env, team={"bus": "s.db", "agents": agents})


@pytest.mark.full
async def test_code_is_written_only_under_a_root_that_has_none_of_the_teams(base, monkeypatch):
    await write(base, "out/script.py")
    assert (base / "out/script.py").read_text() == "changed"

    for ref in ("out/lib/rules.py:f", "out.lib.rules:f"):
        team = {"agents": {"a": {"python": ref}}}
        await refused(base, "out/lib/rules.py", "setup", team=team)
        await refused(base, "out/lib/sibling.py", "imported", team=team)
    module = type(sys)("helper")
    module.__file__ = str(base / "out/helper.py")
    monkeypatch.setitem(sys.modules, "helper", module)
    await refused(base, "out/helper.py", "imported")


async def test_a_store_that_the_team_does_not_name_is_private_too(base):
    store = await open_bus(str(base / "out/given.db"), "t", "test", patient=False)
    try:
        paths = [str(p.relative_to(base)) for p in (base / "out").glob("given.db*")]
        assert len(paths) > 2
        for path in (*paths, "out/given.db-holders/x.lock"):
            with pytest.raises(ToolError, match="private"):
                await write(base, path)
        assert await call(base, "list_files", path="out") == ["out/a.md"]
    finally:
        await store.close()


async def test_a_listing_shows_only_what_may_be_used(base):
    (base / "out/sub").mkdir()
    assert await call(base, "list_files") == ["out/a.md", "out/sub/"]
    assert await call(base, "list_files", root=".") == ["out/", "out2/", "secret.txt", "team.yaml"]


async def test_a_huge_folder_is_refused_and_not_shortened_quietly(base, monkeypatch):
    monkeypatch.setattr(files, "MAX_ENTRIES", 2)
    with pytest.raises(ToolError, match="too many"):
        await call(base, "list_files", path="out")


async def test_a_workspace_starts_empty_and_is_one_tasks_alone(base):
    root = "work/{{ task_id }}"
    await write(base, "work/t1/a", root=root)

    assert await call(base, "list_files", root=root) == ["work/t1/a"]
    for task in ("t", "t11", "..", "x/../t1"):
        assert await call(base, "list_files", root=root, task=task) == []
        await refused(base, "work/t1/a", "outside", root=root, task=task)
        await refused(base, root, "not a file", root=root, task=task)
        with pytest.raises(ToolError, match="outside") as error:
            await call(base, "list_files", root=root, task=task, path="work")
        assert "t1/a" not in str(error.value)


@virtual
async def test_an_agent_is_told_its_workspace_and_kept_in_it(base):
    team = {
        "tools": {"save": {"builtin": "write_file", "roots": ["work/{{ task_id }}"]}},
        "agents": {"a": {"tools": ["save"]}},
    }
    script = in_turn(
        calls(("save", {"path": "work/mine/a", "text": "hi"})),
        calls(("save", {"path": "work/theirs/a", "text": "hi"})),
        lambda request: tool_results(request)[-1],
    )
    async with World(team, script, base=base) as world:
        result = await world.run(id="mine")

    assert "start with work/mine" in str(world.model.requests[0]["tools"])
    assert "outside" in result.output
    assert [p.relative_to(base).as_posix() for p in base.glob("work/*/*")] == ["work/mine/a"]
