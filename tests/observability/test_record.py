import pytest

from callboard._simulation.record_file import read_record_file
from callboard.contracts.errors import CallboardError
from callboard.contracts.roster import Roster
from callboard.observability.record import open_record, write_record
from support.scribe import CLERK, eventful_task


def test_a_file_of_a_later_format_is_refused_whatever_else_has_changed(tmp_path):
    sealed, path = eventful_task().sealed, tmp_path / "record.json"
    text = write_record(sealed, Roster(1, {}))
    path.write_text(text)
    assert read_record_file(path)[0] == sealed

    path.write_text(text.replace('"version": 1', '"version": 2').replace('"journals"', '"logs"'))
    with pytest.raises(CallboardError, match=r"has format 2.*Upgrade") as raised:
        read_record_file(path)
    assert raised.value.code == "too_new"


def test_an_entry_from_a_later_release_is_not_called_damaged():
    sealed = eventful_task().sealed
    entries = sealed.journals[CLERK]
    entries[0] = entries[0].replace(b'"version":1', b'"version":99')

    with pytest.raises(CallboardError, match=r"version 99.*Upgrade callboard") as raised:
        open_record(sealed)
    assert raised.value.code == "too_new"
