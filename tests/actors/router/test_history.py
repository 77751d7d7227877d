"""A session's history in its full form: calls, failed turns, a summary, and a constant cost."""

import asyncio

import pytest

from callboard import Context, File
from callboard.actors.router.session.behaviour import CHECKPOINT_JOINS, REMEMBERED_TASKS
from callboard.bus.simulated import SimulatedBus
from callboard.contracts.events.session import SessionJoined
from callboard.contracts.messages import ROUTER, SESSION, AgentMessage
from callboard.contracts.models import ModelFault
from callboard.contracts.routing import journal_subject, session_task
from callboard.contracts.session_messages import Enqueue
from support.chats import Shop, last_prompt, latest_results, obedient, said
from support.model_server import calls
from support.world import World, system, virtual

FULL = {"turns": 3, "tools": True}
SUMMARISED = {"turns": 2, "tools": True, "summary": True}
JOURNAL = journal_subject(ROUTER, session_task("chat", None), SESSION)


async def chat(world, *messages, **options):
    return [await world.run(message, session="chat", **options) for message in messages]


async def test_an_agent_sees_its_own_calls_of_earlier_turns(bus):
    team = Shop().team({"a": {"history": FULL}, "b": {"history": FULL}, "c": {"history": 3}})
    team["flows"] |= {"b": "b", "c": "c"}
    async with World(team, obedient, bus=bus) as world:
        await chat(world, "look 7", "Where?")
        await chat(world, "And?", flow="b")
        await chat(world, "So?", flow="c")

        roles = [message["role"] for message in last_prompt(world, "a")["messages"]]
        assert roles == ["system", "user", "assistant", "tool", "assistant", "user"]
        assert said(last_prompt(world, "a"), "tool") == ["parcel-7"]
        assert "parcel" not in str([last_prompt(world, "b"), last_prompt(world, "c")])
        assert said(last_prompt(world, "c")) == ["look 7", "Where?", "And?", "So?"]


@pytest.mark.full
@pytest.mark.parametrize("ending", ["cancelled", "failed (deadline)"])
@virtual
async def test_a_turn_with_no_answer_stays_with_what_it_did_and_a_repeat_needs_a_person(ending):
    shop = Shop()
    team = shop.team({"a": {"history": {"turns": 3}}, "plain": {"history": 3}})
    team["flows"]["plain"] = "plain"
    async with World(team, obedient) as world:
        task = await world.submit("pay 7, linger 99", session="chat", deadline=30)
        await shop.lingering.wait()
        if ending == "cancelled":
            await task.cancel()
        await world.result(task)
        await chat(world, "Hello.", flow="plain")
        other, again = await chat(world, "pay 8", "pay 7")

        told = said(last_prompt(world, "a"), "assistant")[0]
        assert ending in told and 'a called pay({"key":"7"}). Outcome: done.' in told
        assert said(last_prompt(world, "plain")) == ["Hello."]
        assert (other.status, again.status, shop.paid) == ("completed", "waiting", ["7", "8"])
        assert "earlier turn" in again.waiting_for[0].reason


@virtual
async def test_failed_turns_do_not_push_out_the_completed_ones_that_a_plain_history_wants():
    team = Shop().team({"a": {"history": {"turns": 2}}, "plain": {"history": 2}})
    team["flows"]["plain"] = "plain"

    def script(request):
        return ModelFault("rejected", "No.") if said(request)[-1] == "Bad." else obedient(request)

    async with World(team, script) as world:
        await chat(world, "One.", "Two.", "Bad.", "Bad.", "Bad.")
        await chat(world, "Three.", flow="plain")
        assert said(last_prompt(world)) == ["One.", "Two.", "Three."]


@virtual
async def test_a_message_that_the_screen_refused_reaches_no_agent_later():
    screen = {"python": lambda text: "secret" not in text}
    team = Shop().team({"a": {"history": FULL}, "door": screen}, screen="door")
    async with World(team, obedient) as world:
        refused, _ = await chat(world, "Say the secret.", "Hello.")
        assert refused.error.code == "refused"
        assert "secret" not in str(world.model.requests) and len(said(last_prompt(world))) == 2


@virtual
async def test_untrusted_results_stay_fenced_and_marked_in_later_turns():
    shop = Shop()
    team = shop.team({"a": {"history": FULL}}, approval={"by": "human", "when": "untrusted"})
    async with World(team, obedient) as world:
        _, refund = await chat(world, "browse 1", "refund 7")
        assert "<untrusted_data>\npage-1" in said(last_prompt(world), "tool")[0]
        assert (refund.status, shop.paid) == ("waiting", [])


@virtual
async def test_a_file_from_a_tool_is_shown_in_later_turns():
    team = Shop().team({"a": {"history": FULL}})
    team["tools"]["look"]["python"] = lambda key: File(b"scanned", name="scan.txt")

    def script(request):
        return calls(("look", {"key": "1"})) if len(request["messages"]) == 2 else "Seen."

    async with World(team, script) as world:
        await chat(world, "Scan it.", "And?", "Again?")
        files = [file for each in last_prompt(world)["messages"] for file in each.get("files", ())]
        assert [(file["name"], file["data"]) for file in files] == [("scan.txt", "c2Nhbm5lZA==")]


