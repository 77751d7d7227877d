// One task, live.

import { Activity } from "./activity.js";
import { get, post, request, taskPath, url } from "./api.js";
import { badge, block, empty, facts, h, panel, render, table } from "./dom.js";
import { files, save } from "./files.js";
import { anyCalls, cost, count, duration, json, moment, plural, taskLink, unmasked, usageFacts, usd } from "./format.js";
import { graph } from "./graph.js";
import { inspector, loadingDetails } from "./inspector.js";
import { CANCEL_WARNING, linkToTask, NO_ROUTER, sessionLink, spelt } from "./listing.js";
import { follow, poll } from "./live.js";
import { prose } from "./messages.js";
import { ended, notices } from "./notices.js";
import { earlySignalForm, signalNotices } from "./signals.js";
import { waterfall } from "./waterfall.js";

const MAX_FOLLOWED_STEPS = 1000;
const UNDOS = { done: "undone", failed: "undo failed" };
const MAX_DRAFTS = 4;
const DRAFT_CHARACTERS = 20_000;

export function taskPage(page, { me, query, signal }) {
  const id = query.get("id") ?? "";
  const [drafts, activity] = [new Map(), new Activity()];
  const [top, flow, streams, main, details] = [1, 2, 3, 4, 5].map(() => h("div.stack"));
  const pages = new Map();
  let [task, selected, inspected, outcome, following] = [null, "task", null, {}, null];
  page.append(top, flow, h("div.columns", null, main, h("div.stack.side", null, streams, details)));
  if (!id) return render(top, empty("This address names no task."));
  render(top, h("p.muted", { role: "status" }, "Reading the task's record…"));

  function select(node) {
    if (node !== selected) render(details, loadingDetails());
    selected = node;
    draw();
    inspect();
    details.scrollIntoView({ block: "nearest" });
  }

  function turnTo(node, first) {
    pages.set(node, first);
    refresh();
  }

  /** Shows what came of a button: `{ said }` or `{ problem }`. */
  function report(latest) {
    outcome = latest;
    draw();
    refresh();
  }

  const reporting = (act) => () => act().then(() => report({}), (error) => report({ problem: error.message }));
  const buttons = {
    cancel: reporting(async () => {
      if (confirm(`Cancel this task? ${CANCEL_WARNING}`)) await post(`${taskPath(id)}/cancel`, {});
    }),
    retry: reporting(async () => (location.hash = taskLink((await post(`${taskPath(id)}/retry`, {})).id))),
    download: reporting(async () => save(await (await request(url("console/api/record", { task: id }))).blob(), `${id}.record.json`)),
  };

  function draw() {
    if (!task) return;
    const view = { selected, select, turnTo };
    render(top, heading(id, task, me, buttons), notices(id, task, me, view),
      signalNotices(id, task, ended(task), report),
      task.may_steer && task.takes_signals && !ended(task) && earlySignalForm(id, report),
      outcome.said && !ended(task) && h("p.muted", { "data-key": "said", role: "status" }, outcome.said),
      outcome.problem && h("p.problem", { "data-key": "problem", role: "alert" }, outcome.problem));
    if (!task.rows) return render(main, empty(NO_ROUTER));
    render(flow, task.graph && panel("Flow", graph(task.graph, task.summary, view)));
    render(main, degraded(task, view), panel("Timeline", waterfall(task, view)), actions(id, task), citations(task), usage(task));
  }

  function drawDrafts() {
    render(streams, activity.draw(select), [...drafts].slice(0, MAX_DRAFTS).map(([step, { name, text }]) =>
      h("section.panel", { "data-key": step, "data-state": "running" },
        h("h2", null, `${name} is writing`),
        h("div.draft", null, block(unmasked(text), `Text from ${name}`, "prose")))));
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

  /** A stream of events starts at the task's beginning, so a large task is only polled. */
  function followIfSmall() {
    if (task.steps > MAX_FOLLOWED_STEPS) {
      following?.abort();
      render(streams);
    } else if (!following && !ended(task)) {
      following = new AbortController();
      follow(id, hear, AbortSignal.any([signal, following.signal]));
    }
  }

  const inspect = poll(async () => {
    if (!task?.rows) return false;
    const node = await get("console/api/node", { task: id, node: selected }, signal);
    if (node.id !== selected || !task) return true;
    // Drawing the same again would wipe a refusal from the form for a fork.
    if (json(node) !== inspected || !details.querySelector(".subject")) render(details, inspector(id, node, me));
    inspected = json(node);
    return node.kind !== "task" && !task.is_final && (node.end === null || ended(task) || node.status === "unknown");
  }, 2, signal);

  const refresh = poll(async () => {
    const before = task;
    try {
      task = await get("console/api/task", { id, pages: [...pages].map((pair) => pair.join(":")).join(" ") }, signal);
    } catch (error) {
      if (![400, 404, 410].includes(error.status)) throw error;
      task = null;
      following?.abort();
      for (const part of [flow, streams, main, details]) render(part);
      render(top, h("p.problem", { role: "alert" }, error.message));
      return false;
    }
    followIfSmall();
    if (!before?.rows && task.status === "failed") selected = task.failed_step?.node ?? selected;
    if (before?.status !== task.status || !before.rows || before.is_final !== task.is_final) inspect();
    draw();
    // After its end, a task can still hear what became of a call, and undo it.
    return !task.is_final;
  }, 1.5, signal);
}

const limits = (budget) =>
  [budget.tokens !== null && plural(budget.tokens, "token"), budget.usd !== null && usd(budget.usd)].filter(Boolean).join(" and ");

function heading(id, task, me, { cancel, retry, download }) {
  const [root] = task.rows ?? [];
  const trace = me.jaeger && task.trace_id && `${me.jaeger}/trace/${encodeURIComponent(task.trace_id)}`;
  return h("div", { "data-key": "heading" },
    h("div.heading", null,
      h("h1", null, h("bdi.mono.name", null, spelt(id)), h("span", { role: "status" }, badge(task.status))),
      trace && h("a.button", { href: trace, target: "_blank", rel: "noreferrer" }, "Open in Jaeger"),
      root && me.may.see_prompts &&
        h("button", { "data-key": "record", onclick: download, title: "All that is stored about it, signed" }, "Download record"),
      task.status === "failed" && me.may.submit && me.may.fork &&
        h("button", { "data-key": "retry", onclick: retry, title: "Run it again, keeping the steps that it finished" }, "Retry task"),
      !ended(task) && task.may_steer && !task.cancel_pending && h("button.danger", { "data-key": "cancel", onclick: cancel }, "Cancel task")),
    root && facts([
      ["flow", task.flow],
      ["submitted", `${moment(root.start)} by ${task.about.submitter}`],
      ["fork of", task.fork_of && linkToTask(task.fork_of)],
      ["tenant", task.about.tenant],
      ["priority", task.about.priority],
      ["budget", task.about.budget && limits(task.about.budget)],
      ["session", task.about.session &&
        h("a.name", { href: sessionLink(task.about.session, task.about.tenant) }, spelt(task.about.session))],
      ["if busy", task.about.if_busy],
      ["overtaken", task.about.overtaken && plural(task.about.overtaken, "time")],
      ["queued behind", task.status === "queued" && task.about.behind ? linkToTask(task.about.behind) : null],
      ["time", duration((root.end ?? task.now) - root.start)],
      ["model calls", task.usage.model_calls || !task.usage.unreported_calls ? count(task.usage.model_calls) : null],
      ...usageFacts(task.usage),
    ]));
}

const rest = ({ count: all, items }) =>
  all > items.length && h("p.muted", null, `And ${count(all - items.length)} more.`);

const degraded = (task, { select }) =>
  task.degraded.count > 0 && panel("Degraded",
    table([
      ["Step", (note) => h("button.link", { onclick: () => select(note.node) }, note.step)],
      ["Why", (note) => [h("code", null, note.code), " ", prose(unmasked(note.message))], ".text"],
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
