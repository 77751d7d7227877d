import json
import time

import pytest

from callboard._cli import main
from callboard.testing import Stage, approve, replay
from support.cli import Cli
from support.model_server import ModelServer

DAY = 86400
ACTORS = "router", "watchdog", "booker", "reminder", "cashier"


@pytest.fixture
def folder(tmp_path):
    main(["init", str(tmp_path), "--example", "returns"])
    return tmp_path


@pytest.fixture
def stage(folder):
    return Stage(folder / "team.yaml").model("reader", lambda _: {"order": 17})


def office(folder):
    """How many labels, mails and refunds there are."""
    return [len([*folder.glob(f"office/{kind}/*")]) for kind in ("labels", "mail", "refunds")]


@pytest.mark.parametrize(("day", "mails"), [(0, 1), (6.9, 1), (7.1, 2), (13.9, 2)])
def test_a_parcel_in_time_is_refunded(stage, folder, day, mails):
    result = stage.signal("parcel_back", after=day * DAY).run("Order 17.")

    assert (result.output, result.degraded) == ("Paid back 34.99.", [])
    assert office(folder) == [1, mails, 1]


@pytest.mark.full
def test_after_14_days_the_label_is_undone(stage, folder):
    result = stage.signal("parcel_back", after="15d").run("Order 17.")

    assert (result.error.code, result.actions[0].undo) == ("timeout", "done")
    assert office(folder) == [0, 2, 0]
    assert stage.seconds == pytest.approx(14 * DAY, abs=60)


@pytest.mark.full
def test_kills_repeat_no_label_mail_or_refund(stage, folder):
    stage.kill(during="book_label").kill(during="send_mail").kill(during="refund")
    stage.person(approve("Paid.")).signal("parcel_back", after="10d")

    assert stage.run("Order 17.").output == "Paid."
    assert office(folder) == [1, 2, 1]


@pytest.mark.full
def test_the_second_return_of_one_order_is_not_paid_and_its_label_is_undone(stage, folder):
    first, second = stage.submit("Order 17."), stage.submit("Order 17 again.")
    stage.advance("1d")

    ends = [stage.signal("parcel_back").result(id).status for id in (first, second)]

    assert ends == ["completed", "failed"]
    assert office(folder) == [1, 2, 1]


@pytest.fixture
def model(folder):
    def read(request):
        return json.dumps({"order": 18 if "18" in request["messages"][-1]["content"] else 17})

    with ModelServer(read) as server:
        (folder / ".env").write_text(f"MODEL=m\nOPENAI_API_KEY=k\nOPENAI_BASE_URL={server.url}\n")
        yield


@pytest.mark.full
def test_the_evals_pass_and_run_no_tool(folder, model):
    [run] = Cli(folder)("eval", "evals.yaml", "--json").json["runs"]

    assert [trial["misses"] for [trial] in run["cases"].values()] == [[], [], []]
    assert not (folder / "office").exists()


def wait_for(condition):
    give_up_at = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up_at
        time.sleep(0.05)


@pytest.mark.full
def test_real_processes_are_killed_while_two_parcels_are_awaited(folder, model, bus, monkeypatch):
    cli = Cli(folder, bus)
    cli("run", "Order 17.", "--id", "kettle")
    monkeypatch.setenv("WEEK", "2s")
    cli("run", "Order 18.", "--id", "toaster")
    assert office(folder) == [2, 2, 0]

    with cli.spawn("actor", *ACTORS):  # Leaving the block kills it.
        wait_for(lambda: office(folder)[1] == 3)
    with cli.spawn("actor", *ACTORS):
        wait_for(lambda: cli("tasks", "--status", "failed", "--json").json)
        cli("signal", "kettle", "parcel_back")
        wait_for(lambda: cli("tasks", "--status", "completed", "--json").json)

    assert office(folder) == [1, 3, 1]
    for id, week, status in ("kettle", "7d", "completed"), ("toaster", "2s", "failed"):
        monkeypatch.setenv("WEEK", week)
        cli.write("t.json", cli("export", id, "--format", "record").out)
        assert replay(folder / "t.json", folder / "team.yaml").status == status
    assert office(folder) == [1, 3, 1]
