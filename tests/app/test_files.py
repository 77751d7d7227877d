"""Files in inputs, arguments, results and outputs."""

import dataclasses
import json
import random
from base64 import b64encode

import pytest
from pydantic import BaseModel, model_validator

from callboard import CallboardError, Context, File
from callboard._operations.retention import purge
from callboard._simulation.replay import replay_record
from callboard.actors.runtime.records import read_record
from callboard.contracts.events.assignment import ModelRequested
from callboard.contracts.files import MAX_FILE_BYTES
from callboard.contracts.messages import Submit
from callboard.contracts.models import ModelFault
from callboard.observability.record import write_record
from support.files import PDF, PNG, pdf, png
from support.model_server import calls
from support.world import World, by_agent, in_turn, tool_results, until, user, virtual

PICTURE, DOCUMENT = File(PNG, name="a.png"), File(PDF, name="a.pdf")
INLINE = {"$file": {"name": "a.png", "media_type": "image/png", "data": b64encode(PNG).decode()}}
ECHO = {"agents": {"a": {"python": lambda value: value}}}


def ref(stored):
    return stored["$file"]["ref"]


def shown(request):
    return [file["name"] for message in request["messages"] for file in message.get("files", ())]


class Scan(BaseModel):
    page: File
    extra: object = None


@dataclasses.dataclass
class Pages:
    pages: list[File]


@pytest.mark.parametrize(
    ("file", "media_type", "name"),
    [
        (File(PNG), "image/png", "file.png"),
        (File(b"a,b", name="A.CSV"), "text/csv", "A.CSV"),
        (File(b"x", "Text/Plain; charset=utf-8"), "text/plain", "file.txt"),
        (File(PNG, name="a.jpg"), "image/png", "a.jpg"),
        (File("naïve: 1".encode(), name="a.toml"), "text/plain", "a.toml"),
        (File(b"\x1f\x8b\x08\x00", name="a.csv.gz"), "application/gzip", "a.csv.gz"),
        (File(b""), "application/octet-stream", "file.bin"),
    ],
)
def test_a_file_works_out_its_type_and_name(file, media_type, name):
    assert (file.media_type, file.name) == (media_type, name)


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda: File("a.png"), "bad_file"),
        (lambda: File(PNG, "image/png\r\nX: 1"), "bad_file"),
        (lambda: File.read("/no/such/file.png"), "bad_file"),
        (lambda: File(bytes(MAX_FILE_BYTES + 1)), "too_large"),
    ],
)
def test_a_bad_file_is_refused(make, code):
    with pytest.raises(CallboardError) as refusal:
        make()

    assert refusal.value.code == code


@pytest.mark.parametrize("given", [PICTURE, INLINE])
async def test_a_file_passes_through_and_is_stored_once(given, bus):
    seen = []
    agents = {name: {"python": lambda value: seen.append(value) or value} for name in "ab"}
    async with World({"agents": agents, "flows": {"main": ["a", "b"]}}, bus=bus) as world:
        result = await world.run({"deep": [given]})
        [stored] = result.output["deep"]
        sealed = await read_record(world.signed, result.id)

        assert seen == [{"deep": [PICTURE]}] * 2
        assert stored == {
            "$file": {
                "name": "a.png",
                "media_type": "image/png",
                "size": len(PNG),
                "ref": ref(stored),
            }
        }
        assert (await world.client.task(result.id).file(ref(stored))).data == PNG
        assert write_record(sealed, world.keys.roster).count(INLINE["$file"]["data"]) == 1


@pytest.mark.parametrize(
    "value", [Scan(page=PICTURE, extra=[DOCUMENT]), Pages([PICTURE, DOCUMENT])]
)
@pytest.mark.parametrize("declared", [True, False])
@virtual
async def test_a_file_in_a_model_or_dataclass_reaches_the_next_function(value, declared):
    def take(given):
        return given == value and "same"

    take.__annotations__["given"] = type(value)
    first = {"python": lambda _: value, "output": type(value) if declared else None}
    team = {"agents": {"a": first, "b": {"python": take}}, "flows": {"main": ["a", "b"]}}
    async with World(team) as world:
        assert (await world.run()).output == "same"


@virtual
async def test_a_function_agent_gives_files_to_tools_and_delegates_and_gets_them_back():
    def twice(file: File):
        return File(file.data * 2, name="b.png")

    async def lead(_, context: Context):
        doubled = await context.call("twice", file=PICTURE)
        return [len(doubled.data), await context.ask("size", [doubled])]

    agents = {
        "lead": {"python": lead, "tools": ["twice"], "delegates": ["size"]},
        "size": {"python": lambda files: len(files[0].data)},
    }
    team = {"agents": agents, "tools": {"twice": {"python": twice}}, "flows": {"main": "lead"}}
    async with World(team) as world:
        assert (await world.run()).output == [2 * len(PNG)] * 2


