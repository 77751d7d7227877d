import json
import subprocess
import sys

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import DEFAULT_ON

from callboard import Agent, Context, Team, tool

TRACER = TracerProvider(DEFAULT_ON).get_tracer("shop")


def parent_of_a_new_span():
    with TRACER.start_as_current_span("SELECT") as span:
        if not span.is_recording():
            return None
        return [f"0x{span.parent.trace_id:032x}", f"0x{span.parent.span_id:016x}"]


@tool(effect="read")
def in_a_thread() -> object:
    return parent_of_a_new_span()


@tool(effect="read")
async def on_the_loop() -> object:
    return parent_of_a_new_span()


async def clerk(text, context: Context):
    return {
        "execute_tool in_a_thread": await context.call("in_a_thread"),
        "execute_tool on_the_loop": await context.call("on_the_loop"),
        "invoke_agent clerk": parent_of_a_new_span(),
    }


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agent = Agent("clerk", python=clerk, tools=[in_a_thread, on_the_loop])
    return lambda: Team("shop", agents=[agent]).run("hi")


async def test_users_spans_are_children_of_the_span_of_their_call(run, monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")

    result = await run()

    spans = map(json.loads, capsys.readouterr().err.splitlines())
    ids = {s["name"]: [s["context"]["trace_id"], s["context"]["span_id"]] for s in spans}
    assert result.output == {name: ids[name] for name in result.output}


async def test_they_are_sampled_with_their_task(run, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")

    assert list((await run()).output.values()) == [None] * 3


async def test_without_tracing_they_stay_under_the_callers_span(run):
    with TRACER.start_as_current_span("request") as request:
        result = await run()

    assert {int(id, 16) for _, id in result.output.values()} == {request.context.span_id}


@pytest.mark.full
def test_without_tracing_opentelemetry_is_not_imported(tmp_path):
    code = """
import sys
from callboard import Agent, Team
result = Team("shop", agents=[Agent("clerk", python=lambda text: text)]).run_sync("hi")
assert result.output == "hi" and "opentelemetry" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
