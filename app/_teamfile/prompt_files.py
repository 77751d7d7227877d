"""Reads instructions that a team keeps in files. From then on they are literal text."""

from pathlib import Path

from callboard._teamfile.problems import Finding
from callboard.actors.text_files import BadFileError, read_utf8
from callboard.contracts.team import InstructionsSpec, TeamSpec

MAX_MIB = 1


def with_prompt_files(spec: TeamSpec, base: Path) -> TeamSpec | list[Finding]:
    agents, findings = dict(spec.agents), []
    for name, agent in spec.agents.items():
        if isinstance(source := agent.instructions, InstructionsSpec) and source.file is not None:
            try:
                text = read_utf8(base / source.file, MAX_MIB)
                agents[name] = agent.model_copy(update={"instructions": text})
            except BadFileError as error:
                where = "agents", name, "instructions"
                findings.append(Finding(where, error.about(base / source.file)))
    return findings or spec.model_copy(update={"agents": agents})
