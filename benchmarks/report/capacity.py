"""What a task costs on NATS, and from that, what ten million a day would."""

from benchmarks.report.markdown import NOT_MEASURED, cell, table
from benchmarks.results import Results

TASKS_A_DAY = 10_000_000
TASKS_A_SECOND = TASKS_A_DAY / 86_400
STEPS = 5
REPLICAS = 3
_COUNTERS = {
    "messages": "Messages into and out of the server",
    "wire_bytes": "Their bytes",
    "writes": "Writes to streams on disk",
    "appends": "Of those, journal appends",
    "stored_bytes": "Bytes kept until `purge`",
    "subjects": "Subjects kept until `purge`",
}


def traffic(results: Results) -> str:
    cases = results.cases("traffic", "callboard:nats")
    if len(cases) < 2:
        return NOT_MEASURED
    rows = []
    for key, name in _COUNTERS.items():
        short, long = cases["chain1"][key], cases["chain5"][key]
        step = (long - short) / (STEPS - 1)
        rows.append([name, step, short - step, long])
    return table(["On NATS", "Each step", "Each task besides", "One chain5"], rows)


def capacity(results: Results) -> str:
    try:
        task = results.cases("traffic", "callboard:nats")["chain5"]
        cluster = results.cases("nats", "callboard:nats_cluster_always")["chain5"]["at_64"]
    except KeyError:
        return NOT_MEASURED
    cores = TASKS_A_SECOND * STEPS / 1000
    server_ms, rate = cluster["server_cpu_ms_per_step"], cluster["runs_per_s"]
    needs = {
        "Tasks a second": TASKS_A_SECOND,
        "Times what the three-replica row with `always` reached": TASKS_A_SECOND / rate,
        "Model calls a second": TASKS_A_SECOND * STEPS,
        "Cores for actors and clients": cores * (cluster["cpu_ms_per_step"] - server_ms),
        f"Cores for the {REPLICAS} servers together": cores * server_ms,
        "Messages a second": TASKS_A_SECOND * task["messages"],
        "MB a second between clients and servers": TASKS_A_SECOND * task["wire_bytes"] / 1e6,
        "Synced writes a second, on each server": TASKS_A_SECOND * task["writes"],
        "GB a day, on each server": TASKS_A_DAY * task["stored_bytes"] / 1e9,
        "Millions of subjects a day, in each server's memory": TASKS_A_DAY * task["subjects"] / 1e6,
        "Hours until the router's journal has a million subjects": 1e6 / TASKS_A_SECOND / 3600,
    }
    return table([f"{cell(TASKS_A_DAY)} chain5 tasks a day, evenly spread", "Need"], needs.items())
