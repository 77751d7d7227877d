import json
import shlex
import shutil
import sys

import jsonschema
import pytest
from ruamel.yaml import YAML

from callboard import CallboardError
from callboard._cli import init as command
from callboard._cli import main
from callboard._cli.init import EXAMPLES, FIRST_TASKS, init
from callboard._teamfile import check, load
from support.model_server import ModelServer, calls


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.full
def test_the_starter_works_by_following_what_init_says(callboard, tmp_path):
    said = callboard("init", "my team").stdout
    cd, run = [shlex.split(line) for line in said.splitlines() if line.startswith("  ")]
    folder = tmp_path / cd[1]

    def clerk(request):
        last = request["messages"][-1]
        return last["content"] if last["role"] == "tool" else calls(("find_order", {"number": 17}))

    with ModelServer(clerk) as server:
        settings = (folder / ".env.example").read_text().replace("=responses", "=chat")
        (folder / ".env").write_text(f"{settings}OPENAI_BASE_URL={server.url}\n")
        ran = callboard(*run[1:], "-f", folder / "team.yaml", "--json")

    assert ran.returncode == 0, ran.stderr
    assert json.loads(ran.stdout)["output"] == "shipped, arrives on Friday"


def test_every_example_is_offered():
    assert {path.parent.name for path in EXAMPLES.glob("*/team.yaml")} == set(FIRST_TASKS)


@pytest.mark.full
@pytest.mark.parametrize("example", FIRST_TASKS)
def test_an_example_has_no_warnings_and_fits_the_schema_that_it_links(tmp_path, example):
    assert main(["init", str(tmp_path), "--example", example]) == 0

    text = (tmp_path / "team.yaml").read_text()
    linked = tmp_path / text.splitlines()[0].partition("$schema=")[2]
    jsonschema.validate(YAML(typ="safe").load(text), json.loads(linked.read_text()))
    assert not check(load(tmp_path / "team.yaml"))


@pytest.mark.full
def test_a_clash_writes_nothing(callboard, tmp_path):
    (tmp_path / "tools.py").write_text("mine")

    ran = callboard("init")

    assert ran.returncode == 2
    assert "already has tools.py" in ran.stderr
    assert contents(tmp_path) == {"tools.py": b"mine"}


def test_a_projects_own_readme_and_gitignore_are_kept(tmp_path, capsys):
    for name in ("README.md", ".gitignore"):
        (tmp_path / name).write_text("mine")

    main(["init", str(tmp_path), "--example", "support"])

    after = contents(tmp_path)
    assert after["README.md"] == after[".gitignore"] == b"mine"
    assert "team.yaml" in after
    assert "git ignores .env" in capsys.readouterr().out


def test_a_failure_halfway_leaves_no_files(tmp_path):
    (tmp_path / "notes").write_text("mine")

    with pytest.raises(CallboardError, match=r"Cannot write .*notes"):
        init(tmp_path, example="support")

    assert contents(tmp_path) == {"notes": b"mine"}


def test_an_unknown_example_gives_the_nearest_name(tmp_path):
    with pytest.raises(CallboardError, match="Did you mean 'support'"):
        init(tmp_path, example="suport")


def test_what_running_an_example_left_behind_is_not_copied(tmp_path, monkeypatch):
    clean = command.files_of("starter")
    used = shutil.copytree(EXAMPLES / "starter", tmp_path / "starter")
    for name in (".env", ".callboard/keys/operator.key", "__pycache__/tools.pyc"):
        (used / name).parent.mkdir(parents=True, exist_ok=True)
        (used / name).write_text("private")
    monkeypatch.setattr(command, "EXAMPLES", tmp_path)

    assert command.files_of("starter") == clean


def test_init_names_the_missing_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "mistralrs", None)

    main(["init", str(tmp_path)])

    assert "needs the 'local' extra" in capsys.readouterr().out


@pytest.mark.parametrize(("example", "size"), [("support", 3.4), ("risk", 6.2), ("concierge", 6.7)])
def test_init_gives_the_size_of_the_examples_own_models(tmp_path, capsys, example, size):
    main(["init", str(tmp_path), "--example", example])

    assert f"a first download of {size} GB" in capsys.readouterr().out
