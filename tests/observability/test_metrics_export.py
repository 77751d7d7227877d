"""Metrics over OTLP, decoded by loopback collectors."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as service
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as rpc

from callboard import Agent, CallboardError, Team
from callboard.observability.settings import metrics_settings
from support.receiver import receiving
from support.world import World, until

ENDPOINT = "OTEL_EXPORTER_OTLP_ENDPOINT"
FOR_METRICS = "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT"
EXPORTER = "OTEL_METRICS_EXPORTER"


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith("OTEL_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture
def collector():
    with receiving() as server:
        yield server


@pytest.fixture
def complaints(monkeypatch):
    """Whatever would reach the terminal, however another test has set the loggers up."""
    said = []
    monkeypatch.setattr(logging.Logger, "callHandlers", lambda _, record: said.append(record))
    return lambda: [record.getMessage() for record in said if record.levelno >= logging.WARNING]


def shout(text):
    return text.upper()


async def run_with(monkeypatch, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert (await Team("shop", agents=[Agent("a", python=shout)]).run("hi")).output == "HI"


def metrics_in(request):
    return {m.name: m for m in request.resource_metrics[0].scope_metrics[0].metrics}


def labels(point):
    return {pair.key: pair.value.string_value for pair in point.attributes}


def completed(request):
    tasks = metrics_in(request).get("callboard_tasks_total")
    points = tasks.sum.data_points if tasks else []
    return sum(point.as_double for point in points if labels(point)["status"] == "completed")


async def test_an_embedded_run_sends_its_metrics_as_it_exits(collector, monkeypatch):
    headers = {"OTEL_EXPORTER_OTLP_HEADERS": "k=all", "OTEL_EXPORTER_OTLP_METRICS_HEADERS": "k=own"}
    await run_with(monkeypatch, {ENDPOINT: collector.url, **headers})

    (posted,) = [posted for posted in collector.posts if posted.path == "/v1/metrics"]
    request = service.ExportMetricsServiceRequest.FromString(posted.body)
    metrics = metrics_in(request)
    (duration,) = metrics["callboard_task_duration_seconds"].histogram.data_points
    assert (posted.headers["k"], completed(request)) == ("own", 1)
    assert duration.count == sum(duration.bucket_counts) == 1
    assert len(duration.bucket_counts) == len(duration.explicit_bounds) + 1
    assert 0 < duration.start_time_unix_nano < duration.time_unix_nano
    assert labels(duration).keys() == {"team", "flow", "replica"}
    assert metrics["callboard_tasks_total"].sum.is_monotonic
    assert len(metrics["callboard_queue_depth"].gauge.data_points) == 4


async def test_a_watchdog_reports_at_intervals_for_actors_elsewhere(collector, monkeypatch, bus):
    monkeypatch.setenv(FOR_METRICS, f"{collector.url}/own")
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "100")
    team = {"agents": {"a": {"instructions": "a"}}, "silence": 2}
    async with World(team, bus=bus, start=False) as world:
        await world.start("router", "a")
        await world.start("watchdog")
        await world.run()

        read = service.ExportMetricsServiceRequest.FromString
        await until(lambda: collector.posts and completed(read(collector.posts[-1].body)) == 1)
    assert {posted.path for posted in collector.posts} == {"/own"}


@pytest.mark.parametrize("takes_metrics", [True, False])
async def test_over_grpc_a_collector_may_take_metrics_or_not(
    monkeypatch, complaints, takes_metrics
):
    requests = []

    class Collector(rpc.MetricsServiceServicer):
        def Export(self, request, context):  # noqa: N802
            requests.append(request)
            if not takes_metrics:
                context.abort(grpc.StatusCode.UNIMPLEMENTED, "unknown service")
            return service.ExportMetricsServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    rpc.add_MetricsServiceServicer_to_server(Collector(), server)
    url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        env = {ENDPOINT: url, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc", "OTEL_TRACES_EXPORTER": "none"}
        await run_with(monkeypatch, env | ({EXPORTER: "otlp"} if takes_metrics else {}))
    finally:
        server.stop(None).wait()
    assert ([completed(request) for request in requests], complaints()) == ([1], [])


@pytest.mark.parametrize(("asked", "warnings"), [({}, 0), ({EXPORTER: "otlp"}, 1)])
async def test_a_collector_of_traces_alone_is_a_fault_only_if_metrics_were_asked_for(
    collector, monkeypatch, complaints, asked, warnings
):
    collector.status_for = lambda posted: 200 if posted.path == "/v1/traces" else 404
    await run_with(monkeypatch, {ENDPOINT: collector.url, **asked})

    assert [posted.path for posted in collector.posts].count("/v1/metrics") == 1
    assert len(complaints()) == warnings


async def test_the_console_exporter_writes_to_stderr(monkeypatch, capsys):
    await run_with(monkeypatch, {EXPORTER: "console"})
    assert '"name": "callboard_tasks_total"' in capsys.readouterr().err


@pytest.mark.parametrize(
    "env",
    [
        {ENDPOINT: " "},
        {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:1"},
        {ENDPOINT: "http://127.0.0.1:1", EXPORTER: "none"},
        {ENDPOINT: "http://127.0.0.1:1", EXPORTER: "prometheus"},
        {FOR_METRICS: "http://127.0.0.1:1", "OTEL_SDK_DISABLED": "true"},
    ],
)
def test_these_settings_send_nothing(env):
    assert metrics_settings(env) is None


def test_an_unknown_exporter_is_named():
    with pytest.raises(CallboardError, match="OTEL_METRICS_EXPORTER is 'otpl'"):
        metrics_settings({EXPORTER: "otpl"})


@pytest.mark.full
def test_without_an_endpoint_no_telemetry_library_is_imported():
    script = (
        "import sys, callboard\n"
        "def same(text): return text\n"
        "callboard.Team('t', agents=[callboard.Agent('a', python=same)]).run_sync('hi')\n"
        "print([m for m in sys.modules if m.startswith(('opentelemetry', 'prometheus'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
