"""One connection to NATS, with requests that outlast outages and streams made on first use."""

import asyncio
import logging
import os
import random
import re
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import msgspec
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from callboard.bus.base import BusError

OLDEST_SERVER = (2, 10, 27)
FORMAT_VERSION = 1
REQUEST_SECONDS = 2.0
PATIENCE_SECONDS = 20.0
"""How long a client waits for JetStream: more than a cluster takes to elect a leader."""

STREAM_NOT_FOUND = 10059
_NO_JETSTREAM = {10039, 10076}
_NO_SPACE = {10028, 10047, 10077}
_TRY_AGAIN = {10005, 10008, 10009, 10023, 10040, 10118, 10158}

Reply = dict[str, Any]
_replies: msgspec.json.Decoder[Reply] = msgspec.json.Decoder(dict)
log = logging.getLogger("callboard.bus")


def error_code(reply: Reply) -> int:
    return int(reply["error"].get("err_code", -1)) if "error" in reply else 0


def refusal(reply: Reply) -> BusError:
    description = reply["error"].get("description")
    if error_code(reply) in _NO_SPACE:
        return BusError(
            "store_full",
            f"NATS cannot store more ({description}). Free disk space or raise its limits; "
            "everything that was acknowledged is kept.",
        )
    if error_code(reply) in _NO_JETSTREAM:
        return BusError("bus_unusable", f"NATS says: {description}. Start it with `-js`.")
    return BusError("bus_unusable", f"NATS refused a request: {description}. See its log.")


def _forbidden(action: str) -> BusError:
    if missing := re.search(r"API\.(STREAM|CONSUMER)\.CREATE\.(.+)", action):
        return BusError(
            "not_provisioned",
            f"NATS has no {missing[1].lower()} {missing[2]}, and this user may not create it. "
            "Run `callboard keys provision` where the keys were made.",
        )
    return BusError(
        "bus_forbidden",
        f"NATS does not let this user {action}. Use the credentials of an identity whose role "
        "allows it, or write the permissions again with `callboard keys export`.",
    )


def _is_not_tls_noise(record: logging.LogRecord) -> bool:
    """Filter out the warning that asyncio logs whenever nats-py closes a TLS connection."""
    return "eof_received() has no effect" not in str(record.msg)


