"""The actors' processes, each started again when it dies."""

import asyncio
import os
import signal
import subprocess
import sys
import time

from drill.evidence import Stop
from drill.outside import AGENTS

from support.processes import SYSTEM

GROUPS = [SYSTEM] * 2 + [AGENTS] * 3


class ActorProcess:
    def __init__(self, name, actors, folder, machine, bus):
        self.name, self.machine, self.pays = name, machine, "clerk" in actors
        self.ready = self.killed = False
        self.stops = []
        self.stopped_at = None
        self.log = folder / f"{name}.log"
        foreign = ("CALLBOARD_", "OTEL_", "OPENAI_")
        env = {key: value for key, value in os.environ.items() if not key.startswith(foreign)}
        with self.log.open("w") as log:
            self._popen = subprocess.Popen(
                [sys.executable, "-m", "callboard._cli", "actor", *actors, "--bus", bus],
                cwd=folder,
                env=env | {"DRILL_PROCESS": name, "no_proxy": "127.0.0.1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def alive(self):
        return self._popen.poll() is None

    @property
    def working(self):
        return self.ready and self.alive and not self.stopped_at

    def seconds_awake(self):
        """A clock that stands still while the process is stopped."""
        return (self.stopped_at or time.time()) - sum(s.ended - s.began for s in self.stops)

    def kill(self):
        self.killed = True
        self._popen.kill()
        self._popen.wait()

    def stop(self):
        self.stopped_at = time.time()
        self._popen.send_signal(signal.SIGSTOP)

    def resume(self):
        self._popen.send_signal(signal.SIGCONT)
        self.stops.append(Stop(self.name, self.stopped_at, time.time()))
        self.stopped_at = None


class Fleet:
    def __init__(self, folder, addresses):
        """Each of GROUPS is a machine, with its own address of the bus."""
        self._folder, self._addresses = folder, addresses
        self.processes = []
        self.exits = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()

    def kill_all(self):
        for process in self.processes:
            process.kill()

    def working(self):
        return [process for process in self.processes if process.working]

    async def keep_running(self, machine):
        actors = GROUPS[machine]
        while True:
            name = f"{'system' if actors == SYSTEM else 'agents'}-{len(self.processes)}"
            process = ActorProcess(name, actors, self._folder, machine, self._addresses[machine])
            self.processes.append(process)
            while process.alive:
                process.ready = process.ready or '"Ready"' in process.log.read_text()
                await asyncio.sleep(0.1)
            if not process.killed:
                last_words = process.log.read_text()[-500:].strip()
                # One that starts while every server is down says so and exits, as it should.
                if process.ready or "Cannot connect to NATS" not in last_words:
                    self.exits.append(f"{name}: {last_words}")
                await asyncio.sleep(1)
