// What people are asked. A refresh only adds cards at the end or marks them as closed, so that
// nothing typed is lost and no other question slides under the pointer.

import { get, url } from "./api.js";
import { empty, h, render } from "./dom.js";
import { count, plural } from "./format.js";
import { poll } from "./live.js";
import { closingsOf, getEach, questionCard } from "./question.js";
import { shortcuts } from "./shortcuts.js";

const MAX_CARDS = 50;
const FEW_CARDS = 2;
// Outlives the page: a reviewer can look at the task, and come back to the draft.
const cards = new Map();
let reviewer = null;

export function inboxPage(page, { me, query, signal }) {
  const task = query.get("task");
  const list = h("div.stack");
  const summary = h("span.muted", { role: "status" });
  const [top, bottom] = ["top", "bottom"].map((end) => h("div.row.end", { role: "group", "aria-label": `Paging, ${end}` }));
  const nothing = empty("Nothing is waiting for a person.");
  const shown = new Map();
  let cursor = { at: query.get("at"), id: query.get("id") };
  let view = null;
  let wantsFocus = false;
  for (const [id, card] of cards) if (card.closed || reviewer !== me.identity) cards.delete(id);
  reviewer = me.identity;

  async function load() {
    const asked = cursor;
    const found = await get("console/api/inbox", { task, ...cursor }, signal);
    const open = new Set(found.questions.map(({ id }) => id));
    // A question is never taken to be closed just because this page lacks it.
    const doubtful = [...cards]
      .filter(([id, card]) => !card.settled && (card.closed || (shown.has(id) && !open.has(id))))
      .slice(-MAX_CARDS);
    const unmade = found.questions.filter(({ id }) => !cards.has(id));
    const [closings, inputs] = await Promise.all([
      closingsOf(doubtful.map(([id]) => id), signal),
      getEach("inputs", unmade.map(({ id }) => id), signal),
    ]);
    doubtful.forEach(([, card], index) => card.settled || card.update(closings[index]));
    unmade.forEach((question, index) => {
      const about = { taskInput: inputs[index], isRemote: found.remote_agents.includes(question.agent), identity: me.identity };
      cards.set(question.id, questionCard(question, about));
    });
    if (asked !== cursor) return;
    view = found;
    draw();
  }

  const unseen = () => view.questions.filter(({ id }) => !shown.has(id) && !cards.get(id).closed);

  function nextPage() {
    const [first] = unseen();
    return first ? { at: first.asked_at, id: first.id } : view.next;
  }

  function draw() {
    for (const { id } of unseen().slice(0, MAX_CARDS - shown.size)) {
      shown.set(id, cards.get(id));
      list.append(cards.get(id).element);
    }
    if (!shown.size && view.previous) return turnTo(view.previous);
    for (const card of shown.values()) card.tick();
    if (shown.size) nothing.remove();
    else list.append(nothing);
    drawPaging();
    if (wantsFocus) {
      scrollTo(0, 0);
      shown.values().next().value?.element.focus({ preventScroll: true });
    }
    wantsFocus = false;
  }

  function drawPaging() {
    const here = [...shown.values()].filter(({ closed }) => !closed).length;
    const isPaged = Boolean(view.previous || nextPage());
    const range = isPaged && here ? `; showing ${count(view.earlier + 1)} to ${count(view.earlier + here)}` : "";
    summary.textContent = plural(view.total, "open question") + range;
    const turn = (label, to) => h("button", { "data-key": label, disabled: !to, onclick: () => turnTo(to) }, label);
    const buttons = () => [
      isPaged && [
        turn("Oldest", view.previous && {}),
        turn("Previous", view.previous),
        turn("Next", nextPage()),
        turn("Newest", view.last ?? nextPage()),
      ],
      h("button", { "data-key": "clear", disabled: here === shown.size, onclick: clearClosed }, "Clear decided"),
    ];
    render(top, buttons());
    render(bottom, (isPaged || shown.size > FEW_CARDS) && buttons());
  }

  function turnTo(to) {
    if (!to) return;
    [cursor, view, wantsFocus] = [{ ...to }, null, true];
    // In the address, so that Back from a task returns to this page.
    history.replaceState(null, "", url("#/inbox", { task, ...to }));
    shown.clear();
    list.replaceChildren();
    render(bottom);
    summary.textContent = "Loading…";
    refresh();
  }

  function clearClosed() {
    for (const [id, card] of shown) {
      if (!card.closed) continue;
      card.element.remove();
      shown.delete(id);
      wantsFocus = true;
    }
    if (view) draw();
  }

  const commands = { c: clearClosed, n: () => view && turnTo(nextPage()), p: () => turnTo(view?.previous) };
  page.append(h("div.inbox", null,
    h("div.heading", null, h("h1", null, "Inbox"), task && h("a", { href: "#/inbox" }, "Show all questions"), top),
    h("p.summary", null, summary),
    shortcuts(() => [...shown.values()], commands, signal),
    list,
    bottom));

  const refresh = poll(load, 2, signal);
  addEventListener("questions", refresh, { signal });
}
