"""The three protocols against llama.cpp's real server, which samples greedily."""

import os
import re
import subprocess
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from callboard import Model
from live import checks
from support.servers import ROOT, _loopback, _Server, free_port

pytestmark = [pytest.mark.full, pytest.mark.timeout(600), pytest.mark.xdist_group("llama.cpp")]
KEY = "the-key-of-this-test"


def installed(variable, *arguments):
    command = [ROOT / "scripts/llama-cpp", *arguments]
    return os.environ.get(variable) or subprocess.check_output(command, text=True).strip()


class LlamaServer(_Server):
    def start(self):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self._launch(
            installed("LLAMA_SERVER_BIN"),
            *("--model", installed("LLAMA_MODEL", "model")),
            *("--chat-template-file", Path(__file__).with_name("tools.jinja")),
            *("--host", "127.0.0.1", "--port", str(port), "--api-key", KEY, "--metrics"),
            # Its threads spin while they wait for each other, which is slow on busy cores.
            *("--temp", "0", "--threads", "1", "--parallel", "1", "--ctx-size", "2048"),
        )
        self._wait_until(self.counts)

    def counts(self):
        """The tokens that the server has computed, as (read, written). None until it is ready."""
        request = urllib.request.Request(
            f"{self.url}/metrics", headers={"Authorization": f"Bearer {KEY}"}
        )
        with suppress(OSError), _loopback.open(request, timeout=30) as response:
            figures = dict(re.findall(r"(?m)^llamacpp:(\w+) (\S+)", response.read().decode()))
            return int(figures["prompt_tokens_total"]), int(figures["tokens_predicted_total"])
        return None


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with LlamaServer(tmp_path_factory.mktemp("llama")) as server:
        yield server


@pytest.fixture(params=["chat", "responses", "messages"])
def target(request, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LLAMA_KEY", KEY)
    model = Model(
        "smol",
        base_url=f"{server.url}/v1",
        api=request.param,
        api_key_env="LLAMA_KEY",
        price={"input": 1, "output": 2, "cached_input": 0.1},
        max_output_tokens=100,
    )
    return checks.Target(model, tmp_path)


streamed_and_not = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@streamed_and_not
async def test_a_tool_is_called_and_its_result_is_used(target, stream):
    await checks.tools(target.with_model(stream=stream))


@streamed_and_not
async def test_output_fits_its_schema_and_usage_is_what_the_server_counted(server, target, stream):
    read, written = server.counts()

    result = await target.with_model(stream=stream).run(
        "Ada is 36 years old.", output=checks.Person
    )

    assert checks.output_of(result) == {"name": "Ada", "age": 36}
    used = result.usage
    fresh = used.input_tokens - used.cached_tokens
    assert server.counts() == (read + fresh, written + used.output_tokens)
    assert used.usd == pytest.approx(
        (fresh + used.cached_tokens / 10 + used.output_tokens * 2) / 1e6
    )


@streamed_and_not
async def test_a_reply_that_the_limit_ends_is_not_taken_for_whole(target, stream):
    result = await target.with_model(stream=stream, options={"max_tokens": 2}).run("Tell a story.")

    assert [note.code for note in result.degraded] == ["truncated"]


async def test_a_wrong_key_and_an_image_are_refused_and_a_call_is_cancelled(target):
    await checks.key(target)
    with pytest.raises(checks.Skipped, match="image input is not supported"):
        await checks.image(target)
    await checks.cancel(target)
