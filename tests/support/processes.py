"""A team in a folder, and real `callboard` processes that end with the test."""

import json
import os
import signal
import subprocess
import time
import uuid
from contextlib import suppress
from pathlib import Path

from callboard import Team
from support.forks import Fork

WAIT_SECONDS = 90
SYSTEM = ("router", "synthesizer", "watchdog")
MAIN = "from callboard._cli import main\nraise SystemExit(main())"
"""The `callboard` command, as a program's text."""


def until(condition, what="the condition"):
    deadline = time.monotonic() + WAIT_SECONDS
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.02)
    return found


def is_alive(pid):
    """A zombie is not: in a container, there may be nobody to collect an orphan."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def run_with_children(command, **options):
    """Like `subprocess.run`, but whatever ends the wait also ends the command's descendants."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, process_group=0, **pipes, **options) as process:
        try:
            out, err = process.communicate()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return subprocess.CompletedProcess(command, process.returncode, out, err)


class Process:
    """A command in a session of its own, with its output in files."""

    def __init__(self, command, folder, env):
        stem = folder / f"process-{uuid.uuid4().hex[:8]}"
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        with open(os.devnull) as none, self._out.open("w") as out, self._err.open("w") as err:
            self.popen = self._start(
                command, cwd=folder, env=env, stdin=none, stdout=out, stderr=err
            )

    def _start(self, command, **options):
        return subprocess.Popen(command, start_new_session=True, **options)

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    def logged(self, message=None, **fields):
        """The JSON log lines so far that have this message and these fields."""
        wanted = fields | ({"message": message} if message else {})
        lines = [json.loads(each) for each in self.stderr.split("\n")[:-1] if each.startswith("{")]
        return [line for line in lines if wanted.items() <= line.items()]

    def wait_for(self, message, count=1, **fields):
        """The `count`th such log line."""

        def found():
            ended = self.popen.poll() is not None
            lines = self.logged(message, **fields)
            assert len(lines) >= count or not ended, f"It ended before {message!r}:\n{self.stderr}"
            return lines[count - 1 :]

        return until(found, repr(message))[0]

    def send(self, number):
        self.popen.send_signal(number)

    def press_ctrl_c(self):
        """A terminal signals the whole foreground group."""
        os.killpg(self.popen.pid, signal.SIGINT)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def wait(self):
        return self.popen.wait(WAIT_SECONDS)

    def result(self, exit_code=0):
        assert self.wait() == exit_code, self.stdout + self.stderr
        return json.loads(self.stdout)


class PythonProcess(Process):
    """Its command is a Python program's text and then its arguments. It is forked, to save time."""

    def _start(self, command, **options):
        return Fork(command[0], command[1:], **options)


class Site:
    """A new folder. The team's name is new too, so that tests can share a nats-server."""

    def __init__(self, folder, model_url):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.name = f"t{uuid.uuid4().hex[:12]}"
        self.model = {"name": "scripted", "base_url": model_url}
        self.env = {
            k: v for k, v in os.environ.items() if not k.startswith(("CALLBOARD_", "OTEL_"))
        }
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._processes:
            if process.popen.poll() is None:
                children = {
                    each["process"]: each["pid"] for each in process.logged() if _is_birth(each)
                }
                process.kill()
                for pid in children.values():
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            print(process.popen.args, process.stderr[-3000:], sep="\n")

    def write(self, agents, flow=None, **settings):
        """`agents` maps names to their keys. Each one's instructions are its name by default."""
        agents = agents if isinstance(agents, dict) else {name: {} for name in agents}
        team = {
            "team": self.name,
            "models": {"default": self.model},
            "agents": {
                name: keys if "python" in keys else {"instructions": name, **keys}
                for name, keys in agents.items()
            },
            "flows": {"main": flow or list(agents)},
            **settings,
        }
        (self.folder / "team.yaml").write_text(json.dumps(team, indent=2))

    def team(self):
        return Team.load(self.folder / "team.yaml")

    def start(self, *arguments, prelude=""):
        """Runs `callboard` with these arguments. `prelude` is Python to run in it first."""
        command = [f"{prelude}\n{MAIN}", *arguments]
        self._processes.append(PythonProcess(command, self.folder, self.env))
        return self._processes[-1]

    def actors(self, *groups):
        """A process for each group of actors, all started at once. Returns when all are ready."""
        processes = [self.start("actor", *group) for group in groups]
        for process in processes:
            process.wait_for("Ready")
        return processes


def _is_birth(line):
    return "process" in line and "pid" in line
