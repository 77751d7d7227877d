import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import CallboardError, File
from callboard._cli import main
from callboard._cli.init import EXAMPLES
from callboard.actors.tools.imports import resolve
from callboard.testing import Stage, approve, reject
from support.cli import Cli
from support.model_server import ModelServer
from support.properties import seeded

CARD = "4111 1111 1111 1111"
CLAIM = f"The kettle of order 17 is cracked. I paid with {CARD}."
PHOTO = File.read(EXAMPLES / "concierge/kettle.png")
WITH_PHOTO = {"text": "Order 17 is cracked.", "files": [PHOTO]}


@pytest.fixture
def folder(tmp_path):
    main(["init", str(tmp_path), "--example", "concierge"])
    return tmp_path


@pytest.fixture
def stage(folder):
    return Stage(folder / "team.yaml")


def last(messages):
    return messages[-1]["content"]


def read(topic, order=None):
    return {"topic": topic, "order": order}


def route(stage, result):
    """The task's handoffs and calls, in order."""
    events = [event for event in stage.events(result.id) if event.type in ("handoff", "tool.ended")]
    return [event.data.get("to") or event.data["tool"] for event in events]


@pytest.fixture
def claim(stage):
    stage.model("reader", lambda _: read("damage", 17))
    return stage.model("inspector", lambda _: "A crack.")


def test_a_specialist_keeps_the_conversation_and_its_writer_is_given_the_facts(stage):
    stage.model("reader", read("delivery", 18), read("other", 18))
    stage.model("delivery_writer", "On Friday.", "A toaster.")

    first = stage.run("Where is order 18?", session="ann")
    second = stage.run("What did I buy?", session="ann")

    assert (first.output, second.output) == ("On Friday.", "A toaster.")
    assert route(stage, first) == ["delivery", "track_order", "delivery_writer"]
    assert route(stage, second) == ["track_order", "delivery_writer"]
    prompt = stage.prompts("delivery_writer")[-1]
    assert "On Friday." in str(prompt)
    assert "The toaster of order 18 is at the Leeds depot" in last(prompt)


@pytest.mark.full
@pytest.mark.parametrize("answer", ["At 9:00 on Friday.", "On Tuesday.", "Tomorrow.", "In 3 days."])
def test_a_time_that_the_carrier_did_not_give_is_not_passed_on(stage, answer):
    stage.model("reader", read("delivery", 18)).model("delivery_writer", answer)

    output = stage.run("When does order 18 come?").output

    assert output == "The toaster of order 18 is at the Leeds depot, due on Friday."


@pytest.mark.full
def test_specialists_hand_over_to_each_other(stage):
    stage.model("reader", read("delivery", 17), read("damage", 17), read("delivery", 18))
    stage.model("delivery_writer", "Monday.", "Friday.").model("billing_writer", "A photo, please.")

    said = ["Where is order 17?", "It is cracked.", "And where is 18?"]

    assert [route(stage, stage.run(text, session="ann"))[:2] for text in said] == [
        ["delivery", "track_order"],
        ["billing", "find_order"],
        ["delivery", "track_order"],
    ]


@pytest.mark.full
@pytest.mark.parametrize("topic", ["delivery", "damage"])
@pytest.mark.parametrize("order", [None, 18], ids=["none", "made up"])
def test_a_number_that_the_customer_did_not_give_is_asked_for(stage, topic, order):
    result = stage.model("reader", read(topic, order)).run("It is about the 180 that I paid.")

    assert "order's number" in result.output
    assert len(route(stage, result)) == 1


@pytest.mark.parametrize("topic", ["delivery", "damage"])
def test_no_model_writes_about_an_order_that_does_not_exist(stage, topic):
    result = stage.model("reader", read(topic, 99)).run("Order 99.")

    assert result.output == "There is no order 99."


def test_another_topic_is_declined(stage):
    result = stage.model("reader", read("other")).run("Do you sell pans?")

    assert "cannot help" in result.output
    assert route(stage, result) == []


@pytest.mark.full
def test_a_long_conversation_is_summarised(stage):
    stage.model("reader", lambda _: read("delivery", 18))
    stage.model("delivery_writer", lambda _: "Friday.")

    results = [stage.run(f"Order 18, {'still ' * n}?", session="ann") for n in range(13)]

    assert not any(result.degraded for result in results)
    assert "A summary of this conversation" in str(stage.prompts("delivery_writer")[-1])


@pytest.mark.full
def test_an_approved_refund_is_paid_once_and_keeps_its_photo(claim, folder):
    claim.person(lambda question: approve())
    assert claim.run(WITH_PHOTO, session="ann").output == "Paid back 34.99."
    assert (folder / "refunds/17.photo").read_bytes() == PHOTO.data

    assert "already been refunded" in claim.run(WITH_PHOTO, session="ann").output
    assert (folder / "refunds/17.txt").read_text() == "3499\nA crack.\n"
    assert claim.run("Thanks.", session="ann").output == "Order 17 has been refunded."


