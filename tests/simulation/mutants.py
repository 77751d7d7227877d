"""Removes each rule of the protocol in turn, from a copy of the source, and expects a test to fail."""
# ruff: noqa: E501

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
CAUGHT, SURVIVED, TIMEOUT, ERROR = "caught", "NOT CAUGHT", "TIMED OUT", "COULD NOT RUN"
WORKER, NATS = "actors/runtime/worker.py", "bus/nats/streams.py"
OWNERSHIP = "tests/actors/runtime/test_ownership.py"
VERSIONS, BAD = "tests/actors/runtime/test_versions.py", "tests/actors/runtime/test_bad_messages.py"
INDEX = "tests/actors/index/test_index.py"
BUDGET, ACTIONS = "tests/actors/router/test_budget.py", "tests/actors/router/test_actions.py"
REPEATS, LEAVE = "tests/actors/router/test_repeats.py", "tests/actors/router/test_leave.py"
VALIDATORS, GUESTS = (
    "tests/actors/agent/test_validators.py",
    "tests/actors/agent/test_containment.py",
)
CALLERS, SECRETS = "tests/app/test_callers.py", "tests/actors/test_secrets.py"
TENANTS = "tests/actors/router/test_tenant_rules.py"
QUOTAS, OUTAGES = "tests/actors/router/test_quotas.py", "tests/actors/agent/test_outages.py"
CALLS, APPROVERS = "actors/agent/calls.py", "actors/router/approvers.py"
ERASURE, PURGE = "actors/router/erasure", "tests/app/erasure/test_purge.py"
STALE = "tests/app/erasure/test_stale_results.py"
SCHEDULES = "tests/actors/router/test_schedules.py"
EXPIRY = "tests/app/erasure/test_retention_key.py"
SEEDS = "tests/simulation/test_simulation.py"
TRIPS = "tests/simulation/test_simulation.py::test_sleeps_signals_and_undos_keep_their_rules"
REMOTES = "tests/simulation/test_simulation.py::test_remote_agents_keep_their_rules"
REMOTE = "actors/agent/remote"
EARLY = "tests/bus/test_early_delivery.py"
SHARED = "tests/actors/runtime/test_shared_commits.py"
UNDO = "tests/actors/router/test_undo.py"


class Mutant(NamedTuple):
    rule: str
    file: str
    old: str
    new: str
    tests: str
    """A file or a test. The narrower it is, the sooner the mutant is caught."""


