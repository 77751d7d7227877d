"""Creates streams as the account allows, and notices one that has gone back in time.

Actors cache journals and statuses by position, and acknowledge messages by position. After a
restore those positions mean something else, so a process with actors must stop. To tell, we keep
the highest position seen in each stream, and compare it with the stream's after any disturbance.
"""

import asyncio
import logging
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from itertools import count

from callboard.bus.base import BusError
from callboard.bus.nats.replies import (
    STREAM_NOT_FOUND,
    Reply,
    error_code,
    has_quorum,
    is_full,
    refusal,
)

FORMAT_VERSION = 1
RESTORED_SECONDS = 5.0
"""How long a stream must stay behind to count as restored. A new leader may be, briefly."""
POLL_SECONDS = 0.25
CREATE_TRIES = 20
SHARES_OF_AN_ACCOUNT = 64
UNLIMITED_ACCOUNT_BYTES = 256 * 2**20
SIGNAL_BYTES = 16 * 2**20
_NOT_CLUSTERED, _MAX_BYTES_REQUIRED = 10074, 10113
_UNITS = {"": 1, "KB": 2**10, "MB": 2**20, "GB": 2**30, "TB": 2**40}
log = logging.getLogger("callboard.bus")


class Catalog:
    def __init__(
        self, api: Callable[[str, Reply], Awaitable[Reply]], env: Mapping[str, str], *, caches: bool
    ) -> None:
        """`caches` says that this process keeps positions, which a restore would make wrong."""
        self.checked: set[str] = set()
        """The streams that are known to be in order. Remove a name to have it checked again."""
        self.highest: dict[str, int] = defaultdict(int)
        self.clustered = False
        self._api, self._caches = api, caches
        self._replicas = _setting(env, "CALLBOARD_NATS_REPLICAS", "[1-5]", "a number from 1 to 5")
        size = _setting(env, "CALLBOARD_NATS_MAX_BYTES", r"([1-9]\d{0,15}) ?([KMGT]B|)", "like 2GB")
        self._max_bytes = int(size[1]) * _UNITS[size[2].upper()] if size else 0
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._warned: set[str] = set()
        self._restored: BusError | None = None

    def saw(self, name: str, position: int) -> None:
        if self._caches and position > self.highest[name]:
            self.highest[name] = position

    async def ensure(self, stream: Reply) -> None:
        if (name := stream["name"]) in self.checked:
            return
        async with self._locks[name]:
            if name in self.checked:
                return
            info = await self._current_info(name)
            config = info.get("config") or await self._create(stream)
            stored = int((config.get("metadata") or {}).get("callboard_format", 1))
            if stored > FORMAT_VERSION:
                raise BusError(
                    "store_too_new",
                    f"Stream {name} has format {stored}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade callboard. The stream is unchanged.",
                )
            if _forgets(config) and not _holds_signals(stream) and name not in self._warned:
                self._warned.add(name)
                log.warning(
                    "Stream %s has limits under which NATS deletes old messages, and so tasks. "
                    "Give it `discard: new` and no max_age.",
                    name,
                )
            self.checked.add(name)

    async def _current_info(self, name: str) -> Reply:
        """Return the stream's details, or "not found". Raise if it has lost what we saw in it."""
        highest, polls_behind = self.highest[name], 0
        while not self._restored:
            info = await self._api(f"STREAM.INFO.{name}", {})
            if error_code(info) not in (0, STREAM_NOT_FOUND):
                raise refusal(info)
            if info.get("state", {}).get("last_seq", 0) >= highest:
                return info
            # Counted in answers, since an election or a pause can come between two of them.
            polls_behind = polls_behind + 1 if has_quorum(info) else 0
            if polls_behind * POLL_SECONDS > RESTORED_SECONDS:
                self.checked.clear()
                self._restored = BusError(
                    "store_restored",
                    f"Stream {name} has lost messages that this process saw: it was deleted, or "
                    "restored from a backup. Finish any restore, run `callboard verify`, and "
                    "start the actors again.",
                )
            await asyncio.sleep(POLL_SECONDS)
        raise self._restored

    async def _create(self, stream: Reply) -> Reply:
        """Create the stream, giving way on whatever the account refuses. Return its settings."""
        name = stream["name"]
        replicas = int(self._replicas[0]) if self._replicas else 3 if self.clustered else 1
        metadata = {"callboard_format": str(FORMAT_VERSION)}
        config = _capped(stream | {"num_replicas": replicas, "metadata": metadata}, self._max_bytes)
        tries = count(1)
        while True:
            reply = await self._api(f"STREAM.CREATE.{name}", config)
            # Two processes that create a stream at once can both get an 'already exists' error.
            if "config" in (info := await self._api(f"STREAM.INFO.{name}", {})):
                return dict(info["config"])
            if error_code(reply) == _MAX_BYTES_REQUIRED and "max_bytes" not in config:
                config = _capped(
                    config, _share(await self._api("INFO", {}), config["num_replicas"])
                )
            elif error_code(reply) == _NOT_CLUSTERED and not self._replicas and self.clustered:
                config["num_replicas"], self.clustered = 1, False
            elif error_code(reply) and config["storage"] == "memory":
                config["storage"] = "file"
            elif is_full(reply) or next(tries) >= CREATE_TRIES:
                raise refusal(reply if error_code(reply) else info)


def _setting(env: Mapping[str, str], name: str, pattern: str, form: str) -> re.Match[str] | None:
    value = env.get(name, "").strip()
    if (found := re.fullmatch(pattern, value, re.IGNORECASE)) or not value:
        return found
    raise BusError("bad_bus", f"{name} is {value[:40]!r}. It must be {form}.")


def _holds_signals(stream: Reply) -> bool:
    return "max_age" in stream


def _capped(config: Reply, max_bytes: int) -> Reply:
    if not max_bytes:
        return config
    if _holds_signals(config):
        return config | {"max_bytes": min(max_bytes, SIGNAL_BYTES)}
    # By default, a stream at its limit makes room by deleting its oldest messages.
    return config | {"max_bytes": max_bytes, "discard": "new"}


def _share(account: Reply, replicas: int) -> int:
    """Choose a stream's size. NATS reserves all of it, so it must leave room for the others."""
    limits = account.get("tiers", {}).get(f"R{replicas}", account).get("limits", {})
    total, most = limits.get("max_storage", -1), limits.get("storage_max_stream_bytes", -1)
    share = total // (SHARES_OF_AN_ACCOUNT * replicas) if total > 0 else UNLIMITED_ACCOUNT_BYTES
    return int(min(share, most) if most > 0 else share)


def _forgets(config: Reply) -> bool:
    limited = config.get("max_bytes", 0) > 0 or config.get("max_msgs", 0) > 0
    return bool(config.get("max_age")) or (limited and config.get("discard") != "new")
