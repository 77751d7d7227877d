"""A remembered signature lets nothing pass that verifying would refuse."""

import pytest

from callboard.actors.runtime.keys import Keyring
from callboard.contracts.errors import CallboardError
from callboard.contracts.signing import read_envelope, signing_key
from support.simulation.shortcuts import remembered_signatures

KEYS = Keyring.for_tests("team", {"a": ("agent",), "b": ("agent",)})


def check(sealed, purpose="message"):
    return signing_key(KEYS.roster, "team", purpose, read_envelope(sealed)).key


def test_a_signature_holds_whether_or_not_it_was_seen_being_made():
    signer = KEYS.signer("a")
    before = signer.seal("message", b"[1]")
    with remembered_signatures():
        assert check(before) == check(signer.seal("message", b"[2]")) == signer.public_key


def test_a_remembered_signature_holds_for_no_other_bytes_signer_or_purpose():
    with remembered_signatures():
        one, two = (KEYS.signer("a").seal("message", each) for each in (b"[1]", b"[2]"))
        altered, renamed = one.replace(b"[1]", b"[2]"), one.replace(b'"a"', b'"b"')

        for forged, purpose in (altered, "message"), (renamed, "message"), (two, "entry"):
            with pytest.raises(CallboardError, match="is not signed by"):
                check(forged, purpose)
