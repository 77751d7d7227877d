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
from math import inf
from typing import Any

import msgspec
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg

from callboard.bus.base import BusError, waits_for_room
from callboard.bus.nats.catalog import Catalog
from callboard.bus.nats.replies import (
    STREAM_NOT_FOUND,
    Reply,
    error_code,
    forbidden,
    is_full,
    is_leaderless,
    is_transient,
    refusal,
)

OLDEST_SERVER = (2, 10, 27)
REQUEST_SECONDS = 2.0
PATIENCE_SECONDS = 20.0
"""How long a client waits for JetStream: more than a cluster takes to elect a leader."""
REFUSED_SECONDS = 5.0
"""How long credentials may be refused, as while a cluster's servers reload one by one."""
FULL_RETRY_SECONDS = 1.0
FULL_LOG_SECONDS = 30.0

_replies: msgspec.json.Decoder[Reply] = msgspec.json.Decoder(dict)
log = logging.getLogger("callboard.bus")


def _is_not_tls_noise(record: logging.LogRecord) -> bool:
    """Filter out the warning that asyncio logs whenever nats-py closes a TLS connection."""
    return "eof_received() has no effect" not in str(record.msg)


class _ReconnectingClient(Client):
    """nats-py closes for good after most errors that a server sends. This reconnects instead."""

    async def _process_err(self, err_msg: str) -> None:
        if "permissions violation" in err_msg or not self.is_connected:
            await super()._process_err(err_msg)
            return
        await self._error_cb(error := errors.Error(f"nats: {err_msg.strip(chr(39))}"))
        await self._process_op_err(error)

    async def close(self) -> None:
        if not self.is_connected:
            # nats-py would write what is pending to the closed socket, at which uvloop raises.
            self._pending, self._pending_data_size = [], 0
        await super().close()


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


def _api_prefix(env: Mapping[str, str]) -> str:
    domain = env.get("CALLBOARD_NATS_DOMAIN", "")
    if re.search(r"[\s.*>]", domain):
        message = f"CALLBOARD_NATS_DOMAIN is {domain[:40]!r}. Give the domain's name alone."
        raise BusError("bad_bus", message)
    return f"$JS.{domain}.API" if domain else "$JS.API"


