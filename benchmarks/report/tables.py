"""The measurements, one Markdown table each."""

from collections.abc import Callable, Iterator
from operator import itemgetter

from benchmarks.report.markdown import NAMES, NOT_MEASURED, cell, table
from benchmarks.results import Results
from benchmarks.sites import Figures
from benchmarks.tables.listings import COMMANDS

_KILLS = {
    "model": "model call 3 of 5",
    "tool": "the tool",
    "once": "a `once` tool",
    "idempotent": "an `idempotent` tool",
}
_UNREAD = {
    "journal": "a `map` of 2,000 items of 4 KB",
    "value": "a task with an input of 5 MB",
    "text": "a model that streams 2 MB",
    "chats": "each its own chat, with an answer of 5 MB",
}
_OUTAGES = {
    "down": "503 to every call",
    "retry_after": "429, with Retry-After",
    "throttled": "429, without",
    "model": "500 for some inputs",
    "tool": "A tool fails for some",
    "tenant": "500 for one tenant",
}


def _rows(results: Results, name: str) -> list[tuple[str, str, Figures]]:
    rows = sorted(results.rows(name), key=lambda row: list(NAMES).index(row[0]))
    return [(NAMES[system], case, figures) for system, case, figures in rows]


def _sizes(results: Results, name: str) -> Iterator[tuple[str, Figures]]:
    for system, _, figures in _rows(results, name):
        yield from ((system, figures[size]) for size in ("small", "large"))


def _range(level: Figures) -> str:
    return f"{cell(level['slowest_window'])} to {cell(level['fastest_window'])}"


def machine(results: Results) -> str:
    setups: dict[str, list[str]] = {}
    for time, run in sorted(results.runs.items()):
        setup = (
            f"{run['cores']} cores of {run['cpu']}, {run['memory_gb']:.0f} GB. {run['system']}, "
            f"Python {run['python']}, SQLite {run['sqlite']}, nats-server {run['nats']}, "
            f"{', '.join(f'`{pin}`' for pin in run['peers'])}."
        )
        setups.setdefault(setup, []).append(
            f"- {time} UTC, commit `{run['commit']}`{', with `--quick`' if run['quick'] else ''}. "
            f"An fsync took {cell(run['fsync_ms'])} ms."
        )
    parts = [part for setup, runs in setups.items() for part in (setup, "\n".join(runs))]
    if len(results.runs) > 1:
        parts.append("The results file says which run each row comes from.")
    return "\n\n".join(parts) or NOT_MEASURED


def speed(workload: str, results: Results) -> str:
    header = [workload, "Runs/s, 64 at once", "Range", "Median ms", "CPU ms a step", "Peak MB"]
    header += ["Runs/s, 1 at once", "Median ms", "CPU ms a step"]
    rows = []
    for system, _, row in _rows(results, workload):
        many, one = row["at_64"], row["at_1"]
        busy = [many["runs_per_s"], _range(many), many["median_ms"], many["cpu_ms_per_step"]]
        alone = [one["runs_per_s"], one["median_ms"], one["cpu_ms_per_step"]]
        rows.append([system, *busy, row["peak_mb"], *alone])
    return table(header, rows)


def nats(results: Results) -> str:
    header = ["chain5, 64 at once", "Runs/s", "Range", "Median ms", "CPU ms a step"]
    keys = ("median_ms", "cpu_ms_per_step", "server_cpu_ms_per_step")
    levels = [(system, row["at_64"]) for system, _, row in _rows(results, "nats")]
    rows = ([name, at["runs_per_s"], _range(at), *(at[key] for key in keys)] for name, at in levels)
    return table([*header, "Of that, in servers"], rows)


def start(results: Results) -> str:
    rows = ([system, row["seconds"]] for system, _, row in _rows(results, "start"))
    return table(["System", "Start to first result, s"], rows)


def commands(results: Results) -> str:
    rows = (
        [f"`callboard {command}`", row["seconds"], row["imports_sdk"]]
        for _, command, row in results.rows("commands")
    )
    return table(["Command", "Seconds", "Imports the SDK"], rows)


