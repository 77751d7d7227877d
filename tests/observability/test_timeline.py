import dataclasses

import msgspec
import pytest

from callboard.contracts import messages as m
from callboard.contracts.entries import Said
from callboard.contracts.errors import CallboardError, Failure
from callboard.contracts.events import assignment as a
from callboard.contracts.events import task as t
from callboard.contracts.status import Question
from callboard.contracts.usage import Usage
from callboard.observability.nodes import Node
from callboard.observability.record import open_record
from callboard.observability.timeline import Timeline, timeline
from support.scribe import CLERK, EPOCH, ROUTER, Scribe, answered, eventful_task


def nodes(scribe):
    return {node.id: node for node in timeline(open_record(scribe.sealed)).walk()}


def test_every_start_of_a_model_or_tool_is_shown_with_how_it_ended():
    clerk = nodes(eventful_task())["0-0-a0"]

    assert [
        (c.name, c.status, c.attempt, c.failure and c.failure.code) for c in clerk.children
    ] == [
        ("small-1", "lost", 0, "lost"),
        ("small-1", "failed", 1, "model_unavailable"),
        ("small-1", "completed", 2, None),
        ("erase", "failed", 0, "forbidden"),
        ("look", "failed", 0, "tool_error"),
        ("look", "completed", 1, None),
        ("small-1", "completed", 0, None),
    ]
    assert (clerk.children[5].input, clerk.children[5].output) == (
        {"at": "secret argument"},
        "secret result",
    )
    assert (clerk.children[2].start, clerk.children[2].end) == (EPOCH + 4.5, EPOCH + 5)
    assert (clerk.takeovers, clerk.confidence) == ([EPOCH + 3], 0.9)


def test_a_timeline_that_is_updated_entry_by_entry_is_the_same_and_leaves_earlier_trees_alone():
    whole = open_record(eventful_task().sealed)
    entries = [(key, entry) for key, log in whole.journals.items() for entry in log]
    growing, journals, trees = Timeline(whole.task), {}, []
    for key, entry in sorted(entries, key=lambda pair: pair[1].time):
        journals = journals | {key: [*journals.get(key, []), entry]}
        part = dataclasses.replace(whole, journals=journals)
        trees.append((growing.update(part, [entry.instance]), timeline(part)))

    assert len(trees) > 5
    assert [updated for updated, _ in trees] == [afresh for _, afresh in trees]


def test_a_timeline_survives_being_served_as_json():
    root = nodes(eventful_task())["task"]

    assert msgspec.json.decode(msgspec.json.encode(root), type=Node) == root


def test_an_unfinished_task_shows_what_is_queued_and_what_is_running():
    scribe = Scribe().open()
    assert [n.status for n in nodes(scribe).values()] == ["running"] * 3 + ["queued"]

    scribe.begin()
    assert [(n.status, n.end) for n in nodes(scribe).values()] == [("running", None)] * 5


def test_a_delegate_stands_under_its_call_and_counts_once_in_the_total():
    scribe, step = Scribe().open().begin(), "0-0-a0-c1"
    scout = ("scout", f"{step}-a0")
    scribe.write(CLERK, answered("e1"), a.CallMade("c1", "scout", "go", True), a.CallSent("c1"))
    scribe.write(
        ROUTER,
        t.Delegated(CLERK[1], "c1", step, "work"),
        t.StepStarted(step, "0-0", 2, -1, "agent", "scout", "go"),
        t.Dispatched(step, scout[1], "scout"),
    )
    scribe.begin(scout).finish(scout, answered("e1"), output="found")

    found = nodes(scribe)
    assert found["0-0-a0/c1"].children == [found[step]]
    assert found[CLERK[1]].usage == Usage(1, 100, 10, 0.25)
    assert found[CLERK[1]].total == found["task"].total == Usage(2, 200, 20, 0.5)


def test_a_wait_for_approval_shows_up_the_tree_and_the_call_runs_as_it_was_granted():
    scribe = Scribe().open().begin()
    scribe.write(CLERK, answered("e1"), a.CallMade("c1", "pay", {"usd": 9}), a.CallSent("c1"))
    question = Question(id="q", kind="tool", task="t1", step="0-0", question="?", asked_at=0)
    scribe.write(ROUTER, t.QuestionAsked(question, "approval", "0-0", CLERK[1], "c1"))
    assert {n.status for n in nodes(scribe).values() if n.kind != "model"} == {"waiting"}

    scribe.write(ROUTER, t.QuestionClosed("q", "approve", "operator"))
    scribe.write(CLERK, a.CallGranted("c1", {"usd": 5}), a.ToolStarted("e2", "c1"))
    _, wait, call = nodes(scribe)[CLERK[1]].children
    assert (wait.end - wait.start, wait.details["by"]) == (1, "operator")
    assert (call.id, call.status, call.input) == ("0-0-a0/c1", "running", {"usd": 5})


def test_a_fallback_says_whom_it_stands_in_for_and_a_late_answer_does_not_undo_that():
    scribe, silent = Scribe().open().begin(), Failure("unavailable", "Silent.")
    scribe.write(
        ROUTER,
        t.Recalled(CLERK[1], silent=True),
        t.Dispatched("0-0", "0-0-a1", "scout", 1),
        t.Degraded("0-0", silent),
        said=(Said("scout", "0-0-a1", m.Assign("x", 60, stands_in_for="clerk")),),
    )
    scribe.finish(CLERK, answered("e1"), output="too late")
    scribe.write(ROUTER, t.AssignmentClosed(CLERK[1], "completed"))

    step = nodes(scribe)["0-0"]
    assert step.degraded == [silent]
    assert [(n.name, n.status, n.attempt, n.fallback_for) for n in step.children] == [
        ("clerk", "failed", 0, None),
        ("scout", "queued", 1, "clerk"),
    ]


def test_a_lost_call_that_is_settled_later_is_paid_for():
    scribe = eventful_task()
    scribe.write(CLERK, a.ModelSettled("e1", Usage(1, 7, 3, None), 30))

    found = nodes(scribe)
    assert found["0-0-a0/e1"].status == "lost"
    assert found["task"].total == Usage(3, 207, 23, None, partial_usd=0.5)


@pytest.mark.parametrize(
    ("given", "read"), [(1, 1.0), (True, None), ("0.9", None), (10**400, None)]
)
def test_only_a_number_is_a_confidence(given, read):
    scribe = Scribe().open().begin()
    scribe.finish(CLERK, answered("e1"), output={"confidence": given})

    assert nodes(scribe)[CLERK[1]].confidence == read


def test_a_record_with_a_hole_points_to_verify():
    scribe = eventful_task()
    del scribe.sealed.journals[CLERK][0]

    with pytest.raises(CallboardError, match="callboard verify"):
        nodes(scribe)
