"""What the manual names exists, and what exists is in the manual."""

import re
import tomllib
from itertools import pairwise

import pytest

from support.error_codes import FOLDERS, error_codes
from support.manual import PAGES, ROOT, anchors, prose

MARKDOWN = [*PAGES, *sorted(ROOT.glob("examples/*/README.md"))]


def files(*folders):
    found = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return [path for path in found if not {"__pycache__", "node_modules"} & set(path.parts)]


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))


def leads_somewhere(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", MARKDOWN, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    assert [link for link in links(page) if not leads_somewhere(link, page)] == []


def test_every_page_that_the_code_cites_exists():
    sources = files(*FOLDERS, "benchmarks", "deploy", "examples", "scripts", "tests")
    cited = {
        link.decode()
        for path in sources
        if path.is_file()
        for link in re.findall(rb"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_bytes())
    }

    assert cited
    assert [link for link in cited if not leads_somewhere(link, ROOT / "README.md")] == []


def test_the_readme_is_short():
    assert len((ROOT / "README.md").read_text().splitlines()) <= 180


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {(index.parent / link.partition("#")[0]).resolve() for link in links(index)}

    assert {page.resolve() for page in PAGES[1:] if page != index} - listed == set()


def test_each_first_page_ends_by_pointing_to_the_next():
    path = ["install.md", "first-agent.md", "first-team.md", "production.md", "../guides/deploy.md"]

    for page, following in pairwise(path):
        assert f"]({following})" in prose(ROOT / "docs/start" / page).splitlines()[-1]


@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_the_files_that_a_newcomer_is_sent_to_exist(page):
    named = re.findall(r"`([\w/]+(?:\.py|\.txt|/))`", prose(ROOT / page))
    paths = [*ROOT.iterdir(), *files(*FOLDERS, "docs", "tests")]

    assert named
    assert [name for name in named if not any(path.match(name) for path in paths)] == []


def test_the_architecture_names_every_package():
    page = prose(ROOT / "docs/architecture.md")
    packages = {path.parent.name for path in files(*FOLDERS) if path.name == "__init__.py"}

    assert {name for name in packages if f"`{name}/`" not in page} == set()


@pytest.mark.full
def test_the_errors_page_has_every_code_and_no_other():
    page = prose(ROOT / "docs/reference/errors.md")
    first_cells = re.findall(r"(?m)^(?:\| (`.*?) \||(`\w+`) is )", page)
    listed = re.findall(r"`(\w+)`", " ".join(map("".join, first_cells)))

    assert sorted(listed) == sorted(error_codes())


def test_every_extra_is_explained():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    page = (ROOT / "docs/start/install.md").read_text()
    section = page.partition("## Extras")[2].partition("\n## ")[0]

    assert [name for name in project["optional-dependencies"] if f"`{name}`" not in section] == []
