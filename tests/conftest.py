import gc

import pytest

from support.marks import BUSES
from support.servers import NatsServer

FIRST = ("tests/processes/", "tests/release/")
"""These wait out real leases and pauses. Run last, they would leave the other workers idle."""


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_sessionstart():
    gc.set_threshold(100_000, *gc.get_threshold()[1:])  # as the `callboard` command does


def pytest_collection_finish():
    """Keeps the garbage collector from walking every test and library again and again."""
    gc.freeze()


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]
    items.sort(key=lambda item: not item.nodeid.startswith(FIRST))


def _refuse_skip(config, report):
    if config.getoption("--full") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped under --full. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _refuse_skip(item.config, (yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _refuse_skip(collector.config, (yield))


@pytest.fixture(scope="session")
def nats_url(tmp_path_factory):
    """One server for the whole session. A test that kills its server makes its own."""
    with NatsServer(tmp_path_factory.mktemp("nats")) as server:
        yield server.url


@pytest.fixture(params=BUSES)
def bus(request, tmp_path):
    """The address of each real bus."""
    if request.param == "nats":
        return request.getfixturevalue("nats_url")
    return str(tmp_path / "store.db")
