"""SIGKILL in the middle of a chain, and replicas that start together."""

import asyncio
import json
import sqlite3
import time
import urllib.request
from collections import Counter
from contextlib import closing, suppress

import pytest

from support.model_server import HANG, echo
from support.processes import SYSTEM, until
from support.servers import Jaeger

CHAIN = ("one", "two", "three", "four", "five")
OUTPUT = "five(four(three(two(one(go)))))"
CALLS = ["one", "two", "three", "three", "four", "five"]
DAY = 86_400


def callers(model):
    return [request["messages"][0]["content"] for request in model.requests]


def hang_third_call(model):
    model.script = lambda request: HANG if len(model.requests) == 3 else echo(request)


@pytest.mark.full
def test_an_embedded_run_carries_on_after_sigkill_without_waiting_out_a_lease(site, model):
    site.write(CHAIN)
    hang_third_call(model)
    # With leases of a day, a run that waited for one would never finish.
    prelude = f"import callboard.bus.sqlite.inboxes as inboxes; inboxes.LEASE_SECONDS = {DAY}"
    command = ("run", "go", "--id", "chain", "--json")
    first = site.start(*command, prelude=prelude)
    model.wait_for(3, timeout=90)

    first.kill()
    with closing(sqlite3.connect(site.folder / ".callboard/store.db")) as store:
        [(lease_ends,)] = store.execute("SELECT due FROM inbox WHERE queue LIKE '%.three.work'")
    result = site.start(*command, prelude=prelude).result()

    assert lease_ends > time.time() + DAY / 2
    assert (result["status"], result["output"]) == ("completed", OUTPUT)
    assert callers(model) == CALLS


def crash_a_replica(site, model, nats_url):
    """The chain's result, and the seconds from the kill until its call was made again."""
    site.write(CHAIN, bus=nats_url)
    hang_third_call(model)
    *replicas, _, _ = site.actors(["three"], ["three"], SYSTEM, ["one", "two", "four", "five"])
    client = site.start("submit", "go", "--id", "chain", "--wait", "--json")
    model.wait_for(3, timeout=90)
    [caller] = until(lambda: [each for each in replicas if each.logged("Assignment started")])
    [survivor] = (each for each in replicas if each is not caller)

    caller.kill()
    killed = time.monotonic()
    model.wait_for(4)
    seconds = time.monotonic() - killed

    survivor.wait_for("Took over interrupted work", task="chain", actor="three")
    return client.result(), seconds


def test_on_nats_another_replica_takes_over_within_ten_seconds(site, model, nats_url):
    result, seconds = crash_a_replica(site, model, nats_url)

    print(f"Taken over after {seconds:.2f} s")
    assert (result["status"], result["output"]) == ("completed", OUTPUT)
    assert callers(model) == CALLS
    assert seconds < 10  # Set by the lease, not by the machine's speed.
    assert site.start("verify", "chain", "--json").result()["ok"]


@pytest.mark.full
def test_jaeger_has_one_connected_trace_across_processes_and_a_crash(site, model, nats_url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def whole_trace():
        with suppress(OSError), direct.open(f"{jaeger.query_url}/api/traces/{trace_id}") as reply:
            [trace] = json.load(reply)["data"]
            return trace if len(trace["spans"]) >= 1 + len(CHAIN) + len(CALLS) else None

    with Jaeger() as jaeger:
        site.env["OTEL_TRACES_EXPORTER"] = "zipkin"
        site.env["OTEL_EXPORTER_ZIPKIN_ENDPOINT"] = jaeger.zipkin_url
        trace_id = crash_a_replica(site, model, nats_url)[0]["trace_id"]
        trace = until(whole_trace, "the trace")

    names = {span["spanID"]: span["operationName"] for span in trace["spans"]}
    edges = Counter(
        (
            names[span["references"][0]["spanID"]] if span["references"] else None,
            names[span["spanID"]],
        )
        for span in trace["spans"]
    )
    assert edges == Counter(
        [(None, "invoke_workflow main")]
        + [("invoke_workflow main", f"invoke_agent {agent}") for agent in CHAIN]
        + [(f"invoke_agent {agent}", "chat scripted") for agent in CALLS]
    )
    assert {each["serviceName"] for each in trace["processes"].values()} == {"router", *CHAIN}
    crashed = [s["operationName"] for s in trace["spans"] if "takeover" in json.dumps(s["logs"])]
    assert crashed == ["invoke_agent three"]


async def test_two_replicas_of_every_actor_make_each_of_200_tasks_calls_once(site, model, bus):
    agents, slots = ("left", "right", "editor"), 8
    join = {"parallel": ["left", "right"], "join": {"merge": "editor"}}
    site.write({name: {"concurrency": slots} for name in agents}, [join], bus=bus)

    async def once_both_replicas_call(request):
        while len(model.requests) <= 2 * slots:
            await asyncio.sleep(0.02)
        return echo(request)

    model.script = once_both_replicas_call
    replicas = [site.start("actor", *SYSTEM, *agents) for _ in range(2)]
    for replica in replicas:
        replica.wait_for("Ready")
    async with site.team().connect() as client:
        tasks = await asyncio.gather(*(client.submit(f"<{n}>") for n in range(200)))
        results = await asyncio.gather(*(task.result() for task in tasks))

    for n, result in enumerate(results):
        assert (result.status, result.usage.model_calls) == ("completed", 3)
        assert f"left(<{n}>)" in result.output and f"right(<{n}>)" in result.output
    assert len({json.dumps(request["messages"]) for request in model.requests}) == 600
    assert Counter(callers(model)) == dict.fromkeys(agents, 200)
    assert all(replica.logged("Model answered") for replica in replicas)
