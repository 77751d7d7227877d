"""Bearer tokens and NATS nkeys. The roster and the NATS configuration hold no secret of either."""

import hashlib
import hmac
import secrets
from base64 import b64decode, b64encode
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path

from callboard.actors.runtime.keys import KeyFolder, is_revoked, write_whole
from callboard.bus.address import is_nats
from callboard.contracts.errors import CallboardError
from callboard.contracts.roster import Roster

ADMIN = "nats-admin"
"""The NATS administrator. No identity's name can clash, since those have no hyphens."""
NKEY = "CALLBOARD_NATS_NKEY"
_CREDENTIALS = (NKEY, "CALLBOARD_NATS_USER", "CALLBOARD_NATS_CREDS")


def new_token() -> str:
    """Return a token of 256 random bits, for which a fast, unsalted hash is enough."""
    return f"cb_{secrets.token_urlsafe(32)}"


def token_hash(token: str) -> str:
    return sha256(token.encode(errors="replace")).hexdigest()


def identity_of_token(roster: Roster, token: str) -> str | None:
    """Return the token's owner, if any. Every stored hash is compared, in constant time."""
    given = token_hash(token).encode()
    matches = [
        name
        for name, identity in roster.identities.items()
        for stored in identity.token_hashes
        if hmac.compare_digest(stored.encode(), given) and not is_revoked(identity)
    ]
    return matches[0] if matches else None


def nkey_seed(key_file: Path) -> str:
    """Derive an nkey from a private key, so that rotating the key replaces both."""
    import nkeys  # type: ignore[import-untyped]

    try:
        secret = b64decode(key_file.read_bytes())
    except (OSError, ValueError) as error:
        raise CallboardError("bad_keys", f"Cannot read {key_file} ({error}).") from None
    if len(secret) != 32:
        raise CallboardError("bad_keys", f"{key_file} is damaged. Restore it from a backup.")
    derived = hashlib.blake2b(b"callboard/1 nats user", key=secret, digest_size=32).digest()
    return str(nkeys.encode_seed(derived, nkeys.PREFIX_BYTE_USER).decode())


def public_nkey(seed: str) -> str:
    import nkeys

    return str(nkeys.from_seed(bytearray(seed.encode())).public_key.decode())


def make_admin(keys: KeyFolder) -> None:
    """Create the administrator's key if it is missing. Call this inside `keys.editing`."""
    if not (file := keys.key_file(ADMIN)).exists():
        write_whole(file, b64encode(secrets.token_bytes(32)) + b"\n", 0o600)


def with_credentials(env: Mapping[str, str], address: str, keys: KeyFolder) -> Mapping[str, str]:
    """Add the administrator's nkey, if this key folder has it and `env` has no credentials."""
    given = "@" in address or any(map(env.get, _CREDENTIALS))
    if given or not is_nats(address) or not keys.key_file(ADMIN).is_file():
        return env
    return {**env, NKEY: nkey_seed(keys.key_file(ADMIN))}
