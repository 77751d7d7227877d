"""Each release runs beside today's code, on one bus, as it does during an upgrade."""

import asyncio
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from release.mixed import (
    AGENTS,
    TasksUnderWay,
    acted,
    answer,
    assert_all_read_alike,
    model_calls,
    result,
    submit,
)

from callboard.actors.router.session.behaviour import CHECKPOINT_JOINS
from support.cards import CARD, SOURCE
from support.model_server import ModelServer, calls
from support.processes import SYSTEM, until
from support.releases import RELEASES, TODAY, MixedSite, installed
from support.servers import ROOT

ROLES = (SYSTEM, AGENTS)


@pytest.fixture(params=RELEASES)
def release(request):
    installed(request.param)
    return request.param


@pytest.fixture
def model():
    with ModelServer(answer) as server:
        yield server


@pytest.fixture
def site(tmp_path, model, bus):
    shutil.copytree(Path(__file__).with_name("mixed_team"), tmp_path / "team")
    with MixedSite(tmp_path / "team", model.url, bus) as site:
        yield site


def versions(layout, release):
    """`old+new` is the release's system actors with today's agents."""
    return [{"old": release, "new": TODAY}[word] for word in layout.split("+")]


# The first two swap both roles at once, which takes each role in each direction.
SWITCHES = [("old+new", "new+old"), ("new+old", "old+new")] + [
    pytest.param(*pair, marks=pytest.mark.full)
    for alike in ("old+old", "new+new")
    for mixed in ("old+new", "new+old")
    for pair in ((alike, mixed), (mixed, alike))
]


@pytest.mark.parametrize(("before", "after"), SWITCHES)
def test_tasks_under_way_finish_once_when_processes_change_version(
    site, model, release, before, after
):
    before, after = versions(before, release), versions(after, release)
    tasks = TasksUnderWay(site, model)
    processes = site.actors_of(*zip(before, ROLES, strict=True))
    # The client is of the agents' version, so that a router mostly hears from the other one.
    tasks.begin(site.client(before[1]))

    changed = [role for role in (0, 1) if before[role] != after[role]]
    for role in changed:
        processes[role].kill()
    site.actors_of(*((after[role], ROLES[role]) for role in changed))

    tasks.finish(site.client(after[1]), agents_were_killed=1 in changed)
    assert_all_read_alike(site, [release, TODAY], tasks.OUTPUTS)


def test_replicas_of_both_versions_share_the_work_and_do_none_twice(site, model, release):
    count, writers_slots = 12, 4

    async def once_both_replicas_call(request):
        while sum(agent == "writer" for agent, _ in model_calls(model)) <= writers_slots:
            await asyncio.sleep(0.02)
        return answer(request)

    model.script = once_both_replicas_call
    replicas = site.actors_of((release, SYSTEM + AGENTS), (TODAY, SYSTEM + AGENTS))
    clients = [site.client(release), site.client(TODAY)]
    for n in range(count):
        submit(clients[n % 2], f"t{n}", "refund" if n % 4 < 2 else "joined", f"{n}")
    refunds = [n for n in range(count) if n % 4 < 2]
    for n in refunds:
        assert result(clients[n % 2], f"t{n}")["status"] == "waiting"
        clients[1 - n % 2]("approve", f"t{n}")

    expected = Counter()
    for n in range(count):
        output = result(clients[1 - n % 2], f"t{n}")["output"]
        if n in refunds:
            assert output == "writer(clerk saw paid)"
            expected.update([("clerk", f"{n}"), ("clerk", "paid"), ("writer", "clerk saw paid")])
        else:
            assert output == {"writer": f"writer({n})", "critic": f"critic({n})"}
            expected.update([("writer", f"{n}"), ("critic", f"{n}")])
    assert model_calls(model) == expected
    assert acted(site) == sorted(f"refund {n}" for n in refunds)
    assert all(replica.logged("Model answered") for replica in replicas)
    assert_all_read_alike(site, [release, TODAY], [f"t{n}" for n in range(count)])