class _Requests:
    """Request and reply, at less cost than nats-py's `request`.

    A step makes seven requests, and that method's random token and `wait_for` cost as much CPU as
    signing does.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._serials = count()
        self._waiting: dict[str, asyncio.Future[bytes]] = {}

    async def open(self) -> None:
        self._inbox = self._client.new_inbox()
        await self._client.subscribe(f"{self._inbox}.*", cb=self._on_reply)

    async def send(
        self, subject: str, data: bytes, headers: dict[str, str] | None, timeout_seconds: float
    ) -> bytes:
        """Return the reply, which is empty if none came in time or nobody was listening."""
        loop, inbox = asyncio.get_running_loop(), f"{self._inbox}.{next(self._serials)}"
        reply: asyncio.Future[bytes] = loop.create_future()
        self._waiting[inbox] = reply
        timer = loop.call_later(timeout_seconds, self._answer, inbox, b"")
        try:
            await self._client.publish(subject, data, inbox, headers)
            return await reply
        finally:
            timer.cancel()
            del self._waiting[inbox]

    async def _on_reply(self, message: Msg) -> None:
        self._answer(message.subject, message.data)

    def _answer(self, inbox: str, data: bytes) -> None:
        reply = self._waiting.get(inbox)
        if reply and not reply.done():
            reply.set_result(data)


class Link:
    def __init__(self, address: str, *, patient: bool, env: Mapping[str, str] = os.environ) -> None:
        self.client = Client()
        self._requests = _Requests(self.client)
        self._env = env
        self.api_prefix = env.get("CALLBOARD_NATS_API_PREFIX") or "$JS.API"
        self._address = address
        self._shown = re.sub(r"//(?:(?!://).)*@", "//", address)
        self._patient = patient
        self._last_error: Exception | None = None
        self._denied: set[str] = set()
        self._replies_denied = False
        self._streams: set[str] = set()
        self._creating = asyncio.Lock()

    async def connect(self, name: str) -> None:
        servers = [server.strip() for server in self._address.split(",")]
        authority = self._env.get("CALLBOARD_NATS_CA")
        options: dict[str, Any] = {
            "name": f"callboard {name}",
            "inbox_prefix": f"_INBOX.{name}",
            "error_cb": self._on_error,
            "reconnected_cb": self._on_reconnect,
            "max_reconnect_attempts": 1,
            "reconnect_time_wait": 0.25,
            "ping_interval": 5,
            "pending_size": 64 * 2**20,
            "user": self._env.get("CALLBOARD_NATS_USER"),
            "password": self._env.get("CALLBOARD_NATS_PASSWORD"),
            "user_credentials": self._env.get("CALLBOARD_NATS_CREDS"),
            "nkeys_seed_str": self._env.get("CALLBOARD_NATS_NKEY") or None,
        }
        try:
            if servers[0].startswith("tls://"):
                logging.getLogger("asyncio").addFilter(_is_not_tls_noise)
                options["tls"] = ssl.create_default_context(cafile=authority)
            await self.client.connect(servers, **options)
        except (errors.Error, OSError, ValueError) as error:
            raise BusError(
                "bus_unreachable",
                f"Cannot connect to NATS at {self._shown} ({self._last_error or error}). Check the "
                "address and credentials, or start a server: `callboard up` or `nats-server -js`.",
            ) from None
        # Unlimited retries start here, so that a failed first connection is still reported.
        self.client.options["max_reconnect_attempts"] = -1
        try:
            self._check_server()
            await self._requests.open()
        except BusError:
            await self.close()
            raise

    def _check_server(self) -> None:
        version = self.client.connected_server_version
        found = (version.major, version.minor, version.patch)
        if found < OLDEST_SERVER:
            raise BusError(
                "bus_too_old",
                f"nats-server {'.'.join(map(str, found))} at {self._shown} is too old: it can let "
                "two racing writers both win. Upgrade to 2.10.27 or newer.",
            )
        if not self._server_info.get("jetstream"):
            raise BusError(
                "bus_unusable", f"NATS at {self._shown} has no JetStream. Start it with `-js`."
            )

    async def close(self) -> None:
        with suppress(errors.Error, OSError):
            if self.client.is_connected:
                await self.client.flush(1)
        with suppress(errors.Error, OSError):
            await self.client.close()

    async def publish(self, subject: str, data: bytes = b"", reply: str = "") -> None:
        """Publish at best effort. While the link is down, the message is dropped."""
        if self.client.is_connected:
            with suppress(errors.Error):
                await self.client.publish(subject, data, reply)

    async def request(
        self,
        subject: str,
        data: bytes,
        headers: dict[str, str] | None = None,
        stream: Reply | None = None,
    ) -> tuple[Reply, bool]:
        """Return JetStream's reply, and whether an unanswered try may have taken effect."""
        started, tries = time.monotonic(), 0
        while True:
            if stream and stream["name"] not in self._streams:
                await self.ensure(stream)
            reply = await self._try(subject, data, headers)
            if reply and error_code(reply) not in (*_TRY_AGAIN, STREAM_NOT_FOUND if stream else -2):
                return reply, tries > 0
            if subject.lower() in self._denied or self._replies_denied:
                raise _forbidden(
                    "hear its replies" if self._replies_denied else f"publish to {subject}"
                )
            if not self._patient and time.monotonic() - started > PATIENCE_SECONDS:
                raise BusError(
                    "bus_unreachable",
                    f"JetStream at {self._shown} did not answer for {PATIENCE_SECONDS:.0f} s. "
                    "Check that most of its servers are up, then try again with the same id.",
                )
            if stream:
                self._streams.discard(stream["name"])
            tries += 1
            await asyncio.sleep(random.uniform(0.02, min(0.05 * 2 ** min(tries, 5), 0.5)))

    async def _try(self, subject: str, data: bytes, headers: dict[str, str] | None) -> Reply | None:
        if not self.client.is_connected:
            return None
        try:
            answer = await self._requests.send(subject, data, headers, REQUEST_SECONDS)
        except errors.MaxPayloadError:
            raise BusError(
                "bus_unusable", "NATS's max_payload is too small. Set it to 1 MiB or more."
            ) from None
        except (errors.Error, OSError):
            return None
        return _replies.decode(answer) if answer else None

    async def api(self, call: str, request: Reply, stream: Reply | None = None) -> Reply:
        subject = f"{self.api_prefix}.{call}"
        reply, _ = await self.request(subject, msgspec.json.encode(request), stream=stream)
        return reply

    async def ensure(self, stream: Reply) -> None:
        if (name := stream["name"]) in self._streams:
            return
        async with self._creating:
            if name in self._streams:
                return
            info = await self.api(f"STREAM.INFO.{name}", {})
            for tries_left in range(20, -1, -1):
                if error_code(info) != STREAM_NOT_FOUND and "config" in info:
                    break
                # Two processes that create a stream at once can both get an 'already exists' error.
                created = await self.api(f"STREAM.CREATE.{name}", stream | self._settings())
                if error_code(created) in _NO_SPACE | _NO_JETSTREAM or not tries_left:
                    raise refusal(created if error_code(created) else info)
                info = await self.api(f"STREAM.INFO.{name}", {})
            stored = int((info["config"].get("metadata") or {}).get("callboard_format", 1))
            if stored > FORMAT_VERSION:
                raise BusError(
                    "store_too_new",
                    f"Stream {name} has format {stored}, and this release reads up to "
                    f"{FORMAT_VERSION}. Upgrade callboard. The stream is unchanged.",
                )
            self._streams.add(name)

    @property
    def _server_info(self) -> Mapping[str, object]:
        return self.client._server_info  # noqa: SLF001 (nats-py has no public way to it)

    def _settings(self) -> Reply:
        clustered = bool(self._server_info.get("cluster"))
        replicas = int(self._env.get("CALLBOARD_NATS_REPLICAS") or (3 if clustered else 1))
        return {"num_replicas": replicas, "metadata": {"callboard_format": str(FORMAT_VERSION)}}

    async def _on_error(self, error: Exception) -> None:
        if denied := re.search(
            r'permissions violation for publish to "([^"]+)"', str(error).lower()
        ):
            self._denied.add(denied[1])
        self._replies_denied |= 'violation for subscription to "_inbox.' in str(error).lower()
        if self.client.is_connected or (self.client.is_reconnecting and not self._last_error):
            log.warning("NATS at %s: %s", self._shown, error or repr(error))
        # A server disconnects after refusing a password. Keep the refusal as the cause.
        if self.client.is_connected or "authorization" not in str(self._last_error).lower():
            self._last_error = error

    async def _on_reconnect(self) -> None:
        self._last_error, self._replies_denied = None, False
        log.info("Reconnected to NATS at %s", self._shown)
