"""What `sql_query` needs of a database."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

ONLY_READS = "This tool runs one SELECT statement, and cannot change anything."

Rows: TypeAlias = tuple[list[str], Iterable[Sequence[object]]]


@dataclass
class Call:
    """One query, as both its thread and the event loop see it."""

    sql: str
    seconds: float
    unwanted: threading.Event = field(default_factory=threading.Event)
    ended: threading.Event = field(default_factory=threading.Event)
    connected: bool = False


class Database(Protocol):
    title: str
    engine_url: str

    def connect(self) -> Any: ...

    def select(self, connection: Any, call: Call) -> AbstractContextManager[Rows]:
        """Rows are fetched as they are read. Raises ToolError, or ConnectionError in an outage."""
