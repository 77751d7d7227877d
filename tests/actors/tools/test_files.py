import os

import pytest

from callboard import File
from callboard.actors.context import Context
from callboard.actors.definition import Definition
from callboard.actors.toolbox import Toolbox
from callboard.actors.tools.files import MAX_FILE_BYTES
from callboard.contracts.errors import ToolError
from callboard.contracts.team import TeamSpec
from callboard.contracts.values import key_of
from support.files import PDF, PNG


@pytest.fixture
def base(tmp_path):
    for name in ("notes/refunds.md", "notes2/b.md", "secret.txt", ".env", ".callboard/key"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"text of {name}")
    (tmp_path / "notes/out").symlink_to(tmp_path / "secret.txt")
    (tmp_path / "notes/up").symlink_to(tmp_path)
    (tmp_path / "notes/settings").symlink_to(tmp_path / ".env")
    (tmp_path / "notes/loop").symlink_to(tmp_path / "notes/loop")
    return tmp_path


async def opened(base, root):
    spec = TeamSpec(team="t", agents={"a": {}}, tools={"read_file": {"roots": [root]}})
    (tool,) = await Toolbox(Definition(spec, base, {})).open("read_file")
    return tool


async def read(base, path, root="notes", task="t1"):
    return await (await opened(base, root)).run({"path": path}, Context(task))


async def test_a_file_under_a_root_is_read(base):
    assert await read(base, "notes/refunds.md") == "text of notes/refunds.md"
    assert "start with notes" in (await opened(base, "notes")).description


async def test_a_file_saved_on_windows_reads_like_any_other(base):
    (base / "notes/w.txt").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert await read(base, "notes/w.txt") == "a\nb"


@pytest.mark.parametrize(
    "path",
    [
        "secret.txt",
        "notes/../secret.txt",
        "{base}/secret.txt",
        "notes2/b.md",
        "notes/out",
        "notes/up/secret.txt",
        "notes/loop/../out",
        "notes/loop",
        "notes/\0",
        "notes/" + "x" * 300,
    ],
    ids=lambda path: repr(path[:30]),
)
async def test_nothing_outside_the_roots_is_read(base, path):
    with pytest.raises(ToolError):
        await read(base, path.format(base=base))


@pytest.mark.parametrize("path", [".env", ".ENV", ".env.local", ".callboard/key", "notes/settings"])
async def test_secrets_are_refused_even_under_a_root(base, path):
    with pytest.raises(ToolError, match="private"):
        await read(base, path, root=".")


@pytest.mark.parametrize("path", ["notes/refund.md", "refunds.md"])
async def test_a_wrong_path_gets_the_nearest_file(base, path):
    with pytest.raises(ToolError, match=r"Did you mean 'notes/refunds.md'"):
        await read(base, path)


async def test_a_task_reads_only_its_own_folder_whatever_its_id(base):
    folder = base / "notes" / key_of("..")
    folder.mkdir()
    (folder / "a").write_text("mine")
    root = "notes/{{ task_id }}"

    assert await read(base, f"notes/{folder.name}/a", root, task="..") == "mine"
    assert await read(base, f"{root}/a", root, task="..") == "mine"
    for path, task in ((f"notes/{folder.name}/a", "other"), ("secret.txt", "..")):
        with pytest.raises(ToolError, match="outside"):
            await read(base, path, root, task)


async def test_what_is_not_a_text_file_of_modest_size_is_refused(base):
    (base / "notes/image").write_bytes(b"\xff\xd8")
    (base / "notes/huge").touch()
    os.truncate(base / "notes/huge", MAX_FILE_BYTES + 1)
    os.mkfifo(base / "notes/pipe")
    for name, cause in {
        "image": "UTF-8",
        "huge": "16 MiB",
        "pipe": "no file",
        "": "no file",
    }.items():
        with pytest.raises(ToolError, match=cause):
            await read(base, f"notes/{name}")


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.jpg", PNG, File(PNG, "image/png", "a.jpg")),
        ("scan", PDF, File(PDF, "application/pdf", "scan")),
        ("a.png", b"GIF89a is an old format.", "GIF89a is an old format."),
        ("a.svg", b"<svg/>", "<svg/>"),
    ],
)
async def test_an_image_or_pdf_is_a_file_by_its_content(base, name, data, expected):
    (base / "notes" / name).write_bytes(data)
    assert await read(base, f"notes/{name}") == expected
