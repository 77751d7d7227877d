import pytest
from hypothesis import given
from hypothesis import strategies as st

from callboard._serve.paths import name_in, task_path
from support.gateway import Gateway


@given(st.text(min_size=1) | st.text("$./%2e ", min_size=1, max_size=4))
def test_any_id_is_one_segment_that_no_client_resolves(id):
    segment = task_path(id).removeprefix("/v1/tasks/")

    assert name_in(segment) == id
    assert "/" not in segment
    assert segment.lower().replace("%2e", ".") not in (".", "..")


@pytest.mark.full
async def test_a_task_is_at_its_location_even_if_its_id_is_dots(tmp_path):
    team = {"agents": {"a": {"instructions": "A"}}, "flows": {"main": [{"wait": "go"}]}}
    async with Gateway(tmp_path, team) as gateway:
        for id in (".", "..", "$..", "...", "a/../b", "a "):
            location = (await gateway.submit(id=id)).headers["location"]
            assert (await gateway.http().get(location)).json()["id"] == id
            await gateway.http().post(f"{location}/signals/go", json={"value": id})
            assert (await gateway.client.task(id).result()).output == id