@pytest.mark.parametrize("layout", ["old+new", "new+old"])
def test_a_client_of_one_version_operates_actors_of_the_other(site, model, release, layout):
    of_actors, of_client = versions(layout, release)
    client, other = site.client(of_client), site.client(of_actors)
    site.actors_of((of_actors, SYSTEM + AGENTS))

    assert submit(client, "done", "main", "go", "--wait")["output"] == "critic(writer(go))"
    for id in ("approved", "rejected", "cancelled", "open"):
        submit(client, id, "refund", id, "--wait", code=3)
    assert len(client("approvals", "--json").json) == 4
    client("approve", "approved", "--value", '{"order": "edited"}')
    client("reject", "rejected", "--reason", "too late")
    client("cancel", "cancelled", code=None)
    assert "clerk saw paid" in result(client, "approved")["output"]
    assert "too late" in result(client, "rejected")["output"]
    assert result(client, "cancelled")["status"] == "cancelled"
    assert acted(site) == ["refund edited"]

    states = dict.fromkeys(["done", "approved", "rejected"], "completed")
    states |= {"cancelled": "cancelled", "open": "waiting"}
    assert {task["id"]: task["status"] for task in client("tasks", "--json").json} == states
    assert_all_read_alike(site, [release, TODAY], states)

    def replicas():
        return {
            each["name"]: each["replicas"] for each in client("health", "--json").json["actors"]
        }

    until(lambda: replicas() == dict.fromkeys(SYSTEM + AGENTS, 1), "every actor's heartbeat")

    # A cancelled task is kept until its agent has reported.
    until(lambda: not client("purge", "--older-than", "0s", "--json").json["kept"], "the purge")
    for each in (client, other):
        assert [task["id"] for task in each("tasks", "--json").json] == ["open"]
        assert submit(each, "done", "main", "go", code=2)["error"]["code"] == "purged"
    client("approve", "open")
    assert result(client, "open")["output"] == "writer(clerk saw paid)"
    assert_all_read_alike(site, [release, TODAY], ["open"])
    [total] = site.client(TODAY)("usage", "--json").json
    assert (total["tasks"], total["usage"]["model_calls"]) == (5, len(model.requests))


@pytest.mark.parametrize(
    "layout", ["new+new", "old+new", pytest.param("new+old", marks=pytest.mark.full)]
)
def test_a_release_reads_tasks_with_validators_exceptions_and_deps(site, release, layout):
    system, agents = versions(layout, release)
    # Alone, since any other replica could take its work, and would have no deps.
    embedded = site.python(agents, "with_deps.py", "deps")
    assert embedded.wait() == 0, embedded.stderr
    site.actors_of((system, SYSTEM), (agents, AGENTS))
    submit(site.client(TODAY), "validated", "quote", "go", "--wait")
    submit(site.client(TODAY), "raised", "raising", "go", "--wait")

    old = site.client(release)
    assert result(old, "deps")["output"] == "teller saw ada's"
    validated = result(old, "validated")
    assert (validated["output"], validated["usage"]["model_calls"]) == ({"currency": "EUR"}, 2)
    assert "no such card" in result(old, "raised")["output"]
    [charged] = acted(site)
    assert "no such order" in charged
    assert_all_read_alike(site, [release, TODAY], ["deps", "validated", "raised"])


def test_what_the_first_release_must_not_misread_waits_for_the_upgrade(site, model):
    """A repeat of a `once` call that raised, which that release's router would simply grant."""
    first, client = RELEASES[0], site.client(TODAY)
    installed(first)
    model.script = lambda request: calls(("charge", {"order": "17"}))
    router, _ = site.actors_of((first, SYSTEM), (TODAY, AGENTS))
    submit(client, "twice", "charge", "17")

    def upgrades():
        return client("health", "--json", code=None).json["upgrades"]

    [upgrade] = until(upgrades, "health to name the upgrade")
    assert (upgrade["actor"], upgrade["reads"], upgrade["needs"]) == ("router", 1, 2)
    assert "Upgrade callboard where router runs" in client("health", code=1).out
    assert site.client(first)("tasks", "--json").json[0]["status"] == "running"

    router.kill()
    site.actors_of((TODAY, SYSTEM))
    assert [question["kind"] for question in result(client, "twice")["waiting_for"]] == ["tool"]
    assert acted(site) == ["charge 17"]
    health = client("health", "--json", code=None).json
    assert (health["upgrades"], health["dead_letters"]) == ([], [])


