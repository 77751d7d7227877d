"""Goes through statuses for callers that poll, and so must be able to bound their work."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress

import msgspec

from callboard._retention import PURGING
from callboard.actors.runtime.post import Post
from callboard.bus.base import is_flagged
from callboard.contracts.status import PURGED, Status, labels_of

PAGE = 200


class _Gist(msgspec.Struct):
    """The part of a sealed status that says whether it is worth opening."""

    class Payload(msgspec.Struct):
        class Result(msgspec.Struct):
            status: str

        result: Result

    payload: Payload


async def examine(
    post: Post, labels: Sequence[str], most: int, before: int | None = None, first_page: int = PAGE
) -> AsyncGenerator[tuple[int, Status | None]]:
    """Up to `most` positions, latest first, each with its status if that has one of the labels.

    Only SQLite finds every label by an index. Asked for a rare one, NATS would read back through
    all that it has ever stored, so it is asked for every label, and those passed over count too.
    """
    indexed = post.bus.indexes_every_label or all(map(is_flagged, labels))
    sought = labels if indexed else [*labels_of(), PURGED, PURGING]
    size = min(first_page, most)
    while size:
        records = await post.bus.list_status(sought, size, before)
        for position, sealed in records:
            status = await post.open_status(sealed) if _may_have(sealed, labels) else None
            yield position, status if status and status.label in labels else None
        if len(records) < size:
            return
        before, most = records[-1].position, most - size
        size = min(PAGE, most)


def _may_have(sealed: bytes, labels: Sequence[str]) -> bool:
    """Spares checking the signature, and fetching the output, of a status that is passed over."""
    with suppress(msgspec.DecodeError):
        state = msgspec.json.decode(sealed, type=_Gist).payload.result.status
        return any(label.startswith(state) for label in labels)
    return True
