"""Runs one version of callboard in this process, and no module of any other.

    launch.py PACKAGES callboard ARGUMENT...    the `callboard` command
    launch.py PACKAGES client                   a command for each line of stdin, a JSON list
    launch.py PACKAGES python FILE ARGUMENT...  a program that imports callboard

PACKAGES is the folder that a release is installed in, or empty for today's code. This file runs
with every release, so it uses nothing of callboard but the command's entry point.
"""

import io
import json
import os
import runpy
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib.machinery import PathFinder
from importlib.metadata import entry_points


class OnlyOnThePath:
    """Today's editable install would otherwise supply any module that a release lacks."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name.partition(".")[0] != "callboard":
            return None
        if spec := PathFinder.find_spec(name, path):
            return spec
        raise ModuleNotFoundError(f"This release has no module {name}.", name=name)


def answer_commands(main):
    """Saves starting Python for each command."""
    commands, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in commands:
        with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
            code = main(json.loads(line))
        print(json.dumps([code, out.getvalue(), err.getvalue()]), file=answers, flush=True)


if __name__ == "__main__":
    _, packages, mode, *arguments = sys.argv
    if packages:
        sys.path.insert(0, packages)
        sys.meta_path.insert(0, OnlyOnThePath)
    main = entry_points(group="console_scripts")["callboard"].load()
    if mode == "client":
        answer_commands(main)
    elif mode == "python":
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        sys.argv = [mode, *arguments]
        sys.exit(main())
