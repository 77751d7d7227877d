"""Compares the public surface with surface.txt. Run as a program, it adds what is new."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))

from support.surface import DEFAULT, OPTIONAL, REQUIRED, Item, surface

FILE = Path(__file__).with_name("surface.txt")
COMMAND = ".venv/bin/python tests/release/snapshot.py"
_HEADING = f"# What is public, and kept for good. To add to it: {COMMAND}\n"
_GAP = "  # "

Snapshot = Mapping[str, Sequence[str]]
"""Each item's traits, by its name."""


def read(file: Path = FILE) -> Snapshot:
    lines = [line.partition(_GAP) for line in file.read_text().splitlines() if line[:1] != "#"]
    return {name: traits.split(", ") if traits else [] for name, _, traits in lines}


def line_of(item: Item) -> str:
    return f"{item.name}{_GAP}{', '.join(item.traits)}" if item.traits else item.name


def breaks(kept: Snapshot, items: Sequence[Item]) -> list[str]:
    """Each change that could stop something that works today."""
    now, found = {item.name: item for item in items}, []
    for name, traits in kept.items():
        if name not in now:
            found.append(f"{name} has been removed.")
            continue
        for trait in (t for t in traits if t != REQUIRED and t not in now[name].traits):
            found.append(f"{name} {_loss(trait, now[name], traits)}.")
    return found + [
        f"{item.name} is new and required. Give it a default."
        for item in items
        if item.name not in kept and REQUIRED in item.traits and item.of in kept
    ]


def _loss(trait: str, item: Item, kept: Sequence[str]) -> str:
    if trait == OPTIONAL:
        return "has become required"
    if trait.startswith(DEFAULT):
        was = trait.removeprefix(DEFAULT)
        new = (each for each in item.traits if each not in kept)
        now = [each.removeprefix(DEFAULT) for each in new if each.startswith(DEFAULT)]
        return f"has changed its default from {was} to {now[0]}" if now else f"has lost its {trait}"
    if trait.startswith("position"):
        return f"has moved from {trait}"
    if not item.traits:
        return f"is no longer '{trait}'"
    return f"was '{trait}', and is now '{', '.join(item.traits)}'"


def additions(kept: Snapshot, items: Sequence[Item]) -> list[str]:
    return [line_of(item) for item in items if tuple(kept.get(item.name, "?")) != item.traits]


def update(file: Path, items: Sequence[Item], *, allow_breaks: bool = False) -> str | None:
    """Returns why the file was left as it is, if it was."""
    if (broken := breaks(read(file), items)) and not allow_breaks:
        return "\n".join([*broken, f"{file.name} is unchanged: users rely on these."])
    file.write_text(_HEADING + "".join(f"{line_of(item)}\n" for item in items))
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--allow-breaks", action="store_true", help="drop what is gone, too")
    sys.exit(update(FILE, surface(), allow_breaks=parser.parse_args().allow_breaks))
