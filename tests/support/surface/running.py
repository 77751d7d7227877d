"""What the subjects that run a team share."""

import ast
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from support.cli import Cli
from support.model_server import ModelServer, echo


@contextmanager
def scratch_team(team: dict, script=echo, **variables: str) -> Iterator[tuple[Cli, ModelServer]]:
    """The team in a temporary folder, on a scripted model, with none of the caller's settings."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("CALLBOARD_", "OTEL_"))}
    with (
        tempfile.TemporaryDirectory() as folder,
        ModelServer(script) as model,
        mock.patch.dict(os.environ, kept | variables | {"MODEL_URL": model.url}, clear=True),
    ):
        price = {"input": 1, "output": 1}
        models = {"default": {"name": "scripted", "base_url": model.url, "price": price}}
        cli = Cli(folder)
        cli.write("team.yaml", json.dumps({"team": "surface", "models": models, **team}))
        yield cli, model


def succeed(cli: Cli, *arguments, code: int = 0):
    ran = cli(*arguments)
    assert ran.code == code, f"callboard {arguments} exited with {ran.code}:\n{ran.out}{ran.err}"
    return ran


def calls(node: ast.AST, name: str) -> bool:
    """Whether the node is `name(...)` or `something.name(...)`."""
    called = node.func if isinstance(node, ast.Call) else None
    return name in (getattr(called, "id", None), getattr(called, "attr", None))
