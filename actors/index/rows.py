"""What the index keeps of a status, and what it can be asked. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import inf
from typing import Literal, NamedTuple
from zlib import crc32

from msgspec.structs import replace

from callboard.actors.index.durations import Durations, duration_of, merged
from callboard.contracts.base import Frozen
from callboard.contracts.status import Status, TaskState
from callboard.contracts.usage import NANO, Usage
from callboard.contracts.values import digest

Kind = Literal["task", "agent", "model"]
KINDS: tuple[Kind, ...] = ("task", "agent", "model")
Unfinished = Literal["running", "waiting", "asleep"]
UNFINISHED: tuple[Unfinished, ...] = ("running", "waiting", "asleep")
IDLE = UNFINISHED[1:]
"""Such a task needs no actor until it is due."""
HOUR, DAY = 3600, 86_400
MOST_FLOW_CHARACTERS = 256
"""A task that names an unknown flow may name any text."""
ANY = 0


class Counts(NamedTuple):
    """Usage in integers, so that it can be added and taken away exactly."""

    tasks: int = 0
    failed: int = 0
    model_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    nano_usd: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    unreported_calls: int = 0
    unpriced: int = 0
    """Tasks that used a model with no known price. `nano_usd` has their other calls."""
    unverified: int = 0
    """Statuses that did not verify. They are in none of the other figures."""

    @property
    def usage(self) -> Usage:
        return Usage(
            self.model_calls,
            self.input_tokens,
            self.output_tokens,
            None if self.unpriced else self.nano_usd / NANO,
            self.cached_tokens,
            self.reasoning_tokens,
            self.unreported_calls,
            self.nano_usd / NANO if self.unpriced else 0.0,
        )


class Line(NamedTuple):
    """The usage of whole tasks of the flow `name`, or the part of the agent or model `name`."""

    kind: Kind
    time: int
    """When the tasks last changed."""
    tenant: str | None
    """A `tenant_hash`."""
    name: str | None
    counts: Counts
    durations: Durations = ()
    """How long those of the tasks took that completed or failed."""


class Row(Frozen, frozen=True, array_like=True, omit_defaults=False):
    position: int
    task: str
    """A hash of its id and opening time, since an id can be used again after `retention`."""
    opened_at: float
    updated_at: float
    unfinished: Unfinished | None
    due: float | None
    """When an idle task's next timer, timeout or deadline falls."""
    fields: tuple[int, ...]
    """Hashes of what a `Query` filters on, in its order. A tombstone has none."""
    lines: tuple[Line, ...]
    error: int | None = None
    """A hash of its error's code, or `ANY` if it has none. None in a row from before codes."""


class Query(NamedTuple):
    """Which tasks are wanted. None stands for any."""

    state: TaskState | None = None
    flow: str | None = None
    tenant: str | None = None
    submitter: str | None = None
    session: str | None = None
    since: float = 0
    """The earliest time of a task's last change."""
    until: float = inf
    """The latest time of a task's last change."""
    code: str | None = None
    """The code of its error."""

    def matches(self, status: Status) -> bool:
        pairs = zip(
            (*self._wanted, self.code), (*_fields_of(status), _code_of(status)), strict=True
        )
        same = all(wanted in (None, found) for wanted, found in pairs)
        return same and self.since <= status.updated_at <= self.until and not status.purged

    def may_match(self, row: Row) -> bool:
        pairs = zip(_hashed(self._wanted), row.fields, strict=False)
        same = all(wanted in (ANY, found) for wanted, found in pairs)
        has_code = self.code is None or row.error in (None, _hash(self.code))
        return same and has_code and self.since <= row.updated_at <= self.until and bool(row.fields)

    @property
    def key(self) -> int:
        """A key that every matching row has."""
        *shared, session = _hashed(self._wanted)
        return session or _key(shared if self.code is None else [*shared, _hash(self.code)])

    @property
    def _wanted(self) -> tuple[str | None, ...]:
        return self.state, self.flow, self.tenant, self.submitter, self.session


def tenant_hash(tenant: str | None) -> str | None:
    """Pages hold this in place of the name, so that erasing the name rewrites none of them."""
    return None if tenant is None else digest("tenant", tenant)[:16]


def unfinished_as(status: Status) -> Unfinished | None:
    """A sleeper with another branch in an outage counts as running, so that `health` sees that."""
    if status.is_asleep and not status.outages and status.result.status == "running":
        return "asleep"
    state = status.result.status
    return state if state in ("running", "waiting") else None


def row_of(position: int, status: Status) -> Row:
    is_anonymous = status.purged and not status.opened_at  # Its task's last row stays in force.
    state = unfinished_as(status)
    return Row(
        position,
        digest(status.task, status.opened_at)[:16],
        status.opened_at,
        status.updated_at,
        state,
        status.work_at if state in IDLE else None,
        () if status.purged else _hashed(_fields_of(status)),
        () if is_anonymous else tuple(_lines_of(status)),
        ANY if status.purged else _hash(_code_of(status)),
    )