def kill(results: Results) -> str:
    found = _rows(results, "kill")
    resumes = {system: row["resumes"] for system, case, row in found if case == "unattended"}
    header = ["System", "Resumes by itself", "Killed in", "Runs", "Restart to all done, s"]
    rows = []
    for system, case, row in found:
        if case in _KILLS:
            repeated = cell(row["repeated"])
            if case == "idempotent":
                repeated += f", {row['new_keys']} with a new key"
            timing = [row["runs"], row["seconds"], repeated, row["waiting"]]
            rows.append([system, resumes.get(system, "not measured"), _KILLS[case], *timing])
    return table([*header, "Calls repeated", "Left waiting for a person"], rows)


def conversation(results: Results) -> str:
    times = itemgetter("seconds", "cpu_seconds")
    rows = (
        [system, row["calls"], row["result_bytes"] / 1000, row["bytes"] / 1000, *times(row)]
        for system, _, row in _rows(results, "conversation")
    )
    header = ["System", "Tool calls", "Results, KB", "Stored, KB", "Seconds", "Its own CPU, s"]
    return table(header, rows)


def in_flight(results: Results) -> str:
    header = ["System", "Calls", "Most in flight", "Wall time, s", "Calls repeated", "Leases lost"]
    keys = ("calls", "most_in_flight", "seconds", "repeated")
    rows = (
        [system, *(row[key] for key in keys), row.get("takeovers", "")]
        for system, _, row in _rows(results, "in_flight")
    )
    return table(header, rows)


def replicas(results: Results) -> str:
    rows = (
        [system, row["replicas"], row["tasks_per_s"], row["ideal_per_s"]]
        for system, row in _sizes(results, "replicas")
    )
    return table(["System", "Replicas", "Tasks/s", "The most that the cap allows"], rows)


def listings(results: Results) -> str:
    rows, sizes = [], [0, 0]
    for system, _, row in _rows(results, "listings"):
        both = [row["small"], row["large"]]
        sizes = [each["tasks"] for each in both]
        for name, command in COMMANDS.items():
            times = [each[key][name] for key in ("seconds", "query_ms") for each in both]
            rows.append([system, f"`{command}`", *times])
    small, large = map(cell, sizes)
    header = [f"Seconds at {small}", f"At {large}", f"Its query, ms at {small}", f"At {large}"]
    return table(["System", "Command", *header], rows)


def outages(results: Results) -> str:
    header = ["System", "Fault", "Rows", "Bound to fail", "Others failed", "Seconds", "Calls"]
    keys = ("rows", "bad", "failed", "seconds", "calls", "refused")
    rows = (
        [system, _OUTAGES[case], *(row[key] for key in keys)]
        for system, case, row in _rows(results, "outages")
    )
    return table([*header, "Refused"], rows)


def sharing(results: Results) -> str:
    figures: dict[str, Callable[[Figures], object]] = {
        "The freed slot that a task behind the batch gets": lambda row: row["batch"]["place"],
        "Low work's share of calls beside high, %": lambda row: row["batch"]["low_percent"],
        "Entries for the short session": lambda row: row["small"]["entries"],
        "Entries for the long session": lambda row: row["large"]["entries"],
        "Tasks/s with no quota": lambda row: row["free"]["tasks_per_s"],
        "Tasks/s under a quota": lambda row: row["quota"]["tasks_per_s"],
    }
    if not (found := _rows(results, "sharing")):
        return NOT_MEASURED
    rows = ([name, *(figure(row) for _, _, row in found)] for name, figure in figures.items())
    return table(["", *(system for system, _, _ in found)], rows)


def first_text(results: Results) -> str:
    names = {"python": "`task.events()`", "gateway": "`/v1/chat/completions`"}
    rows = (
        [system, names[case], row["replies"], row["median_ms"], row["p90_ms"]]
        for system, case, row in _rows(results, "first_text")
    )
    return table(["System", "Client", "Replies", "Median, ms", "90th percentile, ms"], rows)