class Link:
    def __init__(self, address: str, *, patient: bool, env: Mapping[str, str] = os.environ) -> None:
        self.client: Client = _ReconnectingClient()
        self._requests = _Requests(self.client)
        self._env = env
        self.api_prefix = env.get("CALLBOARD_NATS_API_PREFIX") or _api_prefix(env)
        self.catalog = Catalog(self.api, env, caches=patient)
        self._address = address
        self._shown = re.sub(r"//(?:(?!://).)*@", "//", address)
        self._patient = patient
        self._last_error: Exception | None = None
        self._denied: set[str] = set()
        self._replies_denied = False
        self._refused: tuple[float, Exception] | None = None
        """Since when, and how, the server has refused our credentials."""
        self._waiting_for_room: list[BusError] = []
        self._full_logged_at = self._silence_logged_at = -inf

    async def reopen(self) -> "Link":
        link = Link(self._address, patient=False, env=self._env)
        await link.connect(self._name)
        return link

    async def connect(self, name: str) -> None:
        self._name = name
        servers = [server.strip() for server in self._address.split(",")]
        authority = self._env.get("CALLBOARD_NATS_CA")
        options: dict[str, Any] = {
            "name": f"callboard {name}",
            "inbox_prefix": f"_INBOX.{name}",
            "error_cb": self._on_error,
            "disconnected_cb": self._on_disconnect,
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
        except BaseException:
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
        # A leaf node's greeting says nothing about the servers that hold the streams.
        elsewhere = self.api_prefix.startswith("$JS.") and self.api_prefix != "$JS.API"
        self.catalog.clustered = elsewhere or bool(self._server_info.get("cluster"))
        if not (elsewhere or self._server_info.get("jetstream")):
            raise BusError(
                "bus_unusable",
                f"NATS at {self._shown} has no JetStream. Start it with `-js`, or if it is a leaf "
                "node, set CALLBOARD_NATS_DOMAIN.",
            )

    async def close(self) -> None:
        # RuntimeError is how uvloop refuses a write to a socket that the server has just closed.
        with suppress(errors.Error, OSError, RuntimeError):
            if self.client.is_connected:
                await self.client.flush(1)
        with suppress(errors.Error, OSError, RuntimeError):
            await self.client.close()

    async def publish(self, subject: str, data: bytes = b"", reply: str = "") -> None:
        """Publish at best effort. While the link is down, the message is dropped."""
        if self.client.is_connected:
            with suppress(errors.Error):
                await self.client.publish(subject, data, reply)

    @property
    def full(self) -> BusError | None:
        return self._waiting_for_room[-1] if self._waiting_for_room else None

    async def request(
        self,
        subject: str,
        data: bytes,
        headers: dict[str, str] | None = None,
        stream: Reply | None = None,
    ) -> tuple[Reply, bool]:
        """Return JetStream's reply, and whether an unanswered try may have taken effect."""
        started, tries, catalog = time.monotonic(), 0, self.catalog
        while True:
            if stream and stream["name"] not in catalog.checked:
                await self.ensure(stream)
            reply = await self._try(subject, data, headers)
            if reply and "error" not in reply:
                return reply, tries > 0
            if reply and stream and is_full(reply):
                await self.wait_for_room(refusal(reply))
                continue
            missing = reply and stream and error_code(reply) == STREAM_NOT_FOUND
            if reply and not (missing or is_transient(reply)):
                return reply, tries > 0
            self.check_allowed(subject)
            # One try proves nothing: this process may have been paused during it.
            if tries and time.monotonic() - started > PATIENCE_SECONDS:
                started = time.monotonic()
                self._lose_patience(reply)
            if stream:
                catalog.checked.discard(stream["name"])
            tries += 1
            await asyncio.sleep(random.uniform(0.02, min(0.05 * 2 ** min(tries, 5), 0.5)))

    def check_allowed(self, subject: str) -> None:
        """Raise if waiting for an answer to this subject is futile."""
        if subject.lower() in self._denied or self._replies_denied:
            raise forbidden("hear its replies" if self._replies_denied else f"publish to {subject}")
        if self._refused and time.monotonic() - self._refused[0] > REFUSED_SECONDS:
            raise BusError(
                "bus_forbidden",
                f"NATS at {self._shown} no longer accepts this user ({self._refused[1]}). Put the "
                "user back and reload the server, or start again with current credentials.",
            )
        if self.client.is_closed:
            why = self.client.last_error or "by this process"
            raise BusError("bus_unreachable", f"The connection to NATS is closed ({why}).")

    def _lose_patience(self, reply: Reply | None) -> None:
        said = f" It last said: {reply['error'].get('description')}." if reply else ""
        domain = self._env.get("CALLBOARD_NATS_DOMAIN")
        message = (
            f"JetStream at {self._shown} did not answer for {PATIENCE_SECONDS:.0f} s.{said} Check "
            f"that most of its servers are up{f' and its domain is {domain!r}' if domain else ''}"
        )
        if not self._patient:
            raise BusError("bus_unreachable", f"{message}, then try again with the same id.")
        if time.monotonic() - self._silence_logged_at > PATIENCE_SECONDS:
            self._silence_logged_at = time.monotonic()
            log.warning("%s. Still trying.", message)

    async def wait_for_room(self, error: BusError) -> None:
        """Pause before a refused write is tried again, or raise if the caller does not wait."""
        if error.code != "store_full" or not waits_for_room.get():
            raise error
        if time.monotonic() - self._full_logged_at > FULL_LOG_SECONDS:
            self._full_logged_at = time.monotonic()
            facts = {"facts": {"error": error.code}}
            log.error("Waiting for room (%s). %s", error.code, error.message, extra=facts)
        self._waiting_for_room.append(error)
        try:
            await asyncio.sleep(FULL_RETRY_SECONDS)
        finally:
            self._waiting_for_room.remove(error)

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
        reply = _replies.decode(answer) if answer else None
        return None if reply and is_leaderless(reply) else reply

    async def api(self, call: str, request: Reply, stream: Reply | None = None) -> Reply:
        subject = f"{self.api_prefix}.{call}"
        reply, _ = await self.request(subject, msgspec.json.encode(request), stream=stream)
        return reply

    async def ensure(self, stream: Reply) -> None:
        while True:
            try:
                return await self.catalog.ensure(stream)
            except BusError as error:
                await self.wait_for_room(error)

    async def check_again(self, stream: Reply) -> None:
        """Raise if the stream has been restored."""
        self.catalog.checked.discard(stream["name"])
        await self.ensure(stream)

    @property
    def _server_info(self) -> Mapping[str, object]:
        return self.client._server_info  # noqa: SLF001 (nats-py has no public way to it)

    async def _on_error(self, error: Exception) -> None:
        if denied := re.search(
            r'permissions violation for publish to "([^"]+)"', str(error).lower()
        ):
            self._denied.add(denied[1])
        self._replies_denied |= 'violation for subscription to "_inbox.' in str(error).lower()
        if re.search(
            "authorization violation|authentication (expired|revoked)", str(error).lower()
        ):
            self._refused = self._refused or (time.monotonic(), error)
        elif isinstance(error, OSError):  # An outage, after which the server may think otherwise.
            self._refused = None
        if self.client.is_connected or (self.client.is_reconnecting and not self._last_error):
            log.warning("NATS at %s: %s", self._shown, error or repr(error))
        # A server disconnects after refusing a password. Keep the refusal as the cause.
        if self.client.is_connected or "authorization" not in str(self._last_error).lower():
            self._last_error = error

    async def _on_disconnect(self) -> None:
        self.catalog.checked.clear()

    async def _on_reconnect(self) -> None:
        self._last_error, self._refused, self._replies_denied = None, None, False
        self._denied.clear()
        log.info("Reconnected to NATS at %s", self._shown)
