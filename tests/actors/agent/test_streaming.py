"""Streamed text, as a listener to `task.events()` gets it."""

import asyncio

from callboard.contracts.models import ModelFault, ModelReply
from support.world import World, until, virtual

TEAM = {"agents": {"a": {"instructions": "A"}}}
WORDS = [f"{n} " for n in range(100)]
BROKEN = ModelFault("transient", "The stream ended early.")


class Speaker:
    """Each call says its words, ten a second, and then ends as given."""

    def __init__(self, *turns):
        self.turns, self.said = list(turns), 0

    async def complete(self, request, on_text):
        words, outcome = self.turns.pop(0)
        for word in words:
            on_text(word)
            self.said += 1
            await asyncio.sleep(0.1)
        return outcome or ModelReply("".join(words))


async def start(world, speaker):
    world.model = speaker
    await world.start()
    return await world.submit()


async def drafts(task, after=0):
    """The text between resets."""
    texts = [""]
    async for event in task.events(after):
        if event.type == "text.reset":
            texts.append("")
        elif event.type == "text":
            texts[-1] += event.data["text"]
    return texts


@virtual
async def test_a_listener_who_comes_late_gets_the_text_from_its_start():
    async with World(TEAM, start=False) as world:
        task = await start(world, speaker := Speaker((WORDS, None)))
        early = asyncio.create_task(drafts(task))
        await until(lambda: speaker.said > 50)
        assert await drafts(task) == await early == ["".join(WORDS)]


@virtual
async def test_the_first_piece_waits_for_no_other():
    async with World(TEAM, start=False) as world:
        async for event in (await start(world, Speaker((WORDS[:2], None)))).events():
            if event.type == "step.dispatched":
                began = event.data["time"]
            elif event.type == "text":
                break
        assert world.bus.now() - began < 0.001


@virtual
async def test_a_listener_who_resumes_is_told_to_drop_what_it_had():
    async with World(TEAM, start=False) as world:
        task = await start(world, Speaker((WORDS, None)))
        async for event in task.events():
            if event.type == "text":
                break
        assert await drafts(task, after=event.seq) == ["", "".join(WORDS)]


@virtual
async def test_a_failed_call_is_taken_back_even_if_no_text_follows():
    async with World(TEAM, start=False) as world:
        task = await start(world, Speaker((["Hal", "f"], BROKEN), ([], ModelReply("Whole"))))
        assert await drafts(task) == ["Half", ""]


@virtual
async def test_a_fallback_that_does_not_stream_takes_the_text_back():
    agents = {"a": {"timeout": 0.25, "fallback": "rules"}, "rules": {"python": lambda input: "ok"}}
    async with World({"agents": agents, "flows": {"main": "a"}}, start=False) as world:
        task = await start(world, Speaker((WORDS, None)))
        assert await drafts(task) == ["0 1 2 ", ""]


@virtual
async def test_text_starts_afresh_after_a_kill():
    async with World(TEAM, start=False) as world:
        speaker = Speaker((WORDS, None), (["Again"], None))
        listening = asyncio.create_task(drafts(await start(world, speaker)))
        await until(lambda: speaker.said > 3)
        await world.stop()
        await world.start()
        first, second = await listening

    assert first.startswith("0 1 ")
    assert second == "Again"
