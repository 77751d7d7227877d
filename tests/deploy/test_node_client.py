"""examples/node-client, with no more than a submitter's permissions."""

import asyncio
import json
from contextlib import ExitStack

import nats
import pytest

from callboard._identities.credentials import ADMIN, nkey_seed
from support.deployment import keys, program, start_actors, start_nats
from support.processes import Process, Site, until
from support.servers import free_port

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("node")]

LARGE = "é" * 400_000


class Shop:
    def __init__(self, site, url):
        self.site, self.url = site, url

    def node(self, *arguments, exit_code=0):
        site = self.site
        env = site.env | {"CALLBOARD_HOME": str(site.folder / "out/shop")}
        client = Process([program("node-client"), site.name, *arguments], site.folder, env)
        try:
            assert client.wait() == exit_code, client.stderr
        finally:
            client.kill()
        return client

    def alter(self, subject, change, source=None):
        """Stores what `change` makes of the last message, as the administrator."""

        async def rewrite():
            seed = nkey_seed(self.site.folder / f".callboard/keys/{ADMIN}.key")
            async with await nats.connect(self.url, nkeys_seed_str=seed) as client:
                js, team = client.jetstream(), self.site.name
                stream = f"callboard-{team}-{subject.partition('.')[0]}"
                old = await js.get_last_msg(stream, f"callboard.{team}.{source or subject}")
                target = old.subject if not source else f"callboard.{team}.{subject}"
                await js.publish(target, change(old.data))

        asyncio.run(rewrite())

    def assert_refuses(self, task, reason):
        refused = self.node(task, exit_code=2)
        assert reason in refused.stderr and refused.stdout == ""


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    url = f"nats://127.0.0.1:{free_port()}"
    with ExitStack() as stack, Site(tmp_path_factory.mktemp("node"), "http://127.0.0.1:1") as site:
        (site.folder / "agents.py").write_text(
            "def clerk(text):\n"
            f"    return chr(233) * {len(LARGE)} if text == 'large' else text.upper()\n"
        )
        site.write({"clerk": {"python": "agents.py:clerk"}}, bus=url)
        keys(site, "add", "shop", "--role", "submit")
        keys(site, "export", "out")
        server = start_nats(stack, site.folder, "out/nats-server.conf")
        until(lambda: "Server is ready" in server.stderr, "NATS")
        keys(site, "provision")
        start_actors(site, ["router", "clerk"])
        yield Shop(site, url)


def test_a_signed_task_gets_its_result_and_a_known_id_is_not_reused(shop):
    task, text = "order 17 ✓", 'café ,"payload": 🙂'

    result = shop.node(task, text).result()

    assert (result["id"], result["status"], result["output"]) == (task, "completed", text.upper())
    assert shop.node(task, text).result() == result
    assert "id_conflict" in shop.node(task, "another", exit_code=2).stderr


def test_an_altered_result_is_refused(shop):
    assert shop.node("altered", "pay 10").result()["output"] == "PAY 10"

    shop.alter("status.altered", lambda data: data.replace(b"PAY 10", b"PAY 99"))

    shop.assert_refuses("altered", "not signed by the router")


def test_another_tasks_genuine_result_is_refused(shop):
    shop.node("genuine", "yes")

    shop.alter("status.other", lambda data: data, source="status.genuine")

    shop.assert_refuses("other", "another task's")


def test_a_large_result_arrives_whole_unless_it_was_altered(shop):
    assert shop.node("large", "large").result()["output"] == LARGE
    envelopes = []
    shop.alter("status.large", lambda data: envelopes.append(data) or data)
    (moved,) = json.loads(envelopes[0])["payload"]["blobs"]

    shop.alter(f"blob.large.{moved['blob']}.1", lambda data: data.replace("é".encode(), b"ee"))

    shop.assert_refuses("large", "was altered")
