"""Research and publishing. Files stand in for a website and a mailing list."""

import hashlib
from pathlib import Path
from typing import Any

from callboard import Context


async def researcher(plan: dict[str, Any], context: Context) -> list[dict[str, str]]:
    """The closest passage for each question. Code, so that the writer gets the facts as written."""
    sources = {}
    for question in plan["questions"]:
        found = await context.call("recall", query=f"{plan['job']} {question}")
        sources |= {passage["text"]: passage["source"] for passage in found[:1]}
    return [{"text": text, "source": source} for text, source in sources.items()]


async def publisher(article: dict[str, str], context: Context) -> dict[str, str]:
    """Code, so that the text goes out unchanged, and nobody is notified of a rejected article."""
    published = await context.call("publish", **article)
    await context.call("notify", message=f"Just published: {published['headline']}")
    await context.call("remember", text=f"{article['headline']}\n{article['body']}")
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
