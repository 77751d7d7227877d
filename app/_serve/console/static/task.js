// One task, live.

import { Activity } from "./activity.js";
import { get, post, taskPath, url } from "./api.js";
import { badge, block, empty, facts, h, panel, render, table } from "./dom.js";
import { files } from "./files.js";
import { anyCalls, cost, count, duration, moment, plural, taskLink, timeLeft, unmasked, until, usageFacts, usd } from "./format.js";
import { graph } from "./graph.js";
import { inspector } from "./inspector.js";
import { follow, poll } from "./live.js";
import { problemNotice } from "./problems.js";
import { signalNotices } from "./signals.js";
import { waterfall } from "./waterfall.js";

const WIDTHS = [40, 200, 1000, 5000];
const UNDOS = { done: "undone", failed: "undo failed" };
const MAX_DRAFTS = 4;
const DRAFT_CHARACTERS = 20_000;

export function taskPage(page, { me, query, signal }) {
  const id = query.get("id") ?? "";
  const [drafts, activity] = [new Map(), new Activity()];
  const [top, flow, streams, main, details] = [1, 2, 3, 4, 5].map(() => h("div.stack"));
  let [task, selected, width, problem] = [null, "task", 0, ""];
  page.append(top, flow, h("div.columns", null, main, h("div.stack.side", null, streams, details)));

  function select(node) {
    selected = node;
    draw();
    inspect();
    details.scrollIntoView({ block: "nearest" });
  }

  async function cancel() {
    if (!confirm("Cancel this task? Calls that have an undo are undone. The rest stay done.")) return;
    problem = await post(`${taskPath(id)}/cancel`, {}).then(() => "", (error) => error.message);
    refresh();
  }

  function onSignal(refusal) {
    problem = refusal;
    refresh();
  }

  async function retry() {
    try {
      location.hash = taskLink((await post(`${taskPath(id)}/retry`, {})).id);
    } catch (error) {
      problem = error.message;
      draw();
    }
  }

  function draw() {
    const widen = width < WIDTHS.length - 1 && (() => ((width += 1), refresh()));
    const view = { selected, select, widen };
    render(top, heading(id, task, me, { cancel, retry }), notices(id, task, me, view),
      signalNotices(id, task, me, onSignal), problem && h("p.problem", { role: "alert" }, problem));
    if (!task.rows) return render(main, empty("Stored, and waiting for a router to take it up."));
    render(flow, task.graph && panel("Flow", graph(task.graph, task.summary, view)));
    render(main, degraded(task, view), panel("Timeline", waterfall(task, view)), actions(id, task), citations(task), usage(task));
  }

  function drawDrafts() {
    render(streams, activity.draw(select), [...drafts].slice(0, MAX_DRAFTS).map(([step, { name, text }]) =>
      h("section.panel", { "data-key": step, "data-state": "running" },
        h("h2", null, `${name} is writing`),
        h("div.draft", null, block(text, `Text from ${name}`, "prose")))));
  }

  function hear({ type, step, data }) {
    activity.hear({ type, data });
    if (type === "text") {
      const text = ((drafts.get(data.id)?.text ?? "") + data.text).slice(-DRAFT_CHARACTERS);
      drafts.set(data.id, { name: activity.agentOf(data.id) ?? step, text });
    } else if (type === "task.ended") drafts.clear();
    else if (type === "text.reset" || type === "step.ended") drafts.delete(data.id);
    if (type.startsWith("question.")) dispatchEvent(new Event("questions"));
    if (!type.startsWith("text") && type !== "progress") refresh();
    drawDrafts();
  }

  const inspect = poll(async () => {
    if (!task?.rows) return false;
    const node = await get("console/api/node", { task: id, node: selected }, signal);
    if (node.id === selected) render(details, inspector(id, node));
    return node.end === null && node.kind !== "task";
  }, 2, signal);

  const refresh = poll(async () => {
    const before = task;
    try {
      task = await get("console/api/task", { id, width: WIDTHS[width] }, signal);
    } catch (error) {
      if (![400, 404, 410].includes(error.status)) throw error;
      render(top, h("p.problem", { role: "alert" }, error.message));
      return false;
    }
    if (!before && !ended(task)) follow(id, hear, signal);
    if (!before?.rows && task.status === "failed") selected = task.first_failure?.node ?? selected;
    if (before?.status !== task.status || !before.rows) inspect();
    draw();
    return !ended(task);
  }, 1.5, signal);
}

const ended = (task) => ["completed", "failed", "cancelled"].includes(task.status);

const limits = (budget) =>
  [budget.tokens !== null && plural(budget.tokens, "token"), budget.usd !== null && usd(budget.usd)].filter(Boolean).join(" and ");