def scanning():
    def size(file: File):
        return len(file.data)

    tools = {"scan": {"python": lambda: PICTURE, "effect": "read"}, "size": {"python": size}}
    script = in_turn(
        calls(("scan", {})),
        lambda request: calls(("size", {"file": json.loads(tool_results(request)[0])})),
        lambda request: tool_results(request)[-1],
    )
    return World({"agents": {"a": {"tools": list(tools)}}, "tools": tools}, script)


@virtual
async def test_a_model_sees_a_tools_file_and_can_pass_it_on():
    async with scanning() as world:
        assert (await world.run(DOCUMENT)).output == str(len(PNG))
        assert shown(world.model.requests[-1]) == ["a.pdf", "a.png"]


@virtual
async def test_a_task_with_files_replays(tmp_path):
    async with scanning() as world:
        result = await world.run(DOCUMENT)
        sealed = await read_record(world.signed, result.id)
        (tmp_path / "record.json").write_text(write_record(sealed, world.keys.roster))

        replayed = replay_record(tmp_path / "record.json", lambda: world.service.deployment)
        assert replayed.output == result.output


@virtual
async def test_a_ref_from_another_task_and_a_near_miss_stay_plain_json():
    near = {"$file": INLINE["$file"] | {"more": 1}}
    async with World({"agents": {"a": {"python": lambda x: [x, repr(x)]}}}) as world:
        stored = (await world.run(PICTURE)).output[0]
        for value in (stored, near):
            result = await world.run(value)
            assert result.output == [value, repr(value)]

        with pytest.raises(CallboardError, match="has no file"):
            await world.client.task(result.id).file(ref(stored))


@pytest.mark.parametrize("way", ["tool", "typed tool", "output"])
@virtual
async def test_an_agent_cannot_use_a_file_of_the_task_that_it_was_never_given(way):
    seen = []

    def typed(file: File):
        seen.append(file)

    def take(file):
        seen.append(file)

    def guess(request):
        stored = json.loads(user(world.model.requests[0]))
        done = way == "output" or tool_results(request)
        return stored if done else calls(("take", {"file": stored}))

    agents = {
        "holder": {"instructions": "holder"},
        "other": {"instructions": "other", "tools": ["take"], "output": {"type": "object"}},
        "last": {"python": take},
    }
    tools = {"take": {"python": typed if way == "typed tool" else take}}
    team = {"agents": agents, "tools": tools, "flows": {"main": list(agents)}}
    async with World(team, by_agent(holder="Nothing.", other=guess)) as world:
        assert (await world.run(PICTURE)).status == "completed"

    assert {type(each) for each in seen} == {dict}


async def test_a_session_and_a_fork_keep_their_own_copies(bus):
    agents = {"a": {"history": 2}, "b": {"python": lambda _: DOCUMENT}, "c": ECHO["agents"]["a"]}
    async with World(
        {"agents": agents, "flows": {"main": list(agents)}}, lambda _: "ok", bus=bus
    ) as world:
        first = await world.run(PICTURE, session="s")
        cutoff = world.bus.now()
        forked = await world.result(await world.fork(first.id, "again", "c"))
        assert (await purge(world.service, cutoff, dry_run=False)).tasks == 1

        assert (await world.run("And now?", session="s")).status == "completed"
        assert shown(world.model.requests[-1]) == ["a.png", "a.pdf"]
        assert await world.client.task("again").file(ref(forked.output)) == DOCUMENT


@pytest.mark.parametrize("step", [{"wait": "go"}, {"gate": "blocking"}], ids=["signal", "gate"])
@virtual
async def test_a_fork_keeps_a_file_that_a_signal_or_a_person_gave(step):
    def size(document: File) -> int:
        return len(document.data)

    async with World({"agents": {"a": {"python": size}}, "flows": {"main": [step, "a"]}}) as world:
        id, client = (await world.run()).id, world.client
        await (
            client.signal(id, "go", DOCUMENT) if "wait" in step else client.approve(id, DOCUMENT)
        )
        assert (await client.task(id).result()).output == len(DOCUMENT.data)

        forked = await world.result(await world.fork(id, "again", "a"))
        assert (forked.error, forked.output) == (None, len(DOCUMENT.data))


@pytest.mark.parametrize(
    ("data", "least", "most"),
    [
        (png(900, 900, random.Random(0).randbytes(810_000)), 3000, 4000),
        (png(4000, 4000), 20_000, 21_000),
        (pdf(3), 18_000, 19_000),
        (b"%PDF-1.7 broken" * 1000, 15_000, 16_000),
    ],
    ids=["heavy image", "large image", "pdf", "broken pdf"],
)
@virtual
async def test_a_reservation_follows_pixels_and_pages_and_not_bytes(data, least, most):
    async with World({"agents": {"a": {}}, "budget": {"tokens": 30_000}}, lambda _: "ok") as world:
        result = await world.run(File(data))
        [requested] = await world.events(result.id, ModelRequested)

        assert least < requested.reserved.tokens < most


