"""Whatever the bytes, opening a message gives that message or one of two errors."""

from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard.actors.runtime.keys import Keyring, founding_roles
from callboard.actors.runtime.signed_bus import BadMessageError, SignedBus
from callboard.bus.simulated import Broker, SimulatedBus
from callboard.bus.virtual_time import run_in_virtual_time
from callboard.contracts import messages as m
from callboard.contracts.conversation import Exchange
from callboard.contracts.packing import encode, pack
from callboard.contracts.versions import TooNewError
from support.properties import json_values, mangled, seeded, spliced
from support.wire import message

KEYS = Keyring.for_tests("t", founding_roles(["a"]))
BLOBS = {}
MESSAGES = [
    message("operator", "router", m.Submit({"a": [1]}, history=(Exchange("q", "a"),))),
    message("operator", "router", m.Submit("x" * 40_000)),
    message("operator", "router", m.Decide("q", "approve", 1)),
    message("a", "router", m.Finished("completed", "Hello"), step="0-a0"),
]
PAYLOADS = [(each.sender, pack(each, BLOBS)) for each in MESSAGES]


def sealed(signer, payload):
    return KEYS.signer(signer).seal("message", payload)


def opened(data):
    async def open_it():
        signed = SignedBus(SimulatedBus(Broker()), KEYS)
        await signed.put_blobs("task0", BLOBS)
        return await signed.open_message(data, "router")

    return run_in_virtual_time(open_it())


def check_authentic(signer, payload):
    with suppress(BadMessageError, TooNewError):
        found = opened(sealed(signer, payload))
        assert (found.sender, found.receiver) == (signer, "router")


def test_the_undamaged_messages_open():
    assert [opened(sealed(*each)) for each in PAYLOADS] == MESSAGES


@pytest.mark.full
@seeded
@given(st.sampled_from(PAYLOADS), st.data())
def test_an_authentic_message_with_mangled_fields(original, data):
    signer, payload = original
    check_authentic(signer, encode(data.draw(mangled(msgspec.json.decode(payload)))))


@pytest.mark.full
@seeded
@given(st.sampled_from(PAYLOADS), st.data())
def test_an_authentic_message_with_mangled_bytes(original, data):
    signer, payload = original
    check_authentic(signer, data.draw(spliced(payload)))


steps = st.sampled_from(["body", "input", "task", "blobs", "at", 0, -1, 2**63 - 1])


@pytest.mark.full
@seeded
@given(st.lists(st.lists(steps, max_size=4), min_size=1, max_size=3), json_values())
def test_an_authentic_message_whose_blobs_point_anywhere(paths, input):
    signer, payload = PAYLOADS[1]
    fields = msgspec.json.decode(payload)
    fields["body"]["input"] = input
    fields["blobs"] = [{"at": path, "blob": next(iter(BLOBS))} for path in paths]
    check_authentic(signer, encode(fields))


@pytest.mark.full
@seeded
@given(st.sampled_from(range(len(MESSAGES))), st.data())
def test_damage_after_sealing_never_gives_another_message(index, data):
    with suppress(BadMessageError):
        assert opened(data.draw(spliced(sealed(*PAYLOADS[index])))) == MESSAGES[index]


envelopes = st.fixed_dictionaries(
    {"signer": st.just("operator") | st.text(), "signature": st.text(), "payload": json_values()}
)


@pytest.mark.full
@seeded
@given(st.binary() | envelopes.map(encode))
def test_what_nobody_signed_is_refused_and_can_fail_no_step(data):
    with pytest.raises(BadMessageError) as caught:
        opened(data)
    assert caught.value.address is None
