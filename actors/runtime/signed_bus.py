"""Signs what goes onto the bus, and verifies what comes off it. Signed bytes are `sealed`."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Sequence
from typing import TypeVar

import msgspec
from cachetools import FIFOCache

from callboard.actors.runtime.keys import Keyring
from callboard.bus.base import Bus, BusError, Delivery, Latest, Outgoing, Record
from callboard.contracts.base import Frozen
from callboard.contracts.entries import Entry
from callboard.contracts.errors import CallboardError, describe
from callboard.contracts.large import LARGE_BYTES, check_parsed_size
from callboard.contracts.messages import ROUTER, AgentMessage
from callboard.contracts.packing import Preamble, checked_blob, encode, pack, read_preamble, unpack
from callboard.contracts.roster import CLIENT_ROLES, PublicKey, Roster
from callboard.contracts.routing import (
    dead_letters_subject,
    is_plain_turn,
    journal_subject,
    lane_of,
    may_send,
    tenant_fault,
    tombstone_subject,
    topic_of,
)
from callboard.contracts.signals import DeadLetter, Signal
from callboard.contracts.signing import Envelope, Purpose, read_envelope, signing_key
from callboard.contracts.status import Status
from callboard.contracts.values import MAX_ID_CHARACTERS, key_of, sha256
from callboard.contracts.versions import TooNewError

T = TypeVar("T")
REMEMBERED_SEALS = 8192
REMEMBERED_DAMAGE = 1024
STATUS_PAGE = 200
ALL = 2**62
_CLIENT_ROLES = frozenset(CLIENT_ROLES)
_STEP = re.compile(r"[a-z0-9-]{1,1000}")
_TASK = re.compile(rb'"task":("(?:[^"\\]|\\.){1,1100}")')
_TRACE_ID = re.compile(r"[0-9a-f]{32}")
_UNREADABLE = (msgspec.MsgspecError, ValueError, LookupError, TypeError, RecursionError)
log = logging.getLogger("callboard.runtime")


class Address(Frozen, frozen=True):
    """The fields that route a message, which can be read even if its body cannot."""

    id: str
    task: str
    step: str
    sender: str
    receiver: str
    trace_id: str


class BadMessageError(CallboardError):
    def __init__(self, code: str, message: str, address: Address | None = None) -> None:
        super().__init__(code, message)
        self.address = address
        """Set if the message is authentic and names a step here, which should fail."""


_messages = msgspec.json.Decoder(AgentMessage)
_entries = msgspec.json.Decoder(Entry)
_statuses = msgspec.json.Decoder(Status)
_signals = msgspec.json.Decoder(Signal)


class SignedBus:
    def __init__(self, bus: Bus, keys: Keyring) -> None:
        self.bus = bus
        self.keys = keys
        self.has_retention = False
        self._own_seals: FIFOCache[str, Roster] = FIFOCache(REMEMBERED_SEALS)
        """What this process has sealed and need not verify, with the roster at that time."""
        self._named_damage: FIFOCache[str, None] = FIFOCache(REMEMBERED_DAMAGE)
        self._has_read_large = False
        """Whether a large value has come in, which an entry might then repeat for many steps."""

    def is_client(self, name: str) -> bool:
        return not _CLIENT_ROLES.isdisjoint(self.keys.roster.role_names(name))

    def seal(self, signer: str, purpose: Purpose, value: Frozen, blobs: dict[str, bytes]) -> bytes:
        return self._seal(signer, purpose, pack(value, blobs, may_be_huge=self._has_read_large))

    def seal_signal(self, signal: Signal) -> bytes:
        return self._seal(signal.sender, "signal", encode(signal))

    def _seal(self, signer: str, purpose: Purpose, payload: bytes) -> bytes:
        self.keys.refresh()
        sealed = self.keys.signer(signer).seal(purpose, payload)
        if purpose != "entry":
            self._own_seals[purpose + sha256(sealed)] = self.keys.roster
        return sealed

    def outgoing(self, message: AgentMessage, blobs: dict[str, bytes]) -> Outgoing:
        return addressed(message, self.seal(message.sender, "message", message, blobs))

    def latest(self, status: Status, version: int, blobs: dict[str, bytes]) -> Latest:
        # Where a replaced status cannot be shredded, its text goes into blobs, which can.
        is_erasable = self.has_retention or status.tenant is not None
        apart = status.passing_text() if is_erasable and self.bus.keeps_replaced_statuses else ()
        sealed = self._seal(ROUTER, "status", pack(status, blobs, apart))
        return Latest(key_of(status.task), version, status.label, sealed)

    async def put_blobs(self, task: str, blobs: dict[str, bytes]) -> None:
        for name, data in blobs.items():
            await self.bus.put_blob(key_of(task), name, data)

    async def get_blob(self, task: str, name: str) -> bytes:
        valid = re.fullmatch(r"[0-9a-f]{32}", name)
        return checked_blob(
            name[:32], await self.bus.get_blob(key_of(task), name) if valid else None
        )

    async def send(self, message: AgentMessage) -> None:
        blobs: dict[str, bytes] = {}
        outgoing = self.outgoing(message, blobs)
        await self.put_blobs(message.task, blobs)
        await self.bus.send(outgoing)

    async def open_message(self, sealed: bytes, receiver: str) -> AgentMessage:
        """Verify and decode a message. Raise BadMessageError or TooNewError if that fails."""
        try:
            envelope, key = self._verify("message", sealed)
        except CallboardError as error:
            raise BadMessageError(error.code, error.message) from None
        if key and key.state == "revoked":
            raise BadMessageError("revoked_key", f"{envelope.signer!r} signed with a revoked key.")
        try:
            message = await self._decode(envelope, _messages)
        except BadMessageError as error:
            error.address = _address_in(envelope, receiver)
            raise
        if key and key.until is not None and message.time > key.until:
            raise BadMessageError("retired_key", f"{envelope.signer!r} signed with a retired key.")
        if fault := _misaddressing(message, envelope.signer, receiver):
            raise BadMessageError("misaddressed", fault)
        if not may_send(self.keys.roster, message):
            kind = message.body.__struct_config__.tag
            raise BadMessageError(
                "forbidden", f"{message.sender!r} has no role that may send {kind!r} to {receiver}."
            )
        if fault := tenant_fault(self.keys.roster, message):
            raise BadMessageError("forbidden", fault)
        return message

    async def open_entry(self, sealed: bytes, actor: str) -> Entry:
        return await self._decode(self.signed_by(actor, "entry", sealed), _entries)

    async def open_status(self, sealed: bytes) -> Status:
        return await self._decode(self.signed_by(ROUTER, "status", sealed), _statuses)

    async def open_unless_damaged(self, sealed: bytes) -> Status | None:
        """For going through many tasks, which one must not stop. A warning names it, once."""
        try:
            return await self.open_status(sealed)
        except (BusError, TooNewError):
            raise
        except CallboardError as error:
            if (seal := sha256(sealed)) not in self._named_damage:
                self._named_damage[seal] = None
                claimed = _TASK.search(sealed)
                log.warning(
                    "Task %s is left out, since its status is damaged (%s). See `callboard "
                    "verify`, or erase it with `callboard purge ID`.",
                    claimed[1].decode(errors="replace") if claimed else "of unknown id",
                    error.code,
                )
            return None

    async def status(self, task: str) -> Status | None:
        sealed = await self.bus.get_status(key_of(task))
        return await self.open_status(sealed) if sealed else None

    async def status_unless_damaged(self, task: str) -> Status | None:
        sealed = await self.bus.get_status(key_of(task))
        return await self.open_unless_damaged(sealed) if sealed else None

    async def statuses(self, labels: Sequence[str], most: int = ALL) -> AsyncIterator[Status]:
        """Yield the statuses with these labels that verify, the most recently changed first."""
        async for _, sealed in self.sealed_statuses(labels, most):
            if status := await self.open_unless_damaged(sealed):
                yield status

    async def sealed_statuses(
        self,
        labels: Sequence[str],
        most: int = ALL,
        before: int | None = None,
        size: int = STATUS_PAGE,
        after: int = 0,
    ) -> AsyncIterator[Record]:
        """Yield sealed statuses, reading a page at a time. `size` is that of the first page."""
        while (size := min(size, most)) > 0:
            page = await self.bus.list_status(labels, size, before, after)
            for record in page:
                yield record
            if len(page) < size:
                return
            before, most, size = page[-1].position, most - size, STATUS_PAGE
            await asyncio.sleep(0)  # Checking signatures must not hold up the process's other work.

    async def first_event(self, task: str, instance: str, kind: type[T]) -> T | None:
        """Return the first event of this type in one of the router's journals."""
        subject, position = journal_subject(ROUTER, task, instance), 0
        while records := await self.bus.read(subject, position, 1):
            [(position, sealed)] = records
            for event in (await self.open_entry(sealed, ROUTER)).events:
                if isinstance(event, kind):
                    return event
        return None

    async def current_signals(self, *prefixes: str) -> list[Signal]:
        """Return the signals that have not expired, oldest first."""
        found: list[bytes] = []
        for prefix in prefixes:
            async with self.bus.listen(prefix, found.append):
                pass  # Entering the block delivers the current signals.
        return sorted(filter(None, map(self.open_signal, found)), key=lambda signal: signal.time)

    async def is_purged(self, task: str) -> bool:
        stored = await self.bus.read_last(tombstone_subject(task))
        return stored is not None and (await self.open_status(stored.data)).purged

    def open_signal(self, sealed: bytes, *, even_expired: bool = False) -> Signal | None:
        """Return the signal, or None if its signature is bad or it has expired."""
        try:
            envelope, key = self._verify("signal", sealed)
            signal = _signals.decode(envelope.payload)
        except (CallboardError, *_UNREADABLE):
            return None
        valid = signal.sender == envelope.signer and not (key and key.state == "revoked")
        return signal if valid and (even_expired or signal.expires > self.bus.now()) else None

    async def dead_letter(self, delivery: Delivery, code: str, reason: str) -> None:
        text = delivery.data[:65536].decode(errors="replace")
        letter = DeadLetter(delivery.actor, self.bus.now(), code, reason, text)
        await self.bus.append(dead_letters_subject(delivery.actor), None, encode(letter))

    def signed_by(self, signer: str, purpose: Purpose, sealed: bytes) -> Envelope:
        envelope, _ = self._verify(purpose, sealed)
        if envelope.signer != signer:
            raise CallboardError("bad_signature", f"Signed by {envelope.signer}, not by {signer}.")
        return envelope

    def _verify(self, purpose: Purpose, sealed: bytes) -> tuple[Envelope, PublicKey | None]:
        envelope = read_envelope(sealed)
        self.keys.refresh()
        # Under a changed roster, the key that we signed with may have been revoked.
        sealed_under = purpose != "entry" and self._own_seals.get(purpose + sha256(sealed))
        if sealed_under is self.keys.roster:
            return envelope, None
        try:
            return envelope, signing_key(self.keys.roster, self.keys.team, purpose, envelope)
        except CallboardError:
            if not self.keys.refresh(now=True):
                raise
        return envelope, signing_key(self.keys.roster, self.keys.team, purpose, envelope)

    async def _decode(self, envelope: Envelope, decoder: msgspec.json.Decoder[T]) -> T:
        payload = bytes(envelope.payload)
        try:
            preamble = read_preamble(payload)
            blobs = await self._blobs_of(preamble, envelope.signer) if preamble.blobs else {}
            value, unknown = unpack(payload, preamble, blobs, decoder)
        except _UNREADABLE as error:
            raise BadMessageError("malformed", describe(error)) from None
        except CallboardError as error:
            if error.code in ("bad_blob", "too_large"):
                raise BadMessageError(error.code, error.message) from None
            raise
        if unknown and not self.is_client(envelope.signer):
            raise TooNewError(preamble.version, unknown)
        if unknown:
            # The wire format lets clients add fields. The journal keeps their request whole.
            log.warning(
                "A request from %s has the unknown field %.200r, which has no effect.",
                envelope.signer,
                unknown,
                extra={"task": preamble.task},
            )
        return value

    async def _blobs_of(self, preamble: Preamble, signer: str) -> dict[str, bytes]:
        names = dict.fromkeys(moved.blob for moved in preamble.blobs)
        blobs = {name: await self.get_blob(preamble.task, name) for name in names}
        self._has_read_large |= any(len(data) >= LARGE_BYTES for data in blobs.values())
        if self.is_client(signer):  # It may have been published straight on the bus.
            for data in blobs.values():
                check_parsed_size(data, "A value in it")
        return blobs


