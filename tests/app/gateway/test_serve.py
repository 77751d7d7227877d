import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from support.cli import Cli, finish
from support.gateway import refusal, write_team
from support.model_server import HANG, ModelServer
from support.servers import NatsServer


class ExportedServer(NatsServer):
    def start(self):
        monitor = self._monitor.partition(":")[2]
        self._launch(self.binary, "--config", self.config, "--http_port", monitor)
        self._wait_until(lambda: self.monitor("healthz?js-enabled-only=true"))


@pytest.fixture
def cli(tmp_path):
    (tmp_path / "rules.py").write_text("def shout(text):\n    return text.upper()\n")
    flows = {"main": [{"gate": "blocking"}, "a"]}
    team = {"agents": {"a": {"python": "rules.py:shout"}}, "flows": flows}
    write_team(tmp_path, team, "http://127.0.0.1:1/v1")
    return Cli(tmp_path)


def announcement(process):
    line = next((line for line in process.stderr if "Serving on" in line), None)
    assert line, finish(process)
    return re.search(r"http://[\d.:]+\d", line)[0], line


def bearer(cli, name):
    return {"Authorization": f"Bearer {cli('keys', 'token', name).out.strip()}"}


def client(url, headers=None):
    return httpx2.Client(base_url=url, headers=headers, timeout=60, trust_env=False)


def test_serve_runs_the_actors_and_stops_though_a_stream_is_open(cli):
    with cli.spawn("serve", "--port", 0) as process:
        url, line = announcement(process)
        with client(url, bearer(cli, "operator")) as http:
            http.post("/v1/tasks", json={"input": "hi", "id": "t"})
            with http.stream("GET", "/v1/tasks/t/events") as reply:
                lines = reply.iter_lines()
                assert "event: question.asked" in lines
                process.send_signal(signal.SIGTERM)
                assert "event: task.ended" not in lines  # A stream that was cut would raise.
        ran = finish(process)

    assert url.startswith("http://127.0.0.1:") and "callboard keys token operator" in line
    assert ran.code == 0 and "Traceback" not in ran.err
    assert cli("show", "t", "--json").json["status"] == "waiting"


@pytest.mark.full
def test_a_port_in_use_and_a_missing_extra_are_explained(cli, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        busy = cli.process("serve", "--port", taken.getsockname()[1])
    monkeypatch.setattr("callboard._cli.services.find_spec", lambda _: None)
    missing = cli("serve")

    assert busy.code == 2 and "Change --host or --port" in busy.err
    assert missing.code == 2 and '"/path/to/callboard[serve]"' in missing.err


@pytest.mark.full
def test_on_nats_it_signs_for_the_identities_whose_keys_it_is_given(cli, tmp_path):
    server, out = ExportedServer(tmp_path / "nats"), tmp_path / "out"
    server.config = out / "nats-server.conf"
    for name, role in {"shop": "submit", "ann": "approve", "keyless": "submit"}.items():
        cli("keys", "add", name, "--role", role)
    shop, ann, keyless = (bearer(cli, name) for name in ("shop", "ann", "keyless"))
    assert cli("keys", "export", "out", "--bus", server.url).code == 0
    (out / "gateway" / "keys" / "keyless.key").unlink()

    with server:
        assert cli("keys", "provision", "--bus", server.url).code == 0
        with (
            cli.spawn("actor", "router", "a", "--bus", server.url),
            cli.spawn("serve", "--port", 0, env={"CALLBOARD_HOME": str(out / "gateway")}) as serve,
            client(announcement(serve)[0]) as http,
        ):
            task = {"input": "hi", "id": "t", "session": "s"}
            assert http.post("/v1/tasks", json=task, headers=shop).status_code == 202
            with http.stream("GET", "/v1/tasks/t/events", headers=shop) as reply:
                lines = reply.iter_lines()
                assert "event: question.asked" in lines
                while not http.get("/v1/approvals", headers=ann).json():
                    pass
                http.post("/v1/approvals/t", json={"decision": "approve"}, headers=ann)
                assert any('"by":"ann"' in line for line in lines)
                assert "event: task.ended" in lines
            (listed,) = http.get("/v1/tasks", headers=shop).json()
            assert listed["submitter"] == "shop"
            assert http.get("/metrics").status_code == http.get("/healthz").status_code == 200
            unsigned = http.post("/v1/tasks", json={"input": 1}, headers=keyless)
            assert refusal(unsigned) == (503, "bad_keys") and str(out) not in unsigned.text
            chat = {"model": "main", "messages": [{"role": "user", "content": "hi"}]}
            attempts = [
                http.post("/v1/chat/completions", json=chat, headers=shop | retries).json()
                for retries in ({"x-stainless-retry-count": count} for count in "01")
            ]
            assert attempts[0]["error"]["task_id"] == attempts[1]["error"]["task_id"]
            assert "Violation" not in server.log.read_text()

            server.kill()
            assert refusal(http.get("/healthz")) == (503, "bus_unreachable")


@pytest.mark.full
def test_a_chat_that_outlasts_the_drain_is_told_its_task_which_carries_on(tmp_path):
    cli, messages = Cli(tmp_path), [{"role": "user", "content": "hi"}]
    with ModelServer(lambda _: HANG) as model, ThreadPoolExecutor() as threads:
        write_team(tmp_path, {"agents": {"a": {"instructions": "A"}}}, model.url)
        with (
            cli.spawn("serve", "--port", 0) as serve,
            client(announcement(serve)[0], bearer(cli, "operator")) as http,
        ):
            chat = {"model": "main", "messages": messages}
            whole, streamed = (
                threads.submit(http.post, "/v1/chat/completions", json=chat | {"stream": stream})
                for stream in (False, True)
            )
            model.wait_for(2)
            serve.send_signal(signal.SIGTERM)
            assert refusal(whole.result()) == (503, "shutting_down")
            assert '"shutting_down"' in streamed.result().text
            ran = finish(serve)
        model.script = lambda _: "Done."
        assert cli("resume").code == 0

    assert ran.code == 0 and "Traceback" not in ran.err
    assert (
        cli("show", whole.result().json()["error"]["task_id"], "--json").json["output"] == "Done."
    )
