"""The console's JSON keeps what was written, and refuses numbers that the store would change."""

import json
from decimal import Decimal

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from playwright.async_api import expect

from support.browser import sign_in
from support.gateway import Gateway

pytestmark = pytest.mark.full

TEAM = {"agents": {"a": {"instructions": "A"}}, "flows": {"main": [{"gate": "blocking"}]}}
NUMBERS = st.from_regex(r"-?(0|[1-9][0-9]{0,24})(\.[0-9]{1,20})?(e-?[0-9]{1,3})?", fullmatch=True)
KEYS = st.text('0129a,{":\\é', max_size=3) | st.just("__proto__")
DOCUMENTS = st.recursive(
    NUMBERS.map(msgspec.Raw) | KEYS | st.none(),
    lambda parts: st.lists(parts, max_size=3) | st.dictionaries(KEYS, parts, max_size=4),
    max_leaves=6,
)
REWRITE = """async (texts) => {
  const { checkStorable, parse, stringify } = await import("./console/static/exact.js");
  const isStorable = (value) => {
    try { return checkStorable(value) ?? true; } catch { return false; }
  };
  return texts.map(parse).map((value) => [stringify(value), isStorable(value)]);
}"""

EDITS_AFTER_EACH_SWITCH = """async ([texts, schemas]) => {
  const { parse, stringify } = await import("./console/static/exact.js");
  const { valueEditor } = await import("./console/static/editor.js");
  return texts.flatMap((text) => schemas.flatMap((schema) => {
    const { element, value } = valueEditor("Value", parse(text), schema);
    const toggle = element.querySelector(":scope > .row > button");
    const edits = [value(), (toggle.click(), value()), (toggle.click(), value())];
    return edits.filter((edit) => edit !== undefined).map((edit) => [text, stringify(edit)]);
  }));
}"""
SCHEMAS = [
    None,
    {"type": "object", "properties": {"a": {"type": "string"}, "0": True}, "required": ["a"]},
    {"properties": {"a": {"$ref": "#"}}, "additionalProperties": {"enum": [1, None]}},
    {"anyOf": [{"type": "array", "items": {"$ref": "#"}}, {"type": "boolean"}], "choices": 5},
]


def documents():
    found = [
        "5.0",
        "-0.0",
        "1e400",
        "1e-400",
        "9" * 4300,
        "9" * 4301,
        '{"":1.0,"2":2.0,"1":[19.90]}',
    ]

    @settings(max_examples=150, database=None, deadline=None)
    @given(DOCUMENTS)
    def collect(document):
        found.append(msgspec.json.encode(document).decode())

    collect()
    return found


def survives_the_store(text):
    try:
        stored = msgspec.json.encode(msgspec.json.decode(text))
    except msgspec.MsgspecError:
        return False
    return json.loads(stored, parse_float=Decimal) == json.loads(text, parse_float=Decimal)


async def test_json_is_sent_as_it_was_typed_or_refused_before_it_is_sent(tmp_path, page):
    async with Gateway(tmp_path, TEAM) as gateway:
        await sign_in(page, gateway)
        texts = documents()
        assert await page.evaluate(REWRITE, texts) == [[t, survives_the_store(t)] for t in texts]
        # A form that nobody has touched is no edit, however ill its schema fits.
        assert await page.evaluate(EDITS_AFTER_EACH_SWITCH, [[*texts, "{}"], SCHEMAS]) == []

        form = page.get_by_role("form", name="New task")
        await form.get_by_label("Read as").select_option("JSON")
        await form.get_by_label("Id", exact=True).fill("order")
        await form.get_by_label("Input").fill('{"rate": 0.12345678901234567891}')
        await form.get_by_role("button", name="Submit").click()
        await expect(form.get_by_role("alert")).to_contain_text("stored as 0.12345678901234568")
        assert await gateway.client.tasks() == []

        typed = '{"price":20.0,"2025":1,"2024":123456789012345678901234567890,"who":"Zoë"}'
        await form.get_by_label("Input").fill(typed)
        await form.get_by_role("button", name="Submit").click()
        await expect(page.get_by_role("heading", level=1)).to_contain_text("order")
        [question] = (await gateway.client.task("order").result()).waiting_for
        assert msgspec.json.encode(question.input).decode() == typed
        await page.goto("about:blank")