def addressed(message: AgentMessage, sealed: bytes) -> Outgoing:
    lane, topic = lane_of(message), topic_of(message)
    return Outgoing(message.receiver, lane, message.sender, topic, sealed, is_plain_turn(message))


def _misaddressing(message: AgentMessage | Address, signer: str, receiver: str) -> str | None:
    if message.sender != signer:
        return f"It says it is from {message.sender[:64]!r}, but {signer!r} signed it."
    if message.receiver != receiver:
        return f"It is for {message.receiver[:64]!r}, but was put in the inbox of {receiver!r}."
    if not message.id.startswith(f"{signer}/") or len(message.id) > 1200:
        return f"Its id must start with '{signer}/', so that nobody can use up another's."
    if not 0 < len(message.task) <= MAX_ID_CHARACTERS + 16:
        return f"Its task must have 1 to {MAX_ID_CHARACTERS} characters."
    if not _STEP.fullmatch(message.step) or not _TRACE_ID.fullmatch(message.trace_id):
        return "Its step must be one that the router named, and its trace_id 32 hex digits."
    return None


def _address_in(envelope: Envelope, receiver: str) -> Address | None:
    try:
        address = msgspec.json.decode(envelope.payload, type=Address)
    except _UNREADABLE:
        return None
    return None if _misaddressing(address, envelope.signer, receiver) else address
