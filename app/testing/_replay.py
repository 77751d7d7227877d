"""`replay`, for tests."""

import os
from pathlib import Path

from callboard._api.team import Team, deployment_of
from callboard._simulation.replay import replay_record
from callboard.contracts.status import Result


def replay(
    record: str | os.PathLike[str],
    team: Team | str | os.PathLike[str] = "team.yaml",
    *,
    deps: object = None,
) -> Result:
    """Run today's team on a record's answers, and raise Difference at the first difference.

    No model or tool is called. Function agents run.
    """
    return replay_record(Path(record), lambda: deployment_of(team), deps)
