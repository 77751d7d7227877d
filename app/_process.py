"""What running actors changes about the process that they run in."""

import gc
import resource

OPEN_FILES = 10_000
PYTHONS_OWN_THRESHOLDS = (700, 2000)
YOUNG_OBJECTS = 100_000


def prepare_process() -> None:
    _allow_many_connections()
    _collect_garbage_less_often()


def _allow_many_connections() -> None:
    """Each model call in flight is an open file, and some systems allow only 256 at first."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _collect_garbage_less_often() -> None:
    """Turns leave almost no cycles, and looking for them among calls in flight cost a seventh of
    the CPU. A program that has chosen its own threshold keeps it."""
    young, *older = gc.get_threshold()
    if young in PYTHONS_OWN_THRESHOLDS:
        gc.set_threshold(YOUNG_OBJECTS, *older)
