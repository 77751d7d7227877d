import pytest

from support.mcp_clients import REVISIONS


@pytest.fixture(params=REVISIONS)
def revision(request):
    return request.param
