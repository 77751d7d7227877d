"""Publishing. Files stand in for a website and a mailing list."""

import hashlib
from pathlib import Path

from callboard import Context


async def publisher(article: dict[str, str], context: Context) -> dict[str, str]:
    """Code, so that the text goes out unchanged, and nobody is notified of a rejected article."""
    published = await context.call("publish", **article)
    await context.call("notify", message=f"Just published: {published['headline']}")
    return published


def publish(headline: str, body: str, context: Context) -> dict[str, str]:
    """Publish an article."""
    return {"headline": headline, "path": _save("published", f"# {headline}\n\n{body}", context)}


def notify(message: str, context: Context) -> str:
    """Send a notification to every subscriber."""
    return _save("outbox", message, context)


def _save(folder: str, text: str, context: Context) -> str:
    """Named after the call, so a repeat after a crash leaves one file."""
    name = f"{folder}/{hashlib.sha256(context.idempotency_key.encode()).hexdigest()[:16]}.md"
    path = Path(__file__).parent / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"{text}\n", encoding="utf-8")
    return name
