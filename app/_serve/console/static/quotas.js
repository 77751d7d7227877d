// What has been spent of a quota, against its limit.

import { badge, h, panel } from "./dom.js";
import { count, moment, unmasked, usd } from "./format.js";

const NEARLY_SPENT = 0.8;

function meter(name, spent, limit, show) {
  const share = spent / limit;
  const state = share >= 1 ? "failed" : share >= NEARLY_SPENT ? "waiting" : "running";
  return h("div.meter", { "data-state": state },
    h("span.muted", null, name), h("span", null, `${show(spent)} of ${show(limit)}`),
    h("span.num", null, `${Math.floor(share * 100)}%`),
    h("i", { "--length": `${Math.min(share, 1) * 100}%` }));
}

export const quotaMeters = ({ per, renews, limit, spent }) => [
  limit.usd !== null && meter("cost", spent.usd, limit.usd, usd),
  limit.tokens !== null && meter("tokens", spent.tokens, limit.tokens, count),
  h("small", null, `Per ${per}. Renews ${moment(renews)}.`),
];

const standing = ({ tenant, use, refused_at: refused }) =>
  h("div.stack", null,
    h("div.row", null,
      h("b", null, tenant === null ? "The whole team" : h("bdi", null, unmasked(tenant))),
      refused && badge("failed", "refusing calls")),
    quotaMeters(use));

export const quotasPanel = (standings) => standings.length > 0 && panel("Quotas", h("div.quotas", null, standings.map(standing)));