MUTANTS = [
    Mutant("A router finishes removing a closed session", "actors/runtime/journal.py", "            await self._finish_removal(records[-1].position)\n            return False", "            pass", "tests/app/erasure/test_late_writes.py"),
    Mutant("A session does not wait for a task that was purged during a stall", "actors/runtime/late_writes.py", "            await signed.send(retraction)", "            pass", "tests/app/erasure/test_late_writes.py"),
    Mutant("A stalled router leaves a task's own first entry to its purge", "actors/runtime/late_writes.py", "    elif not await _opened_the_task(signed, entry):", "    else:", f"{SEEDS}::test_the_promises_hold_in_rare_situations"),
    Mutant("A session repeats what an erasure cut before it was sent", "actors/router/session/behaviour.py", "        if body and state.is_restated and not turn.events:", "        if False:", "tests/app/erasure/test_late_writes.py"),
    Mutant("A session repeats a refusal that an erasure cut", f"{ERASURE}/sessions.py", "            has_forgotten=True,\n", "", "tests/app/erasure/test_late_writes.py"),
    Mutant("The end of the working time is no outage", CALLS, "    if isinstance(outcome.result, CutShort) and _has_had", "    if False and _has_had", OUTAGES),
    Mutant("An outcome that was not stored is forgotten", WORKER, "journal.reset()  # Its state may hold this turn, which was not stored.", "pass", SHARED),
    Mutant("A late result that may be a second effect is listed", "actors/router/actions.py", "        if not _is_what_was_reported(action, action.kept, notice):", "        if False:", UNDO),
    Mutant("A repeated purge clears the session before the record", f"{ERASURE}/eraser.py", " if each.session is not None or not each.purged)", ")", f"{SEEDS}::test_the_promises_hold_in_rare_situations"),
    Mutant("A remote agent's send is not repeated blindly", "actors/tools/a2a/kind.py", '"send": Terms("once"', '"send": Terms("idempotent"', REMOTES),
    Mutant("A remote agent's reply is not repeated blindly", "actors/tools/a2a/kind.py", '"reply": Terms("once"', '"reply": Terms("idempotent"', REMOTES),
    Mutant("A remote agent's answer is untrusted", "actors/tools/a2a/kind.py", 'name != "card")', "False)", REMOTES),
    Mutant("A remote task is cancelled with its step", f"{REMOTE}/cancelling.py", "    if not remote.open_task:", "    if True:", REMOTES),
    Mutant("A remote task's cancel is tried again", f"{REMOTE}/cancelling.py", "    if remote.cancels and not failure:", "    if remote.cancels:", REMOTES),
    Mutant("A remote task with no known id is noted", f"{REMOTE}/cancelling.py", '("unknown", "done")', '("done",)', REMOTES),
    Mutant("A remote task whose id came late is noted", f"{REMOTE}/cancelling.py", '("unknown", "done")', '("unknown",)', REMOTES),
    Mutant("A remote agent's withdrawn question leaves the inbox", "actors/router/relaying.py", "if report.withdrawn else ()", "if False else ()", REMOTES),
    Mutant("A remote agent's question is put to a person", f"{REMOTE}/following.py", "    turn.to_router(AskHuman(id, question.text, relayed=question))", "    pass", REMOTES),
    Mutant("Instructions are written once", "actors/agent/evolve.py", "awaits_instructions=False)", "awaits_instructions=not state.rounds)", "tests/actors/agent/test_instructions.py"),
    Mutant("A failed call does not satisfy must_use", "actors/agent/must_use.py", " and not c.result.failure", "", "tests/actors/agent/test_diligence.py"),
    Mutant("Polls keep their distance", "actors/router/sleeps.py", "turn.now + request.seconds", "turn.now", "tests/actors/agent/test_diligence.py"),
    Mutant("Progress restarts the count of repeats", "actors/agent/loops.py", "if not _is_repeat(state, earlier):", "if False:", "tests/actors/agent/test_diligence.py"),
    Mutant("A caller's output is not converted twice", "app/_tasks/outputs.py", "    if replies is not None:", "    if False:", "tests/app/test_typed_results.py"),
    Mutant("An agent sees no other agent's calls", 'actors/router/session/history.py', ' if call.agent == agent)', ')', 'tests/actors/router/test_history.py'),
    Mutant('A refused message stays out of the history', 'actors/router/session/history.py', '        input = _WITHHELD', '        pass', 'tests/actors/router/test_history.py'),
    Mutant("A repeat of an unanswered turn's action needs a person", 'actors/router/approvers.py', 'if past.error for', 'if False for', 'tests/actors/router/test_history.py'),
    Mutant('Erasure drops the summary', 'actors/router/erasure/sessions.py', 'if not is_all and tasks <= set(state.authors[::-1][: summary.pending]):', 'if True:', 'tests/actors/router/test_history.py'),
    Mutant("A session drops a forgotten task's late copy", 'actors/router/session/behaviour.py', '        return state.has_forgotten', '        return False', 'tests/actors/router/test_history.py'),
    Mutant('An overtaken task waits for the turn', 'actors/router/session/membership.py', '        _withhold(turn)', '        pass', 'tests/actors/router/test_if_busy.py'),
    Mutant('A queued task waits for an overtaken one', 'actors/router/session/state.py', ' or ahead in state.members:', ':', 'tests/actors/router/test_if_busy.py'),
    Mutant("An interrupt spares what came after it", "actors/router/session/turns.py", "task in state.members and task != request.task", "task != request.task", "tests/actors/router/test_if_busy.py"),
    Mutant("A handoff outlasts a late `StepAside`", "actors/router/session/membership.py", "state.yields, True, dict(state.new_holders))", "state.yields, True)", "tests/actors/router/test_if_busy.py"),
    Mutant('The router refuses a busy session', 'actors/router/session/behaviour.py', 'SESSION_BUSY if is_busy else None', 'None', 'tests/actors/router/test_if_busy.py'),
    Mutant('An approval times out', 'actors/router/state.py', 'for each in self.approvals + self.waits', 'for each in self.waits', 'tests/actors/router/test_if_busy.py'),
    Mutant('A handoff keeps the budgets before it', 'actors/router/handoffs.py', 'event.handoff.to, node.last_pools', 'event.handoff.to, ()', 'tests/actors/router/test_handoffs.py'),
    Mutant('A holder is checked against the plan', 'actors/router/handoffs.py', 'if holder in _reach(state.plan, node.step.agent):', 'if holder in state.plan.agents or True:', 'tests/actors/router/test_handoffs.py'),
    Mutant("A guard's draft is not streamed", 'actors/router/assignments.py', 'quiet=_is_quiet(state, node)', 'quiet=False', 'tests/actors/agent/test_output_guards.py'),
    Mutant("The submitter guards an input", "app/_tasks/service.py", "        request, files = await self.guarded(id, request, files or Files())", "        files = files or Files()", "tests/app/test_input_guard.py"),
    Mutant("A guarded input is not guarded again", "app/_tasks/service.py", "if request.guarded or not (guard :=", "if not (guard :=", "tests/app/test_input_guard.py"),
    Mutant("A guard sees the history", "actors/input_guard.py", "v if v is None else await passed(v) for", "v for", "tests/app/test_input_guard.py"),
    Mutant("The attempt log cannot be guessed from", "app/_serve/http/chat.py", "caller.unguessable(await request.body())", "await request.body()", "tests/app/test_input_guard.py"),
    Mutant("An unguarded submission is guarded on arrival", "actors/router/arrival.py", "            message = replace(message, body=guarding.result())\n", "", "tests/actors/router/test_arrival.py"),
    Mutant("A refusal on arrival ends the task", "actors/router/lifecycle.py", "elif request.guarded and request.guarded.refusal:", "elif False:", "tests/actors/router/test_arrival.py"),
    Mutant("A sleep step lasts its time", "actors/router/steps/sleep.py", "due = turn.now + when", "due = turn.now + when / 2", TRIPS),
    Mutant("A wait lasts its timeout", "actors/router/signals.py", "else turn.now + timeout_seconds", "else turn.now + timeout_seconds / 2", TRIPS),
    Mutant("A signal's key counts once", "actors/router/signals.py", " or (signal.name, signal.key) in state.signal_keys", "", TRIPS),
    Mutant("A signal is taken once", "actors/router/signals.py", "state.signals.pop(event.id)", "state.signals[event.id]", TRIPS),
    Mutant("An early signal is kept", "actors/router/signals.py", "    if not (kept := next(named, None)) or", "    if not (kept := next(named, None)) or kept.sent_at < question.asked_at or", TRIPS),
    Mutant("An unused signal is listed", "actors/router/lifecycle.py", "    signals.note_unused(turn)\n", "", TRIPS),
    Mutant("A cancelled wait gives its signal back", "actors/router/assignments.py", "    signals.take_back(turn, assignment, result.unused_waits)\n", "", TRIPS),
    Mutant("An undo is for a stopped task only", "actors/router/undoing.py", ' and state.decided.status != "completed"', "", TRIPS),
    Mutant("An undo takes the newest call first", "actors/router/undoing.py", "return max(left,", "return min(left,", TRIPS),
    Mutant("An undo waits for a running call", "actors/router/undoing.py", 'action.outcome in ("running", "unknown", "done")', 'action.outcome in ("unknown", "done")', UNDO),
    Mutant("An undo asks about an unknown outcome", "actors/router/undoing.py", '("running", "unknown", "done")', '("running", "done")', TRIPS),
    Mutant("An undo runs once", "actors/agent/undoing.py", 'effect="once"', 'effect="idempotent"', UNDO),
    Mutant("An undo covers each run of a call", "actors/router/actions.py", "    if action.kept and action.kept.key is None:", "    if action.kept or action.starts != notice.start:", UNDO),
    Mutant("An undo that fails is listed", "actors/router/steps/undo.py", "        if ended.failure:\n", "        if False:\n", TRIPS),
    Mutant("A retry keeps no undone step", "app/_tasks/forks.py", "if event.step in undone:", "if False:", UNDO),
    Mutant("A retry uses no undone key", "actors/agent/turn.py", "while key in order.undone:", "while False:", UNDO),
    Mutant("Ids derive from the position", "actors/runtime/outbox.py", "id=message_id(entry, index),", "id=message_id(entry, index) + __import__('os').urandom(4).hex(),", OWNERSHIP),
    Mutant("Duplicates are known from the journal", WORKER, "        if claim is None:", "        if True:", OWNERSHIP),
    Mutant("Appends carry no dedupe id", NATS, '"Nats-Expected-Last-Subject-Sequence": str(after)', '"Nats-Msg-Id": f"{subject}{after}{hash(data)}", "Nats-Expected-Last-Subject-Sequence": str(after)', "tests/bus/test_conformance.py::test_of_racing_appends_exactly_one_wins_even_with_the_same_bytes"),
    Mutant("After a lost reply, bytes are compared", NATS, "if unsure and winner[0].record.data == data:", "if False:", "tests/bus/test_nats.py::test_an_append_that_got_no_reply_is_stored_once_and_known_as_ours"),
    Mutant("Appends are conditional", WORKER, "journal.subject, journal.position, own", "journal.subject, None, own", OWNERSHIP),
    Mutant("A redelivery resends what was said", WORKER, "announce(outbox.messages, outbox.status, None)", "announce([], outbox.status, None)", OWNERSHIP),
    Mutant("A redelivery writes the status", WORKER, "announce(outbox.messages, outbox.status, None)", "announce(outbox.messages, None, None)", OWNERSHIP),
    Mutant("A redelivery resumes open effects", WORKER, "        if not effects:", "        if True:", OWNERSHIP),
    Mutant("A second copy is dropped", WORKER, "if (claim.owner.lane, claim.owner.sequence) != (lease.owner.lane, lease.owner.sequence):", "if False:", OWNERSHIP),
    Mutant("A superseded owner records what it holds", "actors/agent/agent.py", "    if outcome.effect in turn.state.lost:", "    if False:", OWNERSHIP),
    Mutant("A superseded owner starts nothing", WORKER, "            if name in journal.open_effects:", "            if True:", OWNERSHIP),
    Mutant("A process that was paused while it looked looks again", WORKER, "READS_AFTER_A_PAUSE = 5", "READS_AFTER_A_PAUSE = 1", OWNERSHIP),
    Mutant("A superseded owner never acknowledges", WORKER, "        self._bus.drop(lease.delivery)\n", "        self._spawn(self._bus.ack(lease.delivery))\n", OWNERSHIP),
    Mutant("No acknowledgement while an effect is open", WORKER, "ack = lease.delivery if last else None", "ack = lease.delivery", OWNERSHIP),
    Mutant("Acknowledge last", "bus/base.py", "        writes = [self.send(m", "        if ack:\n            await self.ack(ack)\n        writes = [self.send(m", OWNERSHIP),
    Mutant("Ignoring a message needs a fresh state", WORKER, "            if await journal.catch_up():\n                return False", "            pass", OWNERSHIP),
    Mutant("An ignored message is noted", "actors/router/router.py", "follows_the_clock = True", "follows_the_clock = False", OWNERSHIP),
    Mutant("Repeated crashes fail the step", "actors/agent/agent.py", "if crashes >= MAX_CRASHES:", "if False:", OWNERSHIP),
    Mutant("Only takeovers without progress count", "actors/runtime/journal.py", "        elif entry.closes:", "        elif False:", OWNERSHIP),
    Mutant("An unknown version is postponed", "contracts/packing.py", "_versions.decode(payload).version) > VERSION", "1) > VERSION", VERSIONS),
    Mutant("An unknown field is postponed", "actors/runtime/signed_bus.py", "raise TooNewError(preamble.version, unknown)", "pass", VERSIONS),
    Mutant("A journal of a later version is not damage", "actors/runtime/journal.py", "except (BusError, TooNewError):", "except BusError:", VERSIONS),
    Mutant("Nothing follows from a message that was never stored", "bus/sqlite/bus.py", "lacks_cause = cause and cause.is_withdrawn", "lacks_cause = False", EARLY),
    Mutant("Nothing follows in a shared commit from a message that was never stored", "bus/sqlite/bus.py", "lacks_cause or delivery.is_withdrawn", "lacks_cause", SHARED),
    Mutant("A shared commit takes no message twice", "actors/runtime/deciding.py", " or lease.owner.message in taken", "", SHARED),
    Mutant("A shared commit takes no message that its journal has", "actors/runtime/deciding.py", "        and message.id not in journal.claims\n", "", SHARED),
    Mutant("A shared commit blames no other step for a fault", WORKER, "            if not shares:", "            if True:", SHARED),
    Mutant("No turn builds on one that the store refused", WORKER, "            journal.reset()\n", "", SHARED),
    Mutant("A failed transaction withdraws its early messages", "bus/sqlite/early.py", "self.withdraw(list(self.unsynced))", "pass", EARLY),
    Mutant("What is new raises the version", "contracts/versions.py", "versions.add(mark.version)", "pass", "tests/release/test_formats.py"),
    Mutant("A bad message becomes a dead letter", "actors/runtime/inbox.py", "await self._signed.dead_letter(delivery, error.code, error.message)", "pass", BAD),
    Mutant("An authentic bad message fails its step", "actors/runtime/inbox.py", "if error.address:", "if False:", BAD),
    Mutant("A `once` tool is never repeated", "actors/agent/calls.py", 'if call.grants and _offer(turn, call).effect == "once":', "if False:", ACTIONS),
    Mutant("The cost is reserved before each call", "actors/agent/model_loop.py", "not state.can_reserve(reserved, turn.now)", "state.holding.tokens <= 0", BUDGET),
    Mutant("A guest's calls cannot share a reservation", "actors/agent/guest_calls.py", "        total += reserved\n", "", "tests/actors/agent/test_guests.py"),
    Mutant("A guest's changed prompt gets its stored answer", "actors/agent/invocation.py", "        if not changed:", "        if True:", "tests/actors/agent/test_guests.py"),
    Mutant("Loans in hand count against the budget", "actors/router/budget.py", "return pool.limit - pool.committed", "return pool.limit - pool.charged", BUDGET),
    Mutant("A lost call counts as spent", "actors/agent/evolve.py", "    state.charged += state.lost[event.effect]\n", "", BUDGET),
    Mutant("Open slices count against a quota", "actors/router/quota.py", "free = unspent - state.on_loan", "free = unspent", QUOTAS),
    Mutant("A loan needs room in each quota", "actors/router/budget.py", "unmet or shares.first_short(state, accounts, wanted)", "any(a.journal not in state.shares for a in accounts)", QUOTAS),
    Mutant("A quota counts a lost loan as spent", "actors/router/shares.py", "tuple(share.slices), share.pool.committed", "tuple(share.slices), share.pool.charged", QUOTAS),
    Mutant("A share on loan is not repaid", "actors/router/shares.py", "if not keeps and share.pool.returnable == NOTHING:", "if not keeps:", QUOTAS),
    Mutant("A loan ends with its quota's period", "actors/agent/state.py", " and not has_expired", "", QUOTAS),
    Mutant("A checkpoint keeps what a quota has spent", "actors/router/quota.py", "0, saved.account, saved.spent", "0, saved.account, NOTHING", QUOTAS),
    Mutant("A batch waits out an outage", "contracts/plan.py", "DEFAULT_BATCH_WAIT_SECONDS if batch else 0", "0", OUTAGES),
    Mutant("A wait for an outage ends", "actors/agent/outages.py", "since + _max_wait(turn, service)", "since + 2 * _max_wait(turn, service)", OUTAGES),
    Mutant("A fallback does not wait for an outage", "actors/router/outages.py", "0 if has_fallback and request.fails_step else ", "", OUTAGES),
    Mutant("A bad input is no outage", "actors/watchdog/monitor.py", "if earlier.doubtful]", "if False]", "tests/actors/watchdog/test_doubtful_failures.py"),
    Mutant("One tenant's errors are no outage", "actors/watchdog/monitor.py", "tenant or outcome.task", "outcome.task", OUTAGES),
    Mutant("Low priority never starves", "actors/runtime/priority.py", "MOST_OVERTAKES = 4", "MOST_OVERTAKES = 10**9", "tests/actors/runtime/test_priority.py"),
    Mutant("A run leaves other tasks' work", "app/_hosting/runs.py", "self._held.get(key := key_of(task)) or self._adopted.get(key)", "next(iter(self._held.values()), None)", CALLERS),
    Mutant("A run leaves a task that a live run holds", "app/_hosting/runs.py", "key in each.keys", "False", CALLERS),
    Mutant("A run takes on an abandoned task of its session", "app/_hosting/runs.py", "ahead if abandoned else None", "None", CALLERS),
    Mutant("An effect has its own copy of its caller's context", WORKER, "lease.caller.variables.copy()", "lease.caller.variables", CALLERS),
    Mutant("A broken connection is an unknown outcome", "actors/agent/effects.py", "return self.unknown or ", "return ", REPEATS),
    Mutant("Only a ToolError proves that nothing was done", CALLS, 'offer.effect == "once" and not result.did_nothing', "False", REPEATS),
    Mutant("A late exception proves nothing either", CALLS, '"failed", not result.did_nothing)', '"failed")', REPEATS),
    Mutant("A call in doubt is remembered across steps", APPROVERS, "action.in_doubt or (", "(", REPEATS),
    Mutant("A call keeps its key until it succeeds", CALLS, "return None if occurrence == len(earlier) else occurrence", "return None", REPEATS),
    Mutant("A fork has its origin's keys", "actors/agent/turn.py", "order.origin or self.task", "self.task", REPEATS),
    Mutant("A fork of a fork has the first task's keys", "app/_tasks/forks.py", "earlier.origin or (", "(", REPEATS),
    Mutant("A fork asks before a tool that has become `once`", APPROVERS, "(once and request.tool in fork.repeatable)", "False", REPEATS),
    Mutant("The router's rule binds the agent", "actors/agent/rules.py", "under_rule(offer, rule) if rule else", "offer if rule else", LEAVE),
    Mutant("The agent's stricter rule binds the router", APPROVERS, ", *assignment.stricter.get(source, ())]", "]", LEAVE),
    Mutant("A tool made stricter while its call waits is stricter", "actors/router/actions.py", "if action.request.source == source:", "if False:", LEAVE),
    Mutant("A stricter replica binds the next", "actors/agent/agent.py", "turn.apply_own_rules()", "pass", LEAVE),
    Mutant("A fork asks before a tool that was `once`", "actors/router/state.py", "if fork and source in fork.acted else", "if False else", REPEATS),
    Mutant("Untrusted follows into a fork", "app/_tasks/forks.py", "untrusted=tainted", "untrusted=False", LEAVE),
    Mutant("Untrusted follows into a session", "actors/router/session/history.py", "decided.output, state.untrusted, files)", "decided.output, False, files)", LEAVE),
    Mutant("A decision that is sent again decides no later question", "app/_tasks/service.py", "if key and any(each.id == message.id", "if False and any(each.id == message.id", "tests/app/gateway/a2a/test_questions.py"),
    Mutant("A client refuses an approval after a cancel", "app/_tasks/requests.py", "(question.advisory or not cancelled)", "True", LEAVE),
    Mutant("A decision waits for an earlier cancel", "actors/router/ordering.py", 'return delivery.lane != "control" and', "return False and", LEAVE),
    Mutant("A request waits for the one that it names", "actors/router/ordering.py", "if message.cause else", "if False else", LEAVE),
    Mutant("A generator is run", "actors/tools/draining.py", "self._streams.append(part)", "pass", GUESTS),
    Mutant("A wrapper keeps an approval", "actors/tools/wrappers.py", "        if mark.approval:", "        if False:", "tests/actors/tools/test_callables.py"),
    Mutant("A slip with two readings is not mended", "actors/tools/mending.py", "if len(readings) == 1 else", "if readings else", "tests/actors/tools/test_mending.py"),
    Mutant("A lost result is noted", CALLS, "    if result.lost:", "    if False:", GUESTS),
    Mutant("An adapter's exception fails one step", "actors/agent/user_code.py", "if ours or closed", "if True or closed", GUESTS),
    Mutant("Secrets are masked in what is stored", "actors/agent/effect_runner.py", "report(self._user_code.masked(result))", "report(result)", SECRETS),
    Mutant("Secrets are masked in the log", "actors/agent/user_code.py", 'self._hide("".join(', 'str("".join(', SECRETS),
    Mutant("Validators stay out of decisions", CALLS, "arguments = call.checked or checked_arguments(turn, call, offer, made.arguments)", "arguments = turn.agent.parameters(offer).check(made.arguments)", VALIDATORS),
    Mutant("A validated value is not validated again", "actors/tools/type_shape.py", "if marks and self.runs_users_code:", "if False:", VALIDATORS),
    Mutant("A tool gets what was approved", "actors/tools/type_shape.py", "if (dumped := self.dump(instance)) == _with_missing(checked, dumped):", "if True:", VALIDATORS),
    Mutant("An object that code built must still pass", "actors/tools/validators.py", "    once = validate(built)", "    return as_it_is()", VALIDATORS),
    Mutant("An edit validates only its field", "actors/agent/grants.py", "marks |= mark(part, field_tag(key))", "pass", VALIDATORS),
    Mutant("A repeat is known despite a generated id", "actors/router/approvers.py", 'request.written or ""', '""', REPEATS),
    Mutant("A repeat is known however it is spelled", CALLS, "    arguments = _as_first_spelled(turn, name, arguments)", "    pass", REPEATS),
    Mutant("A schedule's last due time never goes back", "actors/router/schedule/timetable.py", "max(table.through, since)", "since", SCHEDULES),
    Mutant("A new schedule has missed nothing", "actors/router/schedule/timetable.py", "since=self.started)", "since=table.since)", SCHEDULES),
    Mutant("A schedule keeps its newest timing", "actors/router/schedule/timetable.py", " and self.started > table.since:", ":", SCHEDULES),
    Mutant("A schedule catches up within a bound", "actors/router/schedule/timetable.py", "_leaving(MOST_CAUGHT_UP, timing, first, now)", "first - 1", SCHEDULES),
    Mutant("A schedule's tasks have their own traces", "actors/router/schedule/timetable.py", "digest(message.trace_id, message.task)", "message.trace_id", SCHEDULES),
    Mutant("A schedule's journal can be trimmed", "actors/runtime/journal.py", "has_checkpoints and was_read and", "has_checkpoints and False and", SCHEDULES),
    Mutant("A client refuses a schedule's id", "app/_tasks/service.py", "if reason := reservation(id,", "if reason := None and reservation(id,", SCHEDULES),
    Mutant("The router refuses a schedule's id", "actors/router/schedule/reserved.py", "if is_clients and", "if False and", SCHEDULES),
    Mutant("A schedule fires once in a repeated hour", "contracts/schedules.py", '" ".join(self.cron.split()[-5:])', '" ".join(["0", *self.cron.split()[-5:]])', "tests/contracts/test_schedules.py"),
    Mutant("A run starts no schedule", "app/_hosting/deployment.py", "keeps_schedules and not runs", "keeps_schedules", "tests/app/cli/test_schedules.py"),
    Mutant("A resume starts no schedule", "app/_cli/run.py", "start(keeps_schedules=False)", "start()", "tests/app/cli/test_schedules.py"),
    Mutant("A request stays within its tenant", "actors/runtime/signed_bus.py", "if fault := tenant_fault(self.keys.roster, message):", "if fault := None:", TENANTS),
    Mutant("A bound role holds for one tenant", "contracts/tenants.py", "each in (role, stored_role(role, tenant))", "each.startswith(role)", TENANTS),
    Mutant("A bound identity sees one tenant", "app/_tasks/access.py", "return self.tenant in (None, tenant)", "return True", "tests/app/gateway/test_tenants.py"),
    Mutant("A bound identity sums one tenant", "app/_operations/usage.py", "if line.tenant == own]", "]", "tests/app/gateway/test_tenants.py"),
    Mutant("A changed status replaces its usage", "actors/index/rows.py", "replaced.append(before)", "pass", INDEX),
    Mutant("A tombstone keeps its task's usage", "actors/index/rows.py", "if _is_tombstone_of(row, before):", "if False:", INDEX),
    Mutant("Retries of one task share an id", "app/_tasks/retries.py", "tasks.fork(task.id, later.id)", "tasks.fork(task.id)", "tests/app/test_retry.py"),
    Mutant("A submission cannot raise the budget", "actors/router/lifecycle.py", "reduce(Amount.at_most, limits)", "limits[-1]", TENANTS),
    Mutant("A usd budget buys nothing unpriced", "actors/agent/model_calls.py", "    if _cannot_count_usd(turn):", "    if False:", TENANTS),
    Mutant("Erasure refuses an unfinished task", f"{ERASURE}/choosing.py", " if can_go(status) else ", " if True else ", PURGE),
    Mutant("A stale result serves only its tenant", "actors/agent/stale.py", "context.metadata, context.tenant,", "context.metadata,", STALE),
    Mutant("A run's deps fetch only for that run", "actors/agent/stale.py", "else id(deps)", "else 0", STALE),
    Mutant("A stored result answers only its own call", "actors/runtime/kept_results.py", "if pointer.key != key:", "if False:", STALE),
    Mutant("Erasure waits for an agent that may be at work", f"{ERASURE}/agents.py", "return heard > 0 and ", "return False and ", "tests/app/erasure/test_leftovers.py"),
    Mutant("Erasure stays within the asker's tenant", f"{ERASURE}/choosing.py", "if bound is not None and tenant != bound:", "if False:", PURGE),
    Mutant("Erasure takes the exchange out of its session", f"{ERASURE}/sessions.py", " if pair[0] not in tasks]", "]", PURGE),
    Mutant("Erasure outlasts a late copy to a session", "actors/router/session/behaviour.py", "            return body.task", "            return None if entries else body.task", PURGE),
    Mutant("Erasure is noted before it begins", f"{ERASURE}/eraser.py", "self._sealed(each)) for each in stones))", "self._sealed(each)) for each in ()))", PURGE),
    Mutant("Erasure clears the store's files", f"{ERASURE}/eraser.py", "await self._bus.scrub()", "pass", PURGE),
    Mutant("Erasure reaches a replaced status", "actors/runtime/signed_bus.py", "pack(status, blobs, apart)", "pack(status, blobs)", PURGE),
    Mutant("Erasure reaches workspaces", f"{ERASURE}/eraser.py", "await self.forget(Forget(tuple(sorted(tasks))))", "pass", PURGE),
    Mutant("Erasure makes room in a full store", f"{ERASURE}/tombstones.py", "for spare in (True, False):", "for spare in ():", "tests/app/erasure/test_full_store.py"),
    Mutant("Erasure keeps a tombstone while a duplicate waits", f"{ERASURE}/retention.py", "    return min(times)", "    return times[0]", EXPIRY),
    Mutant("Erasure refunds no quota", f"{ERASURE}/journals.py", "state.account is None or state.account.ends >= over_by", "False", EXPIRY),
    Mutant("Erasure keeps the sums of usage", f"{ERASURE}/retention.py", "await keep_usage(signed)", "pass", EXPIRY),
]  # fmt: skip


