"""What has been released is kept: surface.txt may gain lines, and never lose one."""

import shutil

import pytest
from release import snapshot

import callboard
from callboard._cli import entry
from support.surface import Item, surface


@pytest.fixture(scope="module")
def items():
    return surface()


def test_nothing_public_has_been_removed_or_narrowed(items):
    if broken := snapshot.breaks(snapshot.read(), items):
        pytest.fail("\n".join(["Users rely on these. Put them back:", *broken]), pytrace=False)


def test_everything_public_is_in_the_snapshot(items):
    if new := snapshot.additions(snapshot.read(), items):
        advice = f"If these are to be public for good, run: {snapshot.COMMAND}"
        pytest.fail("\n".join([*new, advice]), pytrace=False)


def test_callboard_exports_twenty_names_or_fewer():
    assert len(callboard.__all__) <= 20


def test_each_kind_of_break_in_the_real_code_is_named(items, monkeypatch):
    async def tasks(self, limit=100, status=None): ...

    async def reject(self, id, reason, *, by): ...

    before = {item.name: item.traits for item in items}
    monkeypatch.delattr(callboard.Team, "run_sync")
    monkeypatch.setattr(callboard.Client, "tasks", tasks)
    monkeypatch.setattr(callboard.Client, "reject", reject)
    monkeypatch.delitem(entry.COMMANDS, "Decide")

    assert {
        "python callboard.Team.run_sync has been removed.",
        "python callboard.Client.tasks(limit) has moved from position 2.",
        "python callboard.Client.reject(reason) has become required.",
        "python callboard.Client.reject(by) is new and required. Give it a default.",
        "cli approve --retry has been removed.",
    } <= set(snapshot.breaks(before, surface()))


def test_updating_adds_lines_and_drops_none_unless_told_to(items, tmp_path):
    file = shutil.copy(snapshot.FILE, tmp_path / "surface.txt")
    snapshot.update(file, items, allow_breaks=True)
    more = [*items, Item("cli run --new", ("optional",), "cli run")]

    assert snapshot.additions(snapshot.read(file), more) == ["cli run --new  # optional"]
    assert snapshot.update(file, more) is None
    assert "cli run --new has been removed." in snapshot.update(file, items)
    assert "cli run --new" in snapshot.read(file)
    assert snapshot.update(file, items, allow_breaks=True) is None
    assert "cli run --new" not in snapshot.read(file)