@pytest.mark.full
@pytest.mark.parametrize("decisions", [[reject("Not ours.")], []], ids=["rejected", "timed out"])
def test_a_refund_that_is_not_approved_is_not_paid(claim, folder, decisions):
    result = claim.person(*decisions).run(WITH_PHOTO)

    assert [action.outcome for action in result.actions] == ["rejected"]
    assert not (folder / "refunds").exists()
    assert (claim.seconds >= 86400) == (not decisions)


def test_nobody_is_asked_about_a_refund_with_no_photo(claim):
    result = claim.model("billing_writer", "A photo, please.").run(CLAIM)

    assert (result.output, result.actions) == ("A photo, please.", [])


@pytest.mark.parametrize("order", [None, 17], ids=["none", "made up"])
def test_a_photo_of_no_known_order_gets_a_question(stage, order):
    result = stage.model("reader", read("damage", order)).run({"files": [PHOTO]})

    assert (result.output[:11], result.actions) == ("Which order", [])


@pytest.mark.full
def test_the_photo_goes_to_the_inspector_and_the_reader_sees_earlier_turns(claim):
    claim.model("billing_writer", "A photo, please.").run("Order 17 is cracked.", session="ann")
    claim.run(WITH_PHOTO | {"text": "Here it is."}, session="ann")

    [seen] = claim.prompts("inspector")
    assert claim.prompts("reader")[-1][1:] == [
        {"role": "user", "content": "Order 17 is cracked."},
        {"role": "assistant", "content": "A photo, please."},
        {"role": "user", "content": "Here it is."},
    ]
    assert [file.data for file in seen[-1]["files"]] == [PHOTO.data]


def test_a_promise_goes_back_to_the_model(claim):
    claim.model("billing_writer", "I guarantee a refund.", "A photo, please.")

    assert claim.run(CLAIM).output == "A photo, please."
    assert "Say only what has happened." in last(claim.prompts("billing_writer")[-1])


def test_a_document_is_refused(stage):
    with pytest.raises(CallboardError, match="Only photos"):
        stage.run({"text": "My statement.", "files": [File(CARD.encode(), name="bank.txt")]})


@seeded
@given(
    st.text("0123456789", min_size=13, max_size=19),
    st.sampled_from(["", " ", "-", " - ", ".", "\n", "\u00a0"]),
    st.text(max_size=20),
    st.text(max_size=20),
)
def test_a_card_is_masked_however_it_is_grouped(digits, gap, before, after):
    mask_cards = resolve("checks.py:mask_cards", EXAMPLES / "concierge")
    card = gap.join(re.findall(".{1,4}", digits))

    [masked] = mask_cards({"said": [before + card + after]})["said"]
    start, found, end = masked.rpartition("[card]")
    assert found
    assert sum(map(str.isdigit, start + end)) <= sum(map(str.isdigit, before + after))


def shop_model(request):
    """Plays the README's conversation."""
    messages = request["messages"]
    said = [json.dumps(m["content"]) for m in messages if m["role"] == "user"][-1]
    if "Describe this image" in said:
        return "A cracked kettle."
    if "response_format" in request:
        is_claim = "kettle" in said or "Here" in said
        return json.dumps(read("damage", 17) if is_claim else read("delivery", 18))
    return "Please send a photo." if "photo" in said else said.partition("Facts: ")[2]


@pytest.fixture
def cli(folder):
    with ModelServer(shop_model) as server:
        (folder / ".env").write_text(f"MODEL=m\nOPENAI_API_KEY=k\nOPENAI_BASE_URL={server.url}\n")
        yield Cli(folder)


@pytest.mark.full
def test_the_readmes_conversation(cli, folder):
    with cli.terminal("chat", "--session", "ann") as chat:
        chat.answer("you>", "Where is order 18?")
        chat.expect("Asking the carrier about PX-311")
        chat.expect("· task")
        assert b'"topic"' not in chat.shown, "the reader's JSON is not for the customer"
        chat.answer("you>", CLAIM)
        chat.expect("Please send a photo.")
        chat.answer("you>", "/attach kettle.png\nHere it is.")
        chat.expect("callboard export")
        chat.answer("[l]ater?", "l\nWhen does my toaster come?")
        chat.expect("· task")
        [question] = cli("approvals", "--json").json
        cli("approve", question["id"])
        chat.expect("│ Paid back 34.99.")
        chat.answer("you>", "/quit")
        chat.expect("To carry on")
        assert chat.process.wait() == 0

    stored = b"".join(path.read_bytes() for path in folder.rglob(".callboard/*") if path.is_file())
    assert b"I paid with [card]." in stored
    assert CARD.encode() not in stored


@pytest.mark.full
def test_the_evals_run(cli):
    [run] = cli("eval", "evals.yaml", "--json").json["runs"]

    failed = [name for name, [trial] in run["cases"].items() if not trial["passed"]]
    assert failed == []
