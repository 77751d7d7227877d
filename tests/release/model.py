"""The model that the stored tasks began with, and are finished with."""

from support.model_server import calls, echo

FIRST_CALLS = {"clerk": ("refund", {"order": "17"}), "herald": ("notify", {"text": "hello"})}


def answer(request):
    agent, last = request["messages"][0]["content"], request["messages"][-1]
    if last["role"] == "tool":
        return f"{agent} saw {last['content']}"
    return calls(FIRST_CALLS[agent]) if agent in FIRST_CALLS else echo(request)
