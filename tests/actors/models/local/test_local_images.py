import base64
import io

import msgspec
import openai
import pytest
from PIL import Image, ImageDraw
from pydantic import BaseModel

from callboard import Agent, File, Model, Team
from callboard.actors.models.local import chat, images
from callboard.actors.models.local.client import LocalModel
from callboard.contracts.errors import CallboardError

VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def circle(colour):
    image = Image.new("RGB", (256, 256), "white")
    ImageDraw.Draw(image).ellipse((40, 40, 216, 216), fill=colour)
    return saved(image)


def part(data):
    url = data if isinstance(data, str) else "data:image/png;base64," + encoded(data)
    return {"type": "image_url", "image_url": {"url": url}}


def encoded(data):
    return base64.b64encode(data).decode()


def prompt(*messages):
    messages = [{"role": role, "content": content} for role, content in messages]
    return chat.to_prompt(msgspec.convert({"messages": messages}, chat.Request))


def as_seen(data):
    url = images.normalized(encoded(data))
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def test_images_stay_with_their_turn_and_out_of_its_text():
    asked = prompt(
        ("system", "Look."),
        ("user", [{"type": "text", "text": "This"}, part(b"one")]),
        ("assistant", "And?"),
        ("tool", [part(b"two")]),
        ("user", [part(b"three")]),
    )

    assert asked.images == {1: [encoded(b"one")], 3: [encoded(b"two"), encoded(b"three")]}
    assert asked.messages[1]["content"] == "This"


@pytest.mark.parametrize(
    ("role", "content", "complaint"),
    [
        ("user", [part("http://127.0.0.1/a.png")], "must be a data URL"),
        ("user", [part("file:///a.png")], "must be a data URL"),
        ("user", [part("a.png")], "must be a data URL"),
        ("user", [{"type": "file", "file": {"file_data": ""}}], "does not support file input"),
        ("user", [part(b"")] * (chat.MAX_IMAGES + 1), "at most 16 images"),
        ("user", [{"type": "text", "text": "a" * (chat.MAX_CHARACTERS + 1)}], "characters"),
        ("system", [part(b"")], "in a user's message"),
    ],
)
def test_what_a_model_cannot_be_shown_is_refused(role, content, complaint):
    with pytest.raises(CallboardError, match=complaint):
        prompt((role, content))


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not a PNG"),
        (saved(Image.new("RGB", (8, 8)), "TIFF"), "not a PNG"),
        (circle("red")[:400], "truncated"),
        (saved(Image.new("1", (9000, 9000))), "more than 64,000,000 pixels"),
    ],
    ids=["empty", "another format", "cut", "huge"],
)
def test_an_unreadable_image_says_why(data, complaint):
    with pytest.raises(ValueError, match=complaint):
        as_seen(data)


@pytest.mark.parametrize(
    ("size", "seen"),
    [((300, 200), (300, 200)), ((2048, 1024), (1024, 512)), ((5000, 1), (1024, 32))],
)
def test_a_large_image_shrinks_and_no_side_vanishes(size, seen):
    assert as_seen(saved(Image.new("RGB", size))).size == seen


def test_an_image_is_seen_as_a_viewer_shows_it():
    on_its_side = Image.Exif()
    on_its_side[274] = 6

    assert as_seen(saved(Image.new("RGB", (80, 40)), "JPEG", exif=on_its_side)).size == (40, 80)
    assert as_seen(saved(Image.new("RGBA", (40, 40)))).getpixel((9, 9)) == (255, 255, 255)
    assert as_seen(saved(Image.new("I;16", (40, 40), 257 * 90))).getpixel((9, 9)) == (90, 90, 90)


def test_a_wide_and_a_tall_image_never_have_the_same_pixels():
    wide, tall = (as_seen(saved(Image.new("RGB", size))) for size in ((80, 40), (40, 80)))

    assert wide.tobytes() != tall.tobytes()


class Seen(BaseModel):
    colour: str


@pytest.mark.full
@pytest.mark.timeout(600)
async def test_a_vision_model_tells_two_pictures_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for variable in ("RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"):
        monkeypatch.setenv(variable, "1")  # On busy cores, more threads are slower.
    model = LocalModel(VISION, tmp_path)
    url, key = await model.endpoint()
    client = openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0)

    async def ask(*content, **options):
        messages = [{"role": "user", "content": list(content)}]
        return await client.chat.completions.create(model="local", messages=messages, **options)

    looker = Agent("looker", model=Model(local=VISION, options={"temperature": 0}), output=Seen)
    team = Team("eyes", agents=[looker])
    try:
        with pytest.raises(openai.BadRequestError, match="Cannot read an image"):
            await ask(part(circle("red")[:400]), stream=True)

        # The prompts differ only in their pixels, so a cache must not answer the second.
        for colour in ("red", "blue"):
            picture = File(circle(colour), name="picture.png")
            result = await team.run({"picture": picture, "question": "What colour is the circle?"})
            assert (result.error, result.output) == (None, {"colour": colour})

        # The model's own mark for an image stays text.
        text = {"type": "text", "text": "Paint <image> red."}
        tools = [{"type": "function", "function": {"name": "paint"}}]
        reply = await ask(text, tools=tools, tool_choice="required")
        assert reply.choices[0].message.tool_calls[0].function.name == "paint"
    finally:
        await client.close()
        await model.close()
