"""Ed25519 signatures over exact bytes, inside an envelope that is still readable JSON."""

import hashlib
from base64 import b64decode, b64encode
from typing import Literal

import msgspec
from nacl.bindings import crypto_sign, crypto_sign_BYTES, crypto_sign_seed_keypair
from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey

from callboard.contracts.errors import CallboardError
from callboard.contracts.roster import PublicKey, Roster

Purpose = Literal["message", "entry", "status", "signal", "index", "stale"]


class Envelope(msgspec.Struct, frozen=True, gc=False, forbid_unknown_fields=True):
    signer: str
    signature: str
    payload: msgspec.Raw


_envelopes = msgspec.json.Decoder(Envelope)


def _signed_bytes(team: str, purpose: Purpose, payload: bytes) -> bytes:
    """Add the prefix that stops a signature from being reused for another purpose or team."""
    return f"callboard/1 {purpose} {team}\n".encode() + payload


class Signer:
    def __init__(self, team: str, name: str, seed: bytes) -> None:
        self.team = team
        self.name = name
        public, self._secret = crypto_sign_seed_keypair(seed)
        self.public_key = b64encode(public).decode()

    def secret_for(self, use: str) -> bytes:
        """Derive a key for one use, which whoever holds this private key can derive too."""
        label = f"callboard/1 {use} {self.team}".encode()
        return hashlib.blake2b(label, key=self._secret, digest_size=32).digest()

    def seal(self, purpose: Purpose, payload: bytes) -> bytes:
        signed = crypto_sign(_signed_bytes(self.team, purpose, payload), self._secret)
        return b'{"signer":"%b","signature":"%b","payload":%b}' % (
            self.name.encode(),
            b64encode(signed[:crypto_sign_BYTES]),
            payload,
        )


def read_envelope(sealed: bytes) -> Envelope:
    try:
        return _envelopes.decode(sealed)
    except (msgspec.MsgspecError, ValueError, RecursionError) as error:
        raise CallboardError("malformed", f"Not a signed envelope: {error}.") from None


def signing_key(roster: Roster, team: str, purpose: Purpose, envelope: Envelope) -> PublicKey:
    """Return the key in the roster that made this signature, or raise if there is none."""
    identity = roster.identities.get(envelope.signer)
    if identity is None:
        raise CallboardError("unknown_signer", f"{envelope.signer[:64]!r} is not in the roster.")
    signed = _signed_bytes(team, purpose, bytes(envelope.payload))
    for key in identity.keys:
        try:
            signature = b64decode(envelope.signature, validate=True)
            VerifyKey(b64decode(key.key)).verify(signed, signature)
        except (CryptoError, ValueError):
            continue
        # Base64 has spare bits, which would let a stored byte change unnoticed.
        if b64encode(signature).decode() == envelope.signature:
            return key
    raise CallboardError(
        "bad_signature",
        f"This is not signed by {envelope.signer!r}: the bytes were altered, or signed with "
        "another key or for another team.",
    )
