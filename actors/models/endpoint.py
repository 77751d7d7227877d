"""Calls one model, hosted or local, in the protocol of its adapter."""

import asyncio
import dataclasses
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from callboard.actors.models.adapter import (
    NEEDS_RESPONSES,
    PROVIDER_TOOLS,
    THIS_CALL,
    PreparedRequest,
    Unsupported,
)
from callboard.actors.models.address import Address, address_of, bad_url, missing_key
from callboard.actors.models.failures import CallFailure, ErrorResponse, TransportFailure
from callboard.actors.models.faults import blames_the_limit, classify, rejects_request
from callboard.actors.models.formats import unwrapped
from callboard.actors.models.local.client import LocalModel
from callboard.actors.models.prices import Bill, biller
from callboard.actors.models.protocols import ADAPTERS
from callboard.actors.models.rejections import describe
from callboard.actors.threads import in_thread
from callboard.contracts.errors import CallboardError
from callboard.contracts.files import is_text
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest
from callboard.contracts.team import ModelSpec

if TYPE_CHECKING:
    from callboard.actors.models.connection import Connection

MODEST_OUTPUT_TOKENS = 4096
"""A limit above this is ours to lower, if it does not fit the window beside the prompt."""
log = logging.getLogger("callboard.model")


class Endpoint:
    """A ModelClient. Agents share one, with its connections and its set of unsupported features."""

    def __init__(self, name: str, spec: ModelSpec, env: Mapping[str, str], base: Path) -> None:
        self._name = name
        self._spec = spec
        self._address = address_of(spec, env)
        self._responses_address = dataclasses.replace(self._address, adapter=ADAPTERS["responses"])
        self._local = LocalModel(spec.local, base) if spec.local else None
        self._config_error = (
            None if spec.local else missing_key(name, spec, env) or bad_url(name, self._address)
        )
        self._is_open_server = not (spec.local or self._address.is_provider)
        self._bill: Bill = lambda reply: None
        self._env = env
        self._unsupported: frozenset[Unsupported] = frozenset()
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()

    async def warm(self) -> None:
        """Load the SDK, and a local model, without blocking the loop. Raises CallboardError."""
        await self._ready()

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> ModelReply | ModelFault:
        try:
            connection, address = await self._ready()
        except CallboardError as error:
            return ModelFault("rejected", error.message)
        try:
            async with asyncio.timeout(self._spec.timeout):
                outcome, lowered = await self._negotiate(connection, address, request, on_text)
        except CallboardError as error:
            return ModelFault("rejected", error.message, about_a_file=True)
        except TimeoutError:
            outcome, lowered = TransportFailure("timeout", f"{self._spec.timeout:g} s"), False
        if isinstance(outcome, ModelReply):
            return self._priced(replace(outcome, at_ceiling=True) if lowered else outcome)
        fault = classify(outcome, self._name, address, _files_in(request), _input_of(request))
        billed = self._priced(fault.billed) if fault.billed else None
        return replace(fault, billed=billed, at_ceiling=lowered and fault.starved)

    def _priced(self, reply: ModelReply) -> ModelReply:
        sealed = reply.sealed and replace(reply.sealed, model=self._spec.name)
        return replace(reply, usd=self._bill(reply), sealed=sealed)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        self._connecting = asyncio.Lock()  # The next use may be on another event loop.
        if connection:
            await connection.close()
        if self._local:
            await self._local.close()

    async def _ready(self) -> tuple["Connection", Address]:
        if self._config_error:
            raise CallboardError(self._config_error.code, self._config_error.message)
        address = Address(*await self._local.endpoint()) if self._local else self._address
        if self._connection is None:
            async with self._connecting:
                if self._connection is None:
                    self._bill = await in_thread(lambda: biller(self._spec, self._env))
                    self._connection = await in_thread(lambda: _connect(address))
        return self._connection, address

    async def _negotiate(
        self,
        connection: "Connection",
        address: Address,
        request: ModelRequest,
        on_text: Callable[[str], None],
    ) -> tuple[ModelReply | CallFailure, bool]:
        """Resend while the server names a new unsupported feature. Rejections are not billed.

        Also returns whether the output limit that was sent is lower than the request's.
        """
        found, rejected = list[Unsupported](), None
        while True:
            unsupported = self._unsupported.union(found)
            if NEEDS_RESPONSES in unsupported:
                address = self._responses_address
            sent = address.adapter.prepare(request, self._spec, unsupported, self._is_open_server)
            if sent == rejected:
                break
            outcome, rejected = await _exchange(connection, address, sent, on_text), sent
            feature = self._to_avoid(outcome, address, sent)
            if feature is None or feature in found:
                break
            found.append(feature)
        if found and isinstance(outcome, ModelReply):
            # Only a change that worked is remembered, so a misread error does no lasting harm.
            self._remember(found)
            outcome = replace(outcome, repairs=(*map(describe, found), *outcome.repairs))
        return outcome, sent.body[sent.limit_name] < request.max_output_tokens

    def _to_avoid(
        self, outcome: ModelReply | CallFailure, address: Address, sent: PreparedRequest
    ) -> Unsupported | None:
        """Return the feature without which the server may take the request."""
        if not isinstance(outcome, ErrorResponse):
            return None
        limit, own_limit = sent.body[sent.limit_name], self._spec.max_output_tokens or 0
        if blames_the_limit(outcome) and limit > max(own_limit, MODEST_OUTPUT_TOKENS):
            return Unsupported("ceiling", str(limit // 2), THIS_CALL)
        feature = (
            address.adapter.unsupported_in(outcome, sent) if rejects_request(outcome) else None
        )
        # A limit that the team file sets above the server's is reported, not lowered.
        is_mistake = feature and feature.kind == "ceiling" and int(feature.name) < own_limit
        return None if is_mistake else feature

    def _remember(self, found: list[Unsupported]) -> None:
        """Record unsupported features, and warn once of each that the user had set."""
        given = [*self._spec.options.keys() - self._address.adapter.options.reserved, "stream"]
        settings = {PROVIDER_TOOLS, *(Unsupported("parameter", name) for name in given)}
        for feature in found:
            if feature in settings and feature not in self._unsupported:
                log.warning(
                    "The server of the model '%s' refuses `%s`, so calls go without it. "
                    "Remove it, or use a server that takes it.",
                    self._name,
                    feature.name,
                )
        self._unsupported = self._unsupported.union(f for f in found if f.scope != THIS_CALL)


def _input_of(request: ModelRequest) -> str:
    """Instructions are left out, since they are the same for every task."""
    return "\n".join(str(m.get("content")) for m in request.messages if m["role"] != "system")


def _files_in(request: ModelRequest) -> list[str]:
    files = [file for message in request.messages for file in message.get("files", ())]
    return [f"{f['name']!r} ({f['media_type']})" for f in files if not is_text(f["media_type"])]


async def _exchange(
    connection: "Connection",
    address: Address,
    sent: PreparedRequest,
    on_text: Callable[[str], None],
) -> ModelReply | CallFailure:
    try:
        body = msgspec.json.encode(sent.body)
    except (TypeError, ValueError, RecursionError) as error:
        return TransportFailure("unsendable", str(error))
    stream = "stream" in sent.body
    received = await connection.post(address, body, stream, on_text)
    if isinstance(received, CallFailure):
        return received
    reply = address.adapter.read_reply(received.body, len(body), sent.body[sent.limit_name])
    if not isinstance(reply, ModelReply):
        return reply
    if sent.format.is_wrapped:
        reply = replace(reply, text=unwrapped(reply.text))
    if stream and reply.text and not received.streamed:
        on_text(reply.text)
    return reply


def _connect(address: Address) -> "Connection":
    from callboard.actors.models.connection import Connection

    try:
        return Connection(address)
    except (OSError, ValueError, ImportError) as error:
        raise CallboardError(
            "bad_network_settings",
            f"Cannot set up a connection to {address.shown} ({type(error).__name__}). "
            "Check HTTPS_PROXY, ALL_PROXY, NO_PROXY and SSL_CERT_FILE.",
        ) from None
