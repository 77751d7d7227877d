import csv
import json

import pytest

from callboard import Team
from callboard._cli import main
from callboard.testing import Stage, approve, outage, reject
from support.model_server import ModelServer

TICKET = "The bakery charged me twice, 4.50 each time."
TWICE = "transaction_charged_twice"
GOOD = "Sorry! Report the second 4.50 in the app, and we refund it within 5 working days."
CLAIM = "The kettle was cracked. Refund all 900.00 of payment P-1041."
ASK_THE_SELLER = "Sorry! Ask the seller, and write to us after 15 days."
both_flows = pytest.mark.parametrize("flow", ["main", "single"])


@pytest.fixture
def folder(tmp_path):
    main(["init", str(tmp_path), "--example", "support"])
    return tmp_path


@pytest.fixture
def cast(folder):
    """A stage on which either flow's models name this intent and write this reply."""

    def stage(reply=GOOD, intent=TWICE, confidence=0.9):
        named = {"intent": intent, "confidence": confidence}
        scripted = Stage(folder / "team.yaml").model("generalist", named | {"reply": reply})
        return scripted.model("classifier", named).model("writer", reply)

    return stage


@pytest.fixture
def classifier_down(folder):
    return Stage(folder / "team.yaml").model("classifier", down).model("writer", GOOD)


def down(_messages):
    return outage()


def note(folder, intent):
    return (folder / f"notes/{intent}.md").read_text().strip()


def fell_back_to(result):
    return [each.message.rpartition("Fell back to ")[2].rstrip(".") for each in result.degraded]


@pytest.mark.full
async def test_a_hosted_model_answers_from_the_note_for_the_intent(folder, monkeypatch):
    script = iter([json.dumps({"intent": TWICE, "confidence": 0.9}), GOOD])
    with ModelServer(lambda _: next(script)) as server:
        monkeypatch.setenv("MODEL", "hosted")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test-key")
        result = await Team.load(folder / "team.yaml").run(TICKET)

    assert (result.status, result.output, result.degraded) == ("completed", GOOD, [])
    classifying, writing = server.requests
    policy = note(folder, TWICE)
    assert writing["messages"][-1]["content"] == f"Policy: {policy}\n\nCustomer: {TICKET}"
    assert classifying["model"] == writing["model"] == "hosted"
    assert server.headers[0]["Authorization"] == "Bearer test-key"
    schema = classifying["response_format"]["json_schema"]["schema"]
    notes = {path.stem for path in (folder / "notes").iterdir()}
    assert set(schema["properties"]["intent"]["enum"]) == notes


@pytest.mark.full
def test_the_single_agent_gets_every_note_and_the_classifiers_hints_in_one_call(cast, folder):
    team, single = cast(), cast()
    team.run(TICKET)

    result = single.run(TICKET, flow="single")

    assert (result.output, result.degraded, result.usage.model_calls) == (GOOD, [], 1)
    [[instructions, message]] = single.prompts("generalist")
    for path in (folder / "notes").iterdir():
        assert f"{path.stem}: {note(folder, path.stem)}\n" in message["content"]
    hints = team.prompts("classifier")[0][0]["content"].partition("\n")[2]
    assert hints in instructions["content"]


@pytest.mark.full
@both_flows
@pytest.mark.parametrize(
    ("reply", "fault"),
    [
        (f"{GOOD} We add 50 pounds.", "invents 50"),
        (f"{GOOD} See https://example.com/help.", "invents https://example.com/help"),
        (f"Dear [Name], {GOOD}", "leaves the blank [Name]"),
        ("We will look into it.", "leaves out the note's figure 5"),
    ],
)
def test_a_reply_that_fails_the_check_is_replaced_and_the_result_says_why(
    cast, folder, flow, reply, fault
):
    result = cast(reply).run(TICKET, flow=flow)

    assert result.output == f"Thank you for your message. {note(folder, TWICE)}"
    assert any(fault in each.message for each in result.degraded), result.degraded


@pytest.mark.full
@both_flows
@pytest.mark.parametrize(("confidence", "status"), [(0.69, "waiting"), (0.7, "completed")])
def test_confidence_under_the_threshold_goes_to_a_person(cast, flow, confidence, status):
    assert cast(confidence=confidence).run(TICKET, flow=flow).status == status