@virtual
async def test_a_file_published_inline_on_the_bus_is_not_shown_as_text():
    async with World({"agents": {"a": {}}}, lambda _: "ok") as world:
        await world.signed.send(world.service.requests.message("t", Submit(INLINE), "a" * 32))
        await until(lambda: world.model.requests)

        [request] = world.model.requests
        assert (shown(request), INLINE["$file"]["data"] in user(request)) == (["a.png"], False)


@virtual
async def test_only_a_task_with_files_needs_the_second_format():
    async with World(ECHO) as world:
        records = [await world.record((await world.run(each)).id) for each in ("text", PICTURE)]

        versions = [{log[0].version for log in each.journals.values()} for each in records]
        assert versions == [{1}, {2}]


@virtual
async def test_data_that_is_not_base64_is_refused_at_submission():
    async with World(ECHO) as world:
        with pytest.raises(CallboardError, match="not base64"):
            await world.submit({"$file": INLINE["$file"] | {"data": "data:image/png;base64,AA"}})


@virtual
async def test_a_file_written_into_text_by_a_template_or_a_model_is_still_shown():
    def boss(request):
        asked = calls(("reader", {"task": f"Read this: {user(request)}"}))
        return "Done." if tool_results(request) else asked

    agents = {"boss": {"instructions": "boss", "delegates": ["reader"]}, "reader": {}, "last": {}}
    flow = [
        {"agent": "boss", "input": "Total of {{ input }}?"},
        {"agent": "last", "input": "{{ input }}"},
    ]
    async with World({"agents": agents, "flows": {"main": flow}}, by_agent(boss=boss)) as world:
        await world.run(PICTURE)

        assert [shown(request) for request in world.model.requests] == [["a.png"]] * 4


@pytest.mark.parametrize(
    "fault", [ModelFault("rejected", "No.", about_a_file=True), ModelFault("overflow", "Long.")]
)
@virtual
async def test_a_file_that_the_model_cannot_take_does_not_break_the_session(fault):
    agents = {"a": {"history": 2}, "b": {"python": lambda _: DOCUMENT}}
    team = {"agents": agents, "flows": {"main": ["a", "b"]}}
    async with World(team, lambda request: fault if shown(request) else "ok") as world:
        results = [await world.run(input, session="s") for input in ("one", "two", PICTURE)]

        assert [result.status for result in results] == ["completed", "completed", "failed"]
        assert [note.code for note in results[1].degraded] == ["shortened"]


@virtual
async def test_a_result_that_no_model_can_read_is_only_named():
    tools = {"pack": {"python": lambda: File(b"PK\x03\x04\x00\xff", name="a.zip")}}
    script = in_turn(
        calls(("pack", {})), lambda request: str([shown(request), *tool_results(request)])
    )
    async with World({"agents": {"a": {"tools": ["pack"]}}, "tools": tools}, script) as world:
        output = (await world.run()).output

        assert (output[:3], "a.zip" in output) == ("[[]", True)


@virtual
async def test_a_person_can_give_a_file_at_a_gate_and_in_an_edit():
    def name_of(file: File):
        return [file.name, file]

    async def lead(file, context: Context):
        return [file.name, *await context.call("name_of", file=file)]

    team = {
        "agents": {"a": {"python": lead, "tools": ["name_of"]}},
        "tools": {"name_of": {"python": name_of, "approval": "human"}},
        "flows": {"main": [{"gate": "blocking"}, "a"]},
    }
    async with World(team) as world:
        result = await world.approve(
            await world.approve(await world.run(), PICTURE), {"file": DOCUMENT}
        )

        assert result.output[:2] == ["a.png", "a.pdf"]
        assert await world.client.task(result.id).file(ref(result.output[2])) == DOCUMENT


@virtual
async def test_a_file_that_a_validator_makes_is_stored():
    class Drawn(BaseModel):
        size: int
        picture: File | None = None

        @model_validator(mode="after")
        def draw(self):
            self.picture = File(png(self.size, self.size), name="a.png")
            return self

    def copy(drawn: Drawn):
        return drawn.picture.data == PNG

    team = {
        "agents": {"a": {"output": Drawn, "tools": ["copy"]}},
        "tools": {"copy": {"python": copy}},
    }
    script = in_turn(calls(("copy", {"drawn": {"size": 4}})), {"size": 4})
    async with World(team, script) as world:
        result = await world.run()

        assert tool_results(world.model.requests[-1]) == ["true"]
        assert await world.client.task(result.id).file(ref(result.output["picture"])) == PICTURE


@virtual
async def test_a_reference_refuses_a_file():
    async def keep(_, context: Context):
        return await context.make_ref([PICTURE])

    async with World({"agents": {"a": {"python": keep}}}) as world:
        assert (await world.run()).error.code == "bad_file"


@pytest.mark.parametrize("agent", [{}, {"tools": ["read_ref"]}])
@virtual
async def test_a_question_about_files_is_plain_text_unless_they_can_be_passed_on(agent):
    async with World({"agents": {"a": agent}}, lambda _: "ok") as world:
        await world.run({"text": "What is it?", "files": [PICTURE]})

        [request] = world.model.requests
        assert (shown(request), user(request) == "What is it?") == (["a.png"], not agent)
