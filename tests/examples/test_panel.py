import json

import pytest

from callboard._cli import main
from callboard.testing import Stage, outage

PROPOSAL = "Keep login sessions for 90 days."
REVIEWERS = ("security", "reliability", "cost")


@pytest.fixture
def panel(tmp_path):
    """Each keyword is an agent, with the verdicts that it gives in turn."""
    main(["init", str(tmp_path), "--example", "panel"])

    def cast(**verdicts):
        stage = Stage(tmp_path / "team.yaml")
        for name, said in verdicts.items():
            reviews = [{"reason": f"{name} says {each}", "verdict": each} for each in said.split()]
            stage.model(name, *reviews, takes=10)
        return stage

    return cast


def test_reviewers_work_alone_and_at_once_and_agreement_needs_no_debate(panel):
    stage = panel(security="approve", reliability="approve", cost="approve")

    output = stage.run(PROPOSAL).output

    assert (output["verdict"], output["settled_by"]) == ("approve", "agreement")
    assert output["contradiction"] is None
    for name in REVIEWERS:
        [prompt] = stage.prompts(name)
        assert [message["content"] for message in prompt[1:]] == [PROPOSAL]
    assert 10 <= stage.seconds < 20, "three reviews of 10 virtual seconds overlap"


def test_a_contradiction_is_debated_and_the_last_verdicts_are_counted(panel):
    stage = panel(
        security="reject reject reject",
        reliability="approve approve reject",
        cost="approve approve approve",
    )

    output = stage.run(PROPOSAL).output

    assert output == {
        "verdict": "reject",
        "reason": "security says reject",
        "contradiction": {"security": "reject", "reliability": "approve", "cost": "approve"},
        "settled_by": "vote",
    }
    _, opening, answer = (prompt[-1]["content"] for prompt in stage.prompts("reliability"))
    assert "security says reject" in opening
    assert json.loads(answer)["posts"]["security"]["verdict"] == "reject"
    assert not stage.prompts("arbiter")


def test_a_tied_vote_goes_to_the_arbiter(panel):
    stage = panel(
        security="reject " * 3, reliability="revise " * 3, cost="approve " * 3, arbiter="revise"
    )

    output = stage.run(PROPOSAL).output

    assert (output["reason"], output["settled_by"]) == ("arbiter says revise", "arbiter")
    [prompt] = stage.prompts("arbiter")
    [conflict] = json.loads(prompt[-1]["content"])["conflicts"]
    assert conflict["values"] == output["contradiction"]


def test_two_reviewers_are_enough_and_the_result_names_the_third(panel):
    stage = panel(reliability="revise", cost="revise").model("security", lambda _: outage())

    result = stage.run(PROPOSAL)

    assert result.output["verdict"] == "revise"
    assert "security" in {note.step for note in result.degraded}
