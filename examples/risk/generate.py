"""Writes risk.db: made-up warning signals about 500,000 entities over 30 days."""

import argparse
import random
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

DAYS = 30
KINDS = ("chargeback", "failed_login", "late_payment", "new_device")
SCHEMA = """
CREATE TABLE entities (id INTEGER PRIMARY KEY);
CREATE TABLE kinds (id INTEGER PRIMARY KEY, name TEXT);
CREATE TABLE signals (
    entity INTEGER REFERENCES entities, day INTEGER, kind INTEGER REFERENCES kinds, points INTEGER,
    PRIMARY KEY (entity, day)
) WITHOUT ROWID;
"""


def signals(entities: int, seed: int) -> Iterator[tuple[int, int, int, int]]:
    """A quiet day has no row. Most entities have a few small signals, and one in 200 has many."""
    chance = random.Random(seed).random  # The one method whose sequence Python keeps stable.
    for entity in range(1, entities + 1):
        longest_gap, most_points = (5, 100) if chance() < 0.005 else (DAYS, 20)
        day = 0
        while (day := day + 1 + int(chance() * longest_gap)) <= DAYS:
            yield entity, day, int(chance() * len(KINDS)), 1 + int(chance() * most_points)


def generate(path: Path, entities: int, seed: int) -> None:
    unfinished = path.with_suffix(".unfinished")
    unfinished.unlink(missing_ok=True)
    with closing(sqlite3.connect(unfinished)) as database, database:
        database.executescript(SCHEMA)
        database.executemany("INSERT INTO kinds VALUES (?, ?)", enumerate(KINDS))
        database.executemany("INSERT INTO entities VALUES (?)", zip(range(1, entities + 1)))
        database.executemany("INSERT INTO signals VALUES (?, ?, ?, ?)", signals(entities, seed))
    unfinished.replace(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entities", type=int, default=500_000)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    generate(Path(__file__).with_name("risk.db"), options.entities, options.seed)
