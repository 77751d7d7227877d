"""Input files as other tools and locales save them."""

import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard import Agent, CallboardError, Context, Team, Tool
from callboard._cli import main
from callboard.actors.rows import read_rows

TEXTS = {
    "cp1252": "Zoë € ß",
    "cp1251": "Привет",
    "gbk": "十二个灯",
    "shift_jis": "表示ソ",
    "utf-16": "上ਊ灯",
    "utf-16-be": "上ਊ灯",
    "utf-8": "Zoë 灯",
}
APP = """
def clerk(input):
    return input["files"][0].data.decode() if "files" in input else input
"""


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("app.py").write_text(APP)
    Path("team.yaml").write_text(
        "team: shop\nagents: {clerk: {python: app.py:clerk}}\nflows: {main: [clerk]}\n"
    )
    return lambda *words: (main(list(words)), *capsys.readouterr())


@pytest.mark.full
@given(data=st.data(), encoding=st.sampled_from(list(TEXTS)), mark=st.sampled_from(",;\t"))
def test_what_a_spreadsheet_saves_reads_back(tmp_path_factory, data, encoding, mark):
    cells = st.text(TEXTS[encoding].replace(" ", "") + 'a1,;"\t\n').map("x{}".format)
    rows = data.draw(st.lists(st.tuples(cells, cells), min_size=1, max_size=4))
    first = data.draw(st.sampled_from(["", "sep={0}\r\n", '"sep={0}"{0}\r\n', "#TYPE A.B\r\n"]))
    out = io.StringIO(newline="")
    csv.writer(out, delimiter=mark).writerows([("id", "text"), *rows, ("", ""), ()])
    bom = "\ufeff" if encoding.startswith("utf") and data.draw(st.booleans()) else ""
    path = tmp_path_factory.getbasetemp() / "saved.csv"
    path.write_bytes((bom + first.format(mark) + out.getvalue()).encode(encoding))

    assert [tuple(row.value.values()) for row in read_rows(path, encoding)] == rows


@pytest.mark.full
@given(st.lists(st.one_of(st.integers(0, 11), st.text(), st.lists(st.none())), min_size=1))
def test_a_json_list_gives_its_items_with_their_lines(tmp_path_factory, items):
    path = tmp_path_factory.getbasetemp() / "saved.json"
    path.write_text("[\n" + ",\n\n".join(map(json.dumps, items)) + "\n]")

    assert read_rows(path) == [(2 + 2 * n, item) for n, item in enumerate(items)]


def test_a_mistake_in_a_json_list_names_its_line(tmp_path):
    (path := tmp_path / "rows.json").write_text('[\n{"a": 1},\n{"a": NaN}\n]')
    with pytest.raises(CallboardError, match=r"rows.json:3: JSON is malformed"):
        read_rows(path)


@pytest.mark.parametrize(
    ("data", "encoding", "line"),
    [
        ("a\nb\né".encode("cp1252"), None, 3),
        ("a\n上ਊ\n".encode("utf-16") + b"\x00\xdc", "utf-16", 3),
        (b"a\nbc", "utf-16", 1),
        ("a\nb".encode("utf-16-le"), None, 1),
    ],
)
def test_text_in_another_encoding_names_its_line_and_the_option(tmp_path, data, encoding, line):
    (path := tmp_path / "rows.csv").write_bytes(data)
    with pytest.raises(CallboardError, match=rf"rows.csv:{line}: .*--encoding"):
        read_rows(path, encoding)


@pytest.mark.full
@pytest.mark.parametrize("option", ["--each", "--input-file", "--attach"])
def test_every_input_file_takes_the_encoding_or_names_it(cli, option):
    Path("in.txt").write_text(f"text\n{TEXTS['gbk']}", "gbk")

    assert "--encoding" in cli("run", option, "in.txt")[2]
    code, out, _ = cli("run", option, "in.txt", "--encoding", "gbk", "--json")
    assert (code, TEXTS["gbk"] in str(json.loads(out)["output"])) == (0, True)


def test_an_evals_table_takes_the_encoding_and_its_yaml_stays_utf8(cli):
    Path("cases.txt").write_text("größe\tsoll\r\nZoë\tZoë\r\n", "utf-16")
    suite = "cases: cases.txt\ninput_column: größe\nexpect_columns: {output: soll}\n"
    Path("evals.yaml").write_text(suite, "utf-8")

    assert "--encoding" in cli("eval", "evals.yaml")[2]
    assert cli("eval", "evals.yaml", "--encoding", "utf-16", "--min-accuracy", "1")[0] == 0


@pytest.mark.full
@pytest.mark.parametrize("name", ["gbkk", "", "base64", "unicode_escape", "locale", "a\0"])
def test_a_name_that_is_no_encoding_is_refused_before_anything_is_read(cli, name):
    for command in (["run", "--each", "x.csv"], ["submit", "-"], ["eval", "x.csv"]):
        code, _, said = cli(*command, "--encoding", name)
        assert (code, "is not an encoding" in said) == (2, True)
    with pytest.raises(CallboardError, match="is not an encoding"):
        reader(encoding=name)


def reader(**settings):
    async def clerk(input, context: Context):
        return await context.call("read_file", path="notes/a.txt")

    tools = [Tool("read_file", roots=["notes"], **settings)]
    return Team("shop", agents=[Agent("clerk", python=clerk, tools=tools)], flows={"main": "clerk"})


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16"])
def test_read_file_takes_the_encoding_or_names_it(cli, encoding):
    Path("notes").mkdir()
    Path("notes/a.txt").write_bytes(f"{TEXTS[encoding]}\r\n".encode(encoding))

    assert reader(encoding=encoding).run_sync("go").output == f"{TEXTS[encoding]}\n"
    assert "`encoding`" in reader().run_sync("go").error.message
