"""`DELETE /v1/tasks`."""

import pytest

from support.gateway import Gateway, refusal

TEAM = {
    "agents": {"a": {"instructions": "A", "history": 5}},
    "flows": {"main": "a", "gated": [{"gate": "blocking"}, "a"]},
}


async def test_a_finished_task_is_erased_once_and_then_is_gone(tmp_path):
    async with Gateway(tmp_path, TEAM) as gateway:
        await gateway.run(id="a/b", by="alice")
        await gateway.run(id="asks", flow="gated")
        boss, path = gateway.http("boss"), "/v1/tasks/a%2Fb"

        assert refusal(await gateway.http("alice").delete(path)) == (403, "forbidden")
        assert refusal(await boss.delete("/v1/tasks/asks")) == (409, "unfinished")
        assert refusal(await boss.delete("/v1/tasks/typo")) == (404, "unknown_task")
        assert [(await boss.delete(path)).json()["tasks"] for _ in range(2)] == [1, 0]
        assert refusal(await boss.get(path)) == (410, "purged")


@pytest.mark.full
async def test_a_request_that_could_erase_more_than_was_meant_is_refused(tmp_path):
    async with Gateway(tmp_path, TEAM) as gateway:
        for session in ("one", "two"):
            await gateway.run(id=session, session=session, tenant="acme")
        boss = gateway.http("boss")

        for rest in ("", "/", "?tenant=", "?tenant=acme&status=failed", "/acme%2Fone?dry_run=1"):
            assert refusal(await boss.delete(f"/v1/tasks{rest}")) == (400, "bad_request"), rest

        assert (await boss.delete("/v1/tasks?tenant=acme&session=one")).json()["tasks"] == 1
        assert [task.id for task in await gateway.client.tasks()] == ["acme/two"]
