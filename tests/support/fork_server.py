"""Imports callboard's libraries once, then forks a process for each program that it is sent.

Those imports are three quarters of a start. callboard itself is not among them, so each process
imports its own version afresh. `forks.py` is the other end of the connection.
"""

import gc
import importlib
import os
import sys
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

LIBRARIES = """
aiohttp cachetools cyclopts docstring_parser httpcore2 importlib.metadata jinja2.sandbox msgspec
nacl.signing nats openai pydantic rich.console ruamel.yaml sqlite3 uvloop
"""


def serve(connection):
    """Returns only in a new process, with the program that it is to run."""
    while True:
        try:
            verb, subject = connection.recv()
        except EOFError:
            sys.exit()
        if verb == "poll":
            ended, status = os.waitpid(subject, os.WNOHANG)
            connection.send(os.waitstatus_to_exitcode(status) if ended else None)
            continue
        streams = [recv_handle(connection) for _ in range(3)]
        if os.fork() == 0:
            return become(connection, streams, *subject)
        for stream in streams:
            os.close(stream)


def become(connection, streams, program, arguments, folder, env):
    os.setsid()
    connection.send(os.getpid())  # Only now, so that a signal to its group cannot come too soon.
    connection.close()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = ["-c", *arguments]
    return program


if __name__ == "__main__":
    for library in LIBRARIES.split():
        importlib.import_module(library)
    gc.freeze()
    exec(serve(Connection(int(sys.argv[1]))), {"__name__": "__main__"})
