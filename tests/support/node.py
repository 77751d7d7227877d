"""Runs a script with Node and the packages of tests/package.json."""

import asyncio
import json
import os
import subprocess
from pathlib import Path


async def run_script(script, given):
    """Gives it JSON on stdin, and returns the JSON that it prints. A warning is a failure."""
    tools = Path(os.environ["NODE_TOOLS"])
    ran = await asyncio.to_thread(
        subprocess.run,
        [tools / "node", script],
        input=json.dumps(given),
        env={**os.environ, "NODE_PATH": str(tools / "node_modules")},
        capture_output=True,
        text=True,
        timeout=90,
    )
    assert (ran.returncode, ran.stderr) == (0, ""), ran.stderr
    return json.loads(ran.stdout)
