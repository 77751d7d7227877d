"""callboard as users get it: built, and installed far from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from support.model_server import ModelServer

pytestmark = [pytest.mark.full, pytest.mark.timeout(600), pytest.mark.xdist_group("packaging")]

ROOT = Path(__file__).parents[2]
UV = shutil.which("uv") or ROOT / ".tools/uv/bin/uv"
INSTALLED_AS = {"app": "callboard", "examples": "callboard/_examples"} | {
    name: f"callboard/{name}" for name in ("actors", "bus", "contracts", "observability")
}
LITTER = [".env", ".callboard/keys/operator.key", "__pycache__/agents.cpython-311.pyc"]
REPLY = "Sorry! After 3 wrong tries, unblock your PIN in the app."


def run(*command, cwd, status=0, **settings):
    ours = ("MODEL", "LOCAL_MODEL", "OPENAI_", "CALLBOARD_", "PYTHONPATH", "GIT_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    ran = subprocess.run(command, cwd=cwd, env=env | settings, capture_output=True, text=True)
    assert ran.returncode == status, ran.stdout + ran.stderr
    return ran


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The work tree as a repository of its own, in which an example has been run."""
    copy = tmp_path_factory.mktemp("source")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0"):
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    run("git", "init", cwd=copy)
    run("git", "add", ".", cwd=copy)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    run("git", *author, "commit", "--no-gpg-sign", "-m", "Copy", cwd=copy)
    for name in LITTER:
        path = copy / "examples/support" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("private")
    return copy


@pytest.fixture(scope="module")
def wheel(source):
    """Built from the sdist, so whatever the sdist lacks, it lacks too."""
    run(UV, "build", "--python", sys.executable, cwd=source)
    return next(source.glob("dist/*.whl"))


def test_the_wheel_holds_every_file_of_the_package_and_no_other(source, wheel):
    tracked = run("git", "ls-files", *INSTALLED_AS, cwd=source).stdout.splitlines()
    parts = [name.partition("/") for name in tracked]

    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}

    assert held == {f"{INSTALLED_AS[folder]}/{rest}" for folder, _, rest in parts}


def test_the_sdist_holds_no_tests_and_nothing_private(wheel):
    with tarfile.open(next(wheel.parent.glob("*.tar.gz"))) as archive:
        parts = {part for name in archive.getnames() for part in Path(name).parts}

    assert "team.yaml" in parts
    assert not parts & {"tests", ".env", ".callboard", "__pycache__"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_init_and_run_work_once_installed(source, wheel, origin, tmp_path):
    requirement = wheel if origin == "wheel" else f"callboard @ git+{source.as_uri()}"
    run(UV, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    pins = "--constraint", ROOT / "constraints.txt"
    run(UV, "pip", "install", "--python", "venv", *pins, requirement, cwd=tmp_path)
    callboard = tmp_path / "venv/bin/callboard"

    run(callboard, "init", "--example", "support", cwd=tmp_path)
    script = iter(['{"intent": "pin_blocked", "confidence": 1}', REPLY])
    with ModelServer(lambda _: next(script)) as server:
        hosted = {"MODEL": "hosted", "OPENAI_BASE_URL": server.url}
        ran = run(callboard, "run", "--json", "My PIN is blocked.", cwd=tmp_path, **hosted)
    assert json.loads(ran.stdout)["output"] == REPLY

    run(callboard, "init", "starter", cwd=tmp_path)
    keyless = run(callboard, "run", "Hello", cwd=tmp_path / "starter", status=2)
    assert "needs the 'local' extra" in keyless.stderr
    assert "Traceback" not in keyless.stderr
