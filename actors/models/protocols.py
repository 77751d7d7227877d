"""The table of wire protocols."""

from callboard.actors.models.adapter import Adapter
from callboard.actors.models.chat.adapter import CHAT
from callboard.actors.models.messages import MESSAGES
from callboard.actors.models.responses import RESPONSES
from callboard.contracts.team import ModelSpec

ADAPTERS = {"chat": CHAT, "responses": RESPONSES, "messages": MESSAGES}


def adapter_of(spec: ModelSpec) -> Adapter:
    return ADAPTERS["chat" if spec.local else spec.api]