@pytest.mark.full
@pytest.mark.parametrize("bus", ["sqlite"], indirect=True)
def test_the_first_release_gives_a_bound_identity_no_rights_and_loses_none_of_its_requests(site):
    first, client = RELEASES[0], site.client(TODAY)
    installed(first)
    client("keys", "add", "ann", "--tenant", "acme", "--role", "submit,approve,read")
    router, _ = site.actors_of((first, SYSTEM), (TODAY, AGENTS))
    site.env["CALLBOARD_IDENTITY"] = "ann"
    refused = site.command(first, "submit", "hi", "--json")
    assert refused.wait() and "forbidden" in refused.stdout
    for id in ("kept", "stopped"):
        assert site.command(TODAY, "submit", "17", "--id", id, "--flow", "refund").wait() == 0
    assert site.command(TODAY, "cancel", "stopped").wait() == 0
    del site.env["CALLBOARD_IDENTITY"]
    until(lambda: client("health", "--json", code=None).json["upgrades"], "the upgrade's notice")

    router.kill()
    site.actors_of((TODAY, SYSTEM))
    assert result(client, "acme/kept")["status"] == "waiting"
    assert result(client, "acme/stopped")["status"] == "cancelled"
    assert client("health", "--json", code=None).json["dead_letters"] == []


@pytest.mark.full
@pytest.mark.parametrize("bus", ["sqlite"], indirect=True)
def test_what_a_release_stored_is_erased_and_it_still_knows_the_tombstone(site, release):
    old, new = site.client(release), site.client(TODAY)
    site.actors_of((release, SYSTEM + AGENTS))
    for id in ("kept", "erased"):
        submit(old, id, "main", f"text of {id}", "--session", id, "--wait")

    assert new("purge", "--session", "erased", "--json").json["tasks"] == 1

    assert [task["id"] for task in old("tasks", "--json").json] == ["kept"]
    assert submit(old, "erased", "main", "go", code=2)["error"]["code"] == "purged"
    anew = submit(old, "anew", "main", "go", "--session", "erased", "--wait")
    assert anew["output"] == "critic(writer(go))"
    assert_all_read_alike(site, [release, TODAY], ["kept", "anew"])


def test_a_released_client_is_guarded_on_arrival_and_gets_its_result(site, model, release):
    (site.folder / "cards.py").write_text(SOURCE)
    plain = (site.folder / "team.yaml").read_text()
    (site.folder / "guarded.yaml").write_text(plain + "guard: {input: cards.py:mask}\n")
    site.actors_of((TODAY, (*SYSTEM, *AGENTS, "--team", "guarded.yaml")))
    old, new = site.client(release), site.client(TODAY)

    for _ in range(2):
        paid = submit(old, "paid", "main", f"pay {CARD}", "--wait")
        assert paid["output"] == "critic(writer(pay [card]))"
    rude = submit(old, "rude", "main", f"rude {CARD}", "--wait", code=1)
    assert rude["error"]["code"] == "input_refused"
    assert_all_read_alike(site, [release, TODAY], ["paid", "rude"])
    shown = [new("show", "paid"), new("show", "paid", "--prompts"), new("show", "rude", code=1)]
    assert CARD not in f"{shown}{model.requests}"


def test_a_task_is_not_stranded_by_a_released_agent_whose_tool_has_become_once(site, release):
    team, client = site.folder / "team.yaml", site.client(TODAY)
    text = team.read_text()
    team.write_text(text.replace("notify, effect: once", "notify, effect: idempotent"))
    site.actors_of((TODAY, SYSTEM))
    team.write_text(text.replace("notify, effect: once", "notify, effect: once, timeout: 0.2"))
    site.actors_of((release, AGENTS))
    (site.folder / "hold").touch()

    [question] = submit(client, "late", "notify", "hello", "--wait", code=3)["waiting_for"]
    assert question["kind"] == "unknown_outcome"


@pytest.mark.parametrize("bus", ["sqlite"], indirect=True)
def test_each_process_runs_the_code_of_its_own_version_alone(site, release):
    def loaded_by(version):
        ran = site.command(version, "run", "go", "--flow", "origin", "--json")
        return [Path(file) for file in ran.result()["output"]]

    old, package = loaded_by(release), installed(release) / "callboard"

    assert {package / "__init__.py", package / "actors/__init__.py"} <= set(old)
    assert all(file.is_relative_to(package) for file in old)
    assert not any(file.is_relative_to(package) for file in loaded_by(TODAY))
    tree = git("ls-tree", "-r", "--object-only", release).split()
    assert set(git("hash-object", "--no-filters", *old).split()) <= set(tree)


def test_a_shallow_clone_is_told_how_to_get_the_releases(tmp_path):
    for name in ("scripts/releases", "scripts/setup.sh", "tests/release/releases.txt"):
        (tmp_path / "full" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "full" / name)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for command in (["init"], ["add", "."], [*author, "commit", "--message", "All"]):
        git(*command, folder=tmp_path / "full")
    git("clone", "--depth", "1", (tmp_path / "full").as_uri(), "shallow", folder=tmp_path)

    ran = subprocess.run([tmp_path / "shallow/scripts/releases"], capture_output=True, text=True)

    assert ran.returncode == 1
    assert "git fetch --unshallow" in ran.stderr


