"""The `stage` fixture. pytest loads this at every start, so it imports nothing until it is used."""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from callboard.testing import Stage


@pytest.fixture
def stage(request: pytest.FixtureRequest) -> "Stage":
    """A Stage for the nearest team.yaml, looking from the test's folder upwards."""
    from callboard.testing import Stage

    files = (folder / "team.yaml" for folder in Path(request.path).parents)
    file = next((file for file in files if file.is_file()), None)
    if file is None:
        pytest.fail("There is no team.yaml at or above this test. Use Stage(team) instead.")
    return Stage(file)
