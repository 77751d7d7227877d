def test_health_fails_while_work_waits_for_an_actor_that_is_not_running(cli):
    assert cli("health").code == 0
    cli("submit", "hello")
    waiting = cli("health", "--json")

    assert (waiting.code, waiting.json["actors"][0]["queued"]) == (1, 1)
    cli("resume")
    assert "Every breaker is closed" in cli("health").out
