"""The table of wire protocols."""

from callboard.actors.models.adapter import Adapter
from callboard.actors.models.chat.adapter import CHAT
from callboard.contracts.team import ModelSpec

ADAPTERS = {"chat": CHAT}


def adapter_of(spec: ModelSpec) -> Adapter:
    """The protocol that a model is called in. The team file has no key to choose another."""
    return ADAPTERS["chat"]
