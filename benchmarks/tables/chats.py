"""What a person at a chat box waits for: the first text, and a turn late in a conversation."""

import json
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from statistics import median, quantiles

from benchmarks.sites import Bench, Figures, Row, Site
from benchmarks.tables.memory import BUSES, Gateway, serving

LISTENERS = ("python", "gateway")


def first_text(bench: Bench) -> Iterator[Row]:
    replies = 3 if bench.quick else 41

    def measure(system: str, listener: str) -> Figures:
        with bench.site(system, think_seconds=0.3) as site, serving(site) as gateway:
            if listener == "python":
                delays = _job(site, "listen", replies=replies)["delays"]
            else:
                delays = [_chat(gateway) for _ in range(replies)]
        ms = [1000 * each for each in delays[1:]]  # The first loads the model's client.
        ninetieth = quantiles(ms, n=10, method="inclusive")[-1]
        return {"replies": len(ms), "median_ms": median(ms), "p90_ms": ninetieth}

    for system in BUSES:
        for listener in LISTENERS:
            yield Row(system, listener, partial(measure, system, listener))


def _chat(gateway: Gateway) -> float:
    """Return the seconds from the model's first chunk to the client's."""
    body = {"model": "chat", "messages": [{"role": "user", "content": "Hello."}], "stream": True}
    with closing(gateway.send("/v1/chat/completions", json.dumps(body).encode())) as connection:
        lines = [(time.monotonic(), line) for line in connection.getresponse()]
    for at, line in lines:
        chunk = json.loads(line[5:]) if line.startswith(b"data: {") else {}
        if text := chunk.get("choices", [{}])[0].get("delta", {}).get("content"):
            return at - float(text.split()[0])
    raise RuntimeError(f"The chat had no text: {lines}")


def turns(bench: Bench) -> Iterator[Row]:
    long, timed = (20, 2) if bench.quick else (1000, 30)

    def measure(system: str) -> Figures:
        with bench.site(system, chats=True) as site:
            return _job(site, "turns", long=long, timed=timed, monitors=site.server.monitors)

    for system in BUSES:
        yield Row(system, "clerk", partial(measure, system))


def _job(site: Site, job: str, **arguments: object) -> Figures:
    return site.output(site.command("", job, "benchmarks.chats", **arguments))
