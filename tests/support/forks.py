"""`python -c PROGRAM` as a real process that starts quickly, since `fork_server.py` forks it.

It has a session of its own. What Python or a library reads from the environment as it starts, such
as PYTHONPATH, cannot be set here: a test of that, or of what gets imported, uses `subprocess`.
"""

import atexit
import functools
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.reduction import send_handle
from pathlib import Path

_ENV = dict(os.environ)
"""As it was before any test changed it."""


class _Server:
    def __init__(self):
        self._connection, theirs = multiprocessing.Pipe()
        self._lock = threading.Lock()
        program = Path(__file__).with_name("fork_server.py")
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", program, str(theirs.fileno())],
                env=_ENV,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        atexit.register(self._close)

    def ask(self, verb, subject, streams=()):
        with self._lock:
            self._connection.send((verb, subject))
            for stream in streams:
                send_handle(self._connection, stream.fileno(), self._popen.pid)
            return self._connection.recv()

    def _close(self):
        self._connection.close()
        self._popen.wait()


@functools.cache
def _servers():
    """Two take turns, so that processes differ in the order of their sets, as unforked ones do."""
    return itertools.cycle([_Server(), _Server()])


class Fork:
    """The part of `subprocess.Popen` that tests use. The three streams are open files."""

    def __init__(self, program, arguments, *, cwd, env, stdin, stdout, stderr):
        self.args, self.returncode = list(map(str, arguments)), None
        self._server, self._lock = next(_servers()), threading.Lock()
        start = (program, self.args, os.path.abspath(cwd), dict(env))
        self.pid = self._server.ask("start", start, [stdin, stdout, stderr])

    def poll(self):
        with self._lock:
            if self.returncode is None:
                self.returncode = self._server.ask("poll", self.pid)
            return self.returncode

    def wait(self, timeout=None):
        began = time.monotonic()
        while self.poll() is None:
            if timeout is not None and time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)
