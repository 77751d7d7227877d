"""Changes to the roster. No public key is ever removed, because old records need it."""

import re
import time
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from callboard._identities.credentials import new_token, token_hash
from callboard.actors.runtime.keys import KeyFolder, is_revoked
from callboard.contracts.errors import CallboardError
from callboard.contracts.plan import HUMAN
from callboard.contracts.roster import CLIENT_ROLES, Identity
from callboard.contracts.tenants import stored_role
from callboard.contracts.values import suggestion


def is_client(identity: Identity) -> bool:
    return set(identity.role_names) <= set(CLIENT_ROLES)


def add_client(keys: KeyFolder, name: str, roles: Sequence[str], tenant: str | None = None) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,63}", name) or name == HUMAN:
        raise CallboardError(
            "bad_name",
            f"{name[:80]!r} cannot be a name. Use up to 64 of a-z, 0-9 and _, starting with a "
            f"letter, and not '{HUMAN}'.",
        )
    for role in roles or [""]:
        if role not in CLIENT_ROLES:
            raise CallboardError(
                "bad_role", f"There is no role {role[:64]!r}. {suggestion(role, CLIENT_ROLES)}"
            )
    with keys.editing() as identities:
        if name in identities:
            holder = "a client" if is_client(identities[name]) else "an actor"
            raise CallboardError(
                "name_taken",
                f"{name!r} is already the name of {holder}. Choose another: old records "
                "name their signers, so a name is never used twice.",
            )
        ordered = tuple(stored_role(role, tenant) for role in CLIENT_ROLES if role in roles)
        identities[name] = Identity(ordered, (keys.new_key(name),))


def rotate(keys: KeyFolder, name: str, grace_seconds: float) -> None:
    """Issue a new key, which also restores a revoked identity. The old one has a grace period."""
    with keys.editing() as identities:
        identity, until = _known(identities, name), time.time() + grace_seconds
        old = [
            replace(key, state="retired", until=until) if key.state == "active" else key
            for key in identity.keys
        ]
        identities[name] = replace(identity, keys=(keys.new_key(name), *old))


def revoke(keys: KeyFolder, name: str) -> None:
    """Revoke all keys and tokens. Retired keys too, since their holder could backdate a message."""
    with keys.editing() as identities:
        identity = _known(identities, name)
        revoked = tuple(replace(key, state="revoked") for key in identity.keys)
        identities[name] = replace(identity, keys=revoked, token_hashes=())


def issue_token(keys: KeyFolder, name: str) -> str:
    token = new_token()
    with keys.editing() as identities:
        identity = _known(identities, name)
        if not is_client(identity):
            raise CallboardError(
                "not_a_client",
                f"{name!r} is an actor, and a token stands for a client. "
                "Make one with `callboard keys add`.",
            )
        if is_revoked(identity):
            raise CallboardError(
                "revoked_key",
                f"{name!r} has been revoked. `callboard keys rotate {name}` gives it a new key.",
            )
        hashes = (*identity.token_hashes, token_hash(token))
        identities[name] = replace(identity, token_hashes=hashes)
    return token


def _known(identities: Mapping[str, Identity], name: str) -> Identity:
    if name not in identities:
        hint = suggestion(name, identities)
        raise CallboardError("unknown_identity", f"There is no identity {name[:64]!r}. {hint}")
    return identities[name]
