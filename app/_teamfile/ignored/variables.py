"""Variables in `.env` that are read only from the process's own environment."""

import os
from collections.abc import Iterator

from callboard._teamfile.problems import Finding
from callboard._teamfile.source import read_text, variables_in
from callboard.actors.definition import Definition

_FOR_ANY_TEAM = ("CALLBOARD_LOG_LEVEL",)
_FOR_HOSTED_MODELS = ("HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE")
_FOR_LOCAL_MODELS = ("CALLBOARD_LOCAL_LINGER_SECONDS", "HF_HOME", "HF_TOKEN", "XDG_CACHE_HOME")
_FOR_MEMORY = ("FASTEMBED_CACHE_PATH", "HF_HOME")


def ignored(definition: Definition) -> Iterator[Finding]:
    spec, wanted = definition.spec, {*_FOR_ANY_TEAM}
    for model in spec.models.values():
        wanted.update(_FOR_LOCAL_MODELS if model.local else _FOR_HOSTED_MODELS)
    if any(tool.collection for tool in spec.tools.values()):
        wanted.update(_FOR_MEMORY)
    if stranded := {name for name in wanted if definition.env.get(name)} - os.environ.keys():
        for name in sorted(stranded - _named_by_the_team(definition)):
            cause = f"{name} is in .env, but is read only from the environment. Export it."
            yield Finding((), cause)


def _named_by_the_team(definition: Definition) -> set[str | None]:
    spec = definition.spec
    embeddings = [tool.embeddings for tool in spec.tools.values() if tool.embeddings]
    named = {model.api_key_env for model in spec.models.values()}
    named |= {each.api_key_env for each in embeddings}
    return named | (variables_in(read_text(definition.file)) if definition.file else set())
