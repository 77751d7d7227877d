"""SIGKILL with every run held at the same point, and then a new process."""

from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.servers import wait_for
from benchmarks.sites import Bench, Figures, Row, Site
from benchmarks.workloads import model_calls

SYSTEMS = ["callboard", "callboard:nats_always", "langgraph", "dbos", "temporal"]
HELD_CALL = 3
PATIENCE_SECONDS = 25
"""Over twice as long as any of the systems takes to notice a dead process."""


def kill(bench: Bench) -> Iterator[Row]:
    runs = 3 if bench.quick else 20
    for system in SYSTEMS:
        yield Row(system, "unattended", partial(_unattended, bench, system, runs))
        yield Row(system, "model", partial(_in_model_call, bench, system, runs))
        for effect in ["once", "idempotent"] if system.startswith("callboard") else ["tool"]:
            yield Row(system, effect, partial(_in_tool, bench, system, runs, effect))


def _unattended(bench: Bench, system: str, runs: int) -> Figures:
    """Measure whether a new process resumes the runs without being given their ids."""
    with bench.site(system, hang_at=HELD_CALL) as site:
        _kill_when(site, "chain5", runs, lambda: site.model_stats()["hung"] == runs)
        with site.spawn(site.command("chain5", "begin", count=0)):
            wanted = runs * (model_calls("chain5") + 1)
            resumes = wait_for(lambda: site.model_stats()["calls"] >= wanted, PATIENCE_SECONDS)
    return {"resumes": resumes}


def _in_model_call(bench: Bench, system: str, runs: int) -> Figures:
    with bench.site(system, hang_at=HELD_CALL) as site:
        _kill_when(site, "chain5", runs, lambda: site.model_stats()["hung"] == runs)
        figures = site.output(site.command("chain5", "finish", count=runs))
        repeated = site.model_stats()["calls"] - runs * model_calls("chain5")
    return figures | {"runs": runs, "repeated": repeated}


def _in_tool(bench: Bench, system: str, runs: int, effect: str) -> Figures:
    with bench.site(system, {"effect": effect}) as site:
        effects = site.folder / "effects"
        effects.touch()
        env = {"BENCHMARK_EFFECTS": str(effects)}
        hanging = env | {"BENCHMARK_TOOL_HANGS": "1"}

        def receipts() -> list[str]:
            return effects.read_text().splitlines()

        _kill_when(site, "tool1", runs, lambda: len(receipts()) == runs, **hanging)
        figures = site.output(site.command("tool1", "finish", count=runs), **env)
        repeated, new_keys = len(receipts()) - runs, len(set(receipts())) - runs
    return figures | {"runs": runs, "repeated": repeated, "new_keys": new_keys}


def _kill_when(site: Site, workload: str, runs: int, held: Callable[[], bool], **env: str) -> None:
    with site.spawn(site.command(workload, "begin", count=runs), **env):
        if not wait_for(held):
            raise RuntimeError("The runs did not all reach the point of the kill.")
