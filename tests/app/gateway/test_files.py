import json
from base64 import b64encode
from urllib.parse import quote, unquote

import pytest

from support.files import png
from support.gateway import Gateway, refusal

PNG = png()
BASE64 = b64encode(PNG).decode()
PAGE = b"<script>alert(1)</script>"


def inline(data=PNG, media_type="image/png", name="a.png"):
    return {"$file": {"name": name, "media_type": media_type, "data": b64encode(data).decode()}}


def image(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "low"}}


def document(**fields):
    return {"type": "file", "file": fields}


async def chat(gateway, *contents, model="plain"):
    roles = ["user", "assistant"] * len(contents)
    messages = [
        {"role": role, "content": each} for role, each in zip(roles, contents, strict=False)
    ]
    body = {"model": model, "messages": messages}
    return await gateway.http("alice").post("/v1/chat/completions", json=body)


async def stored(gateway, file, **options):
    result = await gateway.run(file, flow="plain", **options)
    return f"/v1/tasks/{quote(result.id, safe='')}/files/{quote(result.output['$file']['ref'])}"


@pytest.mark.full
async def test_a_file_is_served_to_those_who_may_see_its_task(gateway):
    path = await stored(gateway, inline(), by="alice", id="a/files/b")

    for who in ("alice", "boss", "auditor"):
        reply = await gateway.http(who).get(path)
        assert (reply.content, reply.headers["content-type"]) == (PNG, "image/png")
    assert refusal(await gateway.http("bob").get(path)) == (404, "unknown_task")
    assert refusal(await gateway.http(None).get(path)) == (401, "unauthorized")
    await gateway.run("no file", flow="plain", by="bob", id="own")
    for ref in (path.rpartition("/")[2], "nonsense", "%00%ff"):
        reply = await gateway.http("bob").get(f"/v1/tasks/own/files/{ref}")
        assert refusal(reply) == (404, "unknown_file")
    described = gateway.app.openapi()["paths"]["/v1/tasks/{id}/files/{ref}"]["get"]
    assert "application/octet-stream" in described["responses"]["200"]["content"]


@pytest.mark.full
async def test_no_file_is_served_as_active_content(gateway):
    kinds = ["text/html", "image/svg+xml", "text/xml", "application/pdf", "text/javascript"]
    for kind in [*kinds, "image/x-new", "image/png"]:
        reply = await gateway.http().get(await stored(gateway, inline(PAGE, kind)))

        served = kind if kind == "image/png" else "application/octet-stream"
        assert (reply.content, reply.headers["content-type"]) == (PAGE, served)
        assert reply.headers["content-disposition"].startswith("attachment;")
        assert reply.headers["x-content-type-options"] == "nosniff"
        assert reply.headers["content-security-policy"].startswith("sandbox; default-src 'none'")


@pytest.mark.full
async def test_a_name_cannot_leave_its_header_or_its_folder(gateway):
    names = {
        'a"; x=1\r\nSet-Cookie: b.png': 'a"; x=1__Set-Cookie: b.png',
        "../..\\.bashrc": "bashrc",
        "請求書\u202egnp.exe": "請求書_gnp.exe",
        "..": "file",
        "n" * 5000 + ".png": "n" * 146 + ".png",
    }
    for name, saved in names.items():
        reply = await gateway.http().get(await stored(gateway, inline(name=name)))

        _, plain, encoded = reply.headers["content-disposition"].split("; ")
        assert plain.isascii() and plain.count('"') == 2
        assert unquote(encoded.removeprefix("filename*=UTF-8''")) == saved


async def test_files_in_the_input_and_the_history_reach_the_model(gateway):
    result = await gateway.run({"photo": inline()}, history=[[inline(png(8, 8)), "A square."]])

    sent = json.dumps(gateway.model.requests[0])
    assert result.status == "completed"
    assert sent.count("data:image/png;base64,") == 2 and sent.count(BASE64) == 1


async def test_a_bad_or_large_file_is_refused_with_its_cure(idle):
    garbled = {"$file": inline()["$file"] | {"data": "data:image/png;base64,é"}}
    for bad in (garbled, inline(media_type="picture")):
        assert refusal(await idle.submit([bad])) == (400, "bad_file")
        assert refusal(await idle.submit(history=[["hi", bad]])) == (400, "bad_file")
    assert refusal(await idle.submit(history=[["unanswered"]])) == (400, "bad_request")
    large = await idle.submit(inline(bytes(800_000)))

    assert refusal(large) == (413, "too_large") and "Raise `limits.body_bytes`" in large.text
    assert await idle.client.tasks() == []


@pytest.mark.full
async def test_a_file_has_a_limit_of_its_own(tmp_path, team):
    async with Gateway(tmp_path, team | {"limits": {"body_bytes": 2**26}}, actors=False) as gateway:
        reply = await gateway.submit(inline(bytes(2**25 + 1)))

    assert refusal(reply) == (413, "too_large") and "32 MiB" in reply.text


async def test_content_parts_become_files(gateway):
    reply = await chat(
        gateway,
        [
            {"type": "text", "text": "Compare."},
            image(f"DATA:Image/PNG;base64,{BASE64}"),
            document(filename="a.csv", file_data="data:text/csv;charset=utf-8,a%2Cb"),
            document(filename="b.txt", file_data="aGk="),
            document(file_data=BASE64),
        ],
    )

    input = json.loads(reply.json()["choices"][0]["message"]["content"])
    files = [each["$file"] for each in input.pop("files")]
    assert input == {"text": "Compare."}
    assert [(file["name"], file["media_type"]) for file in files] == [
        ("file.png", "image/png"),
        ("a.csv", "text/csv"),
        ("b.txt", "text/plain"),
        ("file.png", "image/png"),
    ]
    task = gateway.client.task(reply.json()["id"])
    assert [(await task.file(file["ref"])).data for file in files] == [PNG, b"a,b", b"hi", PNG]


async def test_an_image_in_an_earlier_message_reaches_the_model(gateway):
    url = f"data:image/png;base64,{BASE64}"
    await chat(gateway, [image(url)], "A gradient.", "Which colours?", model="main")

    _, first, _, last = gateway.model.requests[0]["messages"]
    assert [part["image_url"]["url"] for part in first["content"] if "image_url" in part] == [url]
    assert last["content"] == "Which colours?"


async def test_a_part_without_its_content_is_refused_and_never_fetched(idle):
    remote = f"{idle.model.url}/chat/completions"
    causes = {
        "fetches nothing": [image(remote), document(file_data=remote), image("")],
        "`file_id`": [document(file_id="file-17")],
        "no `file_data`": [document(filename="a.pdf")],
        "has no data": [image("data:image/png;base64,"), image("data:image/png")],
        "not base64": [image("data:image/png;base64,é!"), document(file_data="a")],
        "not a media type": [image("data:picture;base64,aGk=")],
    }
    for cause, parts in causes.items():
        for part in parts:
            for reply in (await chat(idle, [part]), await chat(idle, [part], "Yes.", "And?")):
                assert refusal(reply) == (400, "bad_file") and cause in reply.text

    assert await idle.client.tasks() == [] and not idle.model.requests


@pytest.mark.full
@pytest.mark.parametrize("part", [{"type": "input_audio"}, {"type": "image_url"}, image(None)])
async def test_a_part_that_agents_cannot_read_is_refused(idle, part):
    assert refusal(await chat(idle, [part])) == (400, "bad_request")
