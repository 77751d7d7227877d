"""Where a tool's PostgreSQL database is, and how to connect without showing its password."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from callboard.actors.tools.base import ToolSetup

if TYPE_CHECKING:
    import psycopg

CONNECT_SECONDS = 10
_POSTGRES = re.compile(r"postgres(ql)?(\+\w+)?://")


def is_postgres(url: str) -> bool:
    return _POSTGRES.match(url) is not None


@dataclass(frozen=True)
class PostgresAddress:
    settings: dict[str, Any] = field(repr=False)

    @classmethod
    def parse(cls, setup: ToolSetup, url: str) -> "PostgresAddress":
        from psycopg import ProgrammingError
        from psycopg.conninfo import conninfo_to_dict

        unreadable = setup.error(
            "cannot read its url. Write postgresql://user:password@host:5432/database, with "
            "any @, /, % or space in the password as %40, %2F, %25 or %20.",
        )
        rest = _POSTGRES.sub("", url, count=1)
        # Otherwise a piece of the password would be taken for the host, and shown in errors.
        if rest.count("@") > 1 or "@" in rest.partition("/")[2]:
            raise unreadable
        try:
            given = conninfo_to_dict(f"postgresql://{rest}")
        except (ProgrammingError, ValueError):
            raise unreadable from None
        defaults = {"connect_timeout": CONNECT_SECONDS, "application_name": "callboard"}
        return cls({**defaults, **given, "client_encoding": "utf8"})

    def connect(self) -> "psycopg.Connection[Any]":
        """A new session. Raises ConnectionError, without the password."""
        import psycopg

        try:
            return psycopg.connect(**self.settings)
        except psycopg.Error as error:
            cause = " ".join(str(error).split())
        for key in ("password", "sslpassword"):
            if secret := self.settings.get(key):
                cause = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "[password]", cause)
        raise ConnectionError(f"Cannot connect to PostgreSQL: {cause}")
