// The list of tasks, and the form that submits one.

import { parse, post, request, url } from "./api.js";
import { badge, empty, field, h, render, table } from "./dom.js";
import { ago, cost, duration, moment, taskLink, tokensOrUnknown, until } from "./format.js";
import { poll } from "./live.js";

const PAGE = 30;
const STATES = ["running", "waiting", "completed", "failed", "cancelled"];
const AGES = ["1h", "24h", "7d", "30d"];
const FILTERS = ["status", "flow", "session", "tenant", "since", "before"];
const COLUMNS = [
  ["Status", (task) => badge(task.status)],
  ["Task", (task) => h("a.mono", { href: taskLink(task.id) }, task.id), ".id"],
  ["Flow", (task) => task.flow, ".wide"],
  ["Outcome", outcome, ".wide.fill"],
  ["Tokens", (task) => tokensOrUnknown(task.usage), ".num.wide"],
  ["Cost", (task) => cost(task.usage), ".num.wide"],
  ["Took", took, ".num.wide"],
  ["Changed", ({ updated_at: at }) => at && h("span.muted", { title: moment(at) }, ago(at)), ".num"],
];

function outcome({ error, waiting_for: [question], output, degraded, wakes_at: waking }) {
  const said = typeof output === "string" ? output : output === null ? "" : JSON.stringify(output);
  const now = Date.now() / 1000;
  const awaited = question?.signal && question.expires_at
    ? `Waits for the signal ${question.signal} ${until(question.expires_at, now)}`
    : question?.question;
  const text = error?.message ?? awaited ?? (waking ? `Sleeps ${until(waking, now)}` : said);
  return [degraded.length > 0 && badge("degraded"), h("span.muted", null, text.slice(0, 200))];
}

function took({ status, opened_at, updated_at }) {
  return ["running", "waiting"].includes(status) ? "" : duration(updated_at - opened_at);
}

export function tasksPage(page, { me, query, signal }) {
  const filter = Object.fromEntries(FILTERS.map((name) => [name, query.get(name)]));
  const list = h("section.panel.flush", { "aria-label": "Tasks" });
  const pager = h("div.row.end");
  const change = (changes) => {
    history.replaceState(null, "", url("#/tasks", Object.assign(filter, changes)));
    refresh();
  };
  const choice = (label, name, all, options) =>
    h("select", { "aria-label": label, onchange: (e) => change({ [name]: e.target.value, before: null }) },
      h("option", { value: "" }, all),
      options.map((option) => h("option", { selected: option === filter[name] }, option)));
  const typed = (label, name) =>
    h("input", { type: "search", size: 10, "aria-label": `Filter by ${name}`, placeholder: label, value: filter[name] ?? "",
      onchange: (e) => change({ [name]: e.target.value, before: null }) });
  const finder = h("input", { type: "search", "aria-label": "Open a task by id", placeholder: "Open by id", required: true });
  const open = (event) => (event.preventDefault(), (location.hash = taskLink(finder.value.trim())));

  page.append(
    h("div.heading", null,
      h("h1", null, "Tasks"),
      choice("Status", "status", "Any status", STATES),
      choice("Flow", "flow", "Any flow", me.flows),
      choice("Changed within", "since", "Any time", AGES),
      typed("Session", "session"),
      !me.tenant && typed("Tenant", "tenant"),
      h("form", { onsubmit: open }, finder)),
    ...(me.roles.includes("submit") ? [submitForm(me.flows)] : []),
    list,
    pager);

  const refresh = poll(async () => {
    let response;
    try {
      response = await request(url("v1/tasks", { ...filter, limit: PAGE }), { signal });
    } catch (error) {
      if (![400, 403].includes(error.status)) throw error;
      render(pager);
      return render(list, h("p.problem", { role: "alert" }, error.message));
    }
    const tasks = parse(await response.text());
    const before = response.headers.get("X-Next-Before");
    const nothing = Object.values(filter).some(Boolean) ? "No task matches." : "No tasks yet.";
    render(list, tasks.length ? table(COLUMNS, tasks, (task) => task.id) : empty(nothing));
    render(pager,
      filter.before && h("button", { "data-key": "newest", onclick: () => change({ before: null }) }, "Newest"),
      before && h("button", { "data-key": "older", onclick: () => change({ before }) }, "Older"));
  }, 3, signal);
}

function submitForm(flows) {
  const input = h("textarea", { rows: 2, required: true, "aria-label": "Input", placeholder: "Give the team a task" });
  const flow = h("select", null, flows.map((name) => h("option", { selected: name === "main" }, name)));
  const format = h("select", null, h("option", null, "Text"), h("option", null, "JSON"));
  const [id, session] = [1, 2].map(() => h("input", { placeholder: "optional" }));
  const button = h("button.primary", null, "Submit");
  const problem = h("p.problem", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    button.disabled = true;
    try {
      const task = await post("v1/tasks", {
        input: format.value === "JSON" ? parse(input.value) : input.value,
        flow: flow.value,
        id: id.value || undefined,
        session: session.value || undefined,
      });
      location.hash = taskLink(task.id);
    } catch (error) {
      problem.textContent = error instanceof SyntaxError ? `This is not JSON: ${error.message}` : error.message;
      button.disabled = false;
      input.focus();
    }
  };
  const options = [field("Run flow", flow), field("Read as", format), field("Id", id), field("Session", session)];
  return h("form.panel.submit", { onsubmit, "aria-label": "New task" }, input, h("div.row", null, options, button), problem);
}
