import json

import pytest

from callboard._cli import main
from callboard.testing import Stage, outage

PROPOSAL = "Keep login sessions for 90 days."
REVIEWERS = ("security", "reliability", "cost")


@pytest.fixture
def panel(tmp_path):
    """Each keyword is an agent, with the ratings that it gives in turn."""
    main(["init", str(tmp_path), "--example", "panel"])

    def cast(**ratings):
        stage = Stage(tmp_path / "team.yaml")
        for name, said in ratings.items():
            reviews = [{"reason": f"{name} says {each}", "rating": each} for each in said.split()]
            stage.model(name, *reviews, takes=10)
        return stage

    return cast


def test_reviewers_work_alone_and_at_once_and_agreement_needs_no_debate(panel):
    stage = panel(security="beneficial", reliability="beneficial", cost="beneficial")

    output = stage.run(PROPOSAL).output

    assert (output["verdict"], output["settled_by"]) == ("approve", "agreement")
    assert output["contradiction"] is None
    for name in REVIEWERS:
        [prompt] = stage.prompts(name)
        assert [message["content"] for message in prompt[1:]] == [PROPOSAL]
    assert 10 <= stage.seconds < 20, "three reviews of 10 virtual seconds overlap"


@pytest.mark.parametrize(
    ("alone", "others", "verdict"),
    [
        ("trade-off", "beneficial", "approve"),
        ("beneficial", "trade-off", "revise"),
        ("beneficial", "dangerous", "reject"),
    ],
)
def test_a_majority_needs_no_debate(panel, alone, others, verdict):
    stage = panel(security=alone, reliability=others, cost=others)

    output = stage.run(PROPOSAL).output

    assert (output["verdict"], output["settled_by"]) == (verdict, "vote")
    assert output["reason"] == f"reliability says {others}"
    assert output["contradiction"]["security"] == alone


def test_two_reviewers_who_differ_debate(panel):
    stage = panel(reliability="beneficial beneficial", cost="trade-off beneficial").model(
        "security", lambda _: outage()
    )

    output = stage.run(PROPOSAL).output

    assert (output["verdict"], output["settled_by"]) == ("approve", "debate")


def test_a_lone_warning_of_danger_is_debated_and_the_last_ratings_are_counted(panel):
    stage = panel(
        security="dangerous dangerous dangerous",
        reliability="beneficial beneficial dangerous",
        cost="beneficial beneficial beneficial",
    )

    output = stage.run(PROPOSAL).output

    assert output == {
        "verdict": "reject",
        "reason": "security says dangerous",
        "contradiction": {
            "security": "dangerous",
            "reliability": "beneficial",
            "cost": "beneficial",
        },
        "settled_by": "debate",
    }
    _, opening, answer = (prompt[-1]["content"] for prompt in stage.prompts("reliability"))
    assert "security says dangerous" in opening
    assert json.loads(answer)["posts"]["security"]["rating"] == "dangerous"
    assert not stage.prompts("arbiter")


def test_a_tied_vote_goes_to_the_arbiter(panel):
    stage = panel(
        security="dangerous " * 3,
        reliability="trade-off " * 3,
        cost="beneficial " * 3,
        arbiter="trade-off",
    )

    output = stage.run(PROPOSAL).output

    assert (output["reason"], output["settled_by"]) == ("arbiter says trade-off", "arbiter")
    [prompt] = stage.prompts("arbiter")
    [conflict] = json.loads(prompt[-1]["content"])["conflicts"]
    assert conflict["values"] == output["contradiction"]


def test_two_reviewers_are_enough_and_the_result_names_the_third(panel):
    stage = panel(reliability="trade-off", cost="trade-off").model("security", lambda _: outage())

    result = stage.run(PROPOSAL)

    assert result.output["verdict"] == "revise"
    assert "security" in {note.step for note in result.degraded}
