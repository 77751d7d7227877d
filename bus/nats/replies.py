"""What JetStream's error codes mean for us, and the errors that users see for them."""

import re
from typing import Any

from callboard.bus.base import BusError

Reply = dict[str, Any]
STREAM_NOT_FOUND = 10059
NO_SUITABLE_PEERS = 10005
ELECTION_SECONDS = 4
"""Followers wait at least this long for their leader before they elect another."""
_NO_JETSTREAM = {10039, 10076}
_TRY_AGAIN = {NO_SUITABLE_PEERS, 10008, 10009, 10040, 10118, 10158, 10167}
_STORE_FAILED = 10077
_ROOM_CURES = {
    10002: "Raise the account's storage limit",
    10023: "Raise the server's max_file_store",
    10026: "Raise the account's limit on consumers",
    10027: "Raise the account's limit on streams",
    10028: "Raise the server's or the account's memory limit",
    10047: "Raise the server's or the account's storage limit",
    _STORE_FAILED: "Raise the stream's max_bytes or free disk space",
}


def error_code(reply: Reply) -> int:
    return int(reply["error"].get("err_code", -1)) if "error" in reply else 0


def is_transient(reply: Reply) -> bool:
    return error_code(reply) in _TRY_AGAIN and not is_full(reply)


def is_leaderless(reply: Reply) -> bool:
    """While a stream has no leader, any replica tells its own state, which may be behind."""
    return "state" in reply and "cluster" in reply and not reply["cluster"].get("leader")


def has_quorum(info: Reply) -> bool:
    """A leader that is cut off goes on answering for a stream, though it may have a successor."""
    followers = info.get("cluster", {}).get("replicas") or []
    heard = sum(0 < each["active"] < ELECTION_SECONDS * 10**9 for each in followers)
    return 2 * (heard + 1) > len(followers) + 1


def is_full(reply: Reply) -> bool:
    if error_code(reply) == NO_SUITABLE_PEERS:  # A cluster's way to refuse a stream for its size.
        description = reply["error"].get("description", "")
        return "insufficient storage" in description and "offline" not in description
    return error_code(reply) in _ROOM_CURES


def refusal(reply: Reply) -> BusError:
    description, code = reply["error"].get("description"), error_code(reply)
    if is_full(reply):
        stream = f" in {reply['stream']}" if reply.get("stream") else ""
        return BusError(
            "store_full",
            f"NATS cannot store more{stream} ({description}). "
            f"{_ROOM_CURES.get(code, _ROOM_CURES[10047])}, or make room with `callboard purge`. "
            "Everything that was acknowledged is kept.",
        )
    if code in _NO_JETSTREAM:
        return BusError(
            "bus_unusable",
            f"NATS says: {description}. Start it with `-js`, or see in its log why JetStream "
            "stopped. Through a leaf node, set CALLBOARD_NATS_DOMAIN.",
        )
    return BusError("bus_unusable", f"NATS refused a request: {description}. See its log.")


def forbidden(action: str) -> BusError:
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
