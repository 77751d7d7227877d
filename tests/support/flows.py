"""Random nested flows, and a plain interpreter that says what each one should give.

The interpreter follows docs/reference/steps.md and shares no code with the router. Every agent and
every person's decision is a function of what it is given, so a step that gets the wrong input or
sees the wrong name changes the flow's output.
"""

import asyncio
import json
import random
import zlib
from collections import Counter

from support.world import World

TASK_INPUT = "go"
WORKERS = ("ann", "ben", "cat", "flaky")
NAMES = (*WORKERS, "x", "y", "sub")
KINDS = ("agent", "value", "do", "parallel", "race", "map", "route", "loop", "debate", "gate")
RACE_SECONDS = 60


def fingerprint(*values):
    """Leaves out the wording of failures, which the manual does not fix."""

    def bare(value):
        if isinstance(value, dict):
            return {key: bare(part) for key, part in value.items() if key != "message"}
        return [bare(part) for part in value] if isinstance(value, list | tuple) else value

    return zlib.crc32(json.dumps(bare(values), sort_keys=True).encode())


def work(agent, input):
    mark = fingerprint(agent, input)
    if agent == "flaky" and mark % 3 == 0:
        raise ValueError("not this one")
    return {"pick": mark // 3 % 2, "tag": f"{agent}{mark % 10 ** (1 + mark // 7 % 5)}"}


def decision(input):
    """What the reviewer does at a gate."""
    return ("approve", "edit", "reject")[fingerprint(input) % 3]


def _agent(name):
    async def function(input):
        if name == "stuck":
            await asyncio.Event().wait()
        return work(name, input)

    return {"python": function}


AGENTS = {name: _agent(name) for name in (*WORKERS, "stuck")}


async def decide(client, question):
    verdict = "edit" if question.kind == "question" else decision(question.input)
    if verdict == "reject":
        await client.reject(question.id, "no")
    else:
        edit = [fingerprint(question.input)] if verdict == "edit" else []
        await client.approve(question.id, *edit)


class RandomFlow:
    """`flows` is team-file data, and `meanings` gives each expression in it as a function."""

    def __init__(self, seed, depth=3):
        self.random, self.meanings, self.used = random.Random(seed), {}, Counter()
        self.main, self.sub = f"main{seed}", f"sub{seed}"
        sub = self.step(depth - 1, NAMES, KINDS)
        main = [self.step(depth - n, NAMES, (*KINDS, "flow")) for n in (1, 0)]
        main.append({"value": [self.template(name) for name in ("previous", *NAMES)]})
        # An expression may use only names that its flow binds somewhere, run or not.
        unrun = [{"value": 0, "as": name} for name in NAMES]
        self.meanings["0"] = lambda names: 0
        self.flows = {
            name: {"route": "0", "cases": {1: unrun}, "else": body}
            for name, body in ((self.main, main), (self.sub, sub))
        }

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, names):
        return self.random.choice([*names, "input", "previous", "previous", "previous"])

    def template(self, name):
        self.meanings[source := f"{{{{ {name} }}}}"] = lambda names: names.get(name)
        return source

    def number(self, names, below, form="{}", then=lambda number: number):
        name = self.name(names)
        source = form.format(f"({name} | tojson | length) % {below}")
        self.meanings[source] = lambda names: then(len(json.dumps(names.get(name))) % below)
        return source

    def join(self, branches):
        join, pick = {}, self.random.choice
        if self.chance(0.7):
            join["need"] = self.random.randint(1, max(1, branches - 1))
        if self.chance(0.4):
            join |= pick([{"vote": "pick"}, {"agree_on": ["pick"]}])
            join |= {"arbiter": pick([*WORKERS, "human", "human"])} if self.chance(0.7) else {}
        return join | ({"merge": pick(WORKERS)} if self.chance(0.3) else {})

    def step(self, depth, names, kinds):
        kind = self.random.choice(kinds if depth else ("agent", "agent", "value"))
        self.used[kind] += 1
        step = self.bare(kind, names, lambda more=(): self.step(depth - 1, (*names, *more), kinds))
        if self.chance(0.25):
            step["input"] = self.template(self.name(names))
        if self.chance(0.25):
            step["as"] = self.random.choice(["x", "y"])
        return step

    def bare(self, kind, names, inner):
        pick, between = self.random.choice, self.random.randint

        def maybe(probability, key, make):
            return {key: make()} if self.chance(probability) else {}

        match kind:
            case "agent":
                return {"agent": pick(WORKERS)}
            case "value":
                return {"value": {"pick": between(0, 1), "saw": self.template(self.name(names))}}
            case "do":
                return {"do": [inner() for _ in range(between(1, 3))]}
            case "parallel":
                branches = [inner() for _ in range(between(1, 3))]
                return {"parallel": branches, "join": self.join(len(branches))}
            case "race":
                # Only `stuck` can lose, so who wins does not depend on timing.
                racers = self.random.sample(WORKERS, between(1, 2))
                join = self.join(2) | {"timeout": RACE_SECONDS}
                join |= {"first": True, "need": len(racers)} if self.chance(0.8) else {}
                racers.insert(between(0, len(racers)), "stuck")
                return {"parallel": [{"agent": name} for name in racers], "join": join}
            case "map":
                items = self.number(names, 4, "range({}) | list", lambda n: list(range(n)))
                body = inner(["item", "item"])
                return {
                    "map": items,
                    "do": body,
                    "concurrency": between(1, 3),
                    "join": self.join(2),
                }
            case "route":
                cases = {case: inner() for case in range(2)}
                return {"route": self.number(names, 3), "cases": cases} | maybe(0.85, "else", inner)
            case "loop":
                step = {"loop": inner(), "max_rounds": between(1, 4)}
                if self.chance(0.8):
                    step["until"] = self.number(names, 4, "{} == 0", lambda n: n == 0)
                    step |= maybe(0.4, "else", inner)
                if self.chance(0.6):
                    step["score"] = self.number(names, 5)
                    step |= maybe(0.5, "patience", lambda: between(1, 2))
                return step
            case "debate":
                peers = self.random.sample(WORKERS, between(2, 3))
                return {"debate": peers, "max_rounds": between(1, 3), "join": self.join(len(peers))}
            case "gate":
                step = {"gate": "advisory"}
                if self.chance(0.8):
                    step = {"gate": "blocking"} | maybe(0.6, "else", inner)
                return step | maybe(0.3, "when", lambda: self.number(names, 2))
        return {"flow": self.sub, "as": "sub"}


