"""Bearer tokens. The roster holds only their hashes."""

import hmac
import secrets
from hashlib import sha256

from callboard.actors.runtime.keys import is_revoked
from callboard.contracts.roster import Roster


def new_token() -> str:
    """256 random bits, which is why a fast hash with no salt is enough."""
    return f"cb_{secrets.token_urlsafe(32)}"


def token_hash(token: str) -> str:
    return sha256(token.encode(errors="replace")).hexdigest()


def identity_of_token(roster: Roster, token: str) -> str | None:
    """Every hash is compared, in constant time, whichever matches."""
    given = token_hash(token).encode()
    matches = [
        name
        for name, identity in roster.identities.items()
        for stored in identity.token_hashes
        if hmac.compare_digest(stored.encode(), given) and not is_revoked(identity)
    ]
    return matches[0] if matches else None
