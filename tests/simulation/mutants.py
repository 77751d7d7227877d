"""Removes each rule of the protocol in turn, from a copy of the source, and expects a test to fail."""
# ruff: noqa: E501

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
WORKER, NATS = "actors/runtime/worker.py", "bus/nats/streams.py"
RUNTIME = "tests/actors/runtime"
BUDGET, ACTIONS = "tests/actors/router/test_budget.py", "tests/actors/router/test_actions.py"


class Mutant(NamedTuple):
    rule: str
    file: str
    old: str
    new: str
    tests: str = RUNTIME


MUTANTS = [
    Mutant("Ids derive from the position", "actors/runtime/letters.py", "id=message_id(entry, index),", "id=message_id(entry, index) + __import__('os').urandom(4).hex(),"),
    Mutant("Duplicates are known from the journal", WORKER, "        if claim is None:", "        if True:"),
    Mutant("Appends carry no dedupe id", NATS, '"Nats-Expected-Last-Subject-Sequence": str(after)', '"Nats-Msg-Id": f"{subject}{after}{hash(data)}", "Nats-Expected-Last-Subject-Sequence": str(after)', "tests/bus"),
    Mutant("After a lost reply, bytes are compared", NATS, "if unsure and rival[0].record.data == data:", "if False:", "tests/bus/test_nats.py"),
    Mutant("Appends are conditional", WORKER, "journal.subject, journal.position, sealed", "journal.subject, None, sealed"),
    Mutant("A redelivery resends what was said", WORKER, "announce(parcel.messages, parcel.status, None)", "announce([], parcel.status, None)"),
    Mutant("A redelivery writes the status", WORKER, "announce(parcel.messages, parcel.status, None)", "announce(parcel.messages, None, None)"),
    Mutant("A redelivery resumes open effects", WORKER, "        if not effects:", "        if True:"),
    Mutant("A second copy is dropped", WORKER, "if (claim.owner.lane, claim.owner.sequence) != (lease.owner.lane, lease.owner.sequence):", "if False:"),
    Mutant("A superseded owner records what it holds", "actors/agent/agent.py", "    if outcome.effect in shift.state.lost:", "    if False:"),
    Mutant("A superseded owner starts nothing", WORKER, "            if name in journal.open_effects:", "            if True:"),
    Mutant("A superseded owner never acknowledges", WORKER, "        self._bus.drop(lease.delivery)\n", "        self._spawn(self._bus.ack(lease.delivery))\n"),
    Mutant("No acknowledgement while an effect is open", WORKER, "ack = lease.delivery if last else None", "ack = lease.delivery"),
    Mutant("Acknowledge last", "bus/base.py", "        writes = [self.send(m", "        if ack:\n            await self.ack(ack)\n        writes = [self.send(m"),
    Mutant("Ignoring a message needs a fresh state", WORKER, "            if await journal.catch_up():\n                return False", "            pass"),
    Mutant("Repeated crashes fail the step", "actors/agent/agent.py", "if crashes >= MAX_CRASHES:", "if False:"),
    Mutant("Only takeovers without progress count", "actors/runtime/journal.py", "        elif entry.closes:", "        elif False:"),
    Mutant("An unknown version is postponed", "contracts/packing.py", "_versions.decode(payload).version) > VERSION", "1) > VERSION"),
    Mutant("An unknown field is postponed", "actors/runtime/post.py", "raise TooNewError(preamble.version, unknown)", "pass"),
    Mutant("A journal of a later version is not damage", "actors/runtime/journal.py", "except (BusError, TooNewError):", "except BusError:"),
    Mutant("What is new raises the version", "contracts/versions.py", "version = max(version, mark.version)", "pass", "tests/release/test_formats.py"),
    Mutant("A bad message becomes a dead letter", "actors/runtime/inbox.py", "await self._post.bury(delivery, error.code, error.message)", "pass"),
    Mutant("An authentic bad message fails its step", "actors/runtime/inbox.py", "if error.address:", "if False:"),
    Mutant("A `once` tool is never repeated", "actors/agent/calls.py", 'if _offer(shift, call).effect == "once":', "if False:", ACTIONS),
    Mutant("The cost is reserved before each call", "actors/agent/thinking.py", "not state.holding.covers(reserved)", "state.holding.tokens <= 0", BUDGET),
    Mutant("Loans in hand count against the budget", "actors/router/budget.py", "return pool.limit - pool.committed", "return pool.limit - pool.charged", BUDGET),
    Mutant("A lost call counts as spent", "actors/agent/state.py", "    state.charged += state.lost[event.effect]\n", "", BUDGET),
]  # fmt: skip


def first_failure(mutant, tests):
    with tempfile.TemporaryDirectory() as folder:
        package = Path(shutil.copytree(ROOT / "app", Path(folder, "callboard")))
        for name in ("actors", "bus", "contracts", "observability"):
            shutil.copytree(ROOT / name, package / name)
        source = package / mutant.file
        source.write_text(source.read_text().replace(mutant.old, mutant.new))
        command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", "--timeout=30", tests]
        # The oldest server checks a dedupe id before the sequence, which makes one dangerous.
        oldest = subprocess.check_output([ROOT / "scripts/nats-server", "oldest"], text=True)
        env = os.environ | {"PYTHONPATH": folder, "NATS_SERVER": oldest.strip()}
        run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    failed = re.search(r"^FAILED \S+::(\S+)", run.stdout, re.MULTILINE)
    return failed and failed[1]


if __name__ == "__main__":
    survivors = 0
    for mutant in MUTANTS:
        if len(sys.argv) > 1 and sys.argv[1].lower() not in mutant.rule.lower():
            continue
        caught = first_failure(mutant, mutant.tests) or first_failure(mutant, "tests/simulation")
        survivors += not caught
        print(f"{mutant.rule}: {caught or 'NOT CAUGHT'}", flush=True)
    sys.exit(survivors > 0)
