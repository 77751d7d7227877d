import argparse
import asyncio
import json
import logging
import os
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from callboard import CallboardError, Model
from live.checks import CHECKS, Failed, Skipped, Target


def price(text: str) -> dict[str, float]:
    figures = [float(figure) for figure in text.split(",")]
    if len(figures) not in (2, 3):
        raise ValueError(text)
    return dict(zip(("input", "output", "cached_input"), figures, strict=False))


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "scripts/live", description="Checks a model's endpoint with a few small tasks."
    )
    add = parser.add_argument
    add("--base-url", required=True, metavar="URL", help="usually ends in /v1")
    add("--model", required=True, metavar="NAME", help="its name at the server")
    add("--api", choices=("chat", "responses", "messages"), default="chat")
    add("--api-key-env", metavar="VARIABLE", help="holds the key; without it, none is sent")
    add("--price", type=price, metavar="IN,OUT[,CACHED]", help="USD per million tokens")
    add("--options", type=json.loads, metavar="JSON", help="added to the body of each request")
    add("--stream", action="store_true", help="stream every check's replies")
    add("--only", nargs="+", choices=CHECKS, default=list(CHECKS), metavar="CHECK")
    given = parser.parse_args(arguments)
    if not given.base_url.strip() or "$" in given.base_url:  # It could fall back to a provider's.
        parser.error("--base-url needs a URL")
    if given.api_key_env and not os.environ.get(given.api_key_env):
        parser.error("the variable that --api-key-env names is not set")
    return given


async def run(target: Target, names: list[str]) -> bool:
    """Print a line for each check, and return whether none failed."""
    verdicts = []
    for name in names:
        try:
            verdict, why = "pass", await CHECKS[name](target)
        except Skipped as reason:
            verdict, why = "skipped", str(reason)
        except (Failed, CallboardError) as reason:
            verdict, why = "fail", str(reason)
        print(f"{name:7}{verdict:8}{' '.join(why.split())}", flush=True)
        verdicts.append(verdict)
    return "fail" not in verdicts


def main(arguments: list[str]) -> int:
    given = parse(arguments)
    model = Model(
        given.model,
        base_url=given.base_url,
        api=given.api,
        api_key_env=given.api_key_env,
        price=given.price,
        options=given.options,
        stream=given.stream,
        timeout=120,
    )
    # A team reads .env, and keeps its keys, in the current folder.
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        return 0 if asyncio.run(run(Target(model, Path(folder)), given.only)) else 1


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    sys.exit(main(sys.argv[1:]))
