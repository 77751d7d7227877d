"""The rules for one task of the `trips` scenario, checked against the agency's log.

The journal is read only to tell whether a signal came before the task's end.
"""

from collections import Counter, defaultdict
from itertools import permutations

from callboard.contracts.events.task import SignalReturned, TaskEnded


class Rules:
    def __init__(self, run, task, record):
        self.run, self.task, self.record = run, task, record
        self.violated, self.seen, self.result = run.violated, run.seen, record.status.result
        self.acts, self.undos = (
            self.by_what(log, task) for log in (run.agency.acts, run.agency.undos)
        )
        self.wakes = {at: each for (id, at), each in run.agency.wakes.items() if id == task}
        self.taken = Counter(each[0].value for each in self.wakes.values() if each[0].value)
        self.sent = [each for each in run.sent if each.task == task]

    @staticmethod
    def by_what(log, task):
        found = defaultdict(list)
        for act in log:
            if act.task == task:
                found[act.what].append(act)
        return found

    def judge(self):
        self.check_result()
        self.check_replays()
        for place, wakes in self.wakes.items():
            self.check_wake(place, wakes[0])
        self.check_signals()
        if self.result.status == "completed" and self.undos:
            self.violated("A completed task undid a call", list(self.undos))
        elif self.result.status != "completed":
            for what in dict.fromkeys([*self.acts, *self.undos]):
                self.check_undone(what)
            self.check_order()
        if self.task != "t0":
            self.check_retry()

    def words(self, what, *answers, on_undo=False):
        call = self.task, what, on_undo
        return sum(word[:3] == call and word.answer in answers for word in self.run.words)

    def check_result(self):
        result, run = self.result, self.run
        self.seen[f"tasks {result.status}"] += 1
        if self.record.status.open_assignments:
            self.violated("An assignment was left running", self.task)
        excuses = run.excuses | {"declined", "tool_error", "join_failed"}
        excuses |= set() if run.calm else {"crashed", "timeout"}
        codes = {note.code for note in [result.error, *result.degraded] if note}
        if codes & {"nondeterministic", "internal_error"}:
            self.violated("A replay went wrong", [result.error, *result.degraded])
        elif result.error and result.error.code not in excuses:
            self.violated("A task failed for no reason", result.error)

    def check_replays(self):
        drawn = Counter(what.partition("/")[0] for what in self.acts)
        if again := [what for what, count in drawn.items() if count > 1]:
            self.violated("A step gave another result on a replay", again)
        for place, wakes in self.wakes.items():
            self.seen["replays past a wake"] += len(wakes) > 1
            if len({wake.value for wake in wakes}) > 1:
                self.violated("A race went another way on a replay", f"{place}: {wakes}")

    # Sleeps and signals

    def check_wake(self, place, wake):
        self.seen["wakes by a signal" if wake.value else "wakes by time"] += 1
        if not wake.value and wake.at < wake.due:
            self.violated("A task woke before its time", f"{place}: {wake}")
        if wake.value or not wake.signal:
            return
        taken = {each[0].value for each in self.wakes.values() if each[0].at <= wake.at}
        for sent in self.sent:
            if sent.name == wake.signal and sent.at < wake.due and sent.value not in taken:
                self.violated("A wait timed out though its signal was sent in time", sent)

    def check_signals(self):
        if twice := [value for value, count in self.taken.items() if count > 1]:
            self.violated("A signal was taken twice", twice)
        ended_at = next(
            entry.time for entry in self.record.router if TaskEnded in map(type, entry.events)
        )
        events = self.record.router_events()
        self.seen["signals returned"] += sum(type(each) is SignalReturned for each in events)
        unused = " ".join(n.message for n in self.result.degraded if n.code == "signal_unused")
        # One that is still on its way at the end has no effect, and a stopped step may hold one.
        # A request also waits for a late duplicate that is ahead of it.
        margin = (15 if self.run.faults.duplicate else 5) if self.run.calm else 60
        for sent in self.sent if self.result.status == "completed" else ():
            if sent.value not in self.taken and sent.at < ended_at - margin:
                self.seen["signals unused"] += 1
                if sent.name not in unused:
                    self.violated("A signal was lost", sent)

    # Undo

    def check_undone(self, what):
        acts, undos = self.acts[what], self.undos[what]
        effects = {act.ref for act in acts if act.ending != "refused"}
        listed = [each for each in self.result.actions if each.arguments == {"what": what}]
        is_left = any(each.undo == "failed" for each in listed)
        self.seen["calls undone"] += bool(undos)
        self.seen["calls visibly not undone"] += is_left
        self.seen["calls that took effect twice"] += len(effects) > 1
        self.seen["calls undone on a person's word"] += bool(undos and self.words(what, "done"))
        if strays := {each.ref for each in undos} - effects:
            self.violated("An undo was given a result that no call had", f"{what}: {strays}")
        # After a retry, the person cannot tell which run they see.
        allowed = len(effects) + self.words(what, "retry", on_undo=True)
        allowed += min(self.words(what, "retry"), self.words(what, "done"))
        if len(undos) > allowed:
            self.violated("A call was undone twice", undos)
        undone = {each.ref for each in undos if each.ending != "refused"}
        if is_left and not any(note.code == "undo_failed" for note in self.result.degraded):
            self.violated("A failed undo is not in `degraded`", what)
        # A paused process can act after the person found nothing, and die before it reports.
        may_hide = not self.run.calm and self.words(what, "retry")
        if effects - undone and not (is_left or may_hide):
            self.violated("A call was neither undone nor listed as left", f"{acts}, {listed}")

    def check_order(self):
        plain = [
            (self.acts[what], undos[0])
            for what, undos in self.undos.items()
            if undos and not undos[0].just_woke
            if not self.words(what, "retry", "wrong retry", "reject")
            if not self.words(what, "reject", on_undo=True)
            if not any(act.just_woke for act in self.acts[what])
        ]
        for (older, undo_of_older), (newer, undo_of_newer) in permutations(plain, 2):
            if self.was_granted_before(older, newer):
                self.seen["pairs of undos in order"] += 1
                if undo_of_older.at < undo_of_newer.at:
                    self.violated("Calls were undone in the wrong order", [older[0], newer[0]])

    def was_granted_before(self, older, newer):
        """Grants can pass each other, so only an errand's own order or a long gap proves it."""
        (place, _, first), (other, _, second) = (
            each[0].what.partition("/")[0].partition(".") for each in (older, newer)
        )
        if place == other and second == "car" and first != second:
            return True
        is_prompt = self.run.calm and not (self.run.faults.reorder or self.run.faults.delay)
        return place[:2] < other[:2] or (is_prompt and older[0].at + 0.5 < newer[0].at)

    def check_retry(self):
        agency = self.run.agency
        undone = [each for each in agency.undos if each.task == "t0" and each.ending != "refused"]
        again = {what.partition("/")[0] for what in self.acts}
        for undo in undone if self.result.status == "completed" and not self.run.has_race else ():
            self.seen["undone calls made again by a retry"] += 1
            errand = undo.what.partition("/")[0]
            if errand not in again and not errand.endswith(("won", "lost")):
                self.violated("A retry kept a step whose call was undone", undo.what)
        keys = {act.key for act in agency.acts if act.task == "t0" and act.what in self.run.undone}
        if reused := [act for acts in self.acts.values() for act in acts if act.key in keys]:
            self.violated("A retry used the key of an undone call", reused[0])
