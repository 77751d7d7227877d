"""Removes finished tasks. A tombstone stays, so that a late duplicate cannot start one again."""

from msgspec.structs import replace

from callboard.actors.runtime.post import Post
from callboard.actors.runtime.records import read_record
from callboard.contracts.messages import ROUTER
from callboard.contracts.routing import journal_subject, requests_subject, tombstone_subject
from callboard.contracts.status import ENDED, Result, Status
from callboard.contracts.values import key_of

PURGING = "purging"
"""The label of a tombstone whose task may not be fully erased. The next purge finishes it."""
_LAST_VERSION = 2**53


def may_purge(status: Status, before: float) -> bool:
    return (
        status.result.status in ENDED and not status.open_assignments and status.updated_at < before
    )


async def purge_task(post: Post, status: Status) -> None:
    task, result = status.task, status.result
    tombstone = replace(
        status,
        result=Result(id=task, status=result.status, usage=result.usage, trace_id=result.trace_id),
        session=None,
        reviews=[],
        receipts={},
        purged=True,
    )
    purging = post.latest(tombstone, _LAST_VERSION - 1, {})._replace(label=PURGING)
    await post.bus.append(tombstone_subject(task), None, purging.data)
    await post.bus.put_status(purging)
    # The router's journal goes last, because it is what names the others.
    journals = sorted((await read_record(post, task)).journals, key=lambda key: key[0] == ROUTER)
    subjects = [journal_subject(actor, task, instance) for actor, instance in journals]
    await post.bus.erase(key_of(task), [requests_subject(task), *subjects])
    await post.bus.put_status(post.latest(tombstone, _LAST_VERSION, {}))
