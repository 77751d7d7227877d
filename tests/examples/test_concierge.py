import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import CallboardError, File
from callboard._cli import main
from callboard._cli.init import EXAMPLES
from callboard.actors.tools.imports import resolve
from callboard.testing import Stage, approve, call, handoff, reject
from support.cli import Cli
from support.model_server import ModelServer, calls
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


@pytest.fixture
def claim(stage):
    return stage.model("reader", lambda _: {"order": 17}).model("inspector", lambda _: "A crack.")


def test_a_specialist_keeps_the_conversation_and_remembers_what_it_looked_up(stage):
    stage.model("triage", handoff("delivery", "Order 18."))
    stage.model("delivery", call("track_order", number=18), "On Friday.", "A toaster.")

    first = stage.run("Where is order 18?", session="ann")
    assert stage.run("What did I buy?", session="ann").output == "A toaster."

    assert "toaster" in str(stage.prompts("delivery")[-1])
    events = [event for event in stage.events(first.id) if event.type in ("handoff", "tool.ended")]
    seen = [event.data.get("to") or event.data["tool"] for event in events]
    assert seen == ["delivery", "track_order"]


def test_an_approved_refund_is_paid_once_and_keeps_its_photo(claim, folder):
    claim.person(lambda question: approve())
    assert claim.run(WITH_PHOTO, session="ann").output == "Paid back 34.99."
    assert (folder / "refunds/17.photo").read_bytes() == PHOTO.data

    assert "already been refunded" in claim.run(WITH_PHOTO, session="ann").output
    assert (folder / "refunds/17.txt").read_text() == "3499\nA crack.\n"


@pytest.mark.parametrize("decisions", [[reject("Not ours.")], []], ids=["rejected", "timed out"])
def test_a_refund_that_is_not_approved_is_not_paid(claim, folder, decisions):
    result = claim.person(*decisions).run(WITH_PHOTO)

    assert [action.outcome for action in result.actions] == ["rejected"]
    assert not (folder / "refunds").exists()
    assert (claim.seconds >= 86400) == (not decisions)


def test_nobody_is_asked_about_a_refund_with_no_photo(stage):
    stage.model("triage", handoff("billing"))
    result = stage.model("billing", call("refund", number=17), "A photo, please.").run(CLAIM)

    assert result.output == "A photo, please."
    assert [note.code for note in result.degraded] == ["not_allowed"]


def test_a_photo_of_no_known_order_gets_a_question(stage):
    result = stage.model("reader", {"order": None}).run(WITH_PHOTO | {"text": "Look."})

    assert (result.output[:11], result.actions) == ("Which order", [])


def test_only_the_inspector_is_shown_the_photo_and_the_reader_sees_earlier_turns(claim):
    claim.model("triage", "A photo, please.").run("Order 17 is cracked.", session="ann")
    claim.run(WITH_PHOTO | {"text": "Here it is."}, session="ann")

    [read], [seen] = claim.prompts("reader"), claim.prompts("inspector")
    assert read[-1] == {"role": "user", "content": "Order 17 is cracked.\nHere it is."}
    assert [file.data for file in seen[-1]["files"]] == [PHOTO.data]


def test_a_promise_goes_back_to_the_model(stage):
    stage.model("triage", handoff("billing"))
    stage.model("billing", "I guarantee a refund.", "A photo, please.")

    assert stage.run(CLAIM).output == "A photo, please."
    assert "Say only what has happened." in last(stage.prompts("billing")[-1])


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
        return '{"order": 17}'
    agent = {"You are": "triage", "Use tra": "delivery"}.get(messages[0]["content"][:7], "billing")
    wanted = "billing" if "kettle" in said else "delivery"
    if agent != wanted:
        return calls((f"transfer_to_{wanted}", {}))
    if messages[-1]["role"] == "tool":
        return f"Your order: {last(messages)}"
    if agent == "delivery":
        return calls(("track_order", {"number": 18}))
    return "Please send a photo."


@pytest.fixture
def cli(folder):
    with ModelServer(shop_model) as server:
        (folder / ".env").write_text(f"MODEL=m\nOPENAI_API_KEY=k\nOPENAI_BASE_URL={server.url}\n")
        yield Cli(folder)


def test_the_readmes_conversation(cli, folder):
    with cli.terminal("chat", "--session", "ann") as chat:
        chat.answer("you>", "Where is order 18?")
        chat.expect("Asking the carrier about PX-311")
        chat.expect("· task")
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


def test_the_evals_run(cli):
    [run] = cli("eval", "evals.yaml", "--json").json["runs"]

    failed = [name for name, [trial] in run["cases"].items() if not trial["passed"]]
    assert failed == []
