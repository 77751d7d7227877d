import json
from base64 import b64encode

import pytest

from support.cli import finish
from support.files import PNG


@pytest.fixture(autouse=True)
def _files(cli):
    (cli.folder / "dot.png").write_bytes(PNG)
    cli.write("server.log", "It broke.")


def same(cli, *words):
    return cli("run", "--flow", "same", "--json", *words)


def kinds(output):
    return [(each["$file"]["name"], each["$file"]["media_type"]) for each in output["files"]]


def test_attached_files_reach_the_model_beside_the_text(cli, model):
    model.script = lambda request: "A dot."

    assert cli("run", "--attach", "dot.png", "What is it?", "--attach", "server.log").code == 0

    asked = json.dumps(model.requests[0]["messages"])
    assert f"data:image/png;base64,{b64encode(PNG).decode()}" in asked
    assert "What is it?" in asked and "It broke." in asked


@pytest.mark.full
def test_files_go_with_no_text_an_object_or_each_row(cli):
    cli.write("in.json", '{"order": 17}')
    cli.write("rows.jsonl", '"a"\n{"b": 1}\n')

    alone = same(cli, "--attach", "server.log").json["output"]
    merged = same(cli, "--input-file", "in.json", "--attach", "dot.png").json["output"]
    lines = same(cli, "--each", "rows.jsonl", "--attach", "dot.png").out.splitlines()

    assert (alone["text"], kinds(alone)) == ("", [("server.log", "text/plain")])
    assert (merged["order"], kinds(merged)) == (17, [("dot.png", "image/png")])
    assert [json.loads(line)["output"] for line in lines] == [
        {"text": "a", "files": merged["files"]},
        {"b": 1, "files": merged["files"]},
    ]


@pytest.mark.parametrize(
    ("input", "path", "code"),
    [
        ('{"files": 1}', "dot.png", "bad_input"),
        ("[1]", "dot.png", "bad_input"),
        ("{}", "missing.png", "bad_file"),
        ("{}", ".", "bad_file"),
        ("{}", "empty.png", "bad_file"),
    ],
)
def test_what_cannot_be_attached_is_refused(cli, input, path, code):
    cli.write("in.json", input)
    cli.write("empty.png", "")

    assert same(cli, "--input-file", "in.json", "--attach", path).json["error"]["code"] == code


@pytest.mark.full
def test_a_results_file_is_listed_and_can_be_saved(cli):
    ran = same(cli, "--attach", "dot.png", "--id", "a")
    ref = ran.json["output"]["files"][0]["$file"]["ref"]

    assert f"callboard export a --file {ref} > FILE" in ran.err
    assert f"<dot.png (image/png, {len(PNG)} bytes)>" in cli("show", "a").out
    for wanted in (ref, "dot.png"):
        with (
            (cli.folder / "saved").open("wb") as saved,
            cli.spawn("export", "a", "--file", wanted, stdout=saved) as process,
        ):
            assert finish(process).code == 0
        assert (cli.folder / "saved").read_bytes() == PNG
    assert cli("export", "a", "--file", "b.png", "--json").json["error"]["code"] == "unknown_file"


def test_a_files_name_stays_text(cli):
    (cli.folder / (name := "a\x1b[2J\n$(b)\udcff.png")).write_bytes(PNG)

    ran = cli("run", "--flow", "same", "--attach", name)

    assert r"a\x1b[2J $(b)?.png (image/png" in ran.err and "> FILE\n" in ran.err
