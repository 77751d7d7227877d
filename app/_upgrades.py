"""Finds work that waits because no running replica can read its format version."""

from collections.abc import Sequence
from contextlib import suppress

from callboard.actors.runtime.post import BadMessageError, Post
from callboard.bus.base import BusError
from callboard.contracts.base import Frozen
from callboard.contracts.messages import ROUTER
from callboard.contracts.routing import LANES
from callboard.contracts.signals import Heartbeat
from callboard.contracts.versions import VERSION, TooNewError

OLDEST_EXAMINED = 20
"""A postponed message keeps its place, so it is soon among the oldest of its lane."""


class Upgrade(Frozen, frozen=True, omit_defaults=False):
    actor: str
    reads: int
    """The highest format version that a running replica reads; with none, this process."""
    needs: int
    message: str


async def upgrade_for(post: Post, actor: str, replicas: Sequence[Heartbeat]) -> Upgrade | None:
    reads = max((replica.reads for replica in replicas), default=VERSION)
    needs = max((replica.needs for replica in replicas), default=0)
    # The first release's heartbeats do not say what it has postponed, so look in its inbox.
    if reads < VERSION or (actor == ROUTER and not replicas):
        with suppress(BusError):  # With NATS permissions, only the router's inbox can be read.
            needs = max(needs, await _highest_waiting(post, actor))
    if needs <= reads:
        return None
    message = (
        f"Work for {actor} has format version {needs}, and {actor} reads up to {reads}. "
        f"Upgrade callboard where {actor} runs. Nothing is lost: the work waits until then."
    )
    return Upgrade(actor, reads, needs, message)


async def _highest_waiting(post: Post, actor: str) -> int:
    versions = [0]
    for lane in LANES:
        for sealed in await post.bus.peek(actor, lane, OLDEST_EXAMINED):
            try:
                versions.append((await post.open_message(sealed, actor)).version)
            except TooNewError as error:
                versions.append(error.needs)
            except BadMessageError:
                continue
    return max(versions)
