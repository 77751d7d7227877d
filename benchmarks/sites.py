"""Where one row is measured: a fresh folder, a model, the system's server, and its processes."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import environments, servers
from benchmarks.servers import ROOT, Server
from benchmarks.workloads import model_calls

Figures = dict[str, Any]
JOB_SECONDS = 1200
_QUIET = {
    "DO_NOT_TRACK": "1",
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
_NATS: dict[str, dict[str, Any]] = {
    "nats": {},
    "nats_always": {"sync_always": True},
    "nats_cluster": {"nodes": 3},
    "nats_cluster_always": {"nodes": 3, "sync_always": True},
}


class Row(NamedTuple):
    """A measurement yet to be made. A `system` is a peer, or `callboard:` and a NATS setup."""

    system: str
    case: str
    measure: Callable[[], Figures]


@dataclass(frozen=True)
class Site:
    peer: str
    python: Path
    folder: Path
    model_url: str
    server: Server
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def env(self) -> dict[str, str]:
        """A clean environment: the caller's keys, proxies and exporters would change the run."""
        return _QUIET | {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "PYTHONPATH": str(ROOT),
            "OPENAI_API_KEY": "unused",
            "OPENAI_BASE_URL": self.model_url,
            "CALLBOARD_HOME": str(self.folder),
            "CALLBOARD_BUS": self.server.address or str(self.folder / "state.sqlite"),
        }

    def command(
        self, workload: str, job: str, module: str = "benchmarks.scenarios", **arguments: Any
    ) -> list[str]:
        """With no workload, the job is one of `module`'s."""
        module = f"benchmarks.peers.{self.peer}" if workload else module
        setup = {
            "workload": workload,
            "folder": str(self.folder),
            "address": self.server.address,
            "server_pids": self.server.pids,
            "options": self.options,
        }
        return [str(self.python), "-m", module, json.dumps([setup, job, arguments])]

    def cli(self, *arguments: str, team: Path = ROOT / "benchmarks/team.yaml") -> list[str]:
        options = [] if arguments == ("--help",) else ["--team", str(team)]
        return [str(self.python.with_name("callboard")), *arguments, *options]

    def spawn(self, command: list[str], **env: str) -> AbstractContextManager[object]:
        return servers.running(command, cwd=self.folder, env=self.env | env)

    def execute(self, command: list[str], **env: str) -> "subprocess.CompletedProcess[str]":
        return subprocess.run(
            command,
            cwd=self.folder,
            env=self.env | env,
            capture_output=True,
            text=True,
            timeout=JOB_SECONDS,
        )

    def output(self, command: list[str], **env: str) -> Figures:
        """Run the command and return its figures, with `done_at` as `seconds` since its start."""
        started, ran = time.monotonic(), self.execute(command, **env)
        if ran.returncode:
            raise RuntimeError(f"Exit code {ran.returncode}:\n{ran.stderr[-3000:]}")
        sys.stderr.write(ran.stderr[-1000:])
        figures = dict(json.loads(ran.stdout.splitlines()[-1]))
        if "done_at" in figures:
            figures["seconds"] = figures.pop("done_at") - started
        return figures

    def scenario(self, job: str, **arguments: Any) -> Figures:
        return self.output(self.command("", job, **arguments))

    def measure(self, workload: str, job: str, **arguments: Any) -> Figures:
        """Run a job that must make each of its model calls exactly once."""
        before = self.model_stats()["calls"]
        figures = self.output(self.command(workload, job, **arguments))
        made = self.model_stats()["calls"] - before
        if made != (expected := figures.get("runs", 1) * model_calls(workload)):
            raise RuntimeError(f"{made} model calls were made, and not {expected}.")
        return figures

    def model_stats(self) -> dict[str, int]:
        return servers.model_stats(self.model_url)


@dataclass(frozen=True)
class Bench:
    quick: bool
    in_place: bool

    def python(self, system: str) -> Path:
        peer = system.partition(":")[0]
        return Path(sys.executable) if self.in_place else environments.interpreter(peer)

    @contextmanager
    def site(
        self, system: str, options: dict[str, Any] | None = None, **model: float
    ) -> Iterator[Site]:
        peer, _, setup = system.partition(":")
        with scratch() as folder, servers.model(**model) as url:
            server: AbstractContextManager[Server] = nullcontext(Server())
            if peer == "temporal":
                server = servers.temporal(folder / "state.sqlite")
            elif setup:
                server = servers.nats(folder, **_NATS[setup])
            with server as started:
                yield Site(peer, self.python(system), folder, url, started, options or {})


@contextmanager
def scratch() -> Iterator[Path]:
    """Give a folder in the checkout. The system's may be in memory, where fsync costs nothing."""
    environments.HOME.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=environments.HOME, prefix="scratch-") as folder:
        yield Path(folder)
