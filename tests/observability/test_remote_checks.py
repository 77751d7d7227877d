import asyncio

from callboard.observability.audit import audit
from callboard.observability.timeline import timeline
from support.remote import URL, FakeRemote
from support.world import World, virtual


@virtual
async def test_only_the_checks_with_news_are_shown_and_a_question_shows_as_waiting(monkeypatch):
    async def work(task):
        await asyncio.sleep(60)
        return [await task.ask({"text": "Which court?"})]

    async def assignment():
        return next(n for n in timeline(await world.record("t")).walk() if n.kind == "assignment")

    remote = FakeRemote(monkeypatch, work)
    async with World({"agents": {"legal": {"a2a": URL}}}) as world:
        waiting = await world.run(id="t")
        await asyncio.sleep(60)
        assert (await assignment()).status == "waiting"
        await world.approve(waiting, "Lyon")
        calls = [node for node in (await assignment()).children if node.kind == "tool"]
        audited = [line for line in audit(await world.record("t")) if line.kind == "tool_call"]

    names = [call.name.removeprefix("legal.") for call in calls]
    assert names == ["card", "send", "check", "check", "ask", "reply", "check"]
    assert len(audited) > 24 and remote.count("GetTask") > 24
