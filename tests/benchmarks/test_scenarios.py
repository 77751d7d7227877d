"""The benchmark's callboard rows at tiny sizes, so that they keep up with the product."""

import json
import re
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.processes import run_with_children

pytestmark = [pytest.mark.full, pytest.mark.timeout(900), pytest.mark.xdist_group("benchmarks")]

ROOT = Path(__file__).parents[2]


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    ran = run_with_children(command, cwd=ROOT)
    assert ran.returncode == 0, ran.stderr


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    path = tmp_path_factory.mktemp("benchmark") / "results.json"
    benchmark("--quick", "--in-place", "--only=callboard", "--only=sdk", "--results", path)
    return path


def test_every_table_of_the_page_is_filled_from_a_run(results, tmp_path):
    page = Path(shutil.copy(ROOT / "docs/benchmarks.md", tmp_path))

    benchmark("--report", "--results", results, "--page", page)

    sections = dict(re.findall(r"<!-- (\w+) -->\n(.*?)<!-- end -->", page.read_text(), re.DOTALL))
    assert set(json.loads(results.read_text())["tables"]) <= set(sections)
    assert [name for name, text in sections.items() if "Not measured" in text] == []
    [rate] = re.findall(r"\| callboard, SQLite \| (\S+) ", sections["chain5"])
    assert rate in ElementTree.parse(tmp_path / "benchmarks.svg").getroot().itertext()


@pytest.mark.parametrize("system", ["callboard", "callboard:nats_always"])
def test_the_kill_test_sees_what_a_crash_does(results, system):
    cases = json.loads(results.read_text())["tables"]["kill"][system]
    runs = cases["model"]["runs"]

    assert cases["unattended"]["resumes"]
    assert (cases["model"]["repeated"], cases["model"]["takeovers"]) == (runs, runs)
    assert (cases["once"]["repeated"], cases["once"]["waiting"]) == (0, runs)
    assert (cases["idempotent"]["repeated"], cases["idempotent"]["new_keys"]) == (runs, 0)
