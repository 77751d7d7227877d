import json
import re
import sqlite3
import subprocess
import sys
from collections import defaultdict
from contextlib import closing

import pytest

from callboard import Team
from callboard._cli import main
from callboard.testing import Stage, call
from support.model_server import ModelServer, calls

TASK = "Report the ten riskiest entities."
CHILDREN = ("top_entities", "evidence_windows", "citation_check")
SMALL = ("--entities", "5000")


def prepare(folder, *options):
    main(["init", str(folder), "--example", "risk"])
    subprocess.run([sys.executable, folder / "generate.py", *options], check=True)
    return folder / "team.yaml"


def select(folder, sql):
    with closing(sqlite3.connect(folder / "risk.db")) as database:
        return database.execute(sql).fetchall()


def lead(messages, ask=call):
    """Follows its instructions, knowing only its prompt, and always claims success."""
    answers = [message["content"] for message in messages if message["role"] == "tool"]
    refs = re.findall(r"ref:[0-9a-f]{32}", " ".join(answers))
    if len(refs) == len(answers) < len(CHILDREN):
        return ask(CHILDREN[len(refs)], **({"ref": refs[-1]} if refs else {}))
    return json.dumps({"summary": "All is in order.", "refs": refs})


@pytest.mark.parametrize(
    ("options", "entities"), [(SMALL, 5000), pytest.param((), 500_000, marks=pytest.mark.full)]
)
@pytest.mark.full
async def test_the_top_ten_are_right_and_their_rows_stay_out_of_the_leads_prompt(
    tmp_path, monkeypatch, options, entities
):
    team = prepare(tmp_path, *options)

    def script(request):
        return lead(request["messages"], lambda name, **arguments: calls((name, arguments)))

    with ModelServer(script) as server:
        monkeypatch.setenv("MODEL", "hosted")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test-key")
        result = await Team.load(team).run(TASK)

    assert (result.status, result.degraded) == ("completed", [])
    assert (result.output["complete"], result.output["missing"]) == (True, [])
    assert select(tmp_path, "SELECT count(*) FROM entities") == [(entities,)]
    assert select(tmp_path, "SELECT count(DISTINCT day) FROM signals") == [(30,)]
    points = defaultdict(dict)
    for entity, day, amount in select(tmp_path, "SELECT entity, day, points FROM signals"):
        points[entity][day] = amount
    ranked = sorted((-sum(days.values()), entity) for entity, days in points.items())
    riskiest = result.output["riskiest"]
    assert [(-each["score"], each["entity"]) for each in riskiest] == ranked[:10]
    for each in riskiest:
        days = points[each["entity"]]
        cited = {signal["day"]: signal["points"] for signal in each["evidence"]["signals"]}
        weeks = [sum(days.get(first + n, 0) for n in range(7)) for first in range(1, 31)]
        assert cited.items() <= days.items()
        assert sum(cited.values()) == max(weeks)
    # No token is shorter than a byte, so this holds for any tokenizer.
    prompts = [json.dumps([each["messages"], each.get("tools")]) for each in server.requests]
    assert max(len(prompt.encode()) for prompt in prompts) < 4000
    assert len(server.requests) == 4
    assert "points" not in json.dumps(server.requests), "the children passed the rows as refs"


@pytest.mark.full
@pytest.mark.parametrize(
    ("child", "missing", "ranked", "evidenced"),
    [
        ("top_entities", ["ranking", "evidence", "citation check"], 0, 0),
        ("evidence_windows", ["evidence", "citation check"], 10, 0),
        ("citation_check", ["citation check"], 10, 10),
    ],
)
def test_with_a_child_failed_the_report_says_what_is_missing(
    tmp_path, child, missing, ranked, evidenced
):
    result = Stage(prepare(tmp_path, *SMALL)).model("lead", lead).silence(child).run(TASK)

    report = result.output
    assert report["complete"] is False
    assert [re.match("The (.*) is missing", each)[1] for each in report["missing"]] == missing
    assert len(report["riskiest"]) == ranked
    assert sum(bool(each["evidence"]) for each in report["riskiest"]) == evidenced
    assert any(child in f"{note.step} {note.message}" for note in result.degraded)


def test_a_citation_that_the_database_does_not_bear_out_is_reported(tmp_path):
    def table(**row):
        return {"columns": list(row), "rows": [list(row.values())]}

    stage = Stage(prepare(tmp_path, *SMALL)).model("lead", lead)
    cited, stored = (table(day=3, kind="chargeback", points=points) for points in (90, 9))
    stage.tool("sql_query", table(entity=7, score=90), cited, stored)

    [fault] = stage.run(TASK).output["missing"]

    assert "entity 7 on day 3 does not match" in fault


@pytest.mark.full
def test_init_says_to_generate_the_database_and_the_seed_decides_it(tmp_path, capsys):
    seeds = {"one": "1", "same": "1", "other": "2"}
    for name, seed in seeds.items():
        prepare(tmp_path / name, "--entities", "50", "--seed", seed)

    one, same, other = (select(tmp_path / name, "SELECT * FROM signals") for name in seeds)
    assert one == same != other
    assert "  python generate.py\n  callboard run" in capsys.readouterr().out
