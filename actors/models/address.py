"""Where a model's calls go, and which key may go with them."""

import re
from base64 import b64encode
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote, urlsplit

from callboard.actors.models.adapter import Adapter
from callboard.actors.models.protocols import ADAPTERS, adapter_of
from callboard.contracts.errors import CallboardError
from callboard.contracts.team import ModelSpec


@dataclass(frozen=True)
class Address:
    base_url: str = field(repr=False)
    key: str = field(default="", repr=False)
    key_env: str | None = None
    own_headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    adapter: Adapter = field(default=ADAPTERS["chat"], repr=False)

    @cached_property
    def url(self) -> str:
        _, mark, query = self.base_url.partition("?")
        return f"{self.shown.rstrip('/')}{self.adapter.path}{mark}{query}"

    @cached_property
    def headers(self) -> dict[str, str]:
        """With no key, a user and password in the URL are sent as Basic authentication."""
        headers = {**self.adapter.headers(self.key)}
        if self.key and not self.is_provider:  # Other servers of a protocol mostly want this.
            headers["Authorization"] = f"Bearer {self.key}"
        if not self.key and (login := urlsplit(self.base_url).netloc.rpartition("@")[0]):
            headers["Authorization"] = f"Basic {b64encode(unquote(login).encode()).decode()}"
        usual = {name.lower(): name for name in ("Authorization", *headers)}
        return headers | {usual.get(k.lower(), k): value for k, value in self.own_headers.items()}

    @property
    def is_provider(self) -> bool:
        return self.shown.rstrip("/") == self.adapter.provider.base_url

    @property
    def is_http(self) -> bool:
        try:
            parts = urlsplit(self.base_url)
            return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
        except ValueError:
            return False

    @cached_property
    def shown(self) -> str:
        """The URL without its password or query, either of which can be a secret."""
        if self.is_http:
            parts = urlsplit(self.base_url)
            return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        # A / or ? in a password can make the URL invalid, so everything up to an @ is hidden.
        return re.sub(r"^(\w+://)?.*@", r"\1", self.base_url, flags=re.DOTALL).partition("?")[0]


def address_of(spec: ModelSpec, env: Mapping[str, str]) -> Address:
    """The provider's variables apply only if the team file gives the model no `base_url`."""
    adapter = adapter_of(spec)
    provider = adapter.provider
    if spec.base_url:
        url, key_env, headers = spec.base_url, spec.api_key_env, {}
    else:
        url = env.get(provider.base_url_env, "").strip() or provider.base_url
        if not url.rstrip("/").endswith(provider.env_url_suffix):
            url = url.rstrip("/") + provider.env_url_suffix
        key_env = spec.api_key_env or provider.key_env
        headers = {header: env[var] for header, var in provider.header_envs.items() if env.get(var)}
    key = env.get(key_env, "").strip() if key_env else ""
    return Address(url.strip(), key, key_env, headers | spec.headers, adapter)


def missing_key(name: str, spec: ModelSpec, env: Mapping[str, str]) -> CallboardError | None:
    """The error to raise if this model needs a key and has none that can be sent."""
    if spec.local:
        return None
    address = address_of(spec, env)
    provider = address.adapter.provider
    if not (address.key.isascii() and address.key.isprintable()):
        problem = (
            f"cannot use the key in {address.key_env}, which holds a line break or a character "
            "that no key has. Copy the key again."
        )
    elif address.key or not (spec.api_key_env or address.is_provider):
        return None
    elif address.key_env:
        problem = (
            f"needs a key for {address.shown}, but {address.key_env} is not set. "
            f"Export {address.key_env}, or put it in a .env file beside the team file."
        )
    else:
        problem = f"needs a key for {address.shown}. Add `api_key_env: {provider.key_env}` to it."
    return CallboardError("missing_key", f"Model {name!r} {problem}")


def bad_url(name: str, address: Address) -> CallboardError | None:
    if address.is_http:
        return None
    return CallboardError(
        "bad_model_url",
        f"Model {name!r} has the address {address.shown!r}, which is not an HTTP URL. "
        f"Set its base_url, or {address.adapter.provider.base_url_env}, "
        "to one like http://localhost:11434/v1.",
    )


def check_key_name(api_key_env: str | None, *where: str) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield a path and an error if `api_key_env` holds a key instead of a variable's name."""
    if api_key_env and not re.fullmatch(r"[A-Za-z_]\w*", api_key_env):
        yield (
            (*where, "api_key_env"),
            "`api_key_env` is the name of a variable, such as OPENAI_API_KEY, and not the key.",
        )
