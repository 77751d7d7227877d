"""What `scripts/mutate` counts as a catch."""

import os
import runpy
from pathlib import Path

import pytest

SCRIPT = runpy.run_path(str(Path(__file__).with_name("mutants.py")))
FIXTURE = "import pytest\n@pytest.fixture\ndef broken(): raise OSError\n"


@pytest.mark.full
@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        ("def test_it(): assert 1 == 2", "CAUGHT"),
        ("def test_it(): assert 1 == 1", "SURVIVED"),
        ("import threading\ndef test_it(): threading.Event().wait()", "TIMEOUT"),
        ("def test_it(:", "ERROR"),
        (FIXTURE + "def test_it(broken): pass", "ERROR"),
        ("", "ERROR"),
        ("def test_it(): raise AssertionError('Nothing may be skipped under --full.')", "ERROR"),
    ],
)
def test_only_a_test_that_fails_catches_a_mutant(tmp_path, source, outcome):
    (file := tmp_path / "test_sample.py").write_text(source)
    env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "pytest_timeout"}

    verdict = SCRIPT["verdict_of"]([file], env, 0.2 if outcome == "TIMEOUT" else 30)

    assert verdict.outcome == SCRIPT[outcome]
