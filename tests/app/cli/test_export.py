import json
import socket
import sqlite3
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.model_server import raw


@pytest.fixture
def collector():
    spans = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def trail(ran):
    return [json.loads(line) for line in ran.out.splitlines()]


@pytest.mark.full
def test_the_audit_is_json_lines_of_one_shape_that_sum_to_the_result(cli):
    cli("run", "broken\u2028\x1b[2J", "--flow", "refund", "--id", "t")
    so_far = trail(cli("export", "t", "--format", "audit"))
    assert [line["outcome"] for line in so_far if line["kind"] == "tool_call"] == ["waiting"]
    cli("approve", "t", "--value", '{"order": "17", "cents": 5}')
    usage = cli("resume", "t", "--json").json["usage"]

    ran = cli("export", "t", "--format", "audit")
    lines = trail(ran)
    assert (ran.code, len({tuple(line) for line in lines}), "\x1b" in ran.out) == (0, 1, False)
    for column in ("input_tokens", "output_tokens", "usd"):
        assert sum(line[column] for line in lines) == pytest.approx(usage[column]) != 0
    [decision] = [line for line in lines if line["kind"] == "decision"]
    assert (decision["arguments"]["cents"], decision["result"]["cents"]) == (500, 5)


@pytest.mark.full
def test_a_models_key_is_in_no_record_log_or_trail(cli, model, monkeypatch):
    key = "sk-0123456789abcdef"
    team = (cli.folder / "team.yaml").read_text()
    cli.write("team.yaml", team.replace("name: scripted", "name: scripted, api_key_env: KEY"))
    monkeypatch.setenv("KEY", key)
    monkeypatch.setenv("CALLBOARD_LOG_LEVEL", "DEBUG")
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "console")
    model.script = lambda _: raw(401, {"error": {"message": f"Incorrect API key: {key}"}})
    ran = [cli("run", "x", "--id", "t"), cli("export", "t"), cli("export", "t", "--format", "otlp")]

    assert key in str(model.headers) and "Incorrect API key" in ran[1].out
    stored = [file.read_bytes() for file in cli.folder.glob(".callboard/**/*") if file.is_file()]
    assert key not in repr([ran, stored])


@pytest.mark.full
@pytest.mark.parametrize("change", ["replace(data, 'hello', 'jello')", "'rubbish'"])
def test_a_damaged_record_is_named_in_the_trail_and_is_not_sent(
    cli, collector, monkeypatch, change
):
    cli.bus = str(cli.folder / "bus.db")
    cli("run", "hello", "--id", "t")
    with closing(sqlite3.connect(cli.bus)) as store, store:
        store.execute(
            f"UPDATE logs SET data = CAST({change} AS BLOB) WHERE subject LIKE '%journal.second.%'"
        )
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector[0])

    ran = cli("export", "t")
    assert (ran.code, trail(ran)[0]["kind"], "is damaged" in ran.err) == (1, "damage", True)
    assert (cli("export", "t", "--format", "otlp").code, collector[1]) == (1, [])


@pytest.mark.full
def test_a_trace_is_sent_again_on_request_whatever_the_sampling(cli, collector, monkeypatch):
    trace_id = cli("run", "hello", "--id", "t", "--json").json["trace_id"]
    assert cli("export", "t", "--format", "otlp", "--json").json["error"]["code"] == "no_exporter"
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector[0])
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")

    assert cli("export", "t", "--format", "otlp").code == 0
    assert {span.trace_id.hex() for span in collector[1]} == {trace_id}


def test_an_unknown_task_is_an_error(cli):
    ran = cli("export", "nothing")

    assert (ran.code, ran.out, "nothing" in ran.err) == (2, "", True)


def test_a_databases_password_is_in_no_error_log_or_record(cli, monkeypatch):
    monkeypatch.setenv("CALLBOARD_LOG_LEVEL", "DEBUG")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"postgresql://reader:hunter2@127.0.0.1:{deaf.getsockname()[1]}/shop"
        agent = {"python": "a.py:a", "tools": ["sql_query"]}
        team = {"team": "t", "tools": {"sql_query": {"url": url}}, "agents": {"a": agent}}
        cli.write("team.yaml", json.dumps(team))
        cli.write("a.py", "async def a(q, c: 'Context'): return await c.call('sql_query', sql=q)")
        ran = [cli("run", "SELECT 1", "--id", "t", "--json"), cli("export", "t")]

    assert "connect" in ran[0].json["error"]["message"].lower()
    stored = [file.read_bytes() for file in cli.folder.glob(".callboard/**/*") if file.is_file()]
    assert "hunter2" not in repr([ran, stored])


@pytest.mark.full
def test_verify_reads_a_record_whatever_its_file_is_called(cli):
    cli("run", "hello", "--flow", "same", "--id", "desk.py")
    cli.write("kept", cli("export", "desk.py", "--format", "record").out)

    for name in ("desk.py", "kept"):
        assert [task["id"] for task in cli("verify", name, "--json").json["tasks"]] == ["desk.py"]
