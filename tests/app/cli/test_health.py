import pytest

from support.cli import Cli
from support.model_server import HANG, ModelServer
from support.processes import SYSTEM, Site, until


def test_health_fails_while_work_waits_for_an_actor_that_is_not_running(cli):
    assert cli("health").code == 0
    cli("submit", "hello")
    waiting = cli("health", "--json")

    assert (waiting.code, waiting.json["actors"][0]["queued"]) == (1, 1)
    cli("resume")
    assert "Every breaker is closed" in cli("health").out


@pytest.mark.full
def test_health_and_show_name_a_killed_replica_and_then_its_renamed_agent(cli, tmp_path, bus):
    with ModelServer(lambda _: HANG) as model, Site(tmp_path / "site", model.url) as site:
        cli = Cli(site.folder)
        site.write(["clerk"], bus=bus)
        _, clerk = site.actors(SYSTEM, ["clerk"])
        cli("submit", "hello", "--id", "t")
        until(lambda: model.requests)
        assert cli("health").code == 0

        clerk.kill()
        until(lambda: cli("health").code == 1)
        assert "callboard actor clerk" in cli("health").out
        assert "Work waits for clerk" in cli("show", "t").err

        site.write(["cashier"], bus=bus)
        [problem] = cli("health", "--json").json["problems"]
        assert (problem["kind"], problem["subject"]) == ("agent_removed", "clerk")
        assert "no longer in the team file" in cli("show", "t").err

        cli("cancel", "t")
        until(lambda: cli("health").code == 0)