function heading(id, task, me, { cancel, retry }) {
  const [root] = task.rows ?? [];
  const trace = me.jaeger && task.trace_id && `${me.jaeger}/trace/${encodeURIComponent(task.trace_id)}`;
  return h("div", { "data-key": "heading" },
    h("div.heading", null,
      h("h1", null, h("bdi.mono", null, id), h("span", { role: "status" }, badge(task.status))),
      trace && h("a.button", { href: trace, target: "_blank", rel: "noreferrer" }, "Open in Jaeger"),
      task.status === "failed" && ["submit", "approve"].every((role) => me.roles.includes(role)) &&
        h("button", { onclick: retry, title: "Run it again, keeping the steps that it finished" }, "Retry task"),
      !ended(task) && me.roles.includes("submit") && h("button.danger", { onclick: cancel }, "Cancel task")),
    root && facts([
      ["flow", task.flow],
      ["submitted", `${moment(root.start)} by ${task.about.submitter}`],
      ["tenant", task.about.tenant],
      ["priority", task.about.priority],
      ["budget", task.about.budget && limits(task.about.budget)],
      ["session", task.about.session],
      ["if busy", task.about.if_busy],
      ["overtaken", task.about.overtaken && plural(task.about.overtaken, "time")],
      ["queued behind", task.status === "queued" ? task.about.behind : null],
      ["time", duration((root.end ?? task.now) - root.start)],
      ["model calls", task.usage.model_calls || !task.usage.unreported_calls ? count(task.usage.model_calls) : null],
      ...usageFacts(task.usage),
    ]));
}

function notices(id, { error, first_failure: first, about, expires_at: expiry, wakes_at: waking, questions = [], problems = [], now }, me, { select }) {
  const notice = (state, ...body) => h("div.notice", { "data-key": state, "data-state": state }, body);
  const cause = first?.why && first.why.message !== error?.message && ` ${first.why.message}`;
  return [
    (error || first) && notice(error ? "failed" : "degraded",
      h("div", null,
        error && h("p", null, h("code", null, error.code), " ", error.message),
        first && h("p", null, "First step to fail: ", h("b", null, first.name), ".", cause)),
      first && h("button", { onclick: () => select(first.node) }, "Inspect")),
    problems.map((each) => problemNotice(each, now)),
    about?.stepped_aside && notice("queued",
      h("p", null, h("b", null, "Overtaken. "), "Later turns of its session have gone ahead. Once decided, it waits for the one that is running.")),
    waking && notice("running", h("p", null, h("b", null, "Sleeping "), `${until(waking, now)}.`)),
    questions.length > 0 && notice("waiting",
      h("p", null, h("b", null, "Waiting for a person. "), questions[0],
        questions.length > 1 && ` And ${plural(questions.length - 1, "other question")}.`,
        expiry && ` Time left: ${timeLeft(expiry, now)}.`),
      me.roles.includes("approve") && h("a.button", { href: url("#/inbox", { task: id }) }, "Review")),
  ];
}

const rest = ({ count: all, items }) =>
  all > items.length && h("p.muted", null, `And ${count(all - items.length)} more.`);

const degraded = (task, { select }) =>
  task.degraded.count > 0 && panel("Degraded",
    table([
      ["Step", (note) => h("button.link", { onclick: () => select(note.node) }, note.step)],
      ["Why", (note) => [h("code", null, note.code), " ", note.message], ".text"],
    ], task.degraded.items),
    rest(task.degraded));

const actions = (id, task) =>
  task.actions.count > 0 && panel("Actions",
    table([
      ["Agent", (action) => action.agent, ".wide"],
      ["Call", (action) => [h("b", null, action.tool), " ", h("code", null, unmasked(action.arguments)), files(id, action.files)], ".text"],
      ["Outcome", (action) => [badge(action.outcome), action.undo && [" ", badge(action.undo, UNDOS[action.undo])]]],
    ], task.actions.items),
    rest(task.actions));

/** A model chose the address, so only a web page's is a link, and its host is always shown. */
function source({ url: address, title }) {
  const parsed = URL.canParse(address) ? new URL(address) : null;
  const name = h("bdi", null, unmasked(title || address).slice(0, 300));
  if (!["http:", "https:"].includes(parsed?.protocol)) {
    return [name, " ", title && h("code", null, unmasked(address).slice(0, 300))];
  }
  return [h("a", { href: parsed.href, target: "_blank", rel: "noreferrer" }, name), " ", h("small", null, parsed.host)];
}

const citations = (task) =>
  task.citations.count > 0 && panel("Citations",
    table([["Step", (citation) => citation.step], ["Source", source, ".text"]], task.citations.items),
    rest(task.citations));

const ifAny = (task, heading, name, classes = ".num.wide") =>
  task.usage[name] > 0 ? [[heading, ([, used]) => count(used[name]), classes]] : [];

const usage = (task) =>
  anyCalls(task.usage) && panel("Usage by agent",
    table([
      ["Agent", ([name]) => name, ".text"],
      ["Calls", ([, used]) => count(used.model_calls), ".num"],
      ...ifAny(task, "Unreported", "unreported_calls", ".num"),
      ["In", ([, used]) => count(used.input_tokens), ".num"],
      ...ifAny(task, "Cached", "cached_tokens"),
      ["Out", ([, used]) => count(used.output_tokens), ".num"],
      ...ifAny(task, "Reasoning", "reasoning_tokens"),
      ["Cost", ([, used]) => cost(used), ".num"],
    ], Object.entries(task.agents).filter(([, used]) => anyCalls(used))));