def git(*arguments, folder=ROOT):
    # Inside a git hook, these variables would aim every command at the real repository.
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    return subprocess.check_output(["git", *arguments], cwd=folder, env=env, text=True)


@pytest.mark.full
def test_routers_of_both_versions_take_turns_at_a_session_with_checkpoints(site, model, release):
    count, client = 0, site.client(TODAY)
    for version, turns in ((TODAY, CHECKPOINT_JOINS + 2), (release, 2), (TODAY, 2)):
        [process] = site.actors_of((version, SYSTEM + AGENTS))
        for _ in range(turns):
            submit(client, f"t{count}", "main", f"{count}", "--session", "chat", "--wait")
            said = [m["content"] for m in model.requests[-2]["messages"] if m["role"] == "user"]
            assert said == [f"{n}" for n in range(count + 1)][-3:]
            count += 1
        process.press_ctrl_c()
        process.wait()

    assert set(model_calls(model).values()) == {1}
    assert site.client(release)("verify").code == 0


@pytest.mark.full
def test_a_release_works_on_the_tasks_that_a_newer_routers_schedule_starts(site, model, release):
    site.actors_of((release, (*SYSTEM, *AGENTS)))
    schedule = '{beat: {cron: "*/2 * * * * *", input: tick, missed: all}}'
    with_schedule = f"{(site.folder / 'team.yaml').read_text()}\nschedules: {schedule}\n"
    (site.folder / "newer.yaml").write_text(with_schedule)
    site.actors_of((TODAY, ("router", "--team", "newer.yaml")))
    old = site.client(release)

    done = until(lambda: old("tasks", "--status", "completed", "--json").json, "a scheduled task")

    assert done[0]["id"].startswith("beat@")
    assert result(old, done[0]["id"])["output"] == "critic(writer(tick))"
    assert old("verify", done[0]["id"], "--json").json["ok"]
    assert site.client(TODAY)("health", "--json", code=None).json["dead_letters"] == []


def test_a_release_lists_and_shows_tasks_that_sleep_or_wait(site, release):
    team = (site.folder / "team.yaml").read_text()
    flows = "flows:\n  wait: {wait: parcel, timeout: 1h}\n  sleep: {sleep: 1h}\n"
    (site.folder / "new.yaml").write_text(team.replace("flows:\n", flows))
    old, new = site.client(release), site.client(TODAY)
    [router] = site.actors_of((TODAY, (*SYSTEM, "-f", "new.yaml")))
    submit(new, "w", "wait", "x", "-f", "new.yaml", "--wait", code=3)
    submit(new, "s", "sleep", "x", "-f", "new.yaml")
    until(lambda: new("show", "s", "--json").json["wakes_at"])

    listed = {each["id"]: each["status"] for each in old("tasks", "--json").json}
    assert listed == {"w": "waiting", "s": "running"}
    assert old("show", "w", "--json", code=3).json["status"] == "waiting"
    assert old("approvals", "--json").json == []
    old("approve", "w", code=2)
    assert "Upgrade callboard" in old("show", "w", code=2).err

    router.kill()
    site.actors_of((release, SYSTEM))
    new("signal", "w", "parcel", "--value", "7")
    old("cancel", "s")
    site.actors_of((TODAY, (*SYSTEM, "-f", "new.yaml")))
    assert (result(new, "w")["output"], result(new, "s")["status"]) == (7, "cancelled")


def test_a_function_agent_that_a_release_began_goes_on_where_it_was(site, model, release):
    team, lead = site.folder / "team.yaml", "python: tools.py:lead, tools: [notify, refund]"
    text = team.read_text().replace("flows:\n", "flows:\n  lead: lead\n")
    team.write_text(
        text.replace("agents:\n", f"agents:\n  lead: {{{lead}, delegates: [writer]}}\n")
    )
    everyone, client = (*SYSTEM, "lead", "writer"), site.client(TODAY)
    [old] = site.actors_of((release, everyone))
    submit(site.client(release), "led", "lead", "7", "--wait", code=3)
    old.kill()

    site.actors_of((TODAY, everyone))
    client("approve", "led")
    assert result(client, "led")["output"] == [["sent", "writer(a)"], ["paid", "writer(b)"]]
    assert acted(site) == ["notify 7", "notify begun", "notify begun", "refund 7"]
    assert len(model.requests) == 2
