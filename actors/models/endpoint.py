"""A model behind the OpenAI chat-completions protocol, hosted or local."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from callboard.actors.models.adaptation import describe, refusal_in
from callboard.actors.models.address import OPENAI_URL, Address, address_of, bad_url, missing_key
from callboard.actors.models.complaints import Complaint
from callboard.actors.models.faults import Mishap, Trouble, classify
from callboard.actors.models.replies import read_reply
from callboard.actors.models.requests import PROVIDER_TOOLS, RESERVED_OPTIONS, Draft, Refusal, draft
from callboard.actors.models.schemas import unwrapped
from callboard.actors.threads import in_thread
from callboard.contracts.errors import CallboardError
from callboard.contracts.models import ModelFault, ModelReply, ModelRequest
from callboard.contracts.team import ModelSpec

if TYPE_CHECKING:
    from callboard.actors.models.connection import Connection
    from callboard.actors.models.local import LocalModel

__all__ = ["Endpoint", "missing_key"]
log = logging.getLogger("callboard.model")


class Endpoint:
    """A ModelClient. Share one between agents: it keeps the connections and what it has learnt."""

    def __init__(self, name: str, spec: ModelSpec, env: Mapping[str, str], base: Path) -> None:
        self._name = name
        self._spec = spec
        self._address = address_of(spec, env)
        self._local = _local_model(spec.local, base) if spec.local else None
        self._unusable = (
            None if spec.local else missing_key(name, spec, env) or bad_url(name, self._address)
        )
        # OpenAI and our own server show the model its schema. llama.cpp, for one, does not.
        self._tell_schema = not (spec.local or self._address.shown.startswith(OPENAI_URL))
        self._refusals: frozenset[Refusal] = frozenset()
        self._connection: Connection | None = None
        self._connecting = asyncio.Lock()

    async def warm(self) -> None:
        """Loads the SDK, and a local model, without blocking the loop. Raises CallboardError."""
        await self._ready()

    async def complete(
        self, request: ModelRequest, on_text: Callable[[str], None]
    ) -> ModelReply | ModelFault:
        """Buys at most one reply, and raises only if cancelled. A stream feeds `on_text`."""
        try:
            connection, address = await self._ready()
        except CallboardError as error:
            return ModelFault("rejected", error.message)
        try:
            async with asyncio.timeout(self._spec.timeout):
                outcome = await self._negotiate(connection, address, request, on_text)
        except TimeoutError:
            outcome = Mishap("timeout", f"{self._spec.timeout:g} s")
        if isinstance(outcome, ModelReply):
            return outcome
        return classify(outcome, self._name, address)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        self._connecting = asyncio.Lock()  # The next use may be on another event loop.
        if connection:
            await connection.close()
        if self._local:
            await self._local.close()

    async def _ready(self) -> tuple["Connection", Address]:
        if self._unusable:
            raise CallboardError(self._unusable.code, self._unusable.message)
        address = Address(*await self._local.endpoint()) if self._local else self._address
        if self._connection is None:
            async with self._connecting:
                if self._connection is None:
                    self._connection = await in_thread(lambda: _connect(address))
        return self._connection, address

    async def _negotiate(
        self,
        connection: "Connection",
        address: Address,
        request: ModelRequest,
        on_text: Callable[[str], None],
    ) -> ModelReply | Trouble:
        """Resends, for free, as long as the server names something new that it does not take."""
        learnt: list[Refusal] = []
        write = partial(draft, request, self._spec, tell_schema=self._tell_schema)
        sent = write(self._refusals)
        while True:
            outcome = await _exchange(connection, address, sent, on_text)
            refusal = refusal_in(outcome, sent) if isinstance(outcome, Complaint) else None
            if refusal is None or refusal in learnt:
                break
            learnt.append(refusal)
            refused, sent = sent, write(self._refusals.union(learnt))
            if sent == refused:
                break
        if learnt and isinstance(outcome, ModelReply):
            # Only a change that worked is remembered, so a misread error does no lasting harm.
            self._remember(learnt)
            return replace(outcome, repairs=(*map(describe, learnt), *outcome.repairs))
        return outcome

    def _remember(self, learnt: list[Refusal]) -> None:
        """Warns, once, of each setting of the user's that calls will now go without."""
        given = [*self._spec.options.keys() - RESERVED_OPTIONS, "stream"]
        settings = {PROVIDER_TOOLS, *(Refusal("parameter", name) for name in given)}
        for refusal in learnt:
            if refusal in settings and refusal not in self._refusals:
                log.warning(
                    "The server of the model '%s' refuses `%s`, so calls go without it. "
                    "Remove it, or use a server that takes it.",
                    self._name,
                    refusal.name,
                )
        self._refusals = self._refusals.union(learnt)


async def _exchange(
    connection: "Connection", address: Address, sent: Draft, on_text: Callable[[str], None]
) -> ModelReply | Trouble:
    try:
        body = msgspec.json.encode(sent.body)
    except (TypeError, ValueError, RecursionError) as error:
        return Mishap("unsendable", str(error))
    stream = "stream" in sent.body
    received = await connection.post(address, body, stream, on_text)
    if isinstance(received, Trouble):
        return received
    reply = read_reply(received.completion, len(body), sent.body[sent.limit_name])
    if not isinstance(reply, ModelReply):
        return reply
    if sent.is_wrapped:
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


def _local_model(source: str, base: Path) -> "LocalModel":
    from callboard.actors.models.local import LocalModel

    return LocalModel(source, base)
