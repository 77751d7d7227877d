// The list of tasks.

import { request, taskPath, url } from "./api.js";
import { badge, empty, h, render, table } from "./dom.js";
import { member } from "./exact.js";
import { FILTERS, filterControls } from "./filters.js";
import { ago, asText, cost, duration, moment, taskLink, tokensOrUnknown, unmasked } from "./format.js";
import { awaited, findTasks, isUnfinished, linkToTask, sessionLink, spelt, stateBadge } from "./listing.js";
import { poll } from "./live.js";
import { prose } from "./messages.js";
import { Selection } from "./selection.js";
import { newTaskForm } from "./submit.js";

const PAGE = 30;
const BRIEF = 200;
const COLUMNS = [
  ["Status", stateBadge],
  ["Task", (task) => linkToTask(task.id), ".id"],
  ["Flow", (task) => task.flow, ".wide"],
  ["Session", session, ".wide.session"],
  ["Outcome", outcome, ".wide.fill"],
  ["Tokens", (task) => tokensOrUnknown(task.usage), ".num.wide"],
  ["Cost", (task) => cost(task.usage), ".num.wide"],
  ["Took", (task) => (isUnfinished(task) ? "" : duration(task.updated_at - task.opened_at)), ".num.wide"],
  ["Changed", ({ updated_at: at }) => at && h("span.muted", { title: moment(at) }, ago(at)), ".num"],
];

function session({ session: name, tenant }) {
  return name !== null && h("a.name", { href: sessionLink(name, tenant), title: "Read it as a conversation" }, spelt(name));
}

function outcome(task) {
  const { error, output, degraded } = task;
  const text = error?.message ?? (awaited(task) || (output === null ? "" : asText(member(task, "output"))));
  const brief = unmasked(text.slice(0, BRIEF));
  return [
    degraded.length > 0 && badge("degraded"),
    error && [h("code", null, error.code), " "],
    h("span.muted", null, error ? prose(brief) : brief),
  ];
}

/** Spaces around an id are part of it if there is such a task, and otherwise came with the paste. */
async function openById(typed) {
  const isExact = typed === typed.trim() || (await request(taskPath(typed)).then(() => true, ({ status }) => status !== 404));
  location.hash = taskLink(isExact ? typed : typed.trim());
}

export function tasksPage(page, { me, query, signal }) {
  const filter = Object.fromEntries(FILTERS.map((name) => [name, query.get(name)]));
  const list = h("section.panel.flush.tasks", { "aria-label": "Tasks" }, empty("Loading…"));
  const [outcomes, pager, bar] = [h("div.stack.outcomes", { tabindex: -1 }), h("div.row.end"), h("div.stack.selecting")];
  let [found, search] = [null, new AbortController()];

  const selection = new Selection(me, ({ hasApplied } = {}) => {
    draw();
    if (hasApplied) outcomes.focus();
    if (selection.isEmpty) refresh();
  });

  function change(changes) {
    history.replaceState(null, "", url("#/tasks", Object.assign(filter, { before: null }, changes)));
    search.abort();
    selection.clear();
    [found, search] = [null, new AbortController()];
    draw();
    refresh();
  }

  function show(tasks, note) {
    const columns = COLUMNS.filter(([, cell]) => cell !== session || tasks.some((task) => task.session !== null));
    render(list, tasks.length > 0 && table([...selection.column(tasks), ...columns], tasks, (task) => task.id), note);
    // A box that has been clicked no longer follows its attribute.
    for (const box of list.querySelectorAll("input")) box.checked = box.defaultChecked;
    render(outcomes, selection.outcomes());
    render(bar, selection.bar());
  }

  function draw() {
    if (!found) return show([], empty("Loading…"));
    const nothing = Object.values(filter).some(Boolean) ? "No task matches." : "No tasks yet.";
    show(found.tasks, !found.tasks.length && empty(nothing));
    const name = filter.session;
    render(pager,
      name && h("a.button", { "data-key": "read", href: sessionLink(name, filter.tenant) }, "Read as a conversation"),
      filter.before && h("button", { "data-key": "newest", onclick: () => change({}) }, "Newest"),
      found.before && h("button", { "data-key": "older", onclick: () => found && change({ before: found.before }) }, "Older"));
  }

  const finder = h("input", { type: "search", "aria-label": "Open a task by id", placeholder: "Open by id", required: true });
  render(page,
    h("div.heading", null,
      h("h1", null, "Tasks"),
      h("form", { onsubmit: (event) => (event.preventDefault(), openById(finder.value)) }, finder)),
    me.may.submit && newTaskForm(me),
    filterControls(me, filter, change),
    outcomes, list, pager, bar);

  const refresh = poll(async () => {
    if (!selection.isEmpty) return;
    const current = AbortSignal.any([signal, search.signal]);
    const onShort = (tasks) => found || show(tasks, empty("Looking through older tasks…"));
    try {
      const latest = await findTasks(filter, PAGE, current, onShort);
      if (current.aborted || (found && !selection.isEmpty)) return;
      found = latest;
      draw();
    } catch (error) {
      if (current.aborted) return;
      if (![400, 403].includes(error.status)) throw error;
      render(pager);
      show([], h("p.empty.problem", { role: "alert" }, error.message));
    }
  }, 3, signal);
}
