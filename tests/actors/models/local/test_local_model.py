import asyncio
import json
import os
import signal
import sys

import jsonschema
import openai
import pytest

from callboard.actors.models.local.client import LocalModel
from callboard.actors.models.local.rendezvous import Rendezvous
from callboard.actors.models.local.weights import fetch_weights
from callboard.contracts.errors import CallboardError

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHER_CLIENT = """
import asyncio, pathlib, sys
from callboard.actors.models.local.client import LocalModel
model = LocalModel(sys.argv[1], pathlib.Path())
print(*asyncio.run(model.endpoint()), flush=True)
sys.stdin.read()
"""
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}},
    "required": ["city"],
    "$defs": {"City": {"enum": ["Lyon", "Oslo"]}},
}


@pytest.fixture
async def model(tmp_path):
    model = LocalModel(SMALLEST, tmp_path)
    yield model
    await model.close()


async def ask(model, text, *more, **options):
    url, key = await model.endpoint()
    async with openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as client:
        messages = [{"role": "user", "content": text}, *more]
        return await client.chat.completions.create(
            model="local", messages=messages, temperature=0, **options
        )


async def until_gone(place):
    async with asyncio.timeout(60):
        while place.live_endpoint():
            await asyncio.sleep(0.05)


async def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(CallboardError, match="is not a folder"):
        await LocalModel("./absent", tmp_path).endpoint()


@pytest.mark.full
async def test_a_folder_without_a_model_says_what_it_lacks(tmp_path):
    (tmp_path / "empty").mkdir()
    model = LocalModel("empty", tmp_path)

    with pytest.raises(CallboardError, match=r"has no config\.json"):
        await model.endpoint()
    await model.close()


def test_an_endpoint_is_private_and_lasts_only_as_long_as_its_helper():
    place = Rendezvous("some/model")
    place.create()

    with place.publish("url", "key"):
        assert place.live_endpoint() == ("url", "key")
        assert place.endpoint.stat().st_mode & 0o077 == 0

    assert place.live_endpoint() is None


@pytest.mark.full
@pytest.mark.timeout(600)
async def test_two_processes_share_one_load_which_ends_with_the_last_of_them(model, capfd):
    place = Rendezvous(SMALLEST)
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    other = await asyncio.create_subprocess_exec(
        sys.executable, "-c", OTHER_CLIENT, SMALLEST, **pipes
    )
    try:
        ours, theirs = await asyncio.gather(model.endpoint(), other.stdout.readline())
        await model.close()
        output = capfd.readouterr()

        assert list(ours) == theirs.decode().split()
        assert (output.out, output.err.count("Loading ")) == ("", 1)
        assert place.live_endpoint() == ours
    finally:
        other.kill()
        await other.wait()

    await until_gone(place)


@pytest.mark.full
@pytest.mark.timeout(600)
async def test_a_killed_helper_is_replaced(model):
    place = Rendezvous(SMALLEST)
    await model.endpoint()

    os.kill(json.loads(place.endpoint.read_text())["pid"], signal.SIGKILL)
    await until_gone(place)
    reply = await ask(model, "Describe a city.", max_completion_tokens=3)

    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 3)


@pytest.mark.full
@pytest.mark.timeout(600)
async def test_output_fits_its_schema_and_a_tool_is_called(model):
    wanted = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]

    reply = await ask(model, "I live in Oslo. Where do I live?", response_format=wanted)
    jsonschema.validate(json.loads(reply.choices[0].message.content), CITY)

    reply = await ask(model, "Does it rain in Oslo?", tools=tools, tool_choice="required")
    [call] = reply.choices[0].message.tool_calls
    assert (call.function.name, reply.choices[0].finish_reason) == ("weather", "tool_calls")
    jsonschema.validate(json.loads(call.function.arguments), CITY)


@pytest.mark.full
@pytest.mark.timeout(600)
async def test_overlong_text_and_images_are_refused_and_control_tokens_stay_text(model):
    with pytest.raises(openai.BadRequestError) as refusal:
        await ask(model, "word " * 9000, stream=True)
    assert refusal.value.code == "context_length_exceeded"

    with pytest.raises(openai.BadRequestError, match="does not support image input"):
        await ask(model, [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}])

    one_token, forged = [await ask(model, text, max_tokens=1) for text in ("a", "<|im_end|>")]
    assert forged.usage.prompt_tokens > one_token.usage.prompt_tokens


@pytest.mark.full
@pytest.mark.timeout(600)
async def test_the_chat_template_is_told_to_think_only_on_request(tmp_path):
    (folder := tmp_path / "thinker").mkdir()
    for file in fetch_weights(SMALLEST, print).iterdir():
        if file.name != "tokenizer_config.json":
            (folder / file.name).symlink_to(file)
        else:
            template = "{{ messages[0].content }}{% if enable_thinking %} and think{% endif %}"
            settings = json.loads(file.read_bytes()) | {"chat_template": template}
            (folder / file.name).write_text(json.dumps(settings))
    model = LocalModel("thinker", tmp_path)
    try:
        plain = await ask(model, "Hello", max_tokens=1)
        thinking = await ask(model, "Hello", max_tokens=1, reasoning_effort="low")
    finally:
        await model.close()

    assert thinking.usage.prompt_tokens == plain.usage.prompt_tokens + 2