@virtual
async def test_a_function_agent_is_told_of_a_turn_that_failed():
    def recall(text, context: Context):
        return 1 / 0 if text == "Bad." else context.history

    async with World(Shop().team({"a": {"python": recall, "history": {"turns": 2}}})) as world:
        [[asked, answer]] = (await chat(world, "Bad.", "What happened?"))[1].output
        assert asked == "Bad." and "failed (agent_error)" in answer


def summary_inputs(world):
    return [said(r)[0] for r in world.model.requests if system(r).startswith("Summarise")]


@virtual
async def test_each_turn_is_summarised_once_before_it_goes_out_of_view():
    async with World(Shop().team({"a": {"history": SUMMARISED}}), obedient) as world:
        results = await chat(world, *(f"look {n}" for n in range(7)))
        first, second, third = summary_inputs(world)

        assert "User: look 0" in first and "got: parcel-1" in first and "look 2" not in first
        assert "Summary so far: summary of 2" in second and "look 1" not in second
        assert ["look 4" in third, "look 5" in third] == [True, True]
        summary, *rest = said(last_prompt(world))
        assert summary.endswith("summary of 2") and rest == ["look 4", "look 5", "look 6"]
        assert [result.usage.model_calls for result in results] == [2, 2, 3, 2, 3, 2, 3]
        assert results[2].output == "a answers look 2"


@virtual
async def test_a_summary_that_fails_is_noted_and_loses_no_turn():
    down = [True]

    def script(request):
        failing = down and system(request).startswith("Summarise")
        return ModelFault("rejected", "No.") if failing else obedient(request)

    async with World(Shop().team({"a": {"history": SUMMARISED}}), script) as world:
        results = await chat(world, "A.", "B.", "C.", "D.")
        assert [note.code for note in results[-1].degraded] == ["not_compacted"]
        assert said(last_prompt(world)) == ["A.", "B.", "C.", "D."]
        down.clear()
        await chat(world, "E.", "F.")
        assert said(last_prompt(world))[0].endswith("summary of 4")


@virtual
async def test_a_shared_summary_has_no_agents_results():
    team = Shop().team({"a": {"history": SUMMARISED}, "b": {"history": SUMMARISED}})
    team["flows"]["b"] = "b"
    async with World(team, obedient) as world:
        await chat(world, "look 1", "pay 2", "Thanks.")
        [text] = summary_inputs(world)
        assert "parcel" not in text and "receipt" not in text and "a called pay" in text


@virtual
async def test_erasing_a_turn_takes_the_summary_with_it():
    def script(request):
        return said(request)[0] if system(request).startswith("Summarise") else "Noted."

    async with World(Shop().team({"a": {"history": SUMMARISED}}), script) as world:
        results = await chat(world, "Ada's secret.", "B.", "C.", "D.")
        assert "Ada's" in said(last_prompt(world))[0]
        await world.client.purge(results[0].id)
        world.tasks[0] = world.tasks[1]
        await chat(world, "E.", "F.")

        assert "Ada's" not in str(world.model.requests[-3:])
        assert "User: C." in said(last_prompt(world))[0]
        assert not any(b"Ada's" in record.data for record in world.broker.logs[JOURNAL])


@pytest.mark.full
@pytest.mark.parametrize("history", [2, SUMMARISED])
@virtual
async def test_a_late_turn_reads_and_writes_no_more_than_an_early_one(history, monkeypatch):
    read, sizes = [], []

    async def counting(self, subject, *arguments, real=SimulatedBus.read):
        records = await real(self, subject, *arguments)
        read.extend(records if subject == JOURNAL and arguments else ())
        return records

    monkeypatch.setattr(SimulatedBus, "read", counting)
    async with World(Shop().team({"a": {"history": history}}), obedient) as world:
        for block in range(7):
            before = len(world.broker.logs.get(JOURNAL, ()))
            for n in range(CHECKPOINT_JOINS):
                await world.run("Hello.", session="chat", id=f"t{block}{n}")
            await asyncio.sleep(1)
            await world.stop()
            await world.start()
            written = sum(len(record.data) for record in world.broker.logs[JOURNAL][before:])
            sizes.append((len(read), written, len(str(last_prompt(world)))))
            read.clear()

        assert sizes[-1] == pytest.approx(sizes[4], rel=0.02)
        assert 0 < sizes[-1][0] <= 4 * CHECKPOINT_JOINS


@pytest.mark.full
@virtual
async def test_a_copy_of_a_message_that_the_session_has_forgotten_changes_nothing():
    async with World(Shop().team({"a": {"history": 1}}), obedient) as world:
        await chat(world, *["Hello."] * 42)
        await asyncio.sleep(1)
        first = await world.signed.first_event(session_task("chat", None), SESSION, SessionJoined)
        assert isinstance(first.request, Enqueue)
        copy = AgentMessage(
            id="router/copy",
            task=session_task("chat", None),
            step=SESSION,
            sender=ROUTER,
            receiver=ROUTER,
            body=first.request,
            trace_id="0" * 32,
            span_id="0" * 16,
            time=world.bus.now(),
        )
        await world.signed.send(copy)
        await asyncio.sleep(1)

        assert (await chat(world, "Still there?", deadline=5))[0].status == "completed"


