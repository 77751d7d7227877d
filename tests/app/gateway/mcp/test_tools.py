"""Exposed flows as tools, through the official Python client."""

import json
from base64 import b64decode, b64encode

import pytest
from jsonschema import Draft202012Validator
from mcp.shared.exceptions import MCPError

from support.files import png
from support.mcp_clients import bank, called, connected, held, paid, release, words_of


def attached(name, data):
    return {"name": name, "data": b64encode(data).decode()}


async def unheard(*_):
    """Asking for progress makes the response a stream, of whose events a client takes 1 MiB."""


@pytest.mark.full
async def test_each_exposed_flow_is_a_tool_with_its_schemas(tmp_path, revision):
    async with bank(tmp_path) as gateway, connected(gateway, "alice", revision) as client:
        tools = {each.name: each for each in (await client.list_tools()).tools}
        photo = {"$file": attached("a.png", png()) | {"media_type": "image/png"}}
        task = await called(client, "judged", order=7, photo=photo, idempotency_key="k")
        with pytest.raises(MCPError, match="no tool 'hidden'"):
            await client.call_tool("hidden", {"input": "hi"})

    flows = ["teller", "judged", "mirrored", "shaky", "gated", "both"]
    assert list(tools) == [*flows, "get_task", "cancel_task"]
    assert tools["teller"].description == "Pays."
    assert list(tools["teller"].input_schema["properties"]) == ["input", "files", "idempotency_key"]
    assert task["output"] == {"order": 7, "size": len(png())}
    results = Draft202012Validator(tools["judged"].output_schema)
    assert results.is_valid(task) and not results.is_valid(task | {"output": {"order": 7}})


@pytest.mark.full
async def test_a_result_shows_what_was_degraded_done_and_failed(tmp_path, revision):
    async with bank(tmp_path) as gateway, connected(gateway, "alice", revision) as client:
        degraded = await client.call_tool("shaky", {"input": "hi"})
        failed = await client.call_tool("teller", {"input": "pay 1, fail"})

    assert (degraded.is_error, degraded.content[0].text) == (False, "hi")
    assert [each["code"] for each in degraded.structured_content["degraded"]] == ["tool_error"]
    assert "Degraded: tool_error" in words_of(degraded)
    assert failed.is_error and failed.structured_content["status"] == "failed"
    assert [each["outcome"] for each in failed.structured_content["actions"]] == ["done"]
    assert "The till is empty." in words_of(failed)
    assert 'Action: pay {"order": 1}: done' in words_of(failed)


@pytest.mark.full
async def test_wrong_arguments_are_explained_to_the_model_and_start_nothing(tmp_path):
    cases = [
        ("teller", {}, "one argument, `input`"),
        ("teller", {"input": 1}, "must be text"),
        ("teller", {"input": "a", "files": "a.png"}, "Wrong `files`"),
        ("teller", {"input": "a", "files": [{"name": "a", "data": "?"}]}, "not base64"),
        ("judged", {"order": "many"}, "order"),
        ("get_task", {}, "`id`"),
        ("get_task", {"id": ""}, "A task's id"),
        ("cancel_task", {"id": "nope"}, "unknown_task"),
    ]
    async with bank(tmp_path) as gateway, connected(gateway) as client:
        for tool, arguments, cause in cases:
            result = await client.call_tool(tool, arguments)
            assert result.is_error and cause in words_of(result)

        assert await gateway.client.tasks() == []
        task = await called(client, "teller", input="hi", files=None, idempotency_key=None)
        assert task["output"] == "hi"


