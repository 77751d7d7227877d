import pytest

from support.model_server import ModelServer
from support.processes import Site


@pytest.fixture
def model():
    with ModelServer() as server:
        yield server


@pytest.fixture
def site(tmp_path, model):
    with Site(tmp_path / "team", model.url) as site:
        yield site
