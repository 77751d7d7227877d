"""Any text and any number passes through a whole task, on both buses."""

import json

import pytest

from callboard import Agent, Model, Team, ToolError
from support.model_server import ModelServer, calls
from support.world import in_turn, tool_results, user

ODD, STORED = "a\0\ud83d😀", "a\0\ufffd😀"


@pytest.mark.parametrize("stream", [False, True])
async def test_odd_text_passes_in_an_input_arguments_a_result_an_error_and_a_reply(bus, stream):
    def note(text: str):
        return {ODD: [text, 2**200]}

    def refuse():
        raise ToolError(ODD)

    def answer(request):
        noted, refused = map(json.loads, tool_results(request))
        return json.dumps([user(request), noted, refused["error"]["code"], ODD], ensure_ascii=False)

    with ModelServer(in_turn(calls(("note", {"text": ODD}), ("refuse", {})), answer)) as server:
        model = Model("m", base_url=server.url, stream=stream)
        clerk = Agent("clerk", model=model, tools=[note, refuse], output={"type": "array"})
        result = await Team("t", agents=[clerk], bus=bus).run(
            ODD, metadata={"by": ODD}, deadline=20
        )

    assert result.output == [STORED, {STORED: [STORED, 2**200]}, "tool_error", STORED], result.error
