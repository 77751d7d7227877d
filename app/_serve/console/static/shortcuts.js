// The inbox's keys. None of them decides: at most one moves to a button, and Enter must then be pressed afresh.

import { h } from "./dom.js";

const HELP = [
  [["j", "k"], "Next and previous open question"],
  [["e"], "Edit the value, or answer"],
  [["Ctrl+Enter"], "Go to Approve. Enter then presses it"],
  [["r"], "Give a reason. Enter goes to Reject"],
  [["Esc"], "Leave a field or button"],
  [["o"], "Open the task"],
  [["c"], "Clear decided"],
  [["n", "p"], "Next and previous page"],
  [["?"], "Show or hide this list"],
];

/** Returns the list of keys. `cards()` gives the page's cards in order, and `commands` has the keys of the whole page. */
export function shortcuts(cards, commands, signal) {
  const help = h("details.keys.wide", null,
    h("summary", null, "Keys"),
    h("dl", null, HELP.map(([keys, meaning]) =>
      h("div", null, h("dt", null, keys.map((key) => h("kbd", null, key))), h("dd", null, meaning)))));

  function move(from, ordered) {
    const next = ordered.slice(ordered.indexOf(from) + 1).find(({ closed }) => !closed);
    next?.element.focus({ preventScroll: true });
    next?.element.scrollIntoView({ block: "start" });
  }

  function actionFor({ key, target, repeat, ctrlKey, metaKey, altKey }) {
    const card = cards().find(({ element }) => element.contains(target));
    const { editor, reason, yes, no, link } = card?.parts ?? {};
    if (key === "Enter" && card && (ctrlKey || metaKey)) return () => yes.focus();
    if (key === "Enter" && repeat && target.matches("button")) return () => {};
    if (key === "Enter" && target === reason) return () => no.focus();
    if (key === "Escape" && card) return () => card.element.focus({ preventScroll: true });
    if (ctrlKey || metaKey || altKey || target.matches("input, textarea, select")) return null;
    return {
      j: () => move(card, cards()),
      k: () => move(card, cards().reverse()),
      e: () => editor?.focus(),
      r: () => reason?.focus(),
      o: () => link?.click(),
      "?": () => (help.open = !help.open),
      ...commands,
    }[key];
  }

  addEventListener("keydown", (event) => {
    const action = !event.isComposing && actionFor(event);
    if (!action) return;
    event.preventDefault();
    action();
  }, { signal });
  return help;
}
