import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callboard import CallboardError
from callboard.actors.rows import read_rows

CLEAN = [{"id": "1", "text": "Hello, world; again"}, {"id": "2", "text": 'Zoë said "no"\nand left'}]


def read(tmp_path, data, name="rows.csv"):
    (path := tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return [row.value for row in read_rows(path)]


@pytest.mark.parametrize(
    "text",
    [
        'id,text\n1,"Hello, world; again"\n2,"Zoë said ""no""\nand left"\n',
        '\ufeffid;text\r\n1;"Hello, world; again"\r\n;\r\n\r\n2;"Zoë said ""no""\r\nand left"',
        'id\ttext\r1\tHello, world; again\r2\t"Zoë said ""no""\rand left"\r',
        'sep=;\nid;text\n1;"Hello, world; again"\n2;"Zoë said ""no""\nand left"\n',
        ',,\n"id", text ,\n1, "Hello, world; again",\n2,"Zoë said ""no""\nand left",\n,,\n',
    ],
)
def test_csv_as_spreadsheets_save_it_reads_like_a_clean_file(tmp_path, text):
    assert read(tmp_path, text) == CLEAN


@pytest.mark.parametrize("text", ['text\n"Hi, you"\nBye; now\n', 'text\nHi, you\n"Bye; now"\n'])
def test_one_column_keeps_commas_and_semicolons_in_its_cells(tmp_path, text):
    assert read(tmp_path, text) == [{"text": "Hi, you"}, {"text": "Bye; now"}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a,b;c\n1,2;3\n", r":1: .*commas and with semicolons"),
        ("Monthly report\nid,text\n1,a\n2,b\n", r":1: .*title"),
        ("Monthly report,\nid,text\n1,a\n", r":2: .*title"),
        ("id,text\n1,a\n2,b,c\n", r":3: Column 3"),
        ('id,text\n1,"a\nb"\n2\n', r":4: .*1 of the 2 columns"),
        ('id,text\n1,"never closed\n2,b\n', r":2: .*quotes"),
        ("id,amount\n1,5\nTotal,5\n", r":3: .*totals"),
        ("Report\n\ntext\nHello\n", r":1: .*title"),
        ('Report\n""\ntext\nHello\n', r":1: .*title"),
        ("id,text\n1,a\n2,b\0\n", r":3: .*NUL"),
        ("# Exported today\ntext\nHello\n", r":1: .*comment"),
        ("id,id\n1,2\n", r":1: Two columns"),
        ("id,text\n1,a\nid,text\n", r":3: The header is repeated"),
        ("id,text\n1,a\n2,Zoë\n".encode("cp1252"), r":3: .*UTF-8"),
        ("id,text\n1,a\n".encode("utf-16"), r":1: .*UTF-8"),
        ("id,text\n", "no rows"),
        ("", "no rows"),
        ('{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', r"\.jsonl"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line_and_cause(tmp_path, data, message):
    with pytest.raises(CallboardError, match=message):
        read(tmp_path, data)


def test_json_lines_keep_their_types(tmp_path):
    text = '\ufeff{"n": 1}\r\n\r\n"two\u2028halves"\r\n'

    assert read(tmp_path, text, "rows.jsonl") == [{"n": 1}, "two\u2028halves"]


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"n": 1}\n{n: 2}\n', ":2: "), ("[1, 2]", "one JSON list"), ("[\n1\n]", "several lines")],
)
def test_bad_json_lines_are_refused_with_their_line(tmp_path, text, message):
    with pytest.raises(CallboardError, match=message):
        read(tmp_path, text, "rows.jsonl")


cell = st.text('ab,;\t|"\né', max_size=6).map(lambda text: f"x{text}")


@pytest.mark.full
@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_cells_survive_a_round_trip(tmp_path_factory, rows, separator):
    file = io.StringIO()
    csv.writer(file, delimiter=separator).writerows([("one", "two"), *rows])

    found = read(tmp_path_factory.getbasetemp(), file.getvalue())
    assert [(row["one"], row["two"]) for row in found] == rows


debris = st.sampled_from([*',;\t|"\n\r {}[]:1a\0\ufeff', "sep=", "Total", '"a"', "\\ud800"])


@pytest.mark.full
@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(st.lists(debris, max_size=20).map("".join), st.sampled_from(["rows.csv", "rows.jsonl"]))
def test_any_text_gives_rows_or_a_message(tmp_path_factory, text, name):
    try:
        assert read(tmp_path_factory.getbasetemp(), text, name)
    except CallboardError as error:
        assert (error.code, name in error.message) == ("bad_batch", True)