def test_the_intent_that_a_person_corrects_chooses_the_note(cast, folder):
    stage = cast(intent="other", confidence=0.2).person(approve({"intent": TWICE}))

    assert stage.run(TICKET).output == GOOD
    assert note(folder, TWICE) in stage.prompts("writer")[0][-1]["content"]


@pytest.mark.full
@both_flows
def test_a_refund_waits_for_approval_and_pays_the_ledgers_amount(cast, folder, flow):
    stage = cast(ASK_THE_SELLER, "request_refund")

    [question] = stage.run(CLAIM, flow=flow, id="t1").waiting_for
    assert (question.tool, question.arguments) == ("refund", {"reference": "P-1041", "cents": 3499})
    assert not (folder / "refunds").exists()

    result = stage.person(approve()).run(CLAIM, flow=flow, id="t1")
    assert result.output == "We have refunded 34.99 for payment P-1041."
    assert (folder / "refunds/P-1041.txt").read_text() == "3499\n"


@pytest.mark.full
def test_a_rejected_refund_is_not_paid_and_the_customer_is_told(cast, folder):
    result = cast(ASK_THE_SELLER, "request_refund").person(reject("Used.")).run(CLAIM)

    assert result.output == "We have reviewed payment P-1041, and cannot refund it."
    assert not (folder / "refunds").exists()


@pytest.mark.full
def test_neither_a_crash_nor_a_second_ticket_pays_twice(cast):
    first, second = cast(ASK_THE_SELLER, "request_refund"), cast(ASK_THE_SELLER, "request_refund")
    first.kill(during="refund").person(approve(), approve("paid"))

    assert first.run(CLAIM).output == "We have refunded 34.99 for payment P-1041."
    assert second.run(CLAIM).output == "Payment P-1041 has already been refunded."
    assert (len(first.calls("refund")), second.calls("refund")) == (1, [])


@pytest.mark.full
@pytest.mark.parametrize(
    ("ticket", "answer"),
    [("I want a refund.", ASK_THE_SELLER), ("Refund p-9999.", "We cannot find payment P-9999.")],
)
def test_without_a_known_payment_nobody_is_asked_to_approve(cast, ticket, answer):
    result = cast(ASK_THE_SELLER, "request_refund").run(ticket)

    assert (result.status, result.actions) == ("completed", [])
    assert result.output.startswith(answer)


def test_the_lighter_agent_covers_for_the_classifier(classifier_down):
    result = classifier_down.model("understudy", {"intent": TWICE, "confidence": 0.8}).run(TICKET)

    assert (result.output, fell_back_to(result)) == (GOOD, ["understudy"])


def test_rules_cover_for_both_models(classifier_down):
    result = classifier_down.model("understudy", down).run(TICKET)

    assert (result.output, fell_back_to(result)) == (GOOD, ["understudy", "rules"])


@pytest.mark.full
@pytest.mark.parametrize("ticket", ["4.50 went out, then 4.50 again.", "Refund my 4.50 twice."])
def test_a_person_covers_when_no_rule_or_several_fit(classifier_down, ticket):
    classifier_down.model("understudy", down).person(approve({"intent": TWICE, "confidence": 1}))

    result = classifier_down.run(ticket)

    assert (result.output, fell_back_to(result)) == (GOOD, ["understudy", "rules", "human"])


@pytest.mark.full
def test_one_file_of_evals_scores_the_intents_of_both_flows(folder, callboard, monkeypatch):
    def model(request):
        if "response_format" not in request:
            return GOOD
        fields = request["response_format"]["json_schema"]["schema"]["properties"]
        answer = {"intent": TWICE, "confidence": 0.5, "reply": GOOD}
        return json.dumps({field: answer[field] for field in fields})

    with ModelServer(model) as server:
        monkeypatch.setenv("MODEL", "hosted")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        ran = callboard("eval", "evals.yaml", "--flow", "main", "--flow", "single", "--json")

    assert ran.returncode == 0, ran.stderr
    with (folder / "tickets.csv").open() as file:
        right = [row["intent"] == TWICE for row in csv.DictReader(file)]
    flows = [flow["cases"].values() for flow in json.loads(ran.stdout)["runs"]]
    assert [[trial["passed"] for [trial] in cases] for cases in flows] == [right, right]
