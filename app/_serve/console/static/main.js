// Signing in, the top bar, and which page the address's fragment names.

import { get, token } from "./api.js";
import { conversationPage } from "./conversation.js";
import { field, h, render } from "./dom.js";
import { healthPage } from "./health.js";
import { inboxPage } from "./inbox.js";
import { poll } from "./live.js";
import { schedulesPage } from "./schedules.js";
import { taskPage } from "./task.js";
import { tasksPage } from "./tasks.js";
import { usagePage } from "./usage.js";

const PAGES = new Map([
  ["tasks", { title: "Tasks", show: tasksPage }],
  ["task", { title: "Task", show: taskPage, under: "tasks" }],
  ["session", { title: "Session", show: conversationPage, under: "tasks" }],
  ["inbox", { title: "Inbox", show: inboxPage, right: "decide" }],
  ["schedules", { title: "Schedules", show: schedulesPage, exists: () => me.has_schedules }],
  ["usage", { title: "Usage", show: usagePage, right: "see_usage" }],
  ["health", { title: "Health", show: healthPage, right: "monitor" }],
]);
const page = document.getElementById("page");
const bar = document.getElementById("bar");
let me = null;
let waiting = 0;
let leaving = new AbortController();
let signedIn = new AbortController();

const exists = (name) => PAGES.has(name) && (PAGES.get(name).exists?.() ?? true);

function address() {
  const [, name, query] = location.hash.match(/^#\/(\w+)\??(.*)$/) ?? [];
  return { name: exists(name) ? name : "tasks", query: new URLSearchParams(query) };
}

function drawBar() {
  const { name } = address();
  const { title, under = name } = PAGES.get(name);
  const links = [...PAGES]
    .filter(([to, each]) => exists(to) && !each.under && (!each.right || me.may[each.right]))
    .map(([to, each]) =>
      h("a", { href: `#/${to}`, "aria-current": to === under && "page" },
        each.title, to === "inbox" && waiting > 0 && h("span.count", null, waiting)));
  document.title = `${waiting ? `(${waiting}) ` : ""}${title} · ${me.team} · callboard`;
  render(bar,
    h("span.brand", null, h("img", { src: "console/static/icon.svg", alt: "callboard" }), h("b", null, me.team)),
    h("nav", { "aria-label": "Pages" }, links),
    h("span.who", null, me.identity, me.tenant && [" for ", h("bdi", null, me.tenant)]),
    h("button.quiet", { onclick: () => (token.forget(), location.reload()) }, "Sign out"));
}

function navigate() {
  if (!me) return;
  leaving.abort();
  leaving = new AbortController();
  const { name, query } = address();
  drawBar();
  page.replaceChildren();
  page.focus({ preventScroll: true });
  const { title, right, show } = PAGES.get(name);
  if (!right || me.may[right]) return show(page, { me, query, signal: leaving.signal });
  page.append(h("h1", null, title), h("p.empty", null, `The roles of ${me.identity} do not open this page. Sign in with another token.`));
}

/** While the bus is down, a page's own requests only wait, so they report nothing. */
const checkGateway = (signal) => get("healthz", {}, signal);

async function enter() {
  me = await get("console/api/me");
  navigate();
  const { signal } = (signedIn = new AbortController());
  poll(() => checkGateway(signal), 5, signal);
  if (!me.may.decide) return;
  const countQuestions = async () => {
    waiting = (await get("console/api/inbox", { limit: "0" }, signal)).total;
    drawBar();
  };
  addEventListener("questions", poll(countQuestions, 5, signal, { whileHidden: true }), { signal });
}

function askForToken(reason = "") {
  [me, waiting] = [null, 0];
  document.title = "Sign in · callboard";
  leaving.abort();
  signedIn.abort();
  const input = h("input", { type: "password", required: true, autocomplete: "off", pattern: "\\s*[!-~]+\\s*" });
  const problem = h("p.problem", { role: "alert" }, reason);
  const onsubmit = (event) => {
    event.preventDefault();
    token.set(input.value.trim());
    enter().catch((error) => (problem.textContent = error.message));
  };
  bar.replaceChildren();
  page.replaceChildren(
    h("form.panel.signin", { onsubmit },
      h("h1.brand", null, h("img", { src: "console/static/icon.svg", alt: "" }), "callboard"),
      field("Token", input),
      h("p.muted", null, h("code", null, "callboard keys token operator"), " prints one. It is kept until this tab closes."),
      h("button.primary", null, "Sign in"),
      problem));
  input.focus();
}

addEventListener("hashchange", navigate);
addEventListener("refused", ({ detail }) => {
  token.forget();
  if (me) askForToken(detail.message);
});
if (token.get()) enter().catch((error) => askForToken(error.message));
else askForToken();
