"""The rules for the `conversations` scenario, checked against prompts, tools' runs and statuses.

A task's journal is read only to excuse a status that a crash or a delay has made late.
"""

import math
import re
from itertools import combinations, pairwise

from callboard.actors.router.session.turns import STRAGGLER_SECONDS
from callboard.contracts.values import key_of
from support.simulation.help_desk import DESKS, MAX_HOPS, POLL_SECONDS, STAMP, WINDOW, WORD

_SECRET = re.compile(r"secret of (\w+) in (t\d+)")
_EXCUSES = {"keeps promising": "output_refused", "stubborn": "max_hops", "breaks": "model_rejected"}


class Rules:
    def __init__(self, run):
        self.run, self.desk, self.turns = run, run.desk, list(run.turns.values())
        self.violated, self.seen, self.now = run.violated, run.seen, run.now
        self.holders = {"triage"}
        """Who may have the conversation of the flow `main`."""
        self.payers = {}

    # What the outside knows of the order

    def others(self, turn):
        return [each for each in self.turns if each is not turn and each.refused_at == math.inf]

    def is_before(self, first, second):
        """Whether the session must know that `first` was submitted before `second`."""
        if first.known_at < second.began_at:
            return True
        # A session stops waiting for a task that a stalled router holds.
        return first.accepted_at < second.began_at and self.run.calm and not self.raced(first)

    def raced(self, turn):
        return any(
            each.began_at <= turn.accepted_at and turn.began_at <= each.accepted_at
            for each in self.others(turn)
        )

    def is_in_the_way(self, turn):
        return any(
            each.if_busy in ("interrupt", "overtake") and self.is_before(turn, each)
            for each in self.others(turn)
            if each.began_at < math.inf and not (each.has_started or each.has_ended)
        )

    def count_in_journal(self, turn, tag):
        entries = self.run.broker.logs.get(f"journal.router.{key_of(turn.id)}.task", ())
        return sum(each.data.count(b'"task.%s.' % tag) for each in entries)

    def has_ended(self, turn):
        return turn.has_ended or self.count_in_journal(turn, b"ended") > 0

    def was_refused(self, turn):
        """The session goes on at once, and the task ends only when it hears."""
        refusal = re.compile(rb'"refusal":{[^{}]*}},"task":"%s"' % turn.id.encode())
        logs = (log for name, log in self.run.broker.logs.items() if name.endswith(".session"))
        return any(refusal.search(each.data) for log in logs for each in log)

    def is_resting(self, turn):
        return turn.is_resting or (
            (not self.run.calm or self.run.faults.delay)
            and self.count_in_journal(turn, b"stepped_aside")
            > self.count_in_journal(turn, b"readmitted")
        )

    # Order

    def note_status(self, turn):
        now, behind = self.now(), self.run.turns.get(turn.status.get("behind"))
        if behind:
            turn.known_at = min(turn.known_at, now)
        if turn.result["status"] == "waiting":
            self.check_start(turn)
            turn.has_waited = turn.is_resting = True
        if turn.has_ended:
            turn.ended_at = min(turn.ended_at, now)

    def check_start(self, turn):
        if turn.has_started:
            return
        turn.started_at = self.now()
        turn.known_at = min(turn.known_at, turn.started_at)
        ahead = [t for t in self.others(turn) if self.is_before(t, turn) and not self.has_ended(t)]
        ahead = [each for each in ahead if not self.was_refused(each)]
        if turn.if_busy == "overtake":
            self.seen["turns that overtook"] += bool(ahead)
        elif ahead:
            self.violated(f"A turn with `{turn.if_busy}` ran out of order", (turn.id, ahead[0].id))

    def check_work(self, turn):
        if self.has_ended(turn):
            return  # A cancel has not reached the agent, and the session has moved on.
        self.check_start(turn)
        self.seen["turns resumed after others"] += turn.is_resting and any(
            each.started_at > turn.started_at and each.has_started for each in self.others(turn)
        )
        turn.is_resting = False
        for each in self.others(turn):
            if each.has_started and not (self.has_ended(each) or self.is_resting(each)):
                self.violated("Two turns worked at once", (turn.id, each.id))

    # Prompts

    def check_prompt(self, turn, agent, depth, before, earlier_answers):
        logs = self.run.broker.logs.values()
        for mark in earlier_answers:
            if any(mark.encode() in each.data for log in logs for each in log):
                self.violated("A stored answer was bought again", (turn.id, agent))
        if depth > MAX_HOPS:
            self.violated("Handoffs passed `max_hops`", turn.id)
        self.check_privacy(turn, agent, before)
        if self.has_ended(turn):
            return
        self.check_work(turn)
        if agent != "spare":
            self.check_history(turn, before)

    def check_privacy(self, turn, agent, before):
        for message in before:
            text = message["content"] or ""
            for owner, id in _SECRET.findall(text):
                self.seen["results remembered"] += id != turn.id
                if owner != agent and id != turn.id:
                    self.violated("An agent saw another's results", (turn.id, agent, text))
            if "promise" in text:
                self.violated("A refused output was in a history", turn.id)

    def may_hand_off(self, turn, to):
        if turn.flow == "main":
            self.holders.add(to)

    def check_holder(self, turn, agent, depth):
        if agent == "spare" or self.has_ended(turn):
            return
        is_new, turn.depth = depth > turn.depth, max(depth, turn.depth)
        if turn.flow != "main" or not is_new:
            return
        self.seen["turns begun by a specialist"] += not depth and agent != "triage"
        if not depth and agent not in self.holders and not self.may_have_lost_holder(agent):
            self.violated("The wrong agent had the conversation", (turn.id, agent, self.holders))
        self.holders = {agent}

    def may_have_lost_holder(self, agent):
        """A purge takes a session with no other turn whole, and a handoff that it has not heard."""
        purged = [each for each in self.turns if each.purge_began_at < math.inf]
        return any(
            each.depth > 0
            or (
                agent == DESKS[0]
                and all(t in purged or t.known_at > each.purge_began_at for t in self.turns)
            )
            for each in purged
        )

    def check_history(self, turn, before):
        said = [each["content"] for each in before if each["role"] == "user"]
        ids = dict.fromkeys(id for text in said for id in WORD.findall(text))
        shown = [self.run.turns[id] for id in ids]
        self.seen["prompts with a summary"] += any(text.startswith("[A summary") for text in said)
        self.seen["prompts with an unanswered turn"] += any(each.code for each in shown)
        for each in shown:
            if not self.has_ended(each) or each.started_at == turn.started_at:
                self.violated("An unfinished turn was in a history", (turn.id, each.id))
            if each.purged_at < turn.began_at:
                self.violated("An erased turn was in a later prompt", (turn.id, each.id))
            if each.code == "session_busy":
                self.violated("A refused turn was in a history", (turn.id, each.id))
        for each in self.others(turn):
            if each not in shown and self.must_precede(each, turn) and not self.may_be_gone(each):
                self.violated("A turn was missing from a history", (turn.id, each.id, [*ids]))
        for first, second in combinations(shown, 2):
            if first.has_started and self.must_precede(second, first):
                self.violated("A history was out of order", (turn.id, [*ids]))

    def must_precede(self, first, second):
        """Whether the session had heard the end of `first` when it started `second`."""
        if first.code == "session_busy" or not first.has_ended:
            return False
        if first.started_at < second.started_at and not first.has_waited and self.run.calm:
            return True
        is_member = first.known_at < math.inf
        return is_member and second.if_busy != "overtake" and self.is_before(first, second)

    def may_be_gone(self, turn):
        """A purge takes its turn, and the summary with those that only it still had."""
        later = [
            t for t in self.others(turn) if self.has_ended(t) and not self.must_end_first(t, turn)
        ]
        has_purge = any(
            each.purge_began_at < math.inf and each.purged_at >= turn.ended_at
            for each in self.turns
        )
        return turn.purge_began_at < math.inf or (has_purge and len(later) > WINDOW)

    def must_end_first(self, first, second):
        return second.has_started and self.must_precede(first, second)

    # Actions and results

    def check_payment(self, turn, key):
        runs, approvals = self.desk.ledger[key], self.desk.approvals[key]
        self.seen["payments repeated in a later turn"] += runs > 1
        self.payers.setdefault(turn, set()).add(key)
        if runs > approvals + (" pay " in key):
            self.violated("A `once` call ran without a person's word", (turn.id, key))

    def check_results(self):
        logs = self.run.broker.logs.values()
        self.seen["checkpoints"] += sum(b'"checkpoint"' in r.data for log in logs for r in log)
        for turn in self.turns:
            if turn.refused_at < math.inf or turn.code == "session_busy":
                self.check_refusal(turn)
            elif turn.has_ended:
                self.check_ending(turn)
                self.check_account(turn)
        for key, times in self.desk.polls.items():
            if self.run.calm and any(b - a < POLL_SECONDS - 0.001 for a, b in pairwise(times)):
                self.violated("Polls came too close", key)

    def check_refusal(self, turn):
        self.seen[f"turns refused by {'the router' if turn.code else 'their client'}"] += 1
        at = min(turn.refused_at, turn.ended_at)
        # A task's result can reach its client before its session hears of it.
        since = turn.began_at - (STRAGGLER_SECONDS if turn.code else 0)
        busy = [t for t in self.others(turn) if t.began_at <= at and t.ended_at >= since]
        if turn.if_busy != "reject" or (self.run.calm and not busy):
            self.violated("A turn was refused by an idle session", turn.id)

    def check_ending(self, turn):
        result, code = turn.result, turn.code
        self.seen[f"turns {code or 'completed'}"] += 1
        self.seen["summaries that failed"] += "not_compacted" in str(result.get("degraded"))
        if turn.if_busy == "reject" and turn.has_started:
            self.check_was_idle(turn)
        if code is None:
            self.check_output(turn, result["output"])
        elif "Interrupted" in result["error"]["message"]:
            self.check_interrupted(turn)
        elif code not in self.excuses(turn):
            self.violated("A turn failed for no reason", (turn.id, result["error"]))

    def check_was_idle(self, turn):
        for each in self.others(turn):
            # Until its own status is first stored, the session may not have been asked.
            is_busy = self.is_before(each, turn) and each.ended_at > turn.known_at + 1
            if is_busy and self.run.calm:
                self.violated("A turn with `reject` waited for another", (turn.id, each.id))

    def check_output(self, turn, output):
        if "promise" in output or not output.endswith(STAMP):
            self.violated("An output got past the guard", (turn.id, output))
        if "guess" in output:
            self.violated("An answer got past `must_use`", turn.id)
        self.seen["turns answered by a fallback"] += output.startswith("spare")

    def check_interrupted(self, turn):
        self.seen["turns interrupted"] += 1
        causes = (t for t in self.others(turn) if t.if_busy == "interrupt")
        if all(t.began_at > turn.ended_at or self.is_before(t, turn) for t in causes):
            self.violated("A turn was interrupted by an earlier one", turn.id)

    def excuses(self, turn):
        return {
            _EXCUSES.get(turn.quirk),
            turn.is_cancelled and "cancelled",
            turn.flow == "gated" and "rejected",
            self.desk.budget and "budget_exhausted",
            *(() if self.run.calm else ("crashed", "unknown_outcome")),
        }

    def check_account(self, turn):
        actions = turn.result.get("actions", ())
        acted = {a["arguments"]["key"] for a in actions if a["outcome"] in ("done", "unknown")}
        if unlisted := self.payers.get(turn, set()) - acted:
            self.violated("A call that acted is not in `actions`", (turn.id, unlisted, actions))
        if turn.billed.total() > (self.desk.budget or math.inf):
            self.violated("Handoffs passed the first agent's budget", (turn.id, turn.billed))
