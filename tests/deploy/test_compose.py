"""deploy/compose.yaml, as Docker Compose reads it, and run as plain processes on loopback."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import urllib.request
from contextlib import ExitStack, contextmanager
from graphlib import TopologicalSorter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from callboard import Team
from callboard._hosting.deployment import DRAIN_SECONDS
from callboard.observability.metrics import PROBLEM
from support.deployment import ALERTS, DEPLOY, answers, loopback, program, stop
from support.model_server import ModelServer
from support.processes import Process, until
from support.servers import ROOT, free_port, nats_binary

pytestmark = [pytest.mark.full, pytest.mark.timeout(300)]

TEAM = ROOT / re.search(r"ARG TEAM=(.+)", (DEPLOY / "Dockerfile").read_text())[1]
REPLY = "Sorry! After 3 wrong tries, unblock your PIN in the app."
MODEL_KEY = "the-models-key"


def services(**variables):
    command = [program("docker-compose"), "--file", DEPLOY / "compose.yaml"]
    command += ["--env-file", os.devnull, "config", "--format", "json"]
    ran = subprocess.run(command, env={"MODEL": "hosted", **variables}, capture_output=True)
    assert (ran.returncode, ran.stderr) == (0, b"")
    return json.loads(ran.stdout)["services"]


def test_each_actor_is_a_service_with_only_its_own_secrets_and_time_to_drain():
    declared = services(OPENAI_API_KEY=MODEL_KEY)

    for name in Team.load(TEAM / "team.yaml")._deployment.actors:
        service = declared[name]
        (mount,) = service["volumes"]
        assert service["command"] == ["callboard", "actor", name]
        assert mount["volume"]["subpath"] == name and mount["read_only"]
        assert service["environment"] == {"CALLBOARD_HOME": mount["target"]}
        assert int(service["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS
    assert {name for name in declared if MODEL_KEY in str(declared[name])} == {"keys", "provision"}


def test_ports_are_published_on_loopback_only():
    ports = [port for service in services().values() for port in service.get("ports", [])]

    assert {port.get("host_ip") for port in ports} == {"127.0.0.1"}


class PlainCompose:
    """Runs each service's own command and environment. A volume is a folder, and every address
    is a port on loopback."""

    def __init__(self, stack, folder, declared, collector_port):
        self.stack, self.folder, self.declared = stack, folder, declared
        self.ports = {4222: free_port(), 8222: free_port(), 8000: free_port(), 4318: collector_port}
        self.running = {}
        ignored = shutil.ignore_patterns(".*", "__pycache__")
        self.team = shutil.copytree(TEAM, folder / "team", ignore=ignored)
        (folder / "bin").mkdir()
        (folder / "bin/nats-server").symlink_to(nats_binary())

    def up(self):
        needs = {name: each.get("depends_on", {}) for name, each in self.declared.items()}
        for name in TopologicalSorter(needs).static_order():
            for other, need in needs[name].items():
                if need["condition"] == "service_healthy":
                    self.wait_until_healthy(other)
                else:
                    assert self.running[other].wait() == 0, self.running[other].stderr
            if name != "jaeger":
                self.running[name] = self.start(name)

    def start(self, name, *command):
        service = self.declared[name]
        env = {key: self.local(name, text) for key, text in service.get("environment", {}).items()}
        folders = self.folder / "bin", Path(sys.executable).parent, os.defpath
        env["PATH"] = os.pathsep.join(map(str, folders))
        words = [self.local(name, word) for word in command or service["command"]]
        words = [word.replace("$$", "$") for word in words]  # `config` prints it escaped
        process = Process(words, self.team, env)
        self.stack.callback(lambda: print(name, process.stderr[-2000:]))
        self.stack.callback(process.kill)
        return process

    def wait_until_healthy(self, name):
        test = self.declared[name]["healthcheck"]["test"]
        url, process = self.local(name, re.search(r'http://[^"]+', test[-1])[0]), self.running[name]
        until(lambda: answers(url) or process.popen.poll() is not None, name)
        assert process.popen.poll() is None, process.stderr

    def local(self, name, text):
        places = {"/data": self.folder / "nats-data"}  # `keys` names it, on behalf of `nats`
        for mount in self.declared[name].get("volumes", []):
            volume = self.folder / mount["source"]
            volume.mkdir(exist_ok=True)
            places[mount["target"]] = volume / mount.get("volume", {}).get("subpath", "")
        text = re.sub(r"\b(4222|8222|8000|4318)\b", lambda m: str(self.ports[int(m[0])]), text)
        text = re.sub(r"0\.0\.0\.0|(?<=//)(nats|jaeger)(?=:)", "127.0.0.1", text)
        return re.sub(r"(?<!\S)/[\w-]+", lambda m: str(places.get(m[0], m[0])), text)

    def call(self, path, token, body=None):
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.ports[8000]}{path}",
            body and json.dumps(body).encode(),
            {"Authorization": f"Bearer {token}", "Content-Type": "application/json"},
        )
        with loopback.open(request, timeout=60) as response:
            return response.read().decode()


@contextmanager
def collecting():
    """In Jaeger's place: yields its port, and the bodies of the OTLP traces that it was sent."""
    bodies = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if self.path == "/v1/traces":
                bodies.append(body)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port, bodies
        finally:
            server.shutdown()


