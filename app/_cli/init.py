"""`callboard init`: writes a team that works."""

import importlib.resources
import importlib.util
import json
import os
import shlex
from dataclasses import replace
from pathlib import Path

from callboard._cli.options import DEFAULT_TEAM, DEFAULTS, Shared
from callboard.contracts.errors import CallboardError, missing_extra
from callboard.contracts.values import suggestion

EXAMPLES = Path(str(importlib.resources.files("callboard._examples")))
FIRST_TASKS = {
    "starter": "Where is order 17?",
    "support": "The bakery charged me twice for one breakfast.",
    "triage": "The mirror was cracked when it came.",
    "concierge": "Where is order 18?",
    "returns": "I would like to send back the kettle of order 17.",
    "research": "Should our office replace its boiler with a heat pump?",
    "newsroom": "Write an article on the closure of the river bridge.",
    "panel": "Keep login sessions for 90 days instead of 1, to halve the load of logins.",
    "risk": "Report the ten riskiest entities.",
}
CHATS = ("concierge",)
PREPARATIONS = {"risk": "python generate.py"}
NEEDS = {
    "concierge": "Photos go to a second model, which must take images: see README.md.",
    "returns": "The task then waits for its parcel. To go on, see README.md.",
    "research": "This team searches through SEARXNG_URL, and has a second model: see README.md.",
    "newsroom": "This team needs the 'memory' extra: see README.md.",
    "triage": "This team needs the 'memory' extra.",
    "risk": "This team needs the 'sql' extra.",
}
DOWNLOAD_GB = {"SmolLM2-1.7B-Instruct": 3.4, "SmolLM3-3B": 6.2, "SmolVLM-256M-Instruct": 0.5}
ENV_EXAMPLE = """\
# For a hosted model, copy this file to .env and fill in the key.
MODEL=gpt-6-luna
MODEL_API=responses
OPENAI_API_KEY=
{limits}
# For Anthropic, name its model, and set MODEL_API=messages and:
# ANTHROPIC_API_KEY=

# For any other server that speaks OpenAI's protocol, name its model, and set MODEL_API=chat and:
# OPENAI_BASE_URL=http://localhost:11434/v1

# Without MODEL, the team runs a model on this machine. For a smaller one (0.7 GB), which is
# often wrong, keep only this line:
# LOCAL_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
"""
# The examples' own limits suit a small local model, and are tight for a reasoning model.
HOSTED_LIMITS = {"MAX_OUTPUT_TOKENS": 16_384, "CONTEXT_WINDOW": 128_000}
HOSTED_HELPER = """
# For a hosted helper too:
# HELPER_MODEL=gpt-6-luna
# HELPER_MAX_OUTPUT_TOKENS=16384
"""
GITIGNORE = ".callboard/\n.env\n__pycache__/\n"
# If the folder has one of these already, it is kept. The team runs without ours.
DISPENSABLE = {".env.example", ".gitignore", "README.md", "team.schema.json"}


def init(
    directory: Path = Path(), /, *, example: str = "starter", shared: Shared = DEFAULTS
) -> None:
    """Write a working team. No file is ever overwritten.

    Parameters
    ----------
    directory
        The folder to write it in, which is made if need be.
    example
        Which team: starter, support, triage, concierge, returns, research, newsroom, risk or
        panel.
    """
    if shared.in_python or shared.team.endswith(".py"):
        raise CallboardError("usage", "`init` writes YAML. Give --team a name such as team.yaml.")
    team_file = directory / shared.team
    directory, files = team_file.parent, files_of(example)
    files[team_file.name] = files.pop(DEFAULT_TEAM)
    kept = sorted(name for name in files if os.path.lexists(directory / name))
    if clashes := [name for name in kept if name not in DISPENSABLE]:
        raise CallboardError(
            "bad_folder",
            f"{directory.absolute()} already has {', '.join(clashes)}, so nothing was written. "
            "Name a new folder: callboard init my-team",
        )
    new = {name: data for name, data in files.items() if name not in kept}
    _write(directory, new)
    lines = [f"Wrote {', '.join(sorted(new))}."]
    if kept:
        lines.append(f"Kept your {', '.join(kept)}.")
    if ".gitignore" in kept:
        lines.append("Make sure that git ignores .env, which will hold your key.")
    lines.append(_next_steps(directory, example, replace(shared, team=team_file.name)))
    shared.emit({"folder": str(directory), "written": sorted(new), "kept": kept}, "\n".join(lines))


