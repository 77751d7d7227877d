"""What a client that cannot take text back is sent, in virtual time."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import ToolError
from callboard._tasks.answer import LiveAnswer
from callboard._tasks.event import Event
from callboard.contracts.models import ModelFault, ModelReply, ToolCall
from callboard.contracts.values import as_text
from support.chats import Shop
from support.world import World, virtual

BROKEN = ModelFault("transient", "The stream broke.")
LOOK = ToolCall("look", {"key": "7"})
TRANSFER = ToolCall("transfer_to_b", {})


class Writer:
    """Each reply is its text, with `|` between the pieces, and then maybe a call or a fault."""

    def __init__(self, replies):
        self.replies = [each if isinstance(each, tuple) else (each, None) for each in replies]

    async def complete(self, request, on_text):
        text, end = self.replies.pop(0)
        for piece in text.split("|") if text else ():
            on_text(piece)
            await asyncio.sleep(0.1)
        if isinstance(end, ModelFault):
            return end
        return ModelReply(text.replace("|", ""), calls=(end,) if end else ())


def no_secrets(answer):
    if "secret" in answer:
        raise ToolError("Keep it.")
    return answer


def team(a=None, b=None):
    return Shop().team({"a": a or {}, "b": b or {}}, model={"stream": True})


GUARDED = {"guard": {"output": no_secrets}}
CASES = {
    "plain": (team(), ["One| two"], ["One", " two", ""]),
    "retry before any text": (team(), [("", BROKEN), "One| two"], ["One", " two", ""]),
    "retry with the same words": (team(), [("One", BROKEN), "O|ne t|wo"], ["One", " t", "wo", ""]),
    "retry with others": (team(), [("One", BROKEN), "Two| three"], ["One", None]),
    "fallback": (team({"fallback": "b", "retries": 0}), [("", BROKEN), "B|."], ["B", ".", ""]),
    "silent call": (team(), [("", LOOK), "One| two"], ["One", " two", ""]),
    "blank before a call": (team(), [("\n", LOOK), "One"], ["One", ""]),
    "preamble": (team(), [("Wait.", LOOK), "One| two"], ["Wait.", "\n\nOne", " two", ""]),
    "handoff": (team({"handoffs": ["b"]}), [("Wait.", TRANSFER), "B"], ["Wait.", "\n\nB", ""]),
    "handoff to a guard": (
        team({"handoffs": ["b"]}, GUARDED),
        [("Wait.", TRANSFER), "A secret", "B|."],
        ["Wait.", "\n\nB."],
    ),
    "handoff from a guard": (
        team({"handoffs": ["b"], **GUARDED}),
        [("Wait.", TRANSFER), "A secret", "B|."],
        ["B."],
    ),
    "must_use": (team({"must_use": ["look"]}), ["Guess", ("", LOOK), "On|e"], ["On", "e", ""]),
    "call as text": (team(), ['{"name": "look",| "arguments": 7', "On|e"], ["On", "e", ""]),
    "schema": (team({"output": {"type": "object"}}), ['Here: {"n":| 1}'], ['{"n":1}']),
}


@pytest.mark.parametrize("case", CASES)
@virtual
async def test_only_text_that_can_stand_is_sent(case):
    settings, replies, expected = CASES[case]
    async with World(settings, start=False) as world:
        world.model = Writer(replies)
        await world.start()
        task, answer = await world.submit(), LiveAnswer(world.definition)
        sent = [text async for text in world.service.answer_text(task.id, answer)]

        assert [*sent, answer.rest(as_text((await task.result()).output))] == expected


@pytest.mark.full
@given(st.lists(st.lists(st.text("ab <", min_size=1, max_size=3), max_size=4), min_size=1))
def test_however_drafts_are_retried_the_text_adds_up_to_the_output_or_is_void(drafts):
    world = World(team())
    answer, sent = LiveAnswer(world.definition), ""
    assert answer.expects_text(world.plans["main"])
    answer.add(Event(1, "step.dispatched", "a", {"id": "0-0", "agent": "a"}))
    for pieces in drafts:
        answer.add(Event(1, "text.reset", "a", {"id": "0-0"}))
        sent += "".join(answer.add(Event(1, "text", "a", {"id": "0-0", "text": p})) for p in pieces)

    output = "".join(drafts[-1])
    assert answer.rest(output) == (output[len(sent) :] if output.startswith(sent) else None)
