import asyncio

import httpx2
import openai
import pytest

from callboard._serve.limits import RateLimit
from callboard._tasks.attempts import LOG_SECONDS, Attempt, AttemptLog
from support.gateway import Gateway, refusal

REQUEST = {"model": "plain", "messages": [{"role": "user", "content": "Refund order 17."}]}


async def send(gateway, retries, who="alice", headers=None, **fields):
    headers = {"x-stainless-retry-count": str(retries)} | (headers or {})
    body = REQUEST | fields
    return await gateway.http(who).post("/v1/chat/completions", json=body, headers=headers)


async def task_of(*arguments, **options):
    return (await send(*arguments, **options)).json()["id"]


class Balancer(httpx2.AsyncHTTPTransport):
    """Sends each attempt to the next gateway, and loses every reply but the last."""

    def __init__(self, *gateways):
        super().__init__()
        self.left = list(gateways)

    async def handle_async_request(self, request):
        request.url = request.url.copy_with(port=httpx2.URL(self.left.pop(0).url).port)
        response = await super().handle_async_request(request)
        if not self.left:
            return response
        await response.aclose()
        raise httpx2.ReadError("The connection was lost.")


def sdk(gateway, transport):
    http = httpx2.AsyncClient(transport=transport, trust_env=False)
    key = gateway.tokens["alice"]
    return openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=key, http_client=http)


@pytest.mark.parametrize("stream", [False, True])
async def test_the_sdks_retries_join_the_first_task_at_any_replica(tmp_path, team, bus, stream):
    async with (
        Gateway(tmp_path, team, bus=bus) as one,
        Gateway(tmp_path, bus=bus, actors=False) as two,
        sdk(two, Balancer(one, two, one)) as ai,
    ):
        reply = await ai.chat.completions.create(**REQUEST | {"model": "main"}, stream=stream)
        if stream:
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
        else:
            text = reply.choices[0].message.content

        assert text == "A(Refund order 17.)"
        assert len(await one.client.tasks()) == len(one.model.requests) == 1


@pytest.mark.full
async def test_a_stopping_gateway_lets_the_sdk_retry_and_the_next_one_joins(tmp_path, team):
    async with Gateway(tmp_path, team, actors=False) as gateway:
        gateway.app.state.closed.set()
        stopped = await send(gateway, 0)
    async with Gateway(tmp_path) as gateway:
        assert await task_of(gateway, 1) == stopped.json()["error"]["task_id"]

    assert refusal(stopped) == (503, "shutting_down") and "x-should-retry" not in stopped.headers


async def test_identical_calls_keep_a_task_each_through_their_retries(gateway):
    rounds = [
        set(await asyncio.gather(*(task_of(gateway, retries) for _ in range(4))))
        for retries in range(3)
    ]

    assert len(rounds[0]) == 4 and rounds[0] == rounds[1] == rounds[2]


@pytest.mark.full
async def test_a_retry_joins_only_its_own_callers_same_request(gateway):
    first = await task_of(gateway, 0)
    others = [
        await task_of(gateway, 1, "bob"),
        await task_of(gateway, 1, metadata={"order": 18}),
        await task_of(gateway, 1, headers={"Idempotency-Key": "k"}),
        *[await task_of(gateway, count) for count in ("", "-1", "one", "9" * 5000)],
    ]

    assert len({first, *others}) == 1 + len(others)
    assert await task_of(gateway, 2, headers={"x-stainless-read-timeout": "nan"}) == first
    assert await task_of(gateway, 2, "bob") == others[0]


async def test_a_rate_limited_call_is_not_taken_for_an_earlier_one(gateway):
    gateway.app.state.rate = RateLimit(1)
    first = await task_of(gateway, 0)
    assert refusal(await send(gateway, 0)) == (429, "rate_limited")
    gateway.app.state.rate = RateLimit(1)

    assert await task_of(gateway, 1) != first


@pytest.mark.parametrize(
    ("retries", "timeout", "later", "joins"),
    [
        (1, 10, 125, True),
        (1, 10, 135, False),
        (2, 10, 255, True),
        (1, None, LOG_SECONDS - 1, True),
        (9, 600, LOG_SECONDS + 1, False),
    ],
)
async def test_a_retry_looks_back_only_as_far_as_its_client_can_have_waited(
    idle, monkeypatch, retries, timeout, later, joins
):
    tasks = idle.app.state.tasks

    async def claim(count, time):
        with monkeypatch.context() as patch:
            patch.setattr(tasks.connection.bus, "now", lambda: time)
            return await AttemptLog(tasks, Attempt(b"{}", count, timeout)).claim()

    start = 5 * LOG_SECONDS - 1
    assert (await claim(0, start) == await claim(retries, start + later)) == joins
