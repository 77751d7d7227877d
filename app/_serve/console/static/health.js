// Problems, actors, queues, breakers and dead letters, with the last day's totals.

import { get } from "./api.js";
import { badge, block, empty, h, panel, render, table } from "./dom.js";
import { ago, count, duration, taskLink, unmasked, words } from "./format.js";
import { poll } from "./live.js";
import { prose } from "./messages.js";
import { problemNotice } from "./problems.js";
import { quotaMeters } from "./quotas.js";
import { totals } from "./usage.js";

const PATIENCE_MS = 10_000;
const QUEUES = "Queued messages wait for a replica. Held ones are with a replica, or were put off until later.";
const ACTORS = [
  ["Actor", (actor) => actor.name, ".text"],
  ["Replicas", replicas],
  ["Busy", (actor) => count(actor.busy), ".num.wide"],
  ["Held", (actor) => count(actor.held), ".num"],
  ["Queued", (actor) => count(actor.queued), ".num"],
  ["Dead letters", (actor) => count(actor.dead_letters), ".num.wide"],
  ["Seen", (actor) => (actor.last_seen ? ago(actor.last_seen) : ""), ".num.wide"],
];

export function healthPage(page, { signal }) {
  const verdict = h("span", { role: "status" });
  const troubles = h("div.stack.problems", { role: "region", "aria-label": "Problems" });
  const [day, parts] = [h("div"), h("div.columns")];
  page.append(h("div.heading", null, h("h1", null, "Health", verdict)), troubles,
    panel("Last 24 hours", day, h("p", null, h("a", { href: "#/usage" }, "Plots over time"))), parts);

  poll(async () => render(day, totals((await get("console/api/trends", {}, signal)).total.whole)), 30, signal);

  /** With no answer, the last one may no longer be true. */
  function forget() {
    render(verdict, badge("failed", "unknown"));
    render(troubles);
    render(parts);
  }

  poll(async () => {
    const patience = setTimeout(forget, PATIENCE_MS);
    const health = await get("console/api/health", {}, signal)
      .catch((error) => {
        forget();
        throw error;
      })
      .finally(() => clearTimeout(patience));
    render(verdict, health.ok ? badge("completed", "healthy") : badge("failed", "needs attention"));
    render(troubles, health.problems.map((each) => problemNotice(each)));
    if (!health.actors.length) return render(parts);
    render(parts,
      h("div.stack", null, panel("Actors and queues", table(ACTORS, health.actors), h("small", null, QUEUES), idleNote(health))),
      h("div.stack", null, quota(health), breakers(health), overdue(health), deadLetters(health)));
  }, 2, signal);
}

const quota = ({ quota: use }) => use && panel("The team's quota", quotaMeters(use));

const idleNote = ({ ok, actors }) =>
  ok && actors.some((actor) => !actor.replicas) &&
  h("p.muted", null, "Some actors are not running. That becomes a problem once work waits for them.");

function replicas(actor) {
  if (actor.replicas) return badge("completed", `${actor.replicas} up`);
  const isAwaited = actor.queued + actor.held > 0 && actor.name !== "watchdog";
  return badge(isAwaited ? "failed" : "skipped", "none");
}

function breakers(health) {
  const rows = Object.entries(health.breakers);
  const state = ([, name]) => badge(name === "open" ? "failed" : "waiting", words(name));
  const columns = [["Breaker", ([name]) => name, ".text"], ["State", state]];
  return panel("Breakers", rows.length ? table(columns, rows) : empty("All closed."));
}

const overdue = ({ overdue: tasks }) =>
  tasks.length > 0 && panel("Overdue tasks", table([
    ["Task", ({ id }) => h("a.mono", { href: taskLink(id) }, unmasked(id)), ".id"],
    ["Why", ({ reason }) => prose(unmasked(reason)), ".text"],
    ["By", ({ seconds }) => duration(seconds), ".num"],
  ], tasks));

function deadLetters({ dead_letters: letters }) {
  const letter = ({ actor, time, code, reason, message }) =>
    h("details", { "data-key": `${actor} ${time} ${code}` },
      h("summary", null, h("b", null, actor), " ", h("code", null, code), " ", ago(time)),
      h("p", null, prose(unmasked(reason))),
      block(unmasked(message), "The message"));
  return panel("Dead letters", letters.length ? letters.map(letter) : empty("None."));
}
