"""A team whose tasks put their input everywhere that text can go, and ways to look for it."""

from callboard._api.client import Client
from callboard._hosting.connection import Connection
from callboard._hosting.deployment import Deployment
from callboard._tasks.service import TaskService
from callboard.actors.runtime.keys import Keyring
from callboard.actors.runtime.signed_bus import SignedBus
from support.model_server import calls, echo
from support.world import system


def refund(note: str) -> str:
    """Pay money back."""
    return f"Paid for {note}"


TEAM = {
    "tools": {
        "refund": {"python": refund, "approval": "human"},
        "write_file": {"roots": ["work/{{ task_id }}/drafts"]},
    },
    "agents": {
        "a": {"instructions": "a", "history": 3},
        "b": {"instructions": "b"},
        "clerk": {"instructions": "clerk", "tools": ["refund", "write_file"]},
    },
    "flows": {
        "main": ["a"],
        "wide": [{"parallel": ["a", "b"]}],
        "acting": ["clerk"],
        "gated": [{"gate": "blocking"}, "a"],
        "reviewed": [{"gate": "advisory"}, "a"],
    },
}


def script(request):
    """`a` answers from its latest input alone, so that no exchange quotes another."""
    last = request["messages"][-1]
    if system(request) == "a":
        return f"re {last['content']}"
    if system(request) == "clerk" and last["role"] == "user":
        draft = {"path": "work/{{ task_id }}/drafts/note.txt", "text": last["content"]}
        return calls(("write_file", draft), ("refund", {"note": last["content"]}))
    return echo(request)


def everything(world):
    """All that the simulated bus holds."""
    broker = world.broker
    return str((broker.logs, broker.statuses, broker.blobs, broker.inboxes, broker.signals))


def client_on(world, bus, *keys):
    """A client with only these keys, the first of which is its own."""
    signers = {name: world.keys.signer(name) for name in keys}
    signed = SignedBus(bus, Keyring(world.name, world.keys.roster, signers))
    deployment = Deployment(world.definition, world.plans)
    return Client(TaskService(deployment, Connection(signed, keys[0])))
