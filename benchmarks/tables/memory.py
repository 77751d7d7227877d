"""Peak memory with event streams that nobody reads, and with the largest inputs."""

import http.client
import json
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.meters import cpu_seconds, memory_mb
from benchmarks.servers import ROOT, running, wait_for
from benchmarks.sites import Bench, Figures, Row, Site

BUSES = ["callboard", "callboard:nats"]
TEAM = ROOT / "benchmarks/memory.yaml"
ACTORS = ("router", "synthesizer", "watchdog", "counter", "writer", "talker")
ADDRESS_SPACE = 2 * 10**9
SHAPES: dict[str, Callable[[int], str]] = {
    "records": lambda n: f'{{"id":{10**6 + n},"name":"user{n:07}","score":0.5}}',
    "numbers": lambda n: f"{1000 + n % 9000}",
    "string": lambda _: "",
    "tiny objects": lambda _: '{"a":1}',
}


def _cli(site: Site, *arguments: str) -> list[str]:
    return site.cli(*arguments, team=TEAM)


@contextmanager
def _process(site: Site, *arguments: str, **options: Any) -> Iterator["subprocess.Popen[str]"]:
    command = ["prlimit", f"--as={ADDRESS_SPACE}"] if options.pop("limited", False) else []
    command += site.cli(*arguments, team=options.pop("team", TEAM))
    with (
        open(site.folder / f"{arguments[0]}.log", "w") as log,
        running(command, cwd=site.folder, env=site.env, stderr=log, **options) as process,
    ):
        yield process


