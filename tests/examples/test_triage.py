import json

import pytest

from callboard._cli import main
from callboard.testing import Stage, approve, outage
from support.cli import Cli
from support.model_server import ModelServer

TICKET = "It is cracked, so take it back."


def hits(*categories):
    return [
        {"text": f"past {category} {n}", "score": 0.8, "fields": {"category": category}}
        for n, category in enumerate(categories)
    ]


@pytest.fixture
def triage(tmp_path):
    """Each argument is what one voter finds: the categories of equally near precedents."""
    main(["init", str(tmp_path), "--example", "triage"])
    file, rows = tmp_path / "team.yaml", "rows: precedents.csv,"
    assert rows in file.read_text(), "or a model would be downloaded"
    file.write_text(file.read_text().replace(rows, f"{rows} search: words,"))

    def stage(by_meaning, by_words):
        staged = Stage(file).tool("same_meaning", hits(*by_meaning.split()))
        return staged.tool("same_words", hits(*by_words.split()))

    return stage


@pytest.mark.full
def test_voters_that_agree_need_no_model(triage):
    result = triage("damaged damaged", "damaged damaged return").run({"text": TICKET})

    assert (result.output, result.usage.model_calls) == ({"intent": "damaged"}, 0)


def test_the_judge_settles_a_split_vote_without_seeing_the_count(triage):
    stage = triage("return", "damaged").model("judge", {"intent": "return"})

    assert stage.run({"text": TICKET}).output == {"intent": "return"}
    [prompt] = stage.prompts("judge")
    assert prompt[-1]["content"] == (
        f"damaged:\n- past damaged 0\nreturn:\n- past return 0\n\nNew ticket: {TICKET}"
    )


@pytest.mark.full
@pytest.mark.parametrize(
    "says", [{"intent": "damaged"}, {"intent": "made_up"}, outage()], ids=["rival", "new", "down"]
)
def test_a_person_gets_the_best_guess_unless_the_judge_backs_the_leader(triage, says):
    stage = triage("return", "damaged").model("judge", lambda _: says)

    [question] = stage.run({"text": TICKET}, id="t").waiting_for

    assert question.input["intent"] in ("return", "damaged")
    assert question.alternatives
    assert TICKET in question.question
    assert stage.person(approve({"intent": "other"})).result("t").output == {"intent": "other"}


def test_the_flow_vote_always_answers_and_takes_plain_text_too(triage):
    result = triage("return damaged return", "").run(TICKET, flow="vote")

    assert (result.output, result.usage.model_calls) == ({"intent": "return"}, 0)


@pytest.mark.full
def test_the_single_agent_is_given_the_intents_of_any_file(tmp_path):
    main(["init", str(tmp_path), "--example", "triage"])
    cli = Cli(tmp_path)
    cli.write(
        "precedents.csv", "\ufeffid;category;text\r\n1;Löwe;roars, loudly\r\n2; cat ;purrs\r\n"
    )
    cli.write("tickets.csv", "text,category\nmeows,cat\n")

    with ModelServer(lambda request: '{"intent": "cat"}') as server:
        cli.write(".env", f"MODEL=scripted\nOPENAI_BASE_URL={server.url}\nOPENAI_API_KEY=k\n")
        ran = cli("eval", "evals.yaml", "--flow=single", "--json")

    assert ran.json["runs"][0]["summary"]["accuracy"] == 1
    schema = server.requests[0]["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["intent"]["enum"] == ["Löwe", "cat"]


@pytest.mark.full
def test_a_precedent_with_no_category_is_refused(callboard, tmp_path):
    main(["init", str(tmp_path), "--example", "triage"])
    (tmp_path / "precedents.csv").write_text("text,category\npurrs,cat\n,\nroars,\n")

    assert "A row of precedents.csv has no category" in callboard("check").stderr


@pytest.mark.full
def test_real_searches_route_most_tickets_with_no_language_model_at_hand(callboard, monkeypatch):
    monkeypatch.setenv("LOCAL_MODEL", "/no/such/model")
    callboard("init", "--example", "triage")

    ran = callboard("eval", "evals.yaml", "--flow=vote", "--gate=counter.share", "--json")

    assert ran.returncode == 0, ran.stderr
    summary = json.loads(ran.stdout)["runs"][0]["summary"]
    assert summary["accuracy"] >= 0.75
    assert summary["gates"][0]["points"][-1]["accuracy"] == 1