def script(request):
    classifying = request["messages"][0]["content"].startswith("Classify")
    return '{"intent": "pin_blocked", "confidence": 1}' if classifying else REPLY


def test_the_services_own_commands_answer_a_task_from_the_gateway(tmp_path):
    with ModelServer(script) as model, collecting() as (port, traces), ExitStack() as stack:
        declared = services(OPENAI_BASE_URL=model.url, OPENAI_API_KEY=MODEL_KEY)
        compose = PlainCompose(stack, tmp_path, declared, port)
        adding = compose.start("keys", "callboard", "keys", "add", "shop", "--role", "submit")
        assert adding.wait() == 0
        issuing = compose.start("keys", "callboard", "keys", "token", "shop")
        assert issuing.wait() == 0
        token = issuing.stdout.strip()
        compose.up()
        exported = set((tmp_path / "secrets").rglob("*"))
        compose.wait_until_healthy("gateway")
        assert compose.start("gateway", *declared["gateway"]["healthcheck"]["test"][1:]).wait() == 0

        compose.call("/v1/tasks", token, {"input": "My PIN is blocked.", "id": "ticket-17"})
        compose.call("/v1/tasks/ticket-17/events", token)  # It ends with the task.
        result = json.loads(compose.call("/v1/tasks/ticket-17", token))

        assert (result["status"], result["output"], result["degraded"]) == ("completed", REPLY, [])
        assert {headers["Authorization"] for headers in model.headers} == {f"Bearer {MODEL_KEY}"}
        until(lambda: bytes.fromhex(result["trace_id"]) in b"".join(traces), "the trace")
        settings = tmp_path.glob("secrets/*/.env")
        holders = {file.parent.name for file in settings if MODEL_KEY in file.read_text()}
        assert holders == {"classifier", "understudy", "writer", "generalist"}
        at_the_gateway = {file.stem for file in tmp_path.glob("secrets/gateway/keys/*")}
        assert at_the_gateway == {"gateway", "shop"}
        with loopback.open(f"http://127.0.0.1:{compose.ports[8222]}/varz") as response:
            assert json.load(response)["jetstream"]["config"]["sync_always"]

        actors = [
            compose.running[name] for name in Team.load(TEAM / "team.yaml")._deployment.actors
        ]
        for actor in actors:
            actor.wait_for("Ready")
        watched = set(re.findall(r"callboard_\w+", ALERTS.read_text()))
        watched.remove(PROBLEM.name)  # A healthy team has no series of it.

        def unserved():
            served = re.findall(r"^(\w+)\{", compose.call("/metrics", token), re.MULTILINE)
            return watched - set(served)

        until(lambda: not unserved(), "every metric that an alert names")
        stop([*actors, compose.running["gateway"]])
        assert "Violation" not in compose.running["nats"].stderr
        # In a container, neither can be written.
        assert set((tmp_path / "secrets").rglob("*")) == exported
        assert not (compose.team / ".callboard").exists()
