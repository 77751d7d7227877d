import asyncio
import gzip
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from callboard import Context, ToolError
from callboard.bus.virtual_time import run_in_virtual_time
from callboard.contracts.entries import span_id
from callboard.contracts.errors import CallboardError
from callboard.observability.export import export_trace, send_trace
from callboard.observability.record import open_record
from callboard.observability.settings import tracing_enabled
from support.receiver import receiving
from support.scribe import EPOCH, TRACE_ID, Scribe, eventful_task
from support.world import World

CAPTURE = {"OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "true"}
CONSOLE = {"OTEL_TRACES_EXPORTER": "console"}


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def record():
    return open_record(eventful_task().sealed)


@pytest.fixture
def collector():
    with receiving() as server:
        server.env = {"OTEL_EXPORTER_OTLP_ENDPOINT": server.url}
        yield server


def bodies_at(collector):
    return [
        gzip.decompress(post.body) if post.headers["Content-Encoding"] == "gzip" else post.body
        for post in collector.posts
    ]


def decoded(bodies):
    """Each span with its own and its resource's attributes."""
    return [
        (span, {kv.key: kv.value.ListFields()[0][1] for kv in pairs})
        for body in bodies
        for group in otlp.ExportTraceServiceRequest.FromString(body).resource_spans
        for span in group.scope_spans[0].spans
        for pairs in [[*group.resource.attributes, *span.attributes]]
    ]


async def test_every_span_of_a_tenants_task_names_the_tenant(collector, tmp_path):
    async with World({"agents": {"a": {}}}, bus=tmp_path / "store.db") as world:
        await world.run(id="t1", tenant="acme", priority="high")
        record = await world.record("acme/t1")

    assert export_trace(record, collector.env)
    spans = [attributes for _, attributes in decoded(bodies_at(collector))]
    assert [each["callboard.tenant"] for each in spans] == ["acme"] * 3
    assert [each["callboard.priority"] for each in spans if "callboard.priority" in each] == [
        "high"
    ]


def test_a_task_is_one_connected_trace_with_the_stored_ids_and_times(collector, record):
    assert export_trace(record, collector.env)

    spans = {span.span_id.hex(): span for span, _ in decoded(bodies_at(collector))}
    task, agent = spans.pop(span_id("t1", "task")), spans.pop(span_id("t1", "0-0-a0"))
    assert (task.name, task.parent_span_id) == ("invoke_workflow main", b"")
    assert (agent.name, agent.parent_span_id) == ("invoke_agent clerk", task.span_id)
    assert [event.name for event in agent.events] == ["takeover"]
    assert [span.parent_span_id for span in spans.values()] == [agent.span_id] * 7
    assert {span.trace_id.hex() for span in (task, agent, *spans.values())} == {TRACE_ID}
    assert spans[span_id("t1", "0-0-a0", "e5")].name == "execute_tool look"
    assert (task.start_time_unix_nano, task.end_time_unix_nano) == (
        (EPOCH + 1) * 10**9,
        (EPOCH + 9) * 10**9,
    )


def test_spans_carry_tokens_once_with_cost_model_status_hash_and_confidence(collector, record):
    export_trace(record, collector.env)

    spans = {a["callboard.id"]: (span, a) for span, a in decoded(bodies_at(collector))}
    assert sum(a.get("gen_ai.usage.input_tokens", 0) for _, a in spans.values()) == 200
    assert spans["0-0-a0/e3"][1].items() >= {
        ("service.name", "clerk"),
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.request.model", "small-1"),
        ("callboard.usage.usd", 0.25),
        ("callboard.input_hash", "hash-e3"),
    }
    assert spans["task"][1].items() >= {
        ("service.name", "router"),
        ("callboard.total.usd", 0.5),
        ("callboard.confidence", 0.9),
        ("callboard.status", "completed"),
    }
    failed, attributes = spans["0-0-a0/e2"]
    assert (failed.status.code, attributes["error.type"]) == (2, "model_unavailable")


@pytest.mark.parametrize(("given", "parent"), [("ab" * 8, "ab" * 8), ("task", ""), ("0" * 16, "")])
def test_a_task_joins_its_callers_trace_if_it_names_a_valid_span(collector, given, parent):
    export_trace(open_record(eventful_task(parent_span_id=given).sealed), collector.env)

    assert decoded(bodies_at(collector))[0][0].parent_span_id.hex() == parent


def test_text_leaves_only_on_request(collector, record):
    export_trace(record, collector.env)
    assert bodies_at(collector)
    assert b"secret" not in b"".join(bodies_at(collector))

    export_trace(record, collector.env | CAPTURE)
    for text in ("question", "instructions", "answer", "argument", "result", "output", "fault"):
        assert f"secret {text}".encode() in b"".join(bodies_at(collector))


def test_long_text_is_cut_inside_messages_that_are_still_json(collector):
    export_trace(open_record(eventful_task(input="é" * 10**6).sealed), collector.env | CAPTURE)

    (message,) = json.loads(decoded(bodies_at(collector))[0][1]["gen_ai.input.messages"])
    assert message["parts"] == [{"type": "text", "content": "é" * 16_384}]


def test_an_unfinished_task_can_be_sent_as_far_as_it_has_got(collector):
    export_trace(open_record(Scribe().open().begin().sealed), collector.env)

    ends = [(s.end_time_unix_nano, a["callboard.status"]) for s, a in decoded(bodies_at(collector))]
    assert ends == [((EPOCH + 2) * 10**9, "running")] * 3


def test_the_standard_variables_are_read_from_the_given_mapping(collector, record):
    env = {
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{collector.url}/ingest",
        "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Basic%20a2V5==, x-team=7",
        "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
        "OTEL_SERVICE_NAME": "shop",
        "OTEL_RESOURCE_ATTRIBUTES": "region=north",
        "OTEL_BSP_MAX_EXPORT_BATCH_SIZE": "4",
    }
    assert export_trace(record, collector.env | env)

    sent = {(p, h["authorization"], h["content-encoding"]) for p, h, _ in collector.posts}
    assert sent == {("/ingest", "Basic a2V5==", "gzip")}
    assert [len(decoded([body])) for body in bodies_at(collector)] == [4, 4, 1]
    assert {(a["service.name"], a["region"]) for _, a in decoded(bodies_at(collector))} == {
        ("shop", "north")
    }


def test_otlp_over_grpc(record):
    bodies = []

    class Service(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):  # noqa: N802
            bodies.append(request.SerializeToString())
            return otlp.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(Service(), server)
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
        assert export_trace(record, env)
    finally:
        server.stop(0).wait()
    assert len(decoded(bodies)) == 9


def test_over_zipkin_each_actor_is_still_its_own_service(collector, record):
    env = {"OTEL_TRACES_EXPORTER": "zipkin", "OTEL_EXPORTER_ZIPKIN_ENDPOINT": collector.url}
    assert export_trace(record, env)

    spans = [span for body in bodies_at(collector) for span in json.loads(body)]
    assert [span["localEndpoint"]["serviceName"] for span in spans] == ["router"] + ["clerk"] * 8


def test_the_console_exporter_keeps_off_stdout(record, capsys):
    assert export_trace(record, CONSOLE)

    out, err = capsys.readouterr()
    assert (out, len([json.loads(line) for line in err.splitlines()])) == ("", 9)


@pytest.mark.parametrize("way", ["http/protobuf", "grpc", "zipkin"])
def test_a_dead_collector_is_a_failure_to_retry_and_stops_no_other_exporter(way, record, capsys):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        env = {
            "OTEL_TRACES_EXPORTER": "zipkin,console" if way == "zipkin" else "otlp,console",
            "OTEL_EXPORTER_ZIPKIN_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_PROTOCOL": way,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "300",
        }
        assert not export_trace(record, env)
    assert "invoke_workflow main" in capsys.readouterr().err


def test_a_collector_that_refuses_is_a_failure(collector, record):
    collector.status_for = lambda _: 401

    assert not export_trace(record, collector.env)


@pytest.mark.parametrize(("rate", "sent"), [("0.51", False), ("0.52", True)])
def test_sampling_follows_from_the_trace_id(collector, record, rate, sent):
    env = {"OTEL_TRACES_SAMPLER": "traceidratio", "OTEL_TRACES_SAMPLER_ARG": rate}

    assert export_trace(record, collector.env | env)
    assert bool(bodies_at(collector)) == sent


@pytest.mark.parametrize(
    ("variable", "value", "says"),
    [
        ("OTEL_TRACES_EXPORTER", "otpl", "Did you mean 'otlp'"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json", "PROTOCOL is 'http/json'"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "5s", "Give a number"),
        ("OTEL_EXPORTER_OTLP_TRACES_TIMEOUT", "5s", "OTLP_TRACES_TIMEOUT is '5s'"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "Bearer secret", "must read name=value"),
    ],
)
def test_a_bad_setting_is_named(collector, record, variable, value, says):
    with pytest.raises(CallboardError, match=says) as raised:
        send_trace(record, collector.env | {variable: value})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("env", "enabled"),
    [
        ({}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, False),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x"}, True),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "x"}, True),
        ({"OTEL_EXPORTER_OTLP_ENDPOINT": "x", "OTEL_TRACES_EXPORTER": "none"}, False),
        (CONSOLE, True),
        (CONSOLE | {"OTEL_SDK_DISABLED": "True"}, False),
    ],
)
def test_tracing_is_on_only_when_asked_for(env, enabled):
    assert tracing_enabled(env) == enabled


def test_only_exporting_pays_for_importing_opentelemetry():
    modules = ", ".join(f"callboard.observability.{m}" for m in ("settings", "logs", "timeline"))
    code = f"import sys, {modules}; assert 'opentelemetry' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def spans_of(team, collector):
    """Runs a task to its end in virtual time, and gives its spans, each with its attributes."""

    async def run():
        async with World(team) as world:
            task = await world.submit("hi", id="t")
            await asyncio.sleep(120)
            await world.result(task)
            return await world.record("t")

    assert export_trace(run_in_virtual_time(run()), collector.env)
    return sorted(decoded(bodies_at(collector)), key=lambda each: each[0].start_time_unix_nano)


@pytest.mark.parametrize("flow", [[{"sleep": 10}, {"wait": "parcel", "timeout": 20}], "lead"])
def test_the_spans_of_sleeps_and_waits_say_when_they_are_due(collector, flow):
    async def lead(input, context: Context):
        await context.sleep(10)
        await context.wait("parcel", timeout=20)

    spans = spans_of({"agents": {"lead": {"python": lead}}, "flows": {"main": flow}}, collector)

    timed = [(span, facts) for span, facts in spans if "callboard.until" in facts]
    assert [
        (span.name, round(facts["callboard.until"] - span.start_time_unix_nano / 1e9))
        for span, facts in timed
    ] == [("sleep", 10), ("signal parcel", 20)]
    assert [facts.get("error.type") for _, facts in timed] == [None, "timeout"]
    [wait] = [span for span, _ in spans if span.name == "wait parcel"]
    assert timed[1][0].parent_span_id == wait.span_id
    names = ("sleep", "wait parcel", "signal parcel")
    named = [facts for span, facts in spans if span.name in names]
    assert not [key for facts in named for key in facts if key.startswith("gen_ai.")]


def test_an_undo_has_a_span_with_its_tool_call_beneath(collector):
    async def book():
        return "R1"

    async def unbook(arguments, result):
        raise ToolError("No refunds.")

    async def lead(input, context: Context):
        await context.call("book")
        raise ToolError("Payment declined.")

    tools = {"book": {"python": book, "undo": unbook}}
    team = {"tools": tools, "agents": {"lead": {"python": lead, "tools": "book"}}}
    spans = spans_of(team, collector)

    named = {span.name: (span, facts) for span, facts in spans}
    parents = {span.span_id: span.parent_span_id for span, _ in spans}
    (undo, facts), (call, call_facts) = named["undo book"], named["execute_tool book.undo"]
    assert undo.parent_span_id == named["invoke_workflow main"][0].span_id
    assert parents[call.parent_span_id] == undo.span_id
    assert (facts["callboard.variant"], facts["callboard.status"]) == ("undo", "failed")
    assert facts["error.type"] == call_facts["error.type"] == "tool_error"
    assert call_facts["gen_ai.tool.name"] == "book.undo"
