"""The `callboard` command, with checkpoints and pages of the index so frequent that a small store
has them. How often they are written is no part of the format."""

from callboard._cli import main
from callboard.actors.index import builder
from callboard.actors.router import quota
from callboard.actors.router.schedule import timetable
from callboard.actors.router.session import behaviour

if __name__ == "__main__":
    behaviour.CHECKPOINT_JOINS, timetable.CHECKPOINT_ENTRIES, quota.CHECKPOINT_EVENTS = 1, 2, 2
    builder.LONGEST_TAIL = 8
    raise SystemExit(main())
