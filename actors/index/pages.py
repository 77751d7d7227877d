"""The index as it is stored: pages that the router has signed, compressed."""

import zlib
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, Generic, TypeVar

import msgspec
from cachetools import LRUCache

from callboard.actors.index.rows import DAY, Kind, Line, Row, Unfinished, tenant_hash
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.bus.base import Latest, Removal
from callboard.bus.concurrency import all_of
from callboard.contracts.base import Frozen
from callboard.contracts.errors import CallboardError
from callboard.contracts.messages import ROUTER

T = TypeVar("T")
Span = tuple[float, float]
LABEL = "index"
CACHED_PAGES = 64


class Node(Frozen, frozen=True, array_like=True, omit_defaults=False):
    """The statuses at the positions above `start`, up to `end`."""

    level: int
    """A leaf's is 0."""
    start: int
    end: int
    opened: tuple[Span | None, Span | None]
    """When its tasks were opened, and apart from that its tombstones', which are much older."""
    updated_at: float
    due: float | None
    """The earliest in its rows."""
    period: tuple[int, int] | None
    """The earliest and latest time in its leaves' lines."""
    pages: dict[str, int]
    """How many pages its keys, and its lines of each kind, are split over."""
    step: int = DAY
    """The seconds by which a parent's lines are summed. A leaf's are summed by the second."""
    earliest: float = 0
    """The earliest `updated_at` of its rows, tombstones aside."""
    has_codes: bool = False
    """Whether its keys cover error codes. Those of an index from before codes do not."""

    def page(self, part: str, number: int = 0) -> str:
        return f"{self.level}-{self.start}.{part}-{number}"


class Root(Frozen, frozen=True):
    nodes: tuple[Node, ...] = ()
    """Oldest first."""
    lists: tuple[Unfinished, ...] = ("running", "waiting")
    """Which lists of positions are stored. An index from before sleeps has these two."""

    @property
    def end(self) -> int:
        return self.nodes[-1].end if self.nodes else 0


class DamagedError(CallboardError):
    def __init__(self, page: str, fault: str) -> None:
        super().__init__(
            "bad_index",
            f"Page {page} of the index of tasks {fault}. Use the roster that the team's routers "
            "have, or restore the store from a backup.",
        )


class _Page(msgspec.Struct, Generic[T]):
    name: str
    """Under the signature, so that one page cannot be passed off as another."""
    value: T


def rows_page(start: int) -> str:
    return f"0-{start}.rows-0"


class Pages:
    def __init__(self, signed: SignedBus) -> None:
        self._signed = signed
        self._cached = LRUCache[str, list[Any]](CACHED_PAGES)

    async def root(self) -> Root:
        return await self.get("root", Root) or Root()

    async def unfinished(self, root: Root, *states: Unfinished) -> list[int]:
        """Return the positions of the tasks in these states, in order, as of `root` or later."""
        positions: list[int] = []
        for state in states:
            gaps = await self.get(state, list[int]) if root.nodes and state in root.lists else []
            if gaps is None:
                raise DamagedError(state, "is missing")
            positions += accumulate(gaps)
        return sorted(positions)

    async def put_unfinished(self, state: Unfinished, positions: Iterable[int], end: int) -> None:
        """Store them as differences, which compress well."""
        await self.put(state, [b - a for a, b in pairwise([0, *sorted(positions)])], end)

    async def children(self, node: Node) -> list[Node]:
        return await self._list(node.page("children"), list[Node])

    async def rows(self, start: int) -> list[Row]:
        return await self._list(rows_page(start), list[Row])

    async def keys(self, node: Node, number: int) -> list[int]:
        """Return the keys that leave this remainder when divided by the number of pages."""
        return await self._list(node.page("keys", number), list[int])

    async def lines(self, node: Node, kind: Kind) -> list[Line]:
        names = [node.page(kind, number) for number in range(node.pages[kind])]
        pages = await all_of(*(self._list(name, list[Line]) for name in names))
        return [line for page in pages for line in page]

    async def tenant(self, hashed: str) -> str | None:
        """Return the name that has this hash, unless it has been erased."""
        stored = await self._signed.bus.get_blob(_tenant_topic(hashed), "name")
        name = stored.decode(errors="replace") if stored else None
        return name if tenant_hash(name) == hashed else None

    async def put_tenant(self, name: str) -> None:
        await self._signed.bus.put_blob(_tenant_topic(tenant_hash(name)), "name", name.encode())

    async def erase_tenant(self, name: str) -> None:
        await self._signed.bus.shred(Removal(topics=[_tenant_topic(tenant_hash(name))]))

    async def mark_purged(self, tenant: str) -> None:
        await self._signed.bus.put_blob(_tenant_topic(tenant_hash(tenant)), "purged", b"1")

    async def is_purged(self, tenant: str) -> bool:
        return bool(await self._signed.bus.get_blob(_tenant_topic(tenant_hash(tenant)), "purged"))

    async def get(self, name: str, kind: type[T]) -> T | None:
        stored = await self._signed.bus.get_status(f"{LABEL}.{name}")
        if stored is None:
            return None
        try:
            envelope = self._signed.signed_by(ROUTER, "index", zlib.decompress(stored))
            page = msgspec.json.decode(envelope.payload, type=_Page[kind])  # type: ignore[valid-type]
        except (zlib.error, CallboardError) as error:
            raise DamagedError(name, f"does not verify ({str(error).rstrip('.')})") from None
        except msgspec.DecodeError:
            raise DamagedError(name, "has a format that this release cannot read") from None
        if page.name != name:
            raise DamagedError(name, "holds another page")
        return page.value

    async def put(self, name: str, value: object, version: int = 1) -> None:
        """Store the page, unless it is there at this version or a higher one."""
        payload = msgspec.json.encode(_Page(name, value))
        sealed = self._signed.keys.signer(ROUTER).seal("index", payload)
        page = Latest(f"{LABEL}.{name}", version, LABEL, zlib.compress(sealed, 1))
        await self._signed.bus.put_status(page)

    async def _list(self, name: str, kind: type[list[T]]) -> list[T]:
        if (found := self._cached.get(name)) is None:
            if (found := await self.get(name, kind)) is None:
                raise DamagedError(name, "is missing")
            self._cached[name] = found
        return found


def _tenant_topic(hashed: str | None) -> str:
    return f"_{LABEL}-{hashed}"  # No task's topic has this form.
