"""Runs the A2A TCK against `callboard serve`, on loopback.

    .venv/bin/python tests/app/gateway/a2a/tck/run.py TCK_FOLDER TCK_PYTHON [PYTEST ARGUMENT...]

The TCK sends no token, and uses a message's id to say what the agent should do, so that different
messages share an id. A proxy adds the token, turns the id into a skill, and makes it unique.
Replies pass through unchanged.
"""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import tempfile
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread

from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer

CALLBOARD = Path(sys.executable).with_name("callboard")
SKILL = re.compile(r"tck-(artifact-file-url|artifact-(?:file|text|data)|input-required)-")
HOP_BY_HOP = {"host", "connection", "content-length", "transfer-encoding"}
OPTIONS = ["tests/compatibility", "--transport=jsonrpc,http_json", "-m", "must", "-q"]
LEFT_OUT = "not grpc and not push and not TestMessageResponse"
"""See docs/reference/a2a.md. Tests of push name outside hosts, and listen on every interface."""


def adapted(body):
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        call = json.loads(body)
        message = call.get("params", call)["message"]
        if skill := SKILL.match(message["messageId"]):
            message.setdefault("metadata", {})["skill"] = skill[1].replace("-", "_")
        message["messageId"] += uuid.uuid4().hex
        return json.dumps(call).encode()
    return body


def passed_on(headers):
    return {name: value for name, value in headers.items() if name.lower() not in HOP_BY_HOP}


def proxy(session, url, token):
    async def forward(request):
        added = {"Authorization": f"Bearer {token}", "X-Forwarded-Host": request.host}
        headers, body = passed_on(request.headers) | added, adapted(await request.read())
        target = url + request.raw_path
        async with session.request(request.method, target, data=body or None, headers=headers) as r:
            response = web.StreamResponse(status=r.status, headers=passed_on(r.headers))
            await response.prepare(request)
            async for chunk in r.content.iter_any():
                await response.write(chunk)
        return response

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", forward)
    return app


@contextmanager
def gateway():
    """Yields its URL and a token."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("team.yaml", "agents.py"):
            shutil.copy(Path(__file__).with_name(name), folder)
        command = [CALLBOARD, "serve", "--port", "0"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True) as server:
            try:
                for line in server.stderr:
                    if url := re.search(r"http://127\.0\.0\.1:\d+", line):
                        break
                    print(line, end="", file=sys.stderr)
                else:
                    sys.exit("The gateway did not start.")
                Thread(target=show_problems, args=[server.stderr], daemon=True).start()
                command = [CALLBOARD, "keys", "token", "operator"]
                yield url[0], subprocess.check_output(command, cwd=folder, text=True).strip()
            finally:
                server.terminate()
                server.wait()


def show_problems(log):
    sys.stderr.writelines(line for line in log if '"level": "info"' not in line)


async def main(tck, python, *arguments):
    with gateway() as (url, token):
        async with ClientSession() as session, TestServer(proxy(session, url, token)) as site:
            options = [*OPTIONS, "-k", LEFT_OUT, f"--sut-host={site.make_url('')}", *arguments]
            run = await asyncio.create_subprocess_exec(python, "-m", "pytest", *options, cwd=tck)
            return await run.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
