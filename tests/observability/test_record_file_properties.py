"""A damaged record file is refused, or has faults, or still holds what was signed."""

from pathlib import Path

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from callboard import CallboardError
from callboard._simulation.record_file import read_record_file
from callboard.observability.verify import verify
from support.properties import mangled, seeded, spliced

FILE = Path(__file__).parents[1] / "release/stored/0.1/record.json"
PARTS = msgspec.json.decode(FILE.read_bytes(), type=dict[str, msgspec.Raw])


def with_part(name):
    part = mangled({name: msgspec.json.decode(PARTS[name])})
    others = {key: each for key, each in PARTS.items() if key != name}
    return part.map(lambda changed: msgspec.json.encode(others | changed))


@seeded
@given(st.data())
def test_a_damaged_record_never_passes_for_another(tmp_path_factory, data):
    damaged = spliced(FILE.read_bytes()) | st.sampled_from([*PARTS]).flatmap(with_part)
    (path := tmp_path_factory.getbasetemp() / "record.json").write_bytes(data.draw(damaged))
    try:
        record, roster = read_record_file(path)
    except CallboardError as error:
        assert error.code in ("bad_record", "too_new")
    else:
        assert verify(record, roster) or record == read_record_file(FILE)[0]
