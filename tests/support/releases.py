"""Released code and today's, as real processes that share one team's folder and one bus.

with MixedSite(folder, model.url, bus) as site:
    site.actors_of((release, SYSTEM), (TODAY, ["writer"]))
    site.client(release)("submit", "go", "--wait", "--json").json
"""

import functools
import json
import socket
import subprocess
import sys
from pathlib import Path

from support.cli import Ran
from support.forks import Fork
from support.processes import WAIT_SECONDS, Process, PythonProcess, Site
from support.servers import ROOT

_LISTED = (ROOT / "tests/release/releases.txt").read_text().splitlines()
RELEASES = [line[:7] for line in _LISTED if line and not line.startswith("#")]
TODAY = "today"
"""A version is this, or one of `RELEASES`."""


@functools.cache
def installed(release) -> Path:
    """The folder that holds the release's `callboard` package."""
    ran = subprocess.run([ROOT / "scripts/releases"], capture_output=True, text=True)
    if ran.returncode:
        raise RuntimeError(ran.stderr)
    return Path(ran.stdout.splitlines()[RELEASES.index(release)])


def _launcher(version, *arguments):
    """A program's text, and its arguments."""
    packages = "" if version == TODAY else installed(version)
    return [Path(__file__).with_name("launch.py").read_text(), packages, *arguments]


class CommandLine:
    """One version's `callboard` command. One process runs all that it is called with."""

    def __init__(self, version, folder, env):
        program, *arguments = _launcher(version, "client")
        ours, theirs = socket.socketpair()
        with ours, theirs:
            streams = {"stdin": theirs, "stdout": theirs, "stderr": sys.__stderr__}
            self._fork = Fork(program, arguments, cwd=folder, env=env, **streams)
            ours.settimeout(WAIT_SECONDS)
            self._line = ours.makefile("rw")
        self._version = version

    def __call__(self, *arguments, code=0) -> Ran:
        """`code` is the exit code that it must have, or None for any."""
        what = f"`callboard {' '.join(arguments)}` of {self._version}"
        print(json.dumps(arguments), file=self._line, flush=True)
        try:
            answer = self._line.readline()
        except TimeoutError:
            raise AssertionError(f"{what} hangs.") from None
        assert answer, f"{what} crashed."
        ran = Ran(*json.loads(answer))
        assert code in (None, ran.code), f"{what} exited with {ran.code}:\n{ran.out}{ran.err}"
        return ran

    def close(self):
        self._fork.kill()
        self._fork.wait()
        self._line.close()


class MixedSite(Site):
    """A `Site` whose processes may be of any version.

    A team file that is copied into its folder can use ${TEAM} and ${MODEL_URL}.
    """

    def __init__(self, folder, model_url, bus):
        super().__init__(folder, model_url)
        self.env |= {"TEAM": self.name, "MODEL_URL": model_url, "CALLBOARD_BUS": bus}
        self._clients = {}

    def __exit__(self, *error):
        for client in self._clients.values():
            client.close()
        super().__exit__(*error)

    def client(self, version) -> CommandLine:
        if version not in self._clients:
            self._clients[version] = CommandLine(version, self.folder, self.env)
        return self._clients[version]

    def command(self, version, *arguments) -> Process:
        """Starts that version's `callboard` with these arguments."""
        return self._launch(version, "callboard", *arguments)

    def python(self, version, file, *arguments) -> Process:
        """Starts a program in the folder, for which `import callboard` gives that version."""
        return self._launch(version, "python", file, *arguments)

    def actors_of(self, *groups) -> list[Process]:
        """A process for each `(version, actors)`. Returns when all are ready."""
        processes = [self.command(version, "actor", *actors) for version, actors in groups]
        for process in processes:
            process.wait_for("Ready")
        return processes

    def _launch(self, version, *arguments):
        self._processes.append(PythonProcess(_launcher(version, *arguments), self.folder, self.env))
        return self._processes[-1]
