// Tasks, failures, latency and spend over time, with the quotas and schedules that bear on them.

import { get, url } from "./api.js";
import { empty, facts, field, h, panel, render, scrolling, table } from "./dom.js";
import { cost, count, duration, knownCost, plural, tokens, tokensOrUnknown, unmasked } from "./format.js";
import { poll } from "./live.js";
import { periodName, plot, SCALES } from "./plot.js";
import { quotasPanel } from "./quotas.js";
import { schedulesTable } from "./schedules.js";

const RANGES = { hour: "Last hour", day: "Last 24 hours", week: "Last 7 days", month: "Last 30 days" };
const SPLITS = { "": "Nothing", flow: "Flow", agent: "Agent", model: "Model", tenant: "Tenant" };
const PERIODS = { hour: "minute", day: "hour", week: "6 hours", month: "day (UTC)" };

const seconds = (value) => (value === null ? "–" : duration(value));
const counted = (name) => ({ scale: SCALES.count, value: (each) => each[name], text: (each) => count(each[name]) });
const timed = (name) => ({ value: (each) => each[name], text: (each) => seconds(each[name]) });
const [MEDIAN, SLOWEST] = [timed("p50_seconds"), timed("p95_seconds")];
const TASKS = { title: "Tasks", none: "No tasks.", ...counted("tasks") };
const FAILURES = { title: "Failures", none: "No failures.", ...counted("failed") };
const LATENCY = {
  title: "Latency", none: "No task has completed or failed.", scale: SCALES.seconds, ...SLOWEST,
  ifSplit: "The 95th percentile.", caveat: "Accurate to 10%.",
};
const SPEND = {
  title: "Spend", none: "Nothing spent.", scale: SCALES.usd,
  value: ({ usage }) => knownCost(usage), text: ({ usage }) => cost(usage),
};
const TOKENS = {
  title: "Tokens", none: "No tokens.", scale: SCALES.count,
  value: ({ usage }) => tokens(usage), text: ({ usage }) => tokensOrUnknown(usage),
};

export function usagePage(page, { me, query, signal }) {
  const splits = Object.entries(SPLITS).filter(([by]) => by !== "tenant" || !me.tenant);
  const chosen = {
    range: Object.hasOwn(RANGES, query.get("range")) ? query.get("range") : "day",
    by: splits.some(([by]) => by === query.get("by")) ? query.get("by") : "",
    tenant: me.tenant ? null : query.get("tenant"),
  };
  const choose = (name) => (event) => {
    chosen[name] = event.target.value;
    history.replaceState(null, "", url("#/usage", chosen));
    refresh();
  };
  const select = (name, options) =>
    h("select", { onchange: choose(name) },
      options.map(([value, label]) => h("option", { value, selected: value === chosen[name] }, label)));
  const tenant = me.tenant ?? chosen.tenant;
  const goToTenant = (event) => (location.hash = url("#/usage", { ...chosen, tenant: event.target.value }));
  const [plots, quotas, schedules] = [h("div.stack", null, empty("Loading…")), h("div.stack"), h("div.stack")];
  page.append(
    h("div.heading.choices", null,
      h("h1", null, "Usage", tenant && h("bdi.muted", null, `of ${unmasked(tenant)}`)),
      field("Range", select("range", Object.entries(RANGES))), field("Split by", select("by", splits)),
      !me.tenant && field("Tenant", h("input", { value: tenant, placeholder: "all", onchange: goToTenant }))),
    plots, quotas, schedules);

  function showBadTenant(error) {
    if (error.status !== 400) throw error;
    render(plots, h("p.problem", { role: "alert" }, error.message));
  }

  async function loadPlots() {
    const asked = { ...chosen };
    render(plots, drawn(await get("console/api/trends", asked, signal), asked));
  }

  const loadQuotas = async () => render(quotas, quotasPanel(await get("console/api/quotas", { tenant: chosen.tenant }, signal)));
  const refresh = poll(() => loadPlots().catch(showBadTenant), 30, signal);
  poll(() => loadQuotas().catch(showBadTenant), 30, signal);
  if (me.has_schedules && !chosen.tenant) {
    const load = () => get("console/api/schedules", {}, signal);
    poll(async () => render(schedules, panel("Schedules", schedulesTable(await load()))), 30, signal);
  }
}

