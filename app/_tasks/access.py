"""The roles that each operation on tasks needs. The router checks requests again on arrival."""

from typing import Literal, NamedTuple, TypeAlias

from callboard.actors.runtime.keys import Keyring
from callboard.contracts.errors import CallboardError
from callboard.contracts.status import Status

Right: TypeAlias = Literal[
    "submit",
    "cancel",
    "cancel_any",
    "decide",
    "fork",
    "join_any_session",
    "purge",
    "see_all",
    "see_prompts",
    "monitor",
]
ROLES_WITH: dict[Right, tuple[str, ...]] = {
    "submit": ("submit",),
    "cancel": ("submit", "approve"),
    "cancel_any": ("approve",),
    "decide": ("approve",),
    "fork": ("approve",),  # A fork can skip a gate.
    "join_any_session": ("approve",),
    "purge": ("approve",),
    "see_all": ("approve", "read"),
    "see_prompts": ("approve", "read"),
    "monitor": ("read",),
}


class Access(NamedTuple):
    keys: Keyring
    identity: str
    remote: bool = False
    """True for a server's caller. A local identity holds the bus, so it can read everything."""

    @property
    def roles(self) -> tuple[str, ...]:
        return self.keys.roster.roles(self.identity)

    @property
    def tenant(self) -> str | None:
        """The tenant that this identity is bound to."""
        return self.keys.roster.tenant(self.identity)

    def may(self, right: Right) -> bool:
        return any(role in self.roles for role in ROLES_WITH[right])

    def require(self, right: Right) -> None:
        if not self.may(right):
            wanted = " or ".join(map(repr, ROLES_WITH[right]))
            message = f"{self.identity!r} lacks the role {wanted}. Use an identity that has it."
            raise CallboardError("forbidden", message)

    def require_if_remote(self, right: Right) -> None:
        if self.remote:
            self.require(right)

    def sees(self, status: Status) -> bool:
        return not self.remote or status.submitter == self.identity or self.may("see_all")
