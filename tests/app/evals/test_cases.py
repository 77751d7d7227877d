import pytest

from callboard import CallboardError
from callboard._evals.cases import add_case, read_suite


def cases_in(tmp_path, text):
    (path := tmp_path / "cases.csv").write_text(text)
    return [case.spec for case in read_suite(path, {}).cases]


def test_headings_with_capitals_are_not_ignored(tmp_path):
    clean = cases_in(tmp_path, "name,input,check,expect.intent\na,Hi,output,refund\n")

    assert cases_in(tmp_path, "Name,INPUT,Check,Expect.intent\na,Hi,output,refund\n") == clean
    assert (clean[0].check, clean[0].expect) == (["output"], {"intent": "refund"})


def test_the_exact_heading_wins(tmp_path):
    assert cases_in(tmp_path, "input,Input\nours,theirs\n")[0].input == "ours"


def test_a_row_with_no_input_is_not_a_case(tmp_path):
    with pytest.raises(CallboardError, match=":2: The cell under 'input' is empty"):
        cases_in(tmp_path, "input,amount\n,$\nHi,5\n")


def test_a_case_can_be_added_to_an_empty_file_from_notepad(tmp_path):
    (path := tmp_path / "cases.yaml").write_text("", encoding="utf-8-sig")
    add_case(path, "main", {"name": "t", "input": "${A:-{x}}"}, {})

    assert [case.spec.input for case in read_suite(path, {}).cases] == ["${A:-{x}}"]


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(CallboardError, match="cannot be written"):
        add_case(tmp_path / "absent/cases.yaml", "main", {"name": "t", "input": "Hi"}, {})
