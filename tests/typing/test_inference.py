"""mypy and pyright, each in strict mode, on a program written as a user would."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support.manual import PYTHON_GUIDE, blocks

pytestmark = pytest.mark.full
ROOT = Path(__file__).parents[2]


@pytest.fixture
def project(tmp_path):
    """Type checkers cannot follow an editable install that maps five folders into one package."""
    shutil.copytree(ROOT / "app", package := tmp_path / "site" / "callboard")
    for folder in ("actors", "bus", "contracts", "observability"):
        shutil.copytree(ROOT / folder, package / folder)
    shutil.copy(Path(__file__).with_name("user_program.py"), tmp_path)
    return tmp_path


def check(project, *command, **env):
    done = subprocess.run(
        command, cwd=project, env=os.environ | env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_mypy_infers_a_users_types(project):
    options = "--strict", "--follow-imports=silent", "--cache-dir=/dev/null"
    check(project, sys.executable, "-m", "mypy", *options, "user_program.py", MYPYPATH="site")


def test_mypy_accepts_the_python_guide(project):
    page = blocks(*PYTHON_GUIDE)
    examples = textwrap.indent("\n".join(each.text for each in page if not each.file), "    ")
    (project / "guide.py").write_text(f"async def guide() -> None:\n{examples}")
    (project / "service.py").write_text(next(b.text for b in page if b.file == "service.py"))
    options = "--strict", "--follow-imports=silent", "--cache-dir=/dev/null"
    files = "guide.py", "service.py"
    check(project, sys.executable, "-m", "mypy", *options, *files, MYPYPATH="site")


def test_pyright_infers_a_users_types(project):
    settings = {
        "include": ["user_program.py"],
        "extraPaths": ["site"],
        "typeCheckingMode": "strict",
        "reportUnnecessaryTypeIgnoreComment": "error",
    }
    (project / "pyrightconfig.json").write_text(json.dumps(settings))
    tools = Path(os.environ["NODE_TOOLS"])
    pyright = tools / "node_modules/pyright/index.js"
    check(project, tools / "node", pyright, "--pythonpath", sys.executable)
