"""Masks credentials in text that is about to be stored, logged or shown to a model."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from urllib.parse import quote, quote_plus, unquote

from callboard.contracts.base import Json
from callboard.contracts.team import AgentSpec, TeamSpec, ToolSpec

HIDDEN = "***"
SHORTEST_SECRET = 6
"""A shorter value is not masked, since it would occur by chance in ordinary text."""
_USUAL_KEY_VARIABLES = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "BRAVE_API_KEY")

_URL_PASSWORD = re.compile(
    r"(://[^\s:/?#\[]{0,256}:)(?!\d{1,5}[/?#])([^\s/]{1,512}|\S{1,512}?)(?=@)"
)
_SHORTEST_PART, _LONGEST_PART = 8, 200
_PARAMETER = re.compile(r"([\w-]+)=([^&\s]+)")
_CREDENTIAL_NAME = re.compile(
    r"(token|secret|passw(or)?d|passphrase|credentials?|cookie|authorization"
    r"|(api|access|secret|private|auth)_?key|(^|_)(pass|pat|auth))$"
)
_MAYBE_CREDENTIAL_NAME = re.compile(r"key|token|secret|pass|auth|credential|cookie")
_RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[^\s/~.]\S{11,}")


class Secrets:
    """A set of values to mask, also where they have been quoted for a URL, JSON or `repr`."""

    def __init__(self, values: Iterable[str]) -> None:
        forms = {form for value in values for form in _written_forms(value.strip())}
        long = (form for form in forms if len(form) >= SHORTEST_SECRET)
        self._longest_first = sorted(long, key=len, reverse=True)

    def hide(self, value: Json) -> Json:
        if isinstance(value, dict):
            return {self.hide(key): self.hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.hide(each) for each in value]
        for secret in self._longest_first if isinstance(value, str) else ():
            value = value.replace(secret, HIDDEN)
        return value

    def hide_in_error(self, text: str) -> str:
        """Mask secrets, and also any URL's password, which a tool's result is allowed to hold."""
        text = self.hide(text)
        # Libraries such as pydantic shorten a long value to its two ends.
        for secret in self._longest_first if "..." in text else ():
            for length in range(min(len(secret), _LONGEST_PART), _SHORTEST_PART - 1, -1):
                text = text.replace(f"{secret[:length]}...", f"{HIDDEN}...")
                text = text.replace(f"...{secret[-length:]}", f"...{HIDDEN}")
        return _URL_PASSWORD.sub(rf"\1{HIDDEN}", text)


def _written_forms(value: str) -> tuple[str, ...]:
    quoted = quote(value, "", errors="replace"), quote_plus(value, errors="replace")
    return value, unquote(value), *quoted, json.dumps(value)[1:-1], repr(value)[1:-1]


def team_secrets(spec: TeamSpec, env: Mapping[str, str], expanded: Iterable[str]) -> Secrets:
    """What to mask in errors. `expanded` are variables' values in URLs, `headers` and `env`."""
    models, tools = spec.models.values(), spec.tools.values()
    embeddings = [tool.embeddings for tool in tools if tool.embeddings]
    variables = [*_USUAL_KEY_VARIABLES, spec.webhook.secret_env if spec.webhook else None]
    variables += [each.api_key_env for group in (models, tools, embeddings) for each in group]
    urls = [spec.bus, spec.webhook.url if spec.webhook else None, *(tool.url for tool in tools)]
    urls += [each.base_url for group in (models, embeddings) for each in group]
    return Secrets(
        [
            *expanded,
            *(env.get(name, "") for name in variables if name),
            *_credentials_in([url for url in urls if url], []),
            *(value for m in models for value in _credentials_in([], list(m.headers.items()))),
            *(value for tool in tools for value in server_credentials(tool)),
            *(value for agent in spec.agents.values() for value in remote_credentials(agent)),
        ]
    )


def server_credentials(spec: ToolSpec) -> Iterator[str]:
    """Yield an MCP server's credentials. Masking an ordinary value would corrupt results."""
    words = [spec.mcp] if isinstance(spec.mcp, str) else spec.mcp or []
    flags = [pair for pair in pairwise(words) if pair[0].startswith("-") and "=" not in pair[0]]
    named = [*(spec.env or {}).items(), *(spec.headers or {}).items(), *flags]
    return _credentials_in([*words, *(value for _, value in named)], named)


def remote_credentials(spec: AgentSpec) -> Iterator[str]:
    return _credentials_in([spec.a2a or "", *spec.headers.values()], list(spec.headers.items()))


def _credentials_in(texts: list[str], named: list[tuple[str, str]]) -> Iterator[str]:
    for text in texts:
        yield from re.findall(r"://[^:/]*:(.+)@", text)
    for name, value in [*named, *(pair for text in texts for pair in _PARAMETER.findall(text))]:
        name, bare = name.lower().replace("-", "_"), value.rpartition(" ")[2]
        if _CREDENTIAL_NAME.search(name) or (
            _MAYBE_CREDENTIAL_NAME.search(name) and _RANDOM_LOOKING.fullmatch(bare)
        ):
            yield from (value, bare)  # With and without a word like Bearer.
