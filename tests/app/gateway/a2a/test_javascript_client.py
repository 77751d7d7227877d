"""A2A through the official JavaScript client."""

from pathlib import Path

import pytest

from support.a2a_caller import BINDINGS, output, state, text_of
from support.agui import paid
from support.node import run_script

pytestmark = pytest.mark.full


@pytest.mark.parametrize("binding", BINDINGS)
async def test_it_runs_decides_follows_lists_and_cancels(gateway, tmp_path, binding):
    given = {"url": gateway.url, "token": gateway.tokens["operator"], "transport": binding}

    got = await run_script(Path(__file__).with_name("client.cjs"), given)

    assert (state(got["asked"]), paid(tmp_path)) == ("INPUT_REQUIRED", ["1"])
    assert text_of(got["streamed"]) == output(got["again"])[0]["text"] == "Done: refunded 1"
    assert output(got["echoed"])[0]["raw"] == "aGk="
    assert state(got["followed"][-1]["statusUpdate"]) == "CANCELED"
    assert got["listed"] == [got["asked"]["id"]] and "TaskNotFound" in got["missing"]
