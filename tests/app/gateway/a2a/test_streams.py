"""A2A: streams, and what a listener is left with."""

from base64 import b64decode

import pytest
from a2a.utils.errors import A2AError, UnsupportedOperationError
from hypothesis import given
from hypothesis import strategies as st

from callboard._serve.a2a import stream
from support.a2a_caller import (
    BINDINGS,
    Peer,
    assembled,
    fault,
    message,
    questions,
    remark,
    rpc,
    shop,
    state,
    text_of,
)
from support.agui import drafting


def states(events):
    updates = [each.get("task") or each.get("statusUpdate") for each in events]
    return [state(each) for each in updates if each]


@pytest.mark.full
@pytest.mark.parametrize("binding", BINDINGS)
async def test_a_stream_ends_at_a_question_and_the_answer_opens_another(gateway, binding):
    peer = await Peer.of(gateway, binding=binding)

    asking = [each async for each in peer.stream("refund 1", messageId="m")]
    id, last = asking[0]["task"]["id"], asking[-1]["statusUpdate"]
    answer = {"decision": "approve", "question": questions(last)[0]["id"]}
    ending = [each async for each in peer.stream(answer, taskId=id)]
    again = [each async for each in peer.stream("refund 1", messageId="m")]

    assert (state(last), assembled(asking)) == ("INPUT_REQUIRED", [])
    for events in (ending, again):
        assert events[0]["task"]["id"] == id and events[-2]["artifactUpdate"]["lastChunk"]
        assert (text_of(events), states(events)[-1]) == ("Done: refunded 1", "COMPLETED")
        assert states(events).count("COMPLETED") == 1
        assert events[-1]["statusUpdate"]["metadata"]["actions"][0]["outcome"] == "done"
    with pytest.raises(UnsupportedOperationError):
        await anext(peer.subscribe(id))


@pytest.mark.full
async def test_a_subscription_outlasts_questions_that_others_decide(gateway, peer):
    task, events = await peer.send("x", skill="twice"), []

    async for event in peer.subscribe(task["id"]):
        events.append(event)
        if states([event]) == ["INPUT_REQUIRED"]:
            await gateway.http("boss").post(
                f"/v1/approvals/{task['id']}", json={"decision": "approve"}
            )

    assert events[0] == {"task": task} and text_of(events) == "x"
    asked = [each for each in states(events) if each != "WORKING"]
    assert asked == ["INPUT_REQUIRED", "INPUT_REQUIRED", "COMPLETED"]


async def test_text_is_live_and_a_draft_that_fails_is_taken_back(tmp_path, bus):
    async with (
        drafting() as (model, seen),
        shop(tmp_path, bus=bus, model=model, backoff={"first": 0.01}) as gateway,
    ):
        events, shown = [], []
        async for event in (await Peer.of(gateway)).stream("How much?"):
            events.append(event)
            if "artifactUpdate" in event:
                shown.append(text_of(events))
                if shown[-1] in ("One moment.", "It is 99", "It is 30"):
                    await gateway.http(None).post(seen)
            elif "Looking it up" in str(event):
                assert states([event]) == ["WORKING"]
                (tmp_path / "seen").touch()

    assert shown[:5] == ["One moment.", "", "It is 99", "", "It is 30"]
    assert shown[-1] == "It is 30."


@pytest.mark.full
async def test_a_cancel_takes_the_draft_back(tmp_path):
    async with drafting() as (model, _), shop(tmp_path, model=model) as gateway:
        peer, events = await Peer.of(gateway), []
        async for event in peer.stream("How much?"):
            events.append(event)
            if text_of([event]):
                await peer.cancel(event["artifactUpdate"]["taskId"])

    assert (text_of(events), states(events)[-1]) == ("", "CANCELED")


@pytest.mark.full
async def test_no_text_gets_past_a_guard_or_a_gate(gateway):
    peer = await Peer.of(gateway, "alice")

    guarded = [each async for each in peer.stream("I guarantee it", skill="guarded")]
    gated = [each async for each in peer.stream("hi", skill="gated")]

    assert text_of(guarded) == "You said: I hope it" and "guarantee" not in str(guarded)
    assert "may decide" in remark(gated[-1]["statusUpdate"]) and "You said" not in str(gated)


@pytest.mark.full
async def test_a_gateway_that_stops_says_that_the_task_carries_on(gateway, peer):
    events = peer.stream("x", skill="waits", messageId="m")
    id = (await anext(events))["task"]["id"]

    gateway.app.state.closing.set()
    gateway.app.state.closed.set()

    with pytest.raises(A2AError, match="the task carries on"):
        [each async for each in events]
    blocked = await rpc(gateway, "SendMessage", message=message("x", skill="waits", messageId="m"))
    assert fault(blocked) == (503, -32000, "shutting_down")
    assert (await gateway.client.task(id).result()).status == "waiting"


async def test_a_file_too_large_for_an_event_is_a_link(gateway, peer, monkeypatch):
    monkeypatch.setattr(stream, "INLINE_BYTES", 5)

    events = [each async for each in peer.stream("see", b"tiny", b"larger", skill="echo")]

    _, small, large = assembled(events)
    assert b64decode(small["raw"]) == b"tiny"
    assert (await gateway.http().get(large["url"])).content == b"larger"


@given(st.lists(st.none() | st.text("ab", min_size=1)), st.none() | st.text("ab"), st.booleans())
def test_whatever_was_drafted_the_artifact_ends_as_the_output(drafted, text, has_data):
    draft, updates = stream.Draft(), []
    for piece in drafted:
        updates += draft.add(piece) if piece else draft.withdraw()
    data = [{"data": 1}] * has_data
    updates += draft.finish(([] if text is None else [{"text": text}]) + data)

    events = [{"artifactUpdate": each} for each in updates]
    assert text_of(events) == (text or "")
    assert [each for each in assembled(events) if "data" in each] == data
    assert not updates or not updates[0]["append"]