def files_of(example: str) -> dict[str, bytes]:
    """Return the example's files by path, leaving out hidden files and caches."""
    from callboard._teamfile import json_schema

    if example not in FIRST_TASKS:
        hint = suggestion(example, FIRST_TASKS)
        raise CallboardError("usage", f"There is no example {example[:64]!r}. {hint}")
    folder = EXAMPLES / example
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    return {
        str(path): (folder / path).read_bytes()
        for path in paths
        if not any(part.startswith(".") or part == "__pycache__" for part in path.parts)
    } | {
        ".env.example": _env_example(example).encode(),
        ".gitignore": GITIGNORE.encode(),
        "team.schema.json": json.dumps(json_schema(), indent=2).encode() + b"\n",
    }


def _team_text(example: str) -> str:
    return (EXAMPLES / example / DEFAULT_TEAM).read_text(encoding="utf-8")


def _download_gb(example: str) -> float:
    team = _team_text(example)
    return sum(size for model, size in DOWNLOAD_GB.items() if model in team)


def _hosted_limits(example: str) -> dict[str, int]:
    team = _team_text(example)
    return {name: limit for name, limit in HOSTED_LIMITS.items() if f"${{{name}:" in team}


def _env_example(example: str) -> str:
    limits = "".join(f"{name}={limit}\n" for name, limit in _hosted_limits(example).items())
    note = "# Room to reason, in place of the local model's small limits:\n" if limits else ""
    return ENV_EXAMPLE.format(limits=note + limits + HOSTED_HELPER * (example == "research"))


def _write(directory: Path, files: dict[str, bytes]) -> None:
    """Write every file or none, so that a failure does not block the next attempt."""
    written: list[Path] = []
    try:
        for name, data in files.items():
            path = directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                written.append(path)
                file.write(data)
    except OSError as error:
        for path in written:
            path.unlink()
        raise CallboardError(
            "bad_folder",
            f"Cannot write {error.filename or directory} ({error.strerror}). "
            "Name a folder that you can write in.",
        ) from None


def _next_steps(directory: Path, example: str, shared: Shared) -> str:
    lines = [*([NEEDS[example]] if example in NEEDS else []), "", "Next:"]
    if directory.resolve() != Path.cwd():
        prefix = "./" if str(directory).startswith("-") else ""
        lines.append(f"  cd {shlex.quote(prefix + str(directory))}")
    if example in PREPARATIONS:
        lines.append(f"  {PREPARATIONS[example]}")
    lines.append(f"  {shared.command('run', FIRST_TASKS[example])}")
    lines += [f"  {shared.command('chat')}", ""] if example in CHATS else [""]
    if model := os.environ.get("MODEL"):
        lines.append(f"That uses the model {model}, because MODEL is set.")
        limits = _hosted_limits(example).items()
        if unset := [f"{name}={limit}" for name, limit in limits if not os.environ.get(name)]:
            lines.append(f"If it is a reasoning model, first: export {' '.join(unset)}")
        return "\n".join(lines)
    lines.append("For a hosted model, first copy .env.example to .env and fill it in.")
    size = f", after a first download of {_download_gb(example):.1f} GB"
    download = "" if os.environ.get("LOCAL_MODEL") else size
    lines.append(f"Otherwise the model runs on this machine{download}.")
    if not importlib.util.find_spec("mistralrs"):
        lines.append(str(missing_extra("local", "That")))
    return "\n".join(lines)