export const totals = ({ tasks, failed, unpriced, usage, p50_seconds: median, p95_seconds: slowest }) =>
  h("div.totals", null,
    facts([
      ["cost", cost(usage)],
      ["unreported calls", usage.unreported_calls ? count(usage.unreported_calls) : null],
      ["tokens", count(tokens(usage))],
      ["tasks", count(tasks)],
      ["failed", count(failed)],
      ["median time", median && seconds(median)],
      ["95% within", slowest && seconds(slowest)],
    ]),
    unpriced > 0 &&
      h("p.muted", null, `${plural(unpriced, "task")} used a model with no known price. The cost leaves out those calls.`));

function drawn(trends, asked) {
  const { whole } = trends.total;
  if (!whole.tasks) return panel(RANGES[asked.range], empty("No task has changed in this time."));
  const parts = trends.parts.map((part, n) => ({ ...part, name: nameOf(part, asked.by), colour: part.merges ? "rest" : n }));
  const measures = [TASKS, FAILURES, LATENCY, spendMeasure(whole)];
  return [
    panel(RANGES[asked.range], totals(whole)),
    asked.by && partsPanel(parts, asked),
    h("div.plots", null, measures.map((measure) => plotPanel(measure, trends, seriesOf(measure, trends.total, parts, asked), asked))),
  ];
}

function spendMeasure({ unpriced, usage }) {
  if (!unpriced) return SPEND;
  return knownCost(usage) > 0 ? { ...SPEND, caveat: "Partial: some calls have no price." } : TOKENS;
}

const sharesTasks = (by) => by === "agent" || by === "model";

function nameOf({ key, merges }, by) {
  if (merges) return `${count(merges)} others`;
  return key === null ? (by === "tenant" ? "(no tenant)" : "(not recorded)") : unmasked(key);
}

function seriesOf(measure, total, parts, { by }) {
  const series = (name, colour, { periods }, { value, text } = measure) =>
    ({ name, colour, values: periods.map(value), texts: periods.map(text) });
  if (by) return parts.map((part) => series(part.name, part.colour, part));
  if (measure === LATENCY) return [series("Median", 0, total, MEDIAN), series("95% within", 1, total)];
  return [series(measure.title, measure === FAILURES ? "failed" : 0, total)];
}

const swatch = ({ colour }) => h("i.swatch", { "data-colour": String(colour) });

function plotPanel(measure, { starts, step_seconds: step }, series, { range, by }) {
  const about = [`For each ${PERIODS[range]}.`, by && measure.ifSplit, measure.caveat].filter(Boolean).join(" ");
  const label = `${measure.title} over time. The table below has the numbers.`;
  // A task may be in several of these parts, so a stack of them would overstate the total.
  const asLines = measure === LATENCY || (sharesTasks(by) && [TASKS, FAILURES].includes(measure));
  const picture = plot({ label, starts, step, series, scale: measure.scale, asLines });
  if (!picture) return panel(measure.title, empty(measure.none));
  const columns = [["From", (n) => periodName(starts[n], step)], ...series.map(({ name, texts }) => [name, (n) => texts[n], ".num"])];
  return panel(measure.title,
    h("small", null, about),
    h("div.plot", null, picture),
    (by || series.length > 1) && h("div.legend", null, series.map((each) => h("span", null, swatch(each), h("bdi", null, each.name)))),
    h("details", null,
      h("summary", null, "Table"),
      scrolling(`${measure.title} as a table`, table(columns, [...starts.keys()].reverse()))));
}

function partsPanel(parts, { by, range }) {
  const name = (part) => {
    const text = h("bdi", null, part.name);
    const isTenant = by === "tenant" && part.key !== null;
    return [swatch(part), isTenant ? h("a", { href: url("#/usage", { range, by: "flow", tenant: part.key }) }, text) : text];
  };
  const figure = (heading, { text }, classes = ".num") => [heading, ({ whole }) => text(whole), classes];
  const columns = [
    [SPLITS[by], name, ".text"], figure("Tasks", TASKS), figure("Failed", FAILURES), figure("Median time", MEDIAN, ".num.wide"),
    figure("95% within", SLOWEST, ".num.wide"), figure("Tokens", TOKENS, ".num.wide"), figure("Cost", SPEND),
  ];
  return panel(`By ${by}`,
    parts.length ? scrolling(`Totals by ${by}`, table(columns, parts)) : empty("No task has called a model."),
    sharesTasks(by) &&
      h("small", null, `A task counts, with its outcome and time, for each ${by} that it used. Tokens and cost are the ${by}'s own.`));
}
