"""The client that `context.openai()` returns. It has no connection: its transport asks the agent.

`requests` maps either of OpenAI's APIs to the neutral form, and `replies` maps the answer back.
"""

from callboard.actors.agent.openai_client.client import GuestClient

__all__ = ["GuestClient"]
