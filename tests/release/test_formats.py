"""Nothing can be added to a stored type without saying what older processes should make of it."""

import re
from typing import Annotated, Literal

import msgspec
import pytest
from release import formats

from callboard.contracts.base import Frozen
from callboard.contracts.packing import pack
from callboard.contracts.versions import IGNORABLE, VERSION, Since, Versioned
from support.world import World, virtual

RELEASED, LINES = formats.released()


def test_every_addition_since_the_last_release_is_marked():
    if lines := formats.unmarked(RELEASED, LINES):
        advice = f"Mark these with Since({RELEASED + 1}) or IGNORABLE: see contracts/versions.py."
        pytest.fail("\n".join([*lines, advice]), pytrace=False)


def test_no_stored_field_tag_value_or_default_has_changed():
    assert LINES - {line for line, _ in formats.stored()} == set()


def test_statuses_and_signals_hold_nothing_that_an_older_process_must_read():
    roots = {name: formats.ROOTS[name] for name in ("status", "signal")}
    needed = [line for line, marks in formats.stored(roots) if {*marks} - {IGNORABLE}]

    # A wait for a signal is a question, but is stored only in a field that may be ignored.
    needed = [line for line in needed if not re.search(r"\]\.(kind = signal|signal\b)", line)]
    # Unknown signals are skipped. A note may be lost, and only its sender awaits an `Erase`.
    assert [line for line in needed if "<erased>" not in line and "<note>" not in line] == []


class Old(Frozen, frozen=True, tag="old"):
    mood: Annotated[Literal["calm", "new"], Since(4, values=("new",))] = "calm"
    right: Annotated[tuple[str, ...], Since(3)] = ()
    hint: Annotated[str, IGNORABLE] = ""


class New(Frozen, frozen=True, tag="new"):
    __format_version__ = 5


class Holder(Versioned, frozen=True):
    parts: dict[str, tuple[Old | New, ...]] = {}


@pytest.mark.parametrize(
    ("part", "version", "optional"),
    [
        (Old(), 1, None),
        (Old(hint="x"), 1, ["hint"]),
        (Old(right=("x",)), 3, None),
        (Old("new", ("x",)), 4, None),
        (New(), 5, None),
    ],
)
def test_a_payload_has_the_lowest_version_that_can_carry_it(part, version, optional):
    written = msgspec.json.decode(pack(Holder({"a": (Old(), part)}), {}))

    assert (written["version"], written.get("optional")) == (version, optional)


def test_a_forgotten_or_stale_mark_is_named():
    class Before(Frozen, frozen=True):
        kind: Literal["a"]

    class After(Frozen, frozen=True):
        kind: Literal["a", "forgotten"]
        stale: Annotated[int, Since(VERSION)]
        plain: int
        harmless: Annotated[int, IGNORABLE]

    lines = {line for line, _ in formats.stored({"x": Before})}

    assert formats.unmarked(VERSION, lines, {"x": After}) == [
        "x.kind = forgotten",
        "x.plain: int",
        "x.stale: int",
    ]


@virtual
async def test_a_task_that_uses_nothing_new_is_stored_at_the_first_version():
    async with World({"agents": {"a": {}}, "budget": {"tokens": 9000}}) as world:
        await world.run(session="chat")

        entries = [each for log in (await world.record("task0")).journals.values() for each in log]
        assert {entry.version for entry in entries} == {1}
        assert (await world.signed.status("task0")).version == 1