def turns(results: Results) -> str:
    ways = {"service": "One service", "fresh": "A `team.run` each"}
    rows = (
        [system, name, *(row[way][size][key] for key in ("turns", "ms", "stored_kb", "prompt_kb"))]
        for system, _, row in _rows(results, "turns")
        for way, name in ways.items()
        for size in ("small", "large")
    )
    return table(["System", "Run by", "After turns", "ms", "Stored, KB", "Prompts, KB"], rows)


def mapping(results: Results) -> str:
    rows = ([row["items"], row["ms_per_item"]] for _, row in _sizes(results, "map"))
    return table(["Items", "ms an item"], rows)


def finished(results: Results) -> str:
    rows = ([row["tasks"], row["mb"], row["tasks_per_s"]] for _, row in _sizes(results, "finished"))
    return table(["Finished tasks", "Memory, MB", "Tasks/s on the way there"], rows)


def waiting(results: Results) -> str:
    header = ["Waiting tasks", "Memory, MB", "Restart, s", "`show`, s", "Idle CPU, % of a core"]
    keys = ("tasks", "mb", "restart_seconds", "show_seconds", "idle_cpu_percent", "tasks_per_s")
    rows = ([row[key] for key in keys] for _, row in _sizes(results, "waiting"))
    return table([*header, "Tasks/s on the way there"], rows)


def sleepers(results: Results) -> str:
    header = ["System", "Tasks", "That are", "Memory, MB", "Server's, MB", "Idle CPU, % of a core"]
    header += ["Short timer late, ms", "Long, ms", "`tasks`, ms", "`health`, ms", "`resume`, ms"]
    keys = ("mb", "server_mb", "idle_cpu_percent", "late_ms", "long_late_ms")
    rows = (
        [system, row["tasks"], case, *(row[key] for key in keys), *row["query_ms"].values()]
        for system, case, row in _rows(results, "sleepers")
    )
    return table(header, rows)


def waking(results: Results) -> str:
    header = ["System", "Tasks", "Seconds", "CPU ms a task", "Peak MB", "Short timer late, ms"]
    keys = ("tasks", "seconds", "cpu_ms", "peak_mb", "late_ms")
    rows = ([system, *(row[key] for key in keys)] for system, _, row in _rows(results, "waking"))
    return table(header, rows)


def calls(results: Results) -> str:
    rows = (
        [system, f"`{effect}`", *(row[size][key] for key in ("calls", "cpu_seconds", "seconds"))]
        for system, effect, row in _rows(results, "calls")
        for size in ("small", "large")
    )
    return table(["System", "Tool", "Calls", "CPU, s", "Wall time, s"], rows)


def console(results: Results) -> str:
    rows = _rows(results, "console")
    sizes = [(system, row[size]) for system, _, row in rows for size in ("small", "large")]
    header = [f"{system}, ms at {size['tasks']:,}" for system, size in sizes]
    names = sizes[0][1]["ms"] if sizes else []
    body = ([name, *(size["ms"][name] for _, size in sizes)] for name in names)
    return table(["Request", *header], body)


def console_map(results: Results) -> str:
    header = ["System", "Items", "First open, s", "Refresh, ms", "After a new entry, ms"]
    keys = ("items", "open_seconds", "refresh_ms", "changed_ms", "details_ms")
    rows = ([system, *(row[key] for key in keys)] for system, row in _sizes(results, "console_map"))
    return table([*header, "An item's details, ms"], rows)


def streams(results: Results) -> str:
    rows = (
        [system, _UNREAD[case], row["streams"], row["mb"], row["peak_mb"]]
        for system, case, row in _rows(results, "streams")
    )
    return table(["System", "What they follow", "Streams", "Memory, MB", "Peak, MB"], rows)


def inputs(results: Results) -> str:
    def outcome(way: Figures) -> str:
        refused = ", refused" * way["refused"]
        return f"{cell(way['peak_mb'])} MB, {cell(way['seconds'])} s{refused}"

    rows = (
        [system, case, *(outcome(row[way]) for way in ("command", "post"))]
        for system, case, row in _rows(results, "inputs")
    )
    return table(["System", "Input", "Command", "`POST /v1/tasks`"], rows)
