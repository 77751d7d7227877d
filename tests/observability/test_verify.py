import pytest

from callboard.contracts import messages as m
from callboard.contracts.entries import Heard
from callboard.contracts.errors import CallboardError
from callboard.contracts.events import task as t
from callboard.contracts.roster import Identity, PublicKey, Roster
from callboard.contracts.signing import Signer, read_envelope
from callboard.contracts.values import blob_name
from callboard.observability.record import open_record
from callboard.observability.verify import verify
from support.scribe import CLERK, ROUTER, TRACE_ID, Scribe, answered, eventful_task


def faults(scribe):
    return [(f.journal, f.entry, f.code) for f in verify(scribe.sealed, scribe.keys.roster)]


def with_each_byte_changed(data):
    for at, byte in enumerate(data):
        yield data[:at] + bytes([byte ^ (1 << at % 8)]) + data[at + 1 :]


def test_a_sound_record_has_no_faults():
    assert faults(eventful_task()) == []


@pytest.mark.full
def test_any_changed_byte_is_traced_to_its_entry_and_to_no_other():
    scribe = Scribe().open().begin()
    scribe.finish(CLERK, answered("e1"), output="done")
    sealed = scribe.end("done").sealed

    for key, stored in sealed.journals.items():
        for index, sound in enumerate(stored):
            for changed in with_each_byte_changed(sound):
                stored[index] = changed
                assert [fault[:2] for fault in faults(scribe)] == [("/".join(key), index + 1)]
            stored[index] = sound
    for changed in with_each_byte_changed(sealed.status):
        sealed.status = changed
        assert [fault[:2] for fault in faults(scribe)] == [("status", None)]


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda data: data + b"\n",
        lambda data: b" " + data,
        lambda data: data.replace(b'"payload":', b'"payload": ', 1),
        lambda data: data.replace(b'"signer":"r', b'"signer":"\\u0072', 1),
    ],
)
def test_another_way_of_writing_the_same_envelope_is_a_change(rewrite):
    scribe = eventful_task()
    scribe.sealed.journals[ROUTER][-1] = rewrite(scribe.sealed.journals[ROUTER][-1])
    scribe.sealed.status = rewrite(scribe.sealed.status)

    assert [fault[:2] for fault in faults(scribe)] == [("status", None), ("router/task", 2)]


@pytest.mark.parametrize(
    ("key", "seq"), [(ROUTER, 1), (ROUTER, 2), *((CLERK, n) for n in (1, 4, 7))]
)
def test_a_removed_entry_is_named_once(key, seq):
    scribe = eventful_task()
    del scribe.sealed.journals[key][seq - 1]

    assert faults(scribe) == [("/".join(key), seq, "missing")]


@pytest.mark.parametrize("key", [ROUTER, CLERK])
def test_a_missing_journal_is_named(key):
    scribe = eventful_task()
    del scribe.sealed.journals[key]

    (fault,) = verify(scribe.sealed, scribe.keys.roster)
    assert str(fault).startswith(f"{'/'.join(key)}, entry 1: The whole journal is missing")


def test_an_ended_task_must_have_its_status_but_one_just_opened_need_not():
    ended, opened = eventful_task(), Scribe().open()
    ended.sealed.status = opened.sealed.status = None

    assert faults(ended) == [("status", None, "missing")]
    assert faults(opened) == []
    assert faults(Scribe()) == [("status", None, "missing")]


def test_a_repeated_entry_is_named():
    scribe = eventful_task()
    scribe.sealed.journals[CLERK].insert(3, scribe.sealed.journals[CLERK][2])

    assert faults(scribe) == [("clerk/0-0-a0", 3, "out_of_order")]


def test_an_entry_signed_by_another_actor_is_named():
    scribe = eventful_task()
    stored = scribe.sealed.journals[CLERK]
    stored[1] = scribe.keys.signer("scout").seal("entry", bytes(read_envelope(stored[1]).payload))

    assert faults(scribe) == [("clerk/0-0-a0", 2, "wrong_signer")]


def test_an_entry_or_status_from_another_task_is_named():
    scribe, other = eventful_task(), Scribe("t2").open().begin()
    scribe.sealed.journals[CLERK][0] = other.sealed.journals[CLERK][0]
    scribe.sealed.status = other.sealed.status

    assert faults(scribe) == [("status", None, "misplaced"), ("clerk/0-0-a0", 1, "misplaced")]


