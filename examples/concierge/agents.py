"""The agent that turns a photo into a claim. Models read and look, and a person decides."""

from typing import Any

from callboard import Context, ToolError

QUESTION = "Describe this image in one sentence."


async def claim(message: dict[str, Any], context: Context) -> str:
    said = [*(earlier for earlier, _ in context.history), message]
    found = await context.ask("reader", "\n".join(map(_text, said)))
    if found["order"] is None:
        return "Which order is this about? Please send the photo again, with the order's number."
    photo = message["files"][0]
    seen = await context.ask("inspector", {"text": QUESTION, "files": [photo]})
    try:
        return str(await context.call("refund", number=found["order"], photo=photo, seen=seen))
    except ToolError as error:
        return f"No refund was paid. {error}"


def _text(message: Any) -> str:
    return str(message.get("text", "") if isinstance(message, dict) else message)