class Verdict(NamedTuple):
    outcome: str
    """CAUGHT, SURVIVED, or what kept the tests from saying: TIMEOUT or ERROR."""
    where: str = ""


def verdict_of(arguments, env, timeout_seconds=60):
    """Runs the tests until one does not pass. Only a failure in a test's own body is a catch."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = ["-xq", "--tb=short", f"--timeout={timeout_seconds}", f"--basetemp={folder}/t"]
        options += [f"--junitxml={report}", "-pno:cacheprovider"]
        command = [sys.executable, "-m", "pytest", *options, *arguments]
        code = subprocess.run(command, cwd=ROOT, env=env, capture_output=True).returncode
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else ()
    for case in cases:
        for fault in (*case.findall("failure"), *case.findall("error")):
            text, test = f"{fault.get('message')} {fault.text}", id_of(case)
            if "from pytest-timeout" in text:
                return Verdict(TIMEOUT, test)
            has_run = fault.tag == "failure" and "Nothing may be skipped" not in text
            return Verdict(CAUGHT if has_run else ERROR, test)
    return Verdict(ERROR, f"pytest, which exited with {code}") if code else Verdict(SURVIVED)


def id_of(case):
    return f"{case.get('classname').replace('.', '/')}.py::{case.get('name')}"


@contextmanager
def package_with(mutant):
    """Yields an environment that imports a copy. The copy keeps the other files' bytecode."""
    with tempfile.TemporaryDirectory() as folder:
        package = Path(shutil.copytree(ROOT / "app", Path(folder, "callboard")))
        for name in ("actors", "bus", "contracts", "observability"):
            shutil.copytree(ROOT / name, package / name)
        if mutant:
            source = package / mutant.file.removeprefix("app/")
            source.write_text(source.read_text().replace(mutant.old, mutant.new))
        yield os.environ | {"PYTHONPATH": folder}


