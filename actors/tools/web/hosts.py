"""Which URLs and addresses a tool may reach. No I/O."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from yarl import URL

from callboard.contracts.errors import CallboardError, ToolError

MAX_URL_CHARACTERS = 8192
_NAME = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}")
_NUMBER = re.compile(r"\d+|0x[0-9a-f]*")
_ENTRY = re.compile(r"(?P<host>\[.+\]|[^:/@?#\s]+)(:(?P<port>\d{1,5}))?")
_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Internal, though `is_global` may not say so: protocol assignments, and Azure's host agent.
_INTERNAL = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        if address in _NAT64:
            return is_public(str(IPv4Address(address.packed[-4:])))
        if address not in _UNICAST or address.sixtofour or address.teredo:
            return False
    internal = any(address in network for network in _INTERNAL)
    return address.is_global and not address.is_multicast and not internal


def _host_of(url: URL) -> str:
    """The host in canonical form. Raises ValueError if resolvers might read it differently."""
    host = (url.raw_host or "").lower().removesuffix(".")
    if "%" not in host and (":" in host or _NUMBER.fullmatch(host.rpartition(".")[2])):
        return str(ip_address(host))
    if not _NAME.fullmatch(host):
        raise ValueError(host)
    return host


@dataclass(frozen=True)
class _Rule:
    host: str
    """For a wildcard, what a host must end with."""
    port: int | None
    wildcard: bool

    def matches(self, host: str, port: int | None) -> bool:
        same = host.endswith(self.host) if self.wildcard else host == self.host
        return same and self.port in (None, port)


def _rule(entry: str) -> _Rule:
    if not (parts := _ENTRY.fullmatch(entry)):
        raise ValueError(entry)
    host, port = parts["host"], int(parts["port"]) if parts["port"] else None
    if host == "*":
        return _Rule("", port, wildcard=True)
    name = _host_of(URL(f"http://{host.removeprefix('*.')}:{port or 80}"))
    wildcard = host.startswith("*.")
    return _Rule(f".{name}" if wildcard else name, port, wildcard)


@dataclass(frozen=True)
class Target:
    url: URL
    host: str
    named: bool
    """Listed by its own name, not by a wildcard. Only then may its address be private."""


class Hosts:
    def __init__(self, entries: Iterable[str]) -> None:
        self._rules: dict[str, _Rule] = {}
        for entry in entries:
            try:
                self._rules[entry] = _rule(entry)
            except ValueError:
                raise CallboardError(
                    "bad_team",
                    f"'{entry}' in `hosts` is not a host. Write example.org, *.example.org, "
                    "localhost:8080, [::1] or *, with no scheme or path.",
                ) from None

    def __str__(self) -> str:
        return ", ".join("any public host" if each == "*" else each for each in self._rules)

    def admit(self, text: str, after: URL | None = None) -> Target:
        """Parse a URL, or raise ToolError if it is not allowed. `after` redirected to it."""
        what = "The page redirects to a URL that" if after else "The URL"
        if len(text) > MAX_URL_CHARACTERS:
            raise ToolError(f"{what} is longer than {MAX_URL_CHARACTERS:,} characters.")
        try:
            url = after.join(URL(text)) if after else URL(text.strip())
            if url.scheme not in ("http", "https"):
                raise ToolError(f"{what} does not start with http:// or https://.")
            if "@" in url.raw_authority:
                raise ToolError(f"{what} has a user name or password, and this tool sends none.")
            host, port = _host_of(url), url.port
        except ValueError:
            raise ToolError(f"{what} has no valid host and port.") from None
        matching = [rule for rule in self._rules.values() if rule.matches(host, port)]
        if not matching:
            raise ToolError(
                f"{what} is on {url.host_port_subcomponent}, which this tool may not reach. "
                f"It may reach: {self}."
            )
        return Target(url, host, named=any(not rule.wildcard for rule in matching))
