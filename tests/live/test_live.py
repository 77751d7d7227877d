"""The suite's own verdicts, on a scripted server."""

import subprocess

import pytest

from live.__main__ import main
from support.model_server import ModelServer, calls, raw
from support.servers import ROOT


def verdicts(capsys, script, *arguments):
    with ModelServer(script) as server:
        status = main(["--base-url", server.url, "--model", "m", *arguments])
    lines = [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()]
    return status, {name: (verdict, why) for name, verdict, why in lines}


def test_with_no_endpoint_it_prints_its_usage():
    ran = subprocess.run([ROOT / "scripts/live"], capture_output=True, text=True)

    assert (ran.returncode, ran.stdout) == (2, "")
    assert ran.stderr.startswith("Usage: scripts/live --base-url")


@pytest.mark.parametrize("url", ["", " ", "${UNSET:-}"])
def test_an_empty_url_does_not_stand_for_a_provider(url, monkeypatch):
    monkeypatch.setattr("live.__main__.run", None)

    with pytest.raises(SystemExit, match="2"):
        main(["--base-url", url, "--model", "m"])


@pytest.mark.full
def test_passes_and_skips_end_with_status_0(capsys):
    def script(request):
        last = request["messages"][-1]
        if isinstance(last["content"], list):
            return raw(400, {"error": {"message": "This model does not support image input."}})
        if last["role"] == "tool":
            return last["content"]
        if "tools" in request:
            return calls(("get_door_code", {"guest": "Ada"}))
        return '{"name": "Ada", "age": 36}'

    only = ("tools", "schema", "image", "key", "usage")
    status, found = verdicts(capsys, script, "--price", "1,2", "--only", *only)

    assert [found[name][0] for name in only] == ["pass", "pass", "skipped", "skipped", "pass"]
    assert status == 0


@pytest.mark.full
def test_a_server_that_says_the_same_to_everything_fails_with_reasons(capsys, monkeypatch):
    monkeypatch.setenv("KEY", "secret")
    reply = {"choices": [{"message": {"content": "Red"}, "finish_reason": "stop"}]}

    only = ("tools", "schema", "image", "key", "usage")
    status, found = verdicts(
        capsys, lambda _: raw(200, reply), "--api-key-env", "KEY", "--only", *only
    )

    assert status == 1
    assert found.pop("schema")[1].startswith("invalid_output")
    assert found == {
        "tools": ("fail", "no tool was called, and the answer was 'Red'"),
        "image": ("fail", "a blue picture was called 'Red'"),
        "key": ("fail", "the server accepted a wrong key"),
        "usage": ("fail", "the server reported no usage, so it was estimated"),
    }
