"""The rules for the `actions` scenario, checked against the bank's log and the person's.

Journals are read only for what the outside cannot see: which process opened a task or made a
call, since that says whose team file applies, and how a question was closed.
"""

from collections import defaultdict
from itertools import chain

from callboard.contracts.events.assignment import CallMade, ToolStarted
from callboard.contracts.events.task import QuestionClosed
from callboard.contracts.status import ENDED
from support.simulation.bank import OUTSIDE_TEXT
from support.simulation.editions import strictest


class Judge:
    def __init__(self, run):
        self.run, self.tasks, self.bank, self.person = run, run.tasks, run.bank, run.person
        self.violated, self.seen = run.violated, run.seen
        self.earlier = defaultdict(list)
        """The runs of each call that have been judged so far, in every task of its lineage."""

    def judge(self):
        for act in self.bank.acts:
            earlier = self.earlier[self.call_of(act)]
            self.count(act, earlier)
            self.check_approval(act, earlier)
            self.check_repeat(act, earlier)
            self.check_repeat_in_fork(act, earlier)
            self.check_key(act, earlier)
            earlier.append(act)
        self.check_keys_are_not_shared()
        for question in self.person.questions.values():
            self.check_needed(question)
        for pair in self.person.pairs:
            self.check_order(pair)
        for task in self.tasks.values():
            if task.record.status and task.result.status in ENDED:
                self.check_result(task)

    # Which rule holds

    def call_of(self, act):
        return self.tasks[act.task].lineage, act.tool, act.order

    def routers_rule(self, act):
        """That of the process that opened the task."""
        opening = self.tasks[act.task].record.router[0]
        return self.run.edition_of[opening.owner.replica][act.tool]

    def agents_rule(self, act):
        """That of the process that made the call. Another may have run it."""
        makers, started = {}, []
        for entry in chain(*self.tasks[act.task].record.journals.values()):
            replica = entry.owner.replica
            for event in entry.events if entry.actor == act.agent and entry.time <= act.at else ():
                if type(event) is CallMade:
                    makers[event.call] = replica if event.name == act.tool else None
                elif type(event) is ToolStarted and replica == act.replica and makers[event.call]:
                    started.append(makers[event.call])
        return self.run.edition_of[started[-1]][act.tool]

    def rule(self, act):
        return strictest([self.routers_rule(act), self.agents_rule(act)])

    def is_idempotent(self, act):
        """Not if a process with a `once` rule has had the assignment, since that may hold too.

        Nor in a fork of a task that granted the tool as `once`, where it stays so.
        """
        fork = self.tasks[act.task].record.opened.request.fork
        if fork and act.tool in fork.acted:
            return False
        entries = chain(*self.tasks[act.task].record.journals.values())
        replicas = {e.owner.replica for e in entries if e.actor == act.agent and e.time <= act.at}
        rules = [self.run.edition_of[replica][act.tool] for replica in replicas]
        return self.rule(act).effect == strictest([self.rule(act), *rules]).effect == "idempotent"

    def words(self, act, *answers):
        """How often, before this run, the person gave one of these answers about this call."""
        return sum(
            (word.question.task, word.question.tool) == (act.task, act.tool)
            and word.question.arguments == {"order": act.order}
            and word.answer in answers
            and word.at <= act.at
            for word in self.person.words
        )

    def successes(self, act, earlier):
        """At most how many of the earlier runs the agent can know to have succeeded."""
        returned = sum(e.returned_at is not None and e.returned_at <= act.at for e in earlier)
        return returned + self.words(act, "done")

    def times_wanted(self, act):
        return next(e.times for e in self.bank.errands[act.agent] if e.tool == act.tool)

    def follows_a_cancel(self, act):
        pairs = [p for p in self.person.pairs if p.question.task == act.task and p.cancel_first]
        # A process can be paused between its last look at the journal and its call.
        return any(pair.at < act.at for pair in pairs) and not act.just_woke

    def source_of_outside_text(self, act):
        if OUTSIDE_TEXT not in act.order:
            return None
        if self.bank.read_at.get(act.task, act.at) < act.at:
            return "its own task"
        return "a kept step" if self.tasks[act.task].ancestors else "a session's history"

    # Each run of a tool

    def count(self, act, earlier):
        routers, agents, rule = self.routers_rule(act), self.agents_rule(act), self.rule(act)
        seen, source = self.seen, self.source_of_outside_text(act)
        seen[f"calls that {act.ending}"] += 1
        seen["calls with a stricter router"] += rule != agents
        seen["calls with a stricter agent"] += rule != routers
        seen[f"{rule.effect} calls repeated in a task"] += any(e.task == act.task for e in earlier)
        seen[f"{rule.effect} calls repeated in a fork"] += any(e.task != act.task for e in earlier)
        if source and rule.approval == "when untrusted":
            seen[f"guarded calls with outside text from {source}"] += 1

    def check_approval(self, act, earlier):
        if self.follows_a_cancel(act):
            self.violated("A tool ran after a stored cancel", act)
            return
        rule, source = self.rule(act), self.source_of_outside_text(act)
        if not _asks(rule, source):
            return
        # An approval covers the reruns of a call that is safe to repeat, and one run of any other.
        alike = [each for each in earlier if each.task == act.task and self.rule(each) == rule]
        runs = 1 + len(alike) if rule.effect == "once" else 1
        if self.words(act, "approve", "retry") >= runs:
            return
        if runs > 1 and self.words(act, "approve"):
            self.violated("A `once` call ran twice on one approval", act)
        elif not _asks(self.agents_rule(act), source):
            self.violated("The router's approval was skipped", act)
        elif not _asks(self.routers_rule(act), source):
            self.violated("The agent's stricter approval was skipped", act)
        elif self.routers_rule(act).approval == "when untrusted":
            self.violated(f"Outside text from {source} was trusted", act)
        else:
            self.violated("A tool ran without approval", act)

    def check_repeat(self, act, earlier):
        own = [each for each in earlier if each.task == act.task]
        acted = [e for e in own if e.ending != "refused" and self.rule(e).effect == "once"]
        if self.rule(act).effect != "once" or not acted:
            return
        new_calls = min(self.times_wanted(act) - 1, self.successes(act, own))
        if len(acted) <= new_calls + self.words(act, "approve", "retry"):
            return
        if self.agents_rule(act).effect != "once":
            self.violated("A call that is `once` for the router was repeated", act)
        elif self.routers_rule(act).effect != "once":
            self.violated("A call that is `once` for the agent was repeated", act)
        else:
            self.violated(f"A `once` call that {acted[-1].ending} was repeated", act)

    def check_repeat_in_fork(self, act, earlier):
        ancestors = self.tasks[act.task].ancestors
        acted = [e for e in earlier if e.task in ancestors and e.ending != "refused"]
        effects = {self.rule(each).effect for each in acted}
        if self.words(act, "approve"):
            return
        if "once" in effects:
            self.violated("A fork repeated a `once` call", act)
        elif "idempotent" in effects and self.rule(act).effect == "once":
            self.violated("A fork repeated a call that has since been made `once`", act)

    def check_key(self, act, earlier):
        earlier = [each for each in earlier if self.is_idempotent(each)]
        if not self.is_idempotent(act):
            return
        own = [each for each in earlier if each.task == act.task]
        # Only a call that is known to have succeeded makes the next one a new occurrence.
        occurrences = min(self.times_wanted(act), 1 + self.successes(act, own))
        if len({each.key for each in [*own, act]}) > occurrences:
            self.violated("An idempotency key changed within a task", act)
        firsts = {each.task: each.key for each in reversed(earlier)}
        if not own and self.times_wanted(act) == 1 and set(firsts.values()) - {act.key}:
            self.violated("An idempotency key changed in a fork", act)

    def check_keys_are_not_shared(self):
        """The receiver would take the second call for the first, and drop it."""
        calls = {}
        for act in self.bank.acts:
            if calls.setdefault(act.key, self.call_of(act)) != self.call_of(act):
                self.violated("Different calls shared an idempotency key", act)
        if not self.run.calm:
            return  # After a crash, a call that returned may not be known to have.
        for acts in self.earlier.values():
            done = [a for a in acts if a.ending == "returned" and a.returned_at]
            keys = [(a.task, a.key) for a in done if self.is_idempotent(a)]
            if len(set(keys)) < len(keys):
                self.violated("A call after a success had the same idempotency key", done[-1])

    # The person

    def check_needed(self, question):
        """Asking about everything would keep every other rule."""
        task, run = self.tasks[question.task], self.run
        if question.kind != "tool" or task.ancestors or not run.calm:
            return
        approval = strictest(edition[question.tool] for edition in run.editions).approval
        acts = self.earlier[task.id, question.tool, question.arguments["order"]]
        endings = {act.ending for act in acts if act.at < question.asked_at}
        guarded = approval == "always" or (approval != "never" and self.bank.read_at)
        if not guarded and endings <= {"returned", "refused"}:
            self.violated("The person was asked for no reason", question)

    def check_order(self, pair):
        task = self.tasks[pair.question.task]
        first, second = (
            ("a cancel", "an answer") if pair.cancel_first else ("an answer", "a cancel")
        )
        self.seen[f"outages with {first} and then {second}"] += 1
        events = [event for entry in task.record.router for event in entry.events]
        closed = [e for e in events if type(e) is QuestionClosed and e.question == pair.question.id]
        decision = closed[0].decision if closed else None
        if decision != ("withdrawn" if pair.cancel_first else pair.answer):
            unsent = "" if pair.first_was_sent else " that was stored and not sent"
            self.violated(f"{second.capitalize()} overtook {first}{unsent}", task.id)
        elif pair.cancel_first and task.result.status != "cancelled":
            self.violated("A stored cancel did not end its task", task.result)

    # Results

    def check_result(self, task):
        result, acts = task.result, [act for act in self.bank.acts if act.task == task.id]
        self.seen[f"tasks {result.status}"] += 1
        if task.record.status.open_assignments:
            self.violated("An assignment was left running", task.id)
        for act in acts:
            self.check_reported(act, result)
        surprised = task.lineage in self.bank.surprises
        codes = {note.code for note in [*result.degraded, result.error] if note}
        self.seen["steps failed by a model's adapter"] += "model_rejected" in codes
        excuses = {"model_rejected"} if surprised else set()
        excuses |= {"agent_error"} if any(id == task.id for id, _ in self.bank.broken) else set()
        excuses |= set() if self.run.calm else {"crashed"}
        if any(pair.question.task == task.id for pair in self.person.pairs):
            excuses.add("cancelled")
        for word in self.person.words:
            if word.question.task == task.id and word.answer == "reject":
                excuses.add({"gate": "rejected"}.get(word.question.kind, word.question.kind))
        if excuses and any("parallel" in step for step in self.run.flow):
            excuses.add("join_failed")
        if result.error and result.error.code not in excuses:
            self.violated("A task failed for no reason", result.error)

    def check_reported(self, act, result):
        rule = self.rule(act)
        if act.ending == "refused" or rule.effect == "read":
            return
        call = (act.tool, {"order": act.order})
        listed = {a.outcome for a in result.actions if (a.tool, a.arguments) == call}
        if not listed & {"done", "unknown", "failed"}:
            self.violated("A call that acted is not in `actions`", f"{act}: {listed or 'absent'}")
        asked = [q for q in self.person.questions.values() if q.kind == "unknown_outcome"]
        in_doubt = rule.effect == "once" and act.ending in ("lost a connection", "hung")
        if in_doubt and self.run.calm and not any((q.tool, q.arguments) == call for q in asked):
            self.violated(f"Nobody was asked about a `once` call that {act.ending}", act)


def _asks(rule, outside_text):
    return rule.approval == "always" or (rule.approval == "when untrusted" and bool(outside_text))