class StepFailedError(Exception):
    def __init__(self, code, step):
        self.code, self.step = code, step


def name_of(step):
    return None if isinstance(step, list) else step.get("as") or step.get("agent")


def kind_of(step):
    kinds = ("agent", "value", "parallel", "map", "route", "loop", "debate", "gate", "flow", "do")
    return next(kind for kind in kinds if kind in step)


def branch_names(branches):
    def own(step):
        return name_of(step) or (own(step["do"][-1]) if kind_of(step) == "do" else None)

    stems = [own(step) or f"branch_{n}" for n, step in enumerate(branches, 1)]
    counts = [stems[: n + 1].count(stem) for n, stem in enumerate(stems)]
    return [stem if n == 1 else f"{stem}_{n}" for stem, n in zip(stems, counts, strict=True)]


class Interpreter:
    """`run` takes the names that a step sees, and returns its output and those that it binds."""

    def __init__(self, flow):
        self.flow, self.degraded = flow, []

    def outcome(self):
        """As `summary` gives it for a real result."""
        try:
            output = self.run({"flow": self.flow.main}, TASK_INPUT, {})[0]
        except StepFailedError as failed:
            return "failed", (failed.code, failed.step), sorted(self.degraded)
        return "completed", output, sorted(self.degraded)

    def evaluate(self, source, names, previous):
        if isinstance(source, dict):
            return {key: self.evaluate(part, names, previous) for key, part in source.items()}
        if isinstance(source, list):
            return [self.evaluate(part, names, previous) for part in source]
        meaning = self.flow.meanings.get(source)
        return meaning(names | {"previous": previous}) if meaning else source

    def run(self, step, previous, names):
        step = {"do": step} if isinstance(step, list) else step
        input = self.evaluate(step["input"], names, previous) if "input" in step else previous
        kind, name = kind_of(step), name_of(step)
        output, bound = getattr(self, f"run_{kind}")(step, input, previous, names, name or kind)
        return output, bound | ({name: output} if name else {})

    def run_agent(self, step, input, previous, names, label):
        try:
            return work(step["agent"], input), {}
        except ValueError:
            raise StepFailedError("agent_error", label) from None

    def run_value(self, step, input, previous, names, label):
        return self.evaluate(step["value"], names, previous), {}

    def run_do(self, step, input, previous, names, label):
        bound = {}
        for each in step["do"]:
            input, more = self.run(each, input, names | bound)
            bound |= more
        return input, bound

    def run_flow(self, step, input, previous, names, label):
        return self.run(self.flow.flows[step["flow"]], input, {"input": input})[0], {}

    def run_route(self, step, input, previous, names, label):
        chosen = step["cases"].get(self.evaluate(step["route"], names, previous), step.get("else"))
        if chosen is None:
            raise StepFailedError("no_route", label)
        return self.run(chosen, input, names)

    def run_gate(self, step, input, previous, names, label):
        asked = "when" not in step or self.evaluate(step["when"], names, previous)
        verdict = decision(input) if asked and step["gate"] == "blocking" else "approve"
        if verdict != "reject":
            return fingerprint(input) if verdict == "edit" else input, {}
        if "else" not in step:
            raise StepFailedError("rejected", label)
        return self.run(step["else"], {"value": input, "reason": "no"}, names)

    def run_loop(self, step, input, previous, names, label):
        rounds, scores, bound = [], [], {}
        while len(rounds) < step["max_rounds"]:
            input, more = self.run(step["loop"], input, names | bound)
            rounds.append((input, bound := bound | more))
            if "until" in step and self.evaluate(step["until"], names | bound, input):
                return rounds[-1]
            if "score" in step:
                scores.append(self.evaluate(step["score"], names | bound, input))
                if len(scores) - 1 - scores.index(max(scores)) == step.get("patience"):
                    break
        output, bound = rounds[scores.index(max(scores)) if scores else -1]
        if "else" in step:
            output, more = self.run(step["else"], output, names | bound)
            return output, bound | more
        if "until" in step:
            self.degraded.append((label, "loop_exhausted"))
        return output, bound

    def run_parallel(self, step, input, previous, names, label):
        keys = branch_names(step["parallel"])
        jobs = {key: (each, input, names) for key, each in zip(keys, step["parallel"], strict=True)}
        outputs, missing, bound = self.gather(step["join"], jobs, label)
        results = {key: outputs.get(key) for key in keys}
        return self.conclude(step["join"], input, results, outputs, missing, bound, label)

    def run_map(self, step, input, previous, names, label):
        items = self.evaluate(step["map"], names, previous)
        jobs = {n: (step["do"], item, names | {"item": item}) for n, item in enumerate(items)}
        outputs, missing, _ = self.gather(step["join"], jobs, label)
        results = [outputs.get(n) for n in jobs]
        return self.conclude(step["join"], input, results, outputs, missing, {}, label)

    def run_debate(self, step, input, previous, names, label):
        join, posts = step["join"], None
        for _ in range(step["max_rounds"]):
            floor = {"input": input, "posts": posts}
            jobs = {
                peer: ({"agent": peer}, floor | {"you": peer} if posts else input, {})
                for peer in step["debate"]
            }
            outputs, missing, bound = self.gather(join, jobs, label)
            posts = {peer: outputs.get(peer) for peer in jobs}
            by_field = "vote" in join or "agree_on" in join
            if len({str(out["pick"] if by_field else out) for out in outputs.values()}) == 1:
                break
        return self.conclude(join, input, posts, outputs, missing, bound, label)

    def gather(self, join, jobs, label):
        outputs, failures, bound = {}, {}, {}
        for key, (step, input, names) in jobs.items():
            if step != {"agent": "stuck"}:
                try:
                    outputs[key], more = self.run(step, input, names)
                    bound |= more
                except StepFailedError as failed:
                    failures[key] = failed
        enough = len(outputs) >= join.get("need", len(jobs))
        late = StepFailedError("cancelled" if join.get("first") and enough else "timeout", "stuck")
        lost = {key: failures.get(key, late) for key in jobs if key not in outputs}
        missing = [
            {"step": key if isinstance(key, str) else failed.step, "code": failed.code}
            for key, failed in lost.items()
        ]
        self.degraded += [(each["step"], each["code"]) for each in missing]
        if not enough:
            raise next(iter(lost.values()), StepFailedError("too_few", label))
        return outputs, missing, dict.fromkeys(lost) | bound

    def conclude(self, join, input, results, outputs, missing, bound, label):
        brief = {"input": input, "results": results, "missing": missing}
        brief |= {"conflicts": [], "decision": None}
        output = results
        if outputs and ("vote" in join or "agree_on" in join):
            picks = {k: o.get("pick") if isinstance(o, dict) else None for k, o in outputs.items()}
            counts = [list(picks.values()).count(pick) for pick in (0, 1)]
            if counts[0] != counts[1] if "vote" in join else len(picks) in counts:
                winner = next(k for k, pick in picks.items() if pick == counts.index(max(counts)))
                output = outputs[winner]
            else:
                values = {str(key): pick for key, pick in picks.items()}
                brief["conflicts"] = [{"field": "pick", "values": values}]
                if "arbiter" not in join:
                    raise StepFailedError("conflict", label)
                if join["arbiter"] == "human":
                    output = fingerprint(brief)
                else:
                    output, more = self.run({"agent": join["arbiter"]}, brief, {})
                    bound = bound | more
            brief["decision"] = output
        if "merge" in join:
            output, more = self.run({"agent": join["merge"]}, brief, {})
            bound = bound | more
        return output, bound


def summary(result):
    degraded = sorted((note.step, note.code) for note in result.degraded)
    error = result.error and (result.error.code, result.error.step)
    return result.status, error or result.output, degraded


def team(flow, flows=None, **agents):
    """Agents a to d echo, as in `A(input)`. The others are functions, or have the keys given."""

    def declared(agent):
        if not callable(agent):
            return agent

        async def function(input):  # A sync function would run in a thread, outside virtual time.
            output = agent(input)
            return await output if asyncio.iscoroutine(output) else output

        return {"python": function}

    given = {"same": lambda input: input, "broken": lambda _: 1 / 0} | agents
    cast = {name: {"instructions": name.upper()} for name in "abcd"}
    cast |= {name: declared(agent) for name, agent in given.items()}
    return {"agents": cast, "flows": {"main": flow, **(flows or {})}}


async def run_flow(flow, input="go", flows=None, **agents):
    async with World(team(flow, flows, **agents)) as world:
        return await world.run(input)


def after(seconds, output):
    """An agent that takes this long."""
    return lambda _: asyncio.sleep(seconds, output)


def notes(result):
    return [(note.step, note.code) for note in result.degraded]


def ending(result):
    return result.status, result.error.code, result.error.step
