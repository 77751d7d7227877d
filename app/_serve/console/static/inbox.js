// What people are asked. A refresh only adds cards at the end or marks them as closed, so that
// nothing typed is lost and no other question slides under the pointer.

import { get } from "./api.js";
import { empty, h } from "./dom.js";
import { plural } from "./format.js";
import { poll } from "./live.js";
import { questionCard } from "./question.js";

const MAX_CARDS = 50;
// Outlives the page: a reviewer can look at the task, and come back to the draft.
const cards = new Map();

export function inboxPage(page, { query, signal }) {
  const task = query.get("task");
  const list = h("div.stack");
  const summary = h("span.muted", { role: "status" });
  const nothing = empty("Nothing is waiting for a person.");
  const shown = new Set();
  let open = [];
  for (const [id, card] of cards) if (card.closed) cards.delete(id);

  function showNew() {
    for (const question of open.filter(({ id }) => !shown.has(id)).slice(0, MAX_CARDS - shown.size)) {
      if (!cards.has(question.id)) cards.set(question.id, questionCard(question));
      shown.add(question.id);
      list.append(cards.get(question.id).element);
    }
    const unseen = open.filter(({ id }) => !shown.has(id)).length;
    summary.textContent = plural(open.length, "open question") + (unseen ? `; ${unseen} more once these are cleared` : "");
    if (shown.size) nothing.remove();
    else list.append(nothing);
  }

  function clearClosed() {
    for (const id of shown) {
      if (!cards.get(id).closed) continue;
      cards.get(id).element.remove();
      shown.delete(id);
    }
    open = open.filter(({ id }) => !cards.get(id)?.closed);
    showNew();
  }

  page.append(h("div.inbox", null,
    h("div.heading", null,
      h("h1", null, "Inbox"),
      task && h("a", { href: "#/inbox" }, "Show every task's"),
      h("button", { onclick: clearClosed }, "Clear decided")),
    h("p.summary", null, summary),
    list));

  const refresh = poll(async () => {
    open = (await get("v1/approvals", {}, signal)).filter((question) => !task || question.task === task);
    const ids = new Set(open.map(({ id }) => id));
    for (const id of shown) if (!ids.has(id)) cards.get(id).closedElsewhere();
    showNew();
    for (const id of shown) cards.get(id).tick();
  }, 2, signal);
  addEventListener("questions", refresh, { signal });
}