def verdict_on(mutant):
    with package_with(mutant) as env:
        if (own := verdict_of(["--full", mutant.tests], env)).outcome == CAUGHT:
            return own
        simulated = verdict_of([SEEDS], env)
    return simulated if simulated.outcome == CAUGHT or own.outcome == SURVIVED else own


def are_sound(catches):
    """A test that fails anyway, as for want of a program, has caught nothing."""
    with package_with(None) as env:
        outcome, where = verdict_of(["--full", *sorted(catches)], env)
    if outcome == SURVIVED:
        print(f"With no rule removed, all {len(catches)} of those tests pass.")
    else:
        print(f"The catches prove nothing: with no rule removed, {where} does not pass.")
    return outcome == SURVIVED


def run(mutants, jobs):
    """Prints each verdict and the totals, and returns whether every mutant was caught."""
    counts, catches = Counter(), set()
    with ThreadPoolExecutor(jobs) as pool:
        for mutant, (outcome, where) in zip(mutants, pool.map(verdict_on, mutants), strict=True):
            counts[outcome] += 1
            if outcome == CAUGHT:
                catches.add(where)
            print(f"{mutant.rule}: {outcome}{where and f' in {where}'}", flush=True)
    print(", ".join(f"{counts[each]} {each}" for each in (CAUGHT, SURVIVED, TIMEOUT, ERROR)))
    return bool(catches) and are_sound(catches) and counts[CAUGHT] == len(mutants)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="scripts/mutate", description=__doc__)
    parser.add_argument("words", nargs="*", help="only the rules with any of these in their names")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    args = parser.parse_args()
    chosen = [m for m in MUTANTS if any(w.lower() in m.rule.lower() for w in args.words or [""])]
    if not chosen:
        parser.error("no rule has those words in its name. See tests/simulation/mutants.py")
    if args.jobs < 1:
        parser.error("--jobs must be at least 1")
    sys.exit(not run(chosen, args.jobs))
