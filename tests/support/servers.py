"""Real servers for tests, each on free loopback ports and ended with its `with` block."""

import functools
import json
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
START_SECONDS = 60
_JAEGER_PORT_FLAGS = (
    "admin.http.host-port",
    "collector.grpc-server.host-port",
    "collector.http-server.host-port",
    "collector.zipkin.host-port",
    "http-server.host-port",
    "processor.jaeger-binary.server-host-port",
    "processor.jaeger-compact.server-host-port",
    "processor.zipkin-compact.server-host-port",
    "query.grpc-server.host-port",
    "query.http-server.host-port",
)

# Below the range from which the system gives ports to outgoing connections, one of which could
# otherwise take a port before its server starts or while it is down. A band per xdist worker.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw")) % 8
_ports = list(range(16000 + 2000 * _worker, 18000 + 2000 * _worker))
random.SystemRandom().shuffle(_ports)
_loopback = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    """A loopback port that nothing listens on, and that this process has not just handed out."""
    for _ in _ports:
        _ports.append(_ports.pop(0))
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", _ports[-1]))
            return _ports[-1]
    raise RuntimeError("No loopback port is free.")


@functools.cache
def nats_binary(*, oldest=False):
    """The path of nats-server: the usual one, or the oldest release that is supported."""
    if path := os.environ.get("NATS_SERVER_OLDEST" if oldest else "NATS_SERVER"):
        return path
    command = [ROOT / "scripts/nats-server", *(["oldest"] if oldest else [])]
    return subprocess.check_output(command, text=True).strip()


def _get(url):
    """The body of a successful answer, else None."""
    with suppress(OSError), _loopback.open(url, timeout=2) as response:
        return response.read()
    return None


class _Server:
    def __init__(self, directory):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.log = self.directory / "server.log"
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        """Ends the server with SIGKILL."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        """Lets the server shut down cleanly."""
        if self.process:
            self.process.terminate()
            self.process.wait(START_SECONDS)

    def _launch(self, *command):
        assert self.process is None or self.process.poll() is not None, "It is running already."
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

    def _wait_until(self, ready):
        deadline = time.monotonic() + START_SECONDS
        while not ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"The server did not start:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.02)


class NatsServer(_Server):
    """nats-server with JetStream. After `kill` or `stop`, `start` uses the same port and store.

    `config` is added to the server's configuration file, and `jetstream` to that block of it. With
    `jetstream=None`, the server has none.
    """

    def __init__(self, directory, *, binary=None, config="", jetstream=""):
        super().__init__(directory)
        self.binary = binary or nats_binary()
        self.config, self.jetstream = config, jetstream
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self._monitor = f"127.0.0.1:{free_port()}"

    def start(self):
        """Returns once the server listens. A node of a cluster may not have joined it yet."""
        self._launch(self.binary, "--config", self._write_config())
        self._wait_until(lambda: self.monitor("healthz?js-enabled-only=true"))

    def reload(self, config):
        """Replaces `config` while the server runs."""
        self.config, reloads = config, self.log.read_text().count("Reloaded server")
        self._write_config()
        self.process.send_signal(signal.SIGHUP)
        self._wait_until(lambda: self.log.read_text().count("Reloaded server") > reloads)

    def _write_config(self):
        path, store = self.directory / "server.conf", json.dumps(str(self.directory / "store"))
        jetstream = f"jetstream {{ store_dir: {store}\n{self.jetstream} }}\n"
        path.write_text(
            f'listen: "127.0.0.1:{self.port}"\n'
            f'http: "{self._monitor}"\n'
            f"{'' if self.jetstream is None else jetstream}{self.config}\n"
        )
        return path

    def monitor(self, page):
        """A page of the monitoring endpoint, such as "jsz". Empty if it is down or unhealthy."""
        return json.loads(_get(f"http://{self._monitor}/{page}") or "{}")


class NatsCluster:
    """Three nats-servers in one JetStream cluster.

    `link(port, name, other_name)` gives the port by which one node is to reach another's.
    """

    def __init__(self, directory, binary=None, link=None):
        ports, self.nodes = {f"node{index}": free_port() for index in range(3)}, []
        for name, port in ports.items():
            routes = [link(at, name, to) if link and to != name else at for to, at in ports.items()]
            cluster = {"name": "test", "listen": f"127.0.0.1:{port}"}
            cluster["routes"] = [f"nats://127.0.0.1:{at}" for at in routes]
            if link:  # Or the nodes would tell each other, and clients, of a way round the links.
                cluster |= {"advertise": f"127.0.0.1:{free_port()}", "no_advertise": True}
            config = f"server_name: {name}\ncluster {json.dumps(cluster, indent=1)}"
            self.nodes.append(NatsServer(Path(directory) / name, binary=binary, config=config))
        self.url = ",".join(node.url for node in self.nodes)

    def __enter__(self):
        with ExitStack() as stack:
            for node in self.nodes:
                stack.enter_context(node)
            self.wait_until_ready()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def wait_until_ready(self):
        """Waits until the running nodes follow one JetStream leader, which has heard from each."""
        running = [node for node in self.nodes if node.process.poll() is None]
        running[0]._wait_until(lambda: self._has_leader(running))

    @staticmethod
    def _has_leader(nodes):
        views = [node.monitor("jsz").get("meta_cluster", {}) for node in nodes]
        leaders = {view.get("leader") for view in views}
        followers = max(
            sum(peer["current"] for peer in view.get("replicas") or []) for view in views
        )
        return len(leaders) == 1 and all(leaders) and followers >= len(nodes) - 1


class Jaeger(_Server):
    """The real Jaeger, from JAEGER_BIN, keeping traces in memory.

    Send spans to `zipkin_url`, and read them at `query_url` + "/api/traces/<id>".
    """

    def __init__(self, directory=None):
        self._scratch = None if directory else tempfile.TemporaryDirectory()
        super().__init__(directory or self._scratch.name)
        self._addresses = {flag: f"127.0.0.1:{free_port()}" for flag in _JAEGER_PORT_FLAGS}
        self.zipkin_url = f"http://{self._addresses['collector.zipkin.host-port']}/api/v2/spans"
        self.query_url = f"http://{self._addresses['query.http-server.host-port']}"

    def start(self):
        binary = (
            os.environ.get("JAEGER_BIN")
            or subprocess.check_output([ROOT / "scripts/jaeger"], text=True).strip()
        )
        self._launch(binary, *(f"--{flag}={value}" for flag, value in self._addresses.items()))
        admin = self._addresses["admin.http.host-port"]
        self._wait_until(lambda: _get(f"http://{admin}/") and _get(self.query_url))
