import pytest

from callboard.contracts.errors import CallboardError
from callboard.contracts.roster import Identity, PublicKey, Roster
from callboard.contracts.signing import Signer, read_envelope, signing_key

CLERK = Signer("shop", "clerk", b"1" * 32)
OLD_CLERK = Signer("shop", "clerk", b"2" * 32)
KEYS = PublicKey(CLERK.public_key), PublicKey(OLD_CLERK.public_key, "retired", until=5.0)
ROSTER = Roster(1, {"clerk": Identity(("agent",), KEYS)})
PAYLOAD = '{"version": 1, "text":"café"}'.encode()


def key_that_signed(sealed, team="shop", purpose="message"):
    return signing_key(ROSTER, team, purpose, read_envelope(sealed))


def refusal(sealed, **expected):
    with pytest.raises(CallboardError) as caught:
        key_that_signed(sealed, **expected)
    return caught.value.code


def test_an_envelope_keeps_the_exact_bytes_and_names_the_key_that_signed():
    sealed = CLERK.seal("message", PAYLOAD)

    assert bytes(read_envelope(sealed).payload) == PAYLOAD
    assert key_that_signed(sealed) == KEYS[0]
    assert key_that_signed(OLD_CLERK.seal("message", PAYLOAD)) == KEYS[1]


def test_no_bit_of_an_envelope_can_change_unnoticed():
    sealed = CLERK.seal("message", PAYLOAD)

    codes = {
        refusal(sealed[:at] + bytes([sealed[at] ^ 1 << bit]) + sealed[at + 1 :])
        for at in range(len(sealed))
        for bit in range(8)
    }

    assert codes == {"malformed", "unknown_signer", "bad_signature"}


@pytest.mark.parametrize("other", [{"team": "bank"}, {"purpose": "entry"}])
def test_a_signature_holds_for_one_team_and_purpose(other):
    assert refusal(CLERK.seal("message", PAYLOAD), **other) == "bad_signature"


@pytest.mark.parametrize(("name", "code"), [("clerk", "bad_signature"), ("x", "unknown_signer")])
def test_a_key_outside_the_roster_is_refused(name, code):
    assert refusal(Signer("shop", name, b"3" * 32).seal("message", PAYLOAD)) == code


@pytest.mark.parametrize(
    "sealed",
    [
        b"",
        b"\xff",
        b"[]",
        b'{"signer":"clerk"}',
        CLERK.seal("message", PAYLOAD)[:-1] + b',"unsigned":1}',
        CLERK.seal("message", b"[" * 10**6 + b"]" * 10**6),
    ],
    ids=["empty", "not text", "a list", "incomplete", "an extra key", "too deep"],
)
def test_what_is_not_an_envelope_is_malformed(sealed):
    assert refusal(sealed) == "malformed"
