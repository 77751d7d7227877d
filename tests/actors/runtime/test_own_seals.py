import pytest
from msgspec.structs import replace

from callboard.actors.runtime.signed_bus import BadMessageError
from callboard.contracts.messages import Submit
from support.wire import message
from support.world import World, virtual


@virtual
async def test_what_this_process_sealed_is_checked_again_once_the_roster_changes():
    async with World({"agents": {"a": {"instructions": "a"}}}, start=False) as world:
        sealed = world.signed.outgoing(message("alice", "router", Submit("go")), {}).data
        assert (await world.signed.open_message(sealed, "router")).sender == "alice"

        roster = world.keys.roster
        alice = roster.identities["alice"]
        revoked = replace(alice, keys=tuple(replace(key, state="revoked") for key in alice.keys))
        world.keys.roster = replace(roster, identities=roster.identities | {"alice": revoked})

        with pytest.raises(BadMessageError, match="revoked"):
            await world.signed.open_message(sealed, "router")
