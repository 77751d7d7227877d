"""One flow with every kind of step, written in YAML and in Python, on each real bus."""

import uuid

import pytest

from callboard import Agent, Team, steps

YAML = """
team: NAME
agents:
  split: {python: EVERY.py:split}
  shout: {python: EVERY.py:shout}
  firm: {python: EVERY.py:firm}
  swayed: {python: EVERY.py:swayed}
  broken: {python: EVERY.py:broken}
  tally: {python: EVERY.py:tally}
flows:
  main:
    - split
    - {map: split, do: {flow: word}, concurrency: 2, as: words}
    - parallel:
        - {debate: [firm, swayed], join: {agree_on: side}, as: verdict}
        - {loop: {value: "{{ previous * 2 }}"}, input: 1, until: previous > 5, as: power}
        - broken
      join: {need: 2, merge: tally}
    - {gate: blocking, when: tally.missing, timeout: 1d}
    - value: "{{ [words, verdict.side, power, previous] }}"
  word:
    route: input | length > 3
    cases: {true: shout}
    else: {value: "{{ input }}"}
"""


def split(text):
    return text.split()


def shout(word):
    return word.upper()


def firm(_):
    return {"side": "yes"}


def swayed(floor):
    return floor["posts"]["firm"] if "posts" in floor else {"side": "no"}


def broken(_):
    raise ValueError("out of order")


def tally(brief):
    return {"missing": [each["step"] for each in brief["missing"]]}


def in_yaml(name, folder):
    path = folder / "team.yaml"
    path.write_text(YAML.replace("NAME", name).replace("EVERY.py", __file__))
    return Team.load(path)


def in_python(name, folder):
    agents = [Agent(f.__name__, python=f) for f in (split, shout, firm, swayed, broken, tally)]
    double = steps.value("{{ previous * 2 }}")
    branches = [
        steps.debate(["firm", "swayed"], join=steps.Join(agree_on=["side"]), as_="verdict"),
        steps.loop(double, input=1, until="previous > 5", as_="power"),
        steps.agent("broken"),
    ]
    main = [
        "split",
        steps.map("split", steps.flow("word"), concurrency=2, as_="words"),
        steps.parallel(branches, join=steps.Join(need=2, merge="tally")),
        steps.gate("blocking", when="tally.missing", timeout="1d"),
        steps.value("{{ [words, verdict.side, power, previous] }}"),
    ]
    word = steps.route("input | length > 3", {True: "shout"}, else_=steps.value("{{ input }}"))
    return Team(name, agents=agents, flows={"main": steps.do(main), "word": word})


@pytest.mark.parametrize("declare", [in_yaml, in_python])
async def test_every_kind_of_step_runs_and_waits_across_a_restart(
    declare, bus, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    team = declare(f"t{uuid.uuid4().hex}", tmp_path)

    held = await team.run("the quick brown fox", bus=bus)
    assert [question.input for question in held.waiting_for] == [{"missing": ["broken"]}]

    async with team.start(bus) as client:
        result = await (await client.approve(held.id, "checked")).result()

    assert result.output == [["the", "QUICK", "BROWN", "fox"], "yes", 8, "checked"]
    assert [(note.step, note.code) for note in result.degraded] == [("broken", "agent_error")]
