"""Installs each peer in an environment of its own, with its bytecode compiled."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from benchmarks.servers import ROOT

HOME = ROOT / ".tools/benchmarks"
# constraints.txt gives every peer the same SDK, transport and event loop as callboard.
SHARED = ["openai[aiohttp]", "uvloop"]
REQUIREMENTS = {
    "sdk": [],
    "callboard": [],
    "langgraph": [
        "langgraph==1.3.6",
        "langgraph-checkpoint==4.4.2",
        "langgraph-checkpoint-sqlite==3.1.2",
        "langchain-core==1.9.6",
    ],
    "dbos": ["dbos==3.9.0", "sqlalchemy==2.1.10"],
    "openai_agents": ["openai-agents==0.28.0"],
    "pydantic_ai": ["pydantic-ai-slim[openai]==2.82.0"],
    "temporal": ["temporalio==1.38.0"],
}
_SHARED_PINS = ("aiohttp==", "httpx2==", "openai==", "pydantic==", "uvloop==")
_SOURCE_FOLDERS = ("actors", "app", "bus", "contracts", "observability")


@cache
def interpreter(peer: str) -> Path:
    """The peer's Python. callboard is installed again whenever its source has changed."""
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    if peer != "callboard":
        pins = [pin for pin in pins if pin.startswith(_SHARED_PINS)]
    sources = _sources() if peer == "callboard" else {}
    wanted = hashlib.sha256(repr((REQUIREMENTS[peer], SHARED, pins, sources)).encode()).hexdigest()
    stamp = HOME / peer / "installed"
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing {peer} into {stamp.parent.relative_to(ROOT)}", file=sys.stderr)
        _install(peer, pins, sources)
        stamp.write_text(wanted)
    return HOME / peer / "bin/python"


def _sources() -> dict[Path, bytes]:
    paths = [ROOT / "pyproject.toml", ROOT / "README.md"]
    for folder in _SOURCE_FOLDERS:
        paths += [path for path in (ROOT / folder).rglob("*") if "__pycache__" not in path.parts]
    return {path.relative_to(ROOT): path.read_bytes() for path in sorted(paths) if path.is_file()}


def _install(peer: str, pins: list[str], sources: dict[Path, bytes]) -> None:
    uv = os.environ.get("UV") or shutil.which("uv") or "uv"
    if not (HOME / peer / "bin/python").exists():
        create = [uv, "venv", "--quiet", "--python", sys.executable, str(HOME / peer)]
        subprocess.run(create, check=True)
    # Built from a copy, because a build in the checkout would keep files since deleted.
    with tempfile.TemporaryDirectory() as copy:
        Path(copy, "examples").mkdir()
        Path(copy, "pins.txt").write_text("\n".join(pins))
        for path, content in sources.items():
            (copy / path).parent.mkdir(parents=True, exist_ok=True)
            (copy / path).write_bytes(content)
        command = [uv, "pip", "install", "--quiet", "--compile-bytecode"]
        command += ["--python", str(HOME / peer), "--constraint", "pins.txt"]
        command += ["--reinstall-package", "callboard", ".[serve]"] if sources else []
        subprocess.run([*command, *SHARED, *REQUIREMENTS[peer]], cwd=copy, check=True)