@dataclass
class Gateway:
    pids: list[int]
    """The gateway's, and on NATS then the actors'."""
    port: int
    token: str

    def send(self, path: str, body: bytes | None = None) -> http.client.HTTPConnection:
        """Send a request from a socket that takes in little until it is read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.sock.settimeout(120)
        connection.sock.connect(("127.0.0.1", self.port))
        headers = {"Authorization": f"Bearer {self.token}"}
        connection.request("POST" if body else "GET", path, body, headers)
        return connection

    def call(self, path: str, body: bytes | None = None) -> Any:
        with closing(self.send(path, body)) as connection:
            return json.load(connection.getresponse())

    def reaches(self, status: str) -> bool:
        def is_listed() -> bool:
            time.sleep(0.2)  # Stay under the rate limit.
            return bool(self.call(f"/v1/tasks?status={status}"))

        return wait_for(is_listed, 120)

    def wait_until_idle(self) -> None:
        used = -1.0
        while (now := sum(map(cpu_seconds, self.pids))) - used > 0.05:
            used = now
            time.sleep(1)


@contextmanager
def serving(
    site: Site, team: Path = TEAM, actors: tuple[str, ...] = ACTORS, *, limited: bool = False
) -> Iterator[Gateway]:
    token = site.execute(site.cli("keys", "token", "operator", team=team)).stdout.strip()
    with ExitStack() as stack:
        commands = [("serve", "--port=0"), *[("actor", *actors)] * bool(site.server.address)]
        processes = [_process(site, *each, team=team, limited=limited) for each in commands]
        pids = [stack.enter_context(process).pid for process in processes]
        log = site.folder / "serve.log"
        if not wait_for(lambda: "Serving on" in log.read_text()):
            raise RuntimeError(f"The gateway did not start:\n{log.read_text()[-1000:]}")
        port = log.read_text().partition("http://127.0.0.1:")[2].partition(".")[0]
        try:
            yield Gateway(pids, int(port), token)
        except ConnectionError:
            raise RuntimeError(f"The gateway stopped:\n{log.read_text()[-3000:]}") from None


def streams(bench: Bench) -> Iterator[Row]:
    count, scale = (3, 1) if bench.quick else (100, 100)

    def follow(gateway: Gateway) -> list[http.client.HTTPConnection]:
        return [gateway.send("/v1/tasks/t/events") for _ in range(count)]

    def finished(system: str, flow: str, input: object, expected: bytes, times: int) -> Figures:
        with bench.site(system) as site:
            (site.folder / "input.json").write_text(json.dumps(input))
            site.execute(_cli(site, "run", "--input-file=input.json", "--id=t", f"--flow={flow}"))
            with serving(site) as gateway:
                return _unread(gateway, follow(gateway), expected, times)

    def text(system: str) -> Figures:
        with bench.site(system, stream_bytes=20_000 * scale) as site, serving(site) as gateway:
            gateway.call("/v1/tasks", b'{"input": "[run:0]", "id": "t", "flow": "talk"}')
            gateway.reaches("waiting")
            listeners = follow(gateway)
            gateway.wait_until_idle()
            gateway.call("/v1/approvals/t", b'{"decision": "approve"}')
            gateway.reaches("completed")
            return _unread(gateway, listeners, b'"output":"%b"' % (b"~" * 20_000 * scale), 3)

    def chats(system: str) -> Figures:
        message = {"role": "user", "content": str(50_000 * scale)}
        body = json.dumps({"model": "write", "messages": [message], "stream": True}).encode()
        with bench.site(system) as site, serving(site) as gateway:
            listeners = [gateway.send("/v1/chat/completions", body) for _ in range(count)]
            return _unread(gateway, listeners, b"xx", 25_000 * scale)

    for system in BUSES:
        items = [f"{n:04}" * 1000 for n in range(20 * scale)]
        journal = partial(finished, system, "each", items, b"event: step.dispatched", len(items))
        yield Row(system, "journal", journal)
        size = 50_000 * scale
        yield Row(system, "value", partial(finished, system, "main", "~" * size, b"~", 3 * size))
        yield Row(system, "text", partial(text, system))
        yield Row(system, "chats", partial(chats, system))


def _unread(
    gateway: Gateway, listeners: list[http.client.HTTPConnection], expected: bytes, times: int
) -> Figures:
    """Measure the gateway once it can write no more. Then check that one reader lost nothing."""
    try:
        time.sleep(1)
        gateway.wait_until_idle()
        mb, peak = (memory_mb(gateway.pids[0], peak=peak) for peak in (False, True))
        if (found := listeners[-1].getresponse().read().count(expected)) != times:
            raise RuntimeError(f"A late reader got {expected[:30]!r} {found} times, not {times}.")
    finally:
        for listener in listeners:
            listener.close()
    return {"streams": len(listeners), "mb": mb, "peak_mb": peak}


def inputs(bench: Bench) -> Iterator[Row]:
    def measure(system: str, shape: str) -> Figures:
        size, item = 630_000 if bench.quick else 63_000_000, SHAPES[shape]
        length = size // (len(item(0)) + 1)
        text = f"[{','.join(map(item, range(length)))}]" if item(0) else f'"{"x" * length}"'
        figures = {}
        for name, way in {"command": _submit if ":" in system else _run, "post": _post}.items():
            with bench.site(system) as site:
                (site.folder / "input.json").write_text(text)
                start = time.perf_counter()
                reply, peak = way(site)
            refused = (reply.get("error") or {}).get("code") == "too_large"
            if not refused and reply.get("output") != length:
                raise RuntimeError(f"The input was neither counted nor refused: {reply}")
            seconds = time.perf_counter() - start
            figures[name] = {"peak_mb": peak, "seconds": seconds, "refused": refused}
        return figures

    for system in BUSES:
        for shape in SHAPES:
            yield Row(system, shape, partial(measure, system, shape))


def _command(site: Site, *arguments: str) -> tuple[Figures, float]:
    """Return the command's JSON, and its peak memory."""
    options = ("--input-file=input.json", "--json")
    path, peak = site.folder / "printed.json", 0.0
    with (
        path.open("w") as printed,
        _process(site, *arguments, *options, limited=True, stdout=printed) as process,
    ):
        # `ru_maxrss` would include this process's own memory, from before the exec.
        while process.poll() is None:
            with suppress(OSError, LookupError, ValueError):  # It has just ended.
                peak = memory_mb(process.pid, peak=True)
            time.sleep(0.02)
    return json.loads(path.read_text() or "{}"), peak


def _run(site: Site) -> tuple[Figures, float]:
    return _command(site, "run")


def _submit(site: Site) -> tuple[Figures, float]:
    site.execute(_cli(site, "tasks"))  # Makes the keys and the store.
    with _process(site, "actor", *ACTORS, limited=True) as actors:
        reply, peak = _command(site, "submit", "--wait")
        return reply, max(peak, memory_mb(actors.pid, peak=True))


def _post(site: Site) -> tuple[Figures, float]:
    body = b'{"id": "t", "input": %b}' % (site.folder / "input.json").read_bytes()
    with serving(site, limited=True) as gateway:
        reply = gateway.call("/v1/tasks", body)
        while reply.get("status") == "running":
            time.sleep(0.5)
            reply = gateway.call("/v1/tasks/t")
        return reply, max(memory_mb(pid, peak=True) for pid in gateway.pids)