@pytest.mark.full
async def test_files_go_in_and_come_out_and_a_large_one_is_a_link(tmp_path, revision):
    large, latin = bytes(range(256)) * 3500, "é".encode("latin-1")
    files = [attached("a.png", png()), attached("b.txt", "é".encode()), attached("c.bin", large)]
    files.append(attached("d", latin) | {"media_type": "text/plain"})
    async with (
        bank(tmp_path, limits={"body_bytes": 2**21}) as gateway,
        connected(gateway, "alice", revision) as client,
    ):
        arguments = {"input": "", "files": files}
        result = await client.call_tool("mirrored", arguments, progress_callback=unheard)
        _, image, text, link, other, _ = result.content
        [read] = (await client.read_resource(link.uri)).contents
        async with connected(gateway, "bob", revision) as stranger:
            with pytest.raises(MCPError, match="There is no task"):
                await stranger.read_resource(link.uri)

    assert (image.mime_type, b64decode(image.data)) == ("image/png", png())
    assert (text.resource.text, b64decode(other.resource.blob)) == ("é", latin)
    assert (link.name, link.size, b64decode(read.blob)) == ("c.bin", len(large), large)


@pytest.mark.full
async def test_a_result_that_a_client_would_refuse_is_cut_short_and_linked(tmp_path):
    twice, once = "é" * 100_000, "é" * 200_000
    async with bank(tmp_path) as gateway, connected(gateway, "alice") as client:
        plain = await client.call_tool("teller", {"input": once})
        long, longer = [
            await client.call_tool("teller", {"input": text}, progress_callback=unheard)
            for text in (twice, once)
        ]
        [whole] = (await client.read_resource(longer.content[1].uri)).contents

    assert plain.content[0].text == plain.structured_content["output"] == once
    assert [each.structured_content["output"] for each in (long, longer)] == [twice, None]
    assert "is cut short" in words_of(long) and json.loads(whole.text)["output"] == once


async def test_progress_counts_up_and_names_the_task_first(tmp_path, revision, bus):
    seen = []

    async def note(progress, _, message):
        seen.append((progress, message))
        if message == "Holding":
            release(tmp_path)

    async with bank(tmp_path, bus) as gateway, connected(gateway, "alice", revision) as client:
        result = await client.call_tool("teller", {"input": "hold"}, progress_callback=note)

    lines = [line for _, line in seen if line != "Still working."]
    started = f"Task {result.structured_content['id']} is under way."
    assert lines[:4] == [started, "teller is working.", "teller calls hold.", "Holding"]
    assert [number for number, _ in seen] == list(range(1, len(seen) + 1))


@pytest.mark.full
async def test_a_task_that_outlasts_its_call_is_fetched_later(tmp_path, revision, monkeypatch):
    async with bank(tmp_path) as gateway, connected(gateway, "alice", revision) as client:
        with monkeypatch.context() as patch:
            patch.setattr("callboard._serve.mcp.call.WAIT_SECONDS", 0.05)
            first = await called(client, "teller", input="hold, pay 1")
        await held(tmp_path)
        glance = await called(client, "get_task", id=first["id"], wait=False)
        release(tmp_path)
        last = await called(client, "get_task", id=first["id"])

    assert (first["status"], first["output"], glance["status"]) == ("running", None, "running")
    assert "Call get_task with this id" in first["notes"][0]
    assert (last["output"], paid(tmp_path)) == ("held, paid 1", ["1"])


async def test_a_long_sleep_is_not_waited_for_and_a_tool_cancels_it(tmp_path, monkeypatch):
    monkeypatch.setattr("callboard._serve.mcp.call.WAIT_SECONDS", 1000)
    async with bank(tmp_path) as gateway, connected(gateway, "alice") as client:
        asleep = await called(client, "teller", input="sleep, pay 1")
        stopped = await called(client, "cancel_task", id=asleep["id"], reason="Too slow.")

    assert asleep["status"] == "running" and "It sleeps until" in asleep["notes"][-1]
    assert (stopped["status"], paid(tmp_path)) == ("cancelled", [])
    assert stopped["error"]["message"] == "Cancelled by alice. Too slow."


@pytest.mark.full
async def test_a_task_continues_the_callers_trace(tmp_path):
    meta = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    async with bank(tmp_path) as gateway, connected(gateway) as client:
        result = await client.call_tool("teller", {"input": "hi"}, meta=meta)

    assert result.structured_content["trace_id"] == "a" * 32
