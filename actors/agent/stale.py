"""The last result of each call of a `stale` tool, to serve while the tool is down.

A result serves only the same agent, tool, arguments, metadata and tenant. It is kept in the store,
unless the tool could have used the `deps` of one `run`. Those may be a caller's credentials, and
only their identity tells two callers apart, so such a result stays in this process's memory. So
does one that is too large to store, or that the store refused.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from callboard.actors.agent.effects import CutShort, Raised, Returned, RunTool
from callboard.actors.agent.resolved import ResolvedAgent
from callboard.actors.runtime import kept_results
from callboard.actors.runtime.late_writes import was_purged_meanwhile
from callboard.actors.runtime.signed_bus import SignedBus
from callboard.actors.runtime.turn import Job
from callboard.bus.base import BusError
from callboard.contracts.base import Json
from callboard.contracts.errors import CallboardError, Failure, describe
from callboard.contracts.packing import encode
from callboard.contracts.routing import journal_subject
from callboard.contracts.values import digest

MOST_STORED_BYTES = 2**20
"""For one result. Its files do not count, since the task has stored those anyway."""
MEMORY_BYTES = 64 * 2**20
REMEMBERED_RESULTS = 1024
log = logging.getLogger("callboard.agent")


class _Result(msgspec.Struct, forbid_unknown_fields=True):
    time: float
    output: Json
    marks: dict[str, str]
    blobs: list[str]
    untrusted: bool


class _Remembered(NamedTuple):
    job: Job
    """This holds the deps, so that no other object can take their `id`."""
    result: bytes
    blobs: dict[str, bytes]

    def size(self) -> int:
        size = len(self.result) + sum(map(len, self.blobs.values()))
        return max(size, MEMORY_BYTES // REMEMBERED_RESULTS)


class StaleResults:
    def __init__(
        self, agent: ResolvedAgent, signed: SignedBus, shared_deps: Callable[[], object]
    ) -> None:
        """`shared_deps` gives the deps that this process lends to any task."""
        self._agent, self._tools = agent.name, agent.definition.spec.tools
        self._signed, self._shared_deps = signed, shared_deps
        self._memory = LRUCache[tuple[str, int], _Remembered](MEMORY_BYTES, _Remembered.size)

    async def instead_of_calling(self, job: Job, effect: RunTool) -> Returned | Raised:
        message = f"{effect.offer.tool.name} keeps failing, and has no earlier result for this."
        return await self._last(job, effect) or Raised(Failure("breaker_open", message))

    async def after_calling(self, job: Job, effect: RunTool, outcome: object) -> object:
        """Keep a result, or add the last one to an outage. Return the outcome to report."""
        if isinstance(outcome, Returned):
            await self._keep(job, effect, outcome)
        elif isinstance(outcome, CutShort) or (isinstance(outcome, Raised) and outcome.outage):
            return replace(outcome, earlier=await self._last(job, effect))
        return outcome

    def _key(self, job: Job, effect: RunTool) -> tuple[str, int]:
        """Return the call's key, and the `id` of its deps if they are one run's own, or else 0."""
        offer, context = effect.offer, effect.call_context
        spec = self._tools.get(offer.source)
        deps = job.deps if spec is None or spec.python is not None else None
        whose = context.metadata, context.tenant, deps is not None
        key = digest(offer.source, offer.tool.name, effect.arguments, *whose)
        return key, 0 if deps is None or deps is self._shared_deps() else id(deps)

    async def _keep(self, job: Job, effect: RunTool, fresh: Returned) -> None:
        signed, now, (key, caller) = self._signed, self._signed.bus.now(), self._key(job, effect)
        untrusted = effect.offer.untrusted
        result = encode(_Result(now, fresh.output, fresh.marks, list(fresh.blobs), untrusted))
        if not caller and len(result) <= MOST_STORED_BYTES:
            try:
                await kept_results.keep(signed, self._agent, job.task, key, result, fresh.blobs)
                if await was_purged_meanwhile(signed, job.task, now):
                    await kept_results.forget(signed, job.task, {self._agent})
                return
            except BusError as error:
                self._warn("is kept only in memory", job, effect, error)
        with suppress(ValueError):  # It is larger than the whole cache.
            self._memory[key, caller] = _Remembered(job, result, fresh.blobs)

    async def _last(self, job: Job, effect: RunTool) -> Returned | None:
        key, caller = self._key(job, effect)
        found: list[Returned | None] = []
        try:
            found.append(await self._remembered(key, caller))
            found.append(None if caller else await self._stored(key))
        except (CallboardError, msgspec.MsgspecError) as error:
            self._warn("cannot be served", job, effect, error)
        return min(filter(None, found), key=lambda each: each.age_seconds, default=None)

    async def _remembered(self, key: str, caller: int) -> Returned | None:
        if (kept := self._memory.get((key, caller))) is None:
            return None
        # A purge cannot reach this memory. The journal is gone even once the tombstone has expired.
        journal = journal_subject(self._agent, kept.job.task, kept.job.step)
        signed = self._signed
        if await signed.is_purged(kept.job.task) or not await signed.bus.read_last(journal):
            self._memory.pop((key, caller), None)
            return None
        return self._served(msgspec.json.decode(kept.result, type=_Result), kept.blobs)

    async def _stored(self, key: str) -> Returned | None:
        if (found := await kept_results.find(self._signed, self._agent, key)) is None:
            return None
        task, result = found[0], msgspec.json.decode(found[1], type=_Result)
        blobs = {name: await self._signed.get_blob(task, name) for name in result.blobs}
        return self._served(result, blobs)

    def _served(self, result: _Result, blobs: dict[str, bytes]) -> Returned:
        return Returned(
            result.output,
            blobs,
            stale=True,
            age_seconds=max(self._signed.bus.now() - result.time, 0),
            untrusted=result.untrusted,
            marks=result.marks,
        )

    def _warn(self, what: str, job: Job, effect: RunTool, error: Exception) -> None:
        name, extra = effect.offer.tool.name, {"task": job.task}
        log.warning("The last result of %s %s. %s", name, what, describe(error), extra=extra)
