from base64 import b64encode

import pytest
from mcp import types

from callboard import File
from callboard.actors.secrets import Secrets
from callboard.actors.tools.mcp_results import output_of
from support.files import PDF, PNG

IMAGE = {"type": "image", "data": b64encode(PNG).decode(), "mimeType": "image/png"}
AUDIO = {"type": "audio", "data": b64encode(b"RIFF" * 9).decode(), "mimeType": "audio/wav"}
TEXT = {"type": "text", "text": "Made with hunter22."}


def blob(data, name, kind=None):
    resource = {"uri": f"file:///{name}", "blob": b64encode(data).decode(), "mimeType": kind}
    return {"type": "resource", "resource": resource}


def output(*content, **rest):
    result = types.CallToolResult.model_validate({"content": list(content), **rest})
    return output_of(result, Secrets(["hunter22", IMAGE["data"][8:20]]))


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