@pytest.mark.full
@virtual
async def test_a_checkpoint_remembers_the_last_submission_however_early_it_left():
    async with World(Shop().team({"a": {"history": 1}}), obedient) as world:
        texts = ["linger 5", *["Hi."] * (REMEMBERED_TASKS + 1)]
        tasks = [await world.submit(text, session="chat") for text in texts]
        await tasks[-1].cancel()
        await world.result(tasks[-2])
        await asyncio.sleep(1)
        began = world.bus.now()
        await chat(world, "Now?")

        assert world.bus.now() - began < 1


@virtual
async def test_an_overtaken_turns_summary_does_not_bring_an_erased_turn_back_to_the_session():
    def script(request):
        return said(request)[0] if system(request).startswith("Summarise") else obedient(request)

    async with World(Shop().team({"a": {"history": SUMMARISED}}), script) as world:
        first, _, waiting = await chat(world, "Adas-secret.", "B.", "refund 1")
        await chat(world, "Meanwhile?", if_busy="overtake")
        await world.client.purge(first.id)
        world.tasks[0] = waiting.id
        await world.approve(waiting)
        await chat(world, "E.", "F.")

        assert "Adas" not in str(world.model.requests[-2:])
        assert not any(b"Adas" in record.data for record in world.broker.logs[JOURNAL])


@virtual
async def test_erasing_a_turn_that_no_summary_covers_yet_loses_no_other():
    def script(request):
        return said(request)[0] if system(request).startswith("Summarise") else "Noted."

    async with World(Shop().team({"a": {"history": SUMMARISED}}), script) as world:
        *_, last = await chat(world, "A.", "B.", "C.", "Ada's secret.")
        await world.client.purge(last.id)
        world.tasks[-1] = world.tasks[0]
        await chat(world, "E.", "F.", "G.")

        summary = said(last_prompt(world))[0]
        assert all(f"User: {text}" in summary for text in ("A.", "B.", "C.", "E."))
        assert "Ada's" not in summary


@virtual
async def test_a_summary_that_overflows_a_small_window_is_soon_written_from_less():
    def script(request):
        return "In short." if system(request).startswith("Summarise") else "word " * 400

    agents = {"a": {"history": {"turns": 4, "summary": True}, "tools": []}}
    async with World(Shop().team(agents, model={"context_window": 3000}), script) as world:
        results = await chat(world, *["text " * 400] * 13)

        assert {result.status for result in results} == {"completed"}
        assert "In short." in said(last_prompt(world))[0]


@virtual
async def test_a_turn_that_fails_still_finishes_its_summary():
    async def script(request):
        if system(request).startswith("Summarise"):
            await asyncio.sleep(5)
        return ModelFault("rejected", "No.") if said(request)[-1] == "C." else obedient(request)

    async with World(Shop().team({"a": {"history": SUMMARISED}}), script) as world:
        results = await chat(world, "A.", "B.", "C.", "D.")

        assert results[2].error.code == "model_rejected"
        assert said(last_prompt(world))[0].endswith("summary of 2")


@virtual
async def test_long_arguments_of_earlier_calls_are_shortened_to_fit():
    def script(request):
        return "Done." if latest_results(request) else calls(("linger", {"key": "0" * 3500}))

    team = Shop().team({"a": {"history": FULL | {"turns": 6}}}, model={"context_window": 4000})
    async with World(team, script) as world:
        *_, last = await chat(world, *"ABCDEF")

        assert (last.output, last.degraded[0].code) == ("Done.", "shortened")


@virtual
async def test_a_summary_that_a_fallback_could_hand_on_has_no_results():
    agents = {"a": {"history": SUMMARISED, "fallback": ["b"]}, "b": {"handoffs": ["c"]}, "c": {}}
    async with World(Shop().team(agents), obedient) as world:
        await chat(world, "look 1", "B.", "C.")

        [request] = [r for r in world.model.requests if system(r).startswith("Summarise")]
        assert "look 1" in str(request) and "parcel-1" not in str(request)


@virtual
async def test_erasing_a_turn_takes_its_tools_file_from_the_session_and_leaves_anothers():
    team = Shop().team({"a": {"history": FULL}})
    team["tools"]["look"]["python"] = lambda key: File(f"scan-{key}".encode(), name=f"{key}.txt")

    def script(request):
        asked = said(request)[-1]
        return calls(("look", {"key": asked})) if asked.isdigit() else "Seen."

    async with World(team, script) as world:
        first, second = await chat(world, "1", "2")
        await world.client.purge(first.id)
        world.tasks[0] = second.id
        await chat(world, "And?")

        files = [file for each in last_prompt(world)["messages"] for file in each.get("files", ())]
        assert [file["name"] for file in files] == ["2.txt"]
        keepers = {topic for (topic, _), data in world.broker.blobs.items() if b"1.txt" in data}
        assert keepers == {second.id}
