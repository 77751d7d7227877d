"""Past a stated limit, a file is refused by a process that has little memory and little time."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from callboard import CallboardError
from callboard._simulation import record_file

MIB = 2**20
READER = """
import resource, sys
from pathlib import Path
from callboard import CallboardError

resource.setrlimit(resource.RLIMIT_AS, (512 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
path = Path(sys.argv[1])
try:
    %s
except CallboardError as error:
    print(error.message)
"""
TEAM = "from callboard._teamfile import load; load(path.with_name('team.yaml'))"
ROWS = "from callboard.actors.rows import read_rows; read_rows(path)"
READERS = {
    "team.yaml": TEAM,
    ".env": TEAM,
    "rows.csv": ROWS,
    "rows.jsonl": ROWS,
    "cases.yaml": "from callboard._evals.cases import read_suite; read_suite(path, {})",
    "baseline.json": "from callboard._evals.report import read_baseline as r; r(path, [], [])",
    "record.json": "from callboard._simulation.record_file import read_record_file as r; r(path)",
    "input.json": "from callboard._cli.inputs import TaskOptions as T; "
    "T(input_file=path).read(None)",
}
LAUGHS = "x0: &x0 [1]\n" + "".join(f"x{n + 1}: &x{n + 1} [{f'*x{n},' * 9}]\n" for n in range(12))
MERGES = "x0: &x0 {a: 1}\n" + "".join(
    f"x{n + 1}: &x{n + 1} {{<<: [{f'*x{n},' * 9}]}}\n" for n in range(12)
)
DOUBLINGS = "X0=ha\n" + "".join(f"X{n + 1}=${{X{n}}}${{X{n}}}\n" for n in range(60))
HUGE = None

# A file's start, and then a piece that is repeated so many times.
FILES = [
    ("team.yaml", HUGE, "limit of 1 MiB"),
    ("team.yaml", (LAUGHS, "", 0), "25,000 keys"),
    ("team.yaml", (MERGES, "", 0), "25,000 keys"),
    ("team.yaml", (f"a: &a {'x' * 100_000}\nb:\n", "- *a\n", 10_000), "8 MiB"),
    ("team.yaml", ("a: ", "${LONG}", 100_000), "8 MiB"),
    ("team.yaml", ("", "[", 500_000), "64 levels"),
    ("team.yaml", ("", "- ", 500_000), "64 levels"),
    ("team.yaml", ("", "- 1\n", 250_000), "25,000 keys"),
    (".env", HUGE, "limit of 1 MiB"),
    (".env", (DOUBLINGS, "", 0), "8 MiB"),
    ("cases.yaml", (LAUGHS, "", 0), "25,000 keys"),
    ("rows.csv", HUGE, "limit of 256 MiB"),
    ("rows.csv", ("a\n", "1\n", 9_000_000), "2,000,000 lines"),
    ("rows.csv", ("a,b\n", ",", 60 * MIB), ":2: This line is over the limit of 16 MiB"),
    ("rows.csv", ("a,b\n", "," * MIB + "x\n", 60), "16,384 columns"),
    ("rows.csv", ('a,b\n1,"', "x" * MIB + "\n", 60), "cell is over the limit of 16 MiB"),
    ("rows.jsonl", ("[", "[],", 20 * MIB), "limit of 16 MiB"),
    ("rows.jsonl", ("", "[", MIB), "64 levels"),
    ("rows.jsonl", ("[" * 66, "]", 66), "64 levels"),
    ("baseline.json", HUGE, "limit of 1,024 MiB"),
    ("baseline.json", ('{"a":', "[", MIB), "nested too deeply"),
    ("record.json", HUGE, "limit of 1 GiB"),
    ("record.json", ('{"a":', "[", MIB), "not a record"),
    ("input.json", HUGE, "limit of 64 MiB"),
    ("input.json", ("", "[", MIB), "nested"),
]


@pytest.mark.full
@pytest.mark.parametrize(("name", "content", "cause"), FILES)
def test_a_file_past_a_limit_is_refused_under_a_memory_cap(tmp_path, name, content, cause):
    (tmp_path / "team.yaml").touch()
    with (path := tmp_path / name).open("w") as file:
        if content is HUGE:
            file.truncate(4096 * MIB)
        else:
            start, piece, times = content
            file.write(start + piece * times)

    command = [sys.executable, "-c", READER % READERS[name], path]
    ran = subprocess.run(command, env=os.environ | {"LONG": "x" * 50_000}, capture_output=True)
    path.unlink()

    assert cause in ran.stdout.decode(), ran.stderr.decode()[-1000:]
    assert len(ran.stdout) < 1000


def test_a_record_that_has_no_size_is_read_only_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(record_file, "MAX_RECORD_MIB", 1)
    command = [sys.executable, "-c", f"print(' ' * {MIB})"]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE) as writer,
        pytest.raises(CallboardError) as raised,
    ):
        record_file.read_record_file(Path(f"/dev/fd/{writer.stdout.fileno()}"))

    assert raised.value.code == "too_large"
