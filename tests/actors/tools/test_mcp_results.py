from base64 import b64encode

import pytest
from mcp import types

from callboard import File
from callboard.actors.secrets import Secrets
from callboard.actors.tools.mcp_results import output_of
from callboard.actors.tools.remarks import for_a_function, for_a_model
from support.files import PDF, PNG

IMAGE = {"type": "image", "data": b64encode(PNG).decode(), "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": b64encode(b"RIFF" * 9).decode(), "mimeType": "audio/wav"}
TEXT = {"type": "text", "text": "Made with hunter22."}


def blob(data, name, kind=None):
    resource = {"uri": f"file:///{name}", "blob": b64encode(data).decode(), "mimeType": kind}
    return {"type": "resource", "resource": resource}


def output(*content, reader=for_a_function, **rest):
    result = types.CallToolResult.model_validate({"content": list(content), **rest})
    return reader(output_of(result, Secrets(["hunter22", IMAGE["data"][8:20]])))


def test_images_and_blobs_become_files_that_masking_leaves_whole():
    assert output(IMAGE) == File(PNG)
    assert output(TEXT, IMAGE, blob(PDF + b"hunter22", "a%20b.pdf?key=1")) == {
        "text": "Made with ***.",
        "files": [File(PNG), File(PDF + b"hunter22", name="a b.pdf")],
    }


def test_a_text_file_is_masked_as_text_is():
    assert output(blob(b"\xff hunter22", "log", "text/plain")).data == b"\xff ***"


def test_structured_content_has_the_file_in_place_of_its_base64():
    assert output(IMAGE, structuredContent={"shot": IMAGE["data"]}) == {"shot": File(PNG)}
    assert output(structuredContent={"result": [IMAGE]}) == [IMAGE | {"data": File(PNG)}]
    assert output(IMAGE, structuredContent={"n": 1}) == {"result": {"n": 1}, "files": [File(PNG)]}


@pytest.mark.parametrize(
    ("block", "rest"),
    [
        (AUDIO, {}),
        (AUDIO, {"structuredContent": {"result": AUDIO}}),
        (AUDIO, {"structuredContent": {"result": AUDIO["data"]}}),
        (IMAGE, {"isError": True}),
        (IMAGE | {"data": "not base64!"}, {}),
    ],
)
def test_what_cannot_be_a_file_becomes_a_note(block, rest):
    assert output(block, **rest).startswith("[Left out: ")


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("data", "texts"),
    [
        ({"a": 1, "b": [2]}, ['{\n  "b": [2],\n  "a": 1.0\n}']),
        ({"result": "plain"}, ["plain"]),
        ({"result": 3}, ["3"]),
        ({"result": [{"id": 1}, "two"]}, ['{"id": 1}', "two"]),
        ({"content": "a file's text", "lines": 1}, ["a file's text", " "]),
        ({"content": [text("nested")]}, ["nested"]),
    ],
)
def test_a_model_is_not_given_text_that_repeats_the_structured_content(data, texts):
    said = output(*map(text, texts), structuredContent=data, reader=for_a_model)
    assert said == data.get("result", data)


@pytest.mark.parametrize(
    "data", [{"count": 4}, {}, {"result": [4]}, {"result": "four"}, {"result": None}]
)
def test_other_text_reaches_a_model_masked_and_not_a_function(data):
    assert "Made with ***." in str(output(TEXT, structuredContent=data, reader=for_a_model))
    assert output(TEXT, structuredContent=data) == data.get("result", data)


def test_a_model_is_told_what_a_link_leads_to():
    link = {"type": "resource_link", "uri": "db://q3", "name": "Q3", "description": "Sales"}
    assert output(link) == "[A link to db://q3]"
    assert output(link, reader=for_a_model) == (
        '[A link to db://q3]\n[About db://q3: {"name":"Q3","description":"Sales"}]'
    )


def test_an_error_keeps_its_structured_details():
    said = output(text("No."), structuredContent={"wait": 5}, isError=True, reader=for_a_model)
    assert said == 'No.\n{"wait":5}'
