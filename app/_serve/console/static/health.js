// Problems, actors, queues, breakers, dead letters and spend.

import { get } from "./api.js";
import { badge, block, empty, facts, h, panel, render, table } from "./dom.js";
import { ago, cost, count, duration, moment, plural, taskLink, usd, words } from "./format.js";
import { poll } from "./live.js";
import { problemNotice } from "./problems.js";

const RANGES = { hour: "Last hour", day: "Last 24 hours", month: "Last 30 days" };
const ACTORS = [
  ["Actor", (actor) => actor.name, ".text"],
  ["Replicas", (a) => badge(a.replicas ? "completed" : a.queued + a.held && a.name !== "watchdog" ? "failed" : "skipped", a.replicas ? `${a.replicas} up` : "none")],
  ["Busy", (actor) => count(actor.busy), ".num"],
  ["Queued", (actor) => count(actor.queued), ".num"],
  ["Dead letters", (actor) => count(actor.dead_letters), ".num.wide"],
  ["Seen", (actor) => (actor.last_seen ? ago(actor.last_seen) : ""), ".num.wide"],
];

export function healthPage(page, { signal }) {
  const verdict = h("span", { role: "status" });
  const [troubles, chart, parts] = [h("div.stack", { role: "region", "aria-label": "Problems" }), h("div"), h("div.columns")];
  const range = h("select", { "aria-label": "Range", onchange: () => refreshSpend() },
    Object.entries(RANGES).map(([value, label]) => h("option", { value, selected: value === "day" }, label)));
  page.append(h("div.heading", null, h("h1", null, "Health", verdict), range), troubles, panel("Spend", chart), parts);

  const refreshSpend = poll(async () => {
    render(chart, spend(await get("console/api/spend", { range: range.value }, signal)));
  }, 30, signal);

  poll(async () => {
    const health = await get("console/api/health", {}, signal).catch((error) => {
      render(verdict, badge("failed", "unknown"));
      throw error;
    });
    render(verdict, health.ok ? badge("completed", "healthy") : badge("failed", "needs attention"));
    render(troubles, health.problems.map((each) => problemNotice(each)));
    if (!health.actors.length) return render(parts);
    render(parts,
      h("div.stack", null, panel("Actors and queues", table(ACTORS, health.actors))),
      h("div.stack", null, quota(health), breakers(health), overdue(health), deadLetters(health)));
  }, 2, signal);
}

/** Health spans tenants, so an identity that is bound to one has this page in its place. */
export function spendPage(page, { signal }) {
  const chart = h("div");
  page.append(h("div.heading", null, h("h1", null, "Spend")), panel(RANGES.month, chart));
  poll(async () => render(chart, spend(await get("console/api/spend", { range: "month" }, signal))), 30, signal);
}

function spend({ periods }) {
  const sum = (name) => periods.reduce((total, period) => total + period[name], 0);
  const [measure, show] = sum("usd") > 0 ? ["usd", usd] : ["tokens", (n) => plural(n, "token")];
  const peak = Math.max(...periods.map((period) => period[measure]));
  const bar = (period) => {
    const title = `${moment(period.start)}: ${show(period[measure])}, ${plural(period.tasks, "task")}`;
    return h("span", { title, role: "img", "aria-label": title, "aria-hidden": !period.tasks && "true" },
      h("i", { "--length": `${peak ? (period[measure] / peak) * 100 : 0}%` }));
  };
  return [
    h("div.totals", null, facts([
      ["cost", cost({ usd: sum("usd"), unreported_calls: sum("unreported_calls") })],
      ["unreported calls", sum("unreported_calls") ? count(sum("unreported_calls")) : null],
      ["tokens", count(sum("tokens"))],
      ["tasks", count(sum("tasks"))],
      ["failed", count(sum("failed"))],
      ["tasks without a price", sum("unpriced") ? count(sum("unpriced")) : null],
    ])),
    h("div.axis", null, h("span"), h("span", null, show(peak))),
    h("div.chart", null, periods.map(bar)),
    h("div.axis", null, h("span", null, moment(periods[0].start)), h("span", null, "now")),
  ];
}

const quota = ({ quota: use }) =>
  use && panel(`Quota for this ${use.per}`, facts([
    ["cost", use.limit.usd && `${usd(use.spent.usd)} of ${usd(use.limit.usd)}`],
    ["tokens", use.limit.tokens && `${count(use.spent.tokens)} of ${count(use.limit.tokens)}`],
    ["renews", moment(use.renews)],
  ]));

function breakers(health) {
  const rows = Object.entries(health.breakers);
  const state = ([, name]) => badge(name === "open" ? "failed" : "waiting", words(name));
  const columns = [["Breaker", ([name]) => name, ".text"], ["State", state]];
  return panel("Breakers", rows.length ? table(columns, rows) : empty("All closed."));
}

const overdue = ({ overdue: tasks }) =>
  tasks.length > 0 && panel("Overdue tasks", table([
    ["Task", ({ id }) => h("a.mono", { href: taskLink(id) }, id), ".id"],
    ["Why", ({ reason }) => reason, ".text"],
    ["By", ({ seconds }) => duration(seconds), ".num"],
  ], tasks));

function deadLetters({ dead_letters: letters }) {
  const letter = ({ actor, time, code, reason, message }) =>
    h("details", { "data-key": `${actor} ${time} ${code}` },
      h("summary", null, h("b", null, actor), " ", h("code", null, code), " ", ago(time)),
      h("p", null, reason),
      block(message, "The message"));
  return panel("Dead letters", letters.length ? letters.map(letter) : empty("None."));
}