def unverified_row(position: int, claimed: Status | None) -> Row:
    """Count no usage for it. A listing that comes to it verifies it again, and names it."""
    line = Line("task", int(claimed.updated_at) if claimed else 0, None, None, Counts(unverified=1))
    if claimed is None:
        return Row(position, str(position), 0, 0, None, None, (), (line,), ANY)
    return replace(row_of(position, claimed), lines=(line,))


def replacing(rows: Iterable[Row], earlier: dict[str, Row]) -> tuple[list[Row], list[Row]]:
    """Return the rows as they are to be kept, and the rows that they replace."""
    latest, kept, replaced = dict(earlier), [], []
    for row in rows:
        if before := latest.get(row.task):
            replaced.append(before)
            if _is_tombstone_of(row, before):
                row = replace(row, lines=before.lines)
        latest[row.task] = row
        kept.append(row)
    return kept, replaced


def _is_tombstone_of(row: Row, before: Row) -> bool:
    """A tombstone may lack the tenant, the agents' parts, a partial cost and the later counts."""
    if row.fields or not (row.lines and before.lines):
        return False
    kept = Counts._fields.index("nano_usd")
    return row.lines[0].counts[:kept] == before.lines[0].counts[:kept]


def keys_of(rows: Iterable[Row]) -> set[int]:
    """A session is rare enough alone. Other filters may be rare only in combination."""
    listed = [row for row in rows if row.fields]
    keys = {row.fields[-1] for row in listed if row.fields[-1]}
    for shared, error in {(row.fields[:-1], row.error) for row in listed}:
        for chosen in product(*((ANY, field) for field in shared)):
            keys.add(_key(chosen))
            if error:
                keys.add(_key([*chosen, error]))
    return keys


def difference(added: Iterable[Row], replaced: Iterable[Row]) -> list[Line]:
    lines = [line for row in added for line in row.lines]
    for line in (line for row in replaced for line in row.lines):
        durations = tuple((band, -tasks) for band, tasks in line.durations)
        counts = Counts(*(-count for count in line.counts))
        lines.append(line._replace(counts=counts, durations=durations))
    return summed(lines)


def summed(lines: Iterable[Line], step: int = 1, earliest: int = 0) -> list[Line]:
    """Add up the lines of each period of `step` seconds, and date none before `earliest`."""
    groups = defaultdict[tuple[Kind, int, str | None, str | None], list[Line]](list)
    for line in lines:
        time = max(line.time // step * step, earliest)
        groups[line.kind, time, line.tenant, line.name].append(line)
    sums = (Line(*key, *total_of(group)) for key, group in groups.items())
    return [line for line in sums if any(line.counts) or line.durations]


def total_of(lines: Sequence[Line]) -> tuple[Counts, Durations]:
    if len(lines) == 1:
        return lines[0].counts, lines[0].durations
    columns = zip(*(line.counts for line in lines), strict=True)
    return Counts(*map(sum, columns)), merged(line.durations for line in lines)


def _fields_of(status: Status) -> tuple[str | None, ...]:
    return status.result.status, status.flow, status.tenant, status.submitter, status.session


def _code_of(status: Status) -> str | None:
    return status.result.error.code if status.result.error else None


@lru_cache(maxsize=256)
def _hashed(fields: tuple[str | None, ...]) -> tuple[int, ...]:
    return tuple(map(_hash, fields))


@lru_cache(maxsize=256)
def _hash(field: str | None) -> int:
    return ANY if field is None else int(digest(field)[:8], 16) | 1


def _key(hashes: Iterable[int]) -> int:
    return crc32(b"".join(each.to_bytes(4) for each in hashes))


def _lines_of(status: Status) -> Iterator[Line]:
    def line(kind: Kind, name: str | None, used: Usage) -> Line:
        counts = Counts(
            1,
            int(status.result.status == "failed"),
            used.model_calls,
            used.input_tokens,
            used.output_tokens,
            round(used.known_usd * NANO),
            used.cached_tokens,
            used.reasoning_tokens,
            used.unreported_calls,
            int(used.usd is None),
        )
        return Line(kind, int(status.updated_at), tenant, name, counts, took)

    total, tenant = status.result.usage, tenant_hash(status.tenant)
    has_run = status.result.status in ("completed", "failed")
    took = duration_of(status.updated_at - status.opened_at) if has_run else ()
    yield line("task", status.flow[:MOST_FLOW_CHARACTERS], total)
    for kind in KINDS[1:]:
        # The first release's statuses have only a total.
        parts: dict[str | None, Usage] = {} if status.spent or total == Usage() else {None: total}
        for part in status.spent:
            name = part.agent if kind == "agent" else part.model
            parts[name] = parts.get(name, Usage()) + part.usage
        yield from (line(kind, name, used) for name, used in parts.items())
