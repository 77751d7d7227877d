"""The roster: each identity's public keys and roles."""

from typing import Literal

from callboard.contracts.base import Frozen

OPERATOR = "operator"
CLIENT_ROLES = ("submit", "approve", "read")


class PublicKey(Frozen, frozen=True):
    key: str
    """An Ed25519 public key, in base64."""
    state: Literal["active", "retired", "revoked"] = "active"
    """Every key verifies old records. A retired one also verifies messages dated before `until`."""
    until: float | None = None


class Identity(Frozen, frozen=True):
    roles: tuple[str, ...]
    """A client's are from CLIENT_ROLES, each with `@TENANT` if it is bound to one.

    An actor has one: `agent`, or a system actor's name.
    """
    keys: tuple[PublicKey, ...]
    token_hashes: tuple[str, ...] = ()

    @property
    def tenant(self) -> str | None:
        return next((role.partition("@")[2] for role in self.roles if "@" in role), None)

    @property
    def role_names(self) -> tuple[str, ...]:
        """Its roles without their tenant. Whoever reads these must check `tenant` too."""
        return tuple(role.partition("@")[0] for role in self.roles)


class Roster(Frozen, frozen=True):
    version: int
    identities: dict[str, Identity]

    def roles(self, name: str) -> tuple[str, ...]:
        identity = self.identities.get(name)
        return identity.roles if identity else ()

    def role_names(self, name: str) -> tuple[str, ...]:
        identity = self.identities.get(name)
        return identity.role_names if identity else ()

    def tenant(self, name: str) -> str | None:
        """Return the tenant that the identity is bound to."""
        identity = self.identities.get(name)
        return identity.tenant if identity else None

    def known_to(self, tenant: str | None) -> "Roster":
        """Return the roster without the identities of other tenants."""
        known = {n: each for n, each in self.identities.items() if each.tenant in (None, tenant)}
        return Roster(self.version, known)