def test_an_actor_cannot_rewrite_its_own_journal_once_another_has_cited_it():
    scribe = eventful_task()
    scribe.sealed.journals[CLERK].pop()
    scribe.finish(CLERK, answered("e6"), output="something else")

    assert faults(scribe) == [("clerk/0-0-a0", 7, "replaced")]


def test_an_authentic_entry_from_another_history_breaks_the_chain():
    scribe, other = eventful_task(), eventful_task(input="another question")
    scribe.sealed.journals[CLERK][2] = other.sealed.journals[CLERK][2]

    assert faults(scribe) == [("clerk/0-0-a0", n, "broken_chain") for n in (3, 4)]


@pytest.mark.parametrize(
    "proof",
    [
        lambda s: s.proof(m.Submit("yes")).replace("yes", "no"),
        lambda s: s.proof(m.Submit("yes"), signer="router"),
        lambda s: s.proof(m.Submit("yes"), task="t2"),
        lambda s: s.proof(m.Cancel()),
    ],
)
def test_the_router_cannot_make_up_a_clients_request(proof):
    scribe = Scribe()
    scribe.open("yes", proof=proof(scribe))

    assert faults(scribe) == [("router/task", 1, "bad_proof")]


def test_a_client_may_lay_out_its_envelope_as_it_likes():
    scribe = Scribe()
    scribe.open("yes", proof=scribe.proof(m.Submit("yes")).replace(',"signature"', ', "signature"'))

    assert faults(scribe) == []


def test_a_head_made_up_by_a_client_cannot_spoil_a_record():
    scribe = eventful_task()
    proof = scribe.proof(m.Cancel())
    heard = Heard("operator", "cancel", "task", TRACE_ID, head=m.Head(9, "x"), proof=proof)
    scribe.write(ROUTER, t.RequestApplied("operator/1"), heard=heard)

    assert faults(scribe) == []


@pytest.mark.parametrize("state", ["retired", "revoked"])
def test_old_keys_still_verify_old_records(state):
    scribe = eventful_task()
    new = PublicKey(Signer("shop", "new", b"n" * 32).public_key)
    identities = {
        name: Identity(old.roles, (new, PublicKey(old.keys[0].key, state, until=0)))
        for name, old in scribe.keys.roster.identities.items()
    }

    assert verify(scribe.sealed, Roster(1, identities)) == []


def test_an_altered_or_missing_blob_is_named_with_the_entry_that_needs_it():
    scribe = eventful_task(input="x" * 50_000)
    assert faults(scribe) == []
    assert open_record(scribe.sealed).opened.request.input == "x" * 50_000
    ((name, data),) = scribe.sealed.blobs.items()

    scribe.sealed.blobs[name] = data.replace(b"x", b"y", 1)
    assert faults(scribe) == [("router/task", 1, "bad_blob")]
    del scribe.sealed.blobs[name]
    assert faults(scribe) == [("router/task", 1, "bad_blob")]
    with pytest.raises(CallboardError, match=f"entry 1 in router/task.*{name} is missing"):
        open_record(scribe.sealed)


def test_a_referenced_value_is_part_of_the_record():
    scribe, name = Scribe().open().begin(), blob_name(b"[1]")
    scribe.write(CLERK, answered("e1"), refs=(name,))
    assert faults(scribe) == [("clerk/0-0-a0", 2, "bad_blob")]

    scribe.sealed.blobs |= {name: b"[1]", "0" * 32: b"stray"}
    assert faults(scribe) == [("blobs", None, "bad_blob")]


def test_an_assignment_that_is_still_queued_needs_no_journal():
    assert faults(Scribe().open()) == []


@pytest.mark.parametrize(
    ("state", "open_assignments", "expected"),
    [("running", 1, []), ("cancelled", 1, []), ("cancelled", 0, [("router/task", 2, "missing")])],
)
def test_an_agent_may_be_ahead_of_the_router_only_while_the_task_is_active(
    state, open_assignments, expected
):
    scribe = Scribe().open()
    scribe.status(state, open_assignments=open_assignments)
    scribe.write(ROUTER, t.AlarmRang())
    scribe.begin()
    scribe.sealed.journals[ROUTER].pop()

    assert faults(scribe) == expected


def test_a_purged_task_leaves_a_sound_tombstone():
    scribe = eventful_task()
    scribe.status("completed", purged=True)
    scribe.sealed.journals.clear()

    assert faults(scribe) == []
