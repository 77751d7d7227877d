"""Opens the backend that an address names."""

import os
from collections.abc import Mapping
from pathlib import Path

from callboard.bus.base import Bus, BusError


def is_nats(address: str) -> bool:
    return address.startswith(("nats://", "tls://"))


async def open_bus(
    address: str, team: str, name: str, *, patient: bool, env: Mapping[str, str] = os.environ
) -> Bus:
    """Connect as the identity `name`, with the credentials in `env`.

    A `patient` bus retries through an outage of any length. Any other bus gives up and raises.
    """
    if is_nats(address):
        from callboard.bus.nats.bus import NatsBus

        return await NatsBus.open(address, team, name, patient=patient, env=env)
    if "://" in address:
        raise BusError(
            "bad_bus",
            f"A bus cannot start with {address.partition('://')[0]}://. "
            "Give a nats:// or tls:// URL, or the path of a SQLite file.",
        )
    from callboard.bus.sqlite.bus import SqliteBus

    return await SqliteBus.open(Path(address), team)
