import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def private_helpers(monkeypatch, tmp_path):
    """Helpers of the test's own, which still share the downloaded weights."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CALLBOARD_LOCAL_LINGER_SECONDS", "0.5")
