// The tasks that are ticked in the list, and retrying or cancelling them one by one.

import { send, taskPath } from "./api.js";
import { h, panel } from "./dom.js";
import { count, plural } from "./format.js";
import { CANCEL_WARNING, isUnfinished, linkToTask, spelt } from "./listing.js";

const ACTIONS = [
  {
    name: "Retry",
    allows: (me, task) => task.status === "failed" && me.may.fork && me.may.submit,
    async apply(id) {
      const { status, value: retry } = await send(`${taskPath(id)}/retry`, {});
      if (status === 202) return ["Retried as ", linkToTask(retry.id), "."];
      return ["Nothing new ran: its retry ", linkToTask(retry.id), ` is ${retry.status}.`];
    },
  },
  {
    name: "Cancel",
    warning: CANCEL_WARNING,
    allows: (me, task) => isUnfinished(task) && (me.may.cancel_any || (me.may.cancel && task.submitter === me.identity)),
    async apply(id) {
      const { value: task } = await send(`${taskPath(id)}/cancel`, {});
      if (isUnfinished(task)) return "The cancel is stored, and takes effect when a router reads it.";
      return task.status === "cancelled" ? "Cancelled." : `Not cancelled: it had already ${task.status}.`;
    },
  },
];

export class Selection {
  #me;
  #onChange;
  #chosen = new Map();
  #outcomes = new Map();
  #isApplying = false;

  constructor(me, onChange) {
    [this.#me, this.#onChange] = [me, onChange];
  }

  get isEmpty() {
    return this.#chosen.size === 0;
  }

  clear() {
    this.#chosen.clear();
  }

  /** The table's column of boxes, unless nothing can be done to any of these tasks. */
  column(tasks) {
    const eligible = tasks.filter((task) => ACTIONS.some(({ allows }) => allows(this.#me, task)));
    const box = (label, some) => {
      const isTicked = some.every(({ id }) => this.#chosen.has(id));
      return h("input", { type: "checkbox", "aria-label": label, checked: isTicked, onchange: () => this.#set(some, !isTicked) });
    };
    const cell = (task) => eligible.includes(task) && box(`Select ${spelt(task.id)}`, [task]);
    return eligible.length ? [[box("Select all", eligible), cell, ".pick"]] : [];
  }

  bar() {
    const button = (action) => {
      const tasks = [...this.#chosen.values()].filter((task) => action.allows(this.#me, task));
      const props = { "data-key": action.name, disabled: this.#isApplying, onclick: () => this.#apply(action, tasks) };
      return tasks.length > 0 && h(action.warning ? "button.danger" : "button", props, `${action.name} ${plural(tasks.length, "task")}`);
    };
    return !this.isEmpty && h("div.panel.selection", { "data-key": "selection", role: "group", "aria-label": "Selection" },
      h("p", null, h("b", null, `${count(this.#chosen.size)} selected. `), h("span.muted", null, "The list is paused meanwhile.")),
      ACTIONS.map(button),
      h("button.quiet", { "data-key": "none", onclick: () => this.#set([...this.#chosen.values()], false) }, "Select none"));
  }

  outcomes() {
    const dismiss = () => (this.#outcomes.clear(), this.#onChange());
    return this.#outcomes.size > 0 && panel("Outcomes",
      h("ul", { "aria-live": "polite" }, [...this.#outcomes].map(([id, outcome]) => h("li", { "data-key": id }, linkToTask(id), outcome.cloneNode(true)))),
      h("div.row.end", null, h("button", { onclick: dismiss }, "Dismiss")));
  }

  #set(tasks, isTicked) {
    for (const task of tasks) {
      if (isTicked) this.#chosen.set(task.id, task);
      else this.#chosen.delete(task.id);
    }
    this.#onChange();
  }

  /** A task that was refused stays selected, so that it can be tried again. */
  async #apply({ name, warning, apply }, tasks) {
    if (warning && !confirm(`${name} ${plural(tasks.length, "task")}? ${warning}`)) return;
    this.#isApplying = true;
    for (const { id } of tasks) this.#outcomes.set(id, h("span.muted", null, "Sending…"));
    for (const { id } of tasks) {
      this.#onChange();
      try {
        this.#outcomes.set(id, h("span", null, await apply(id)));
        this.#chosen.delete(id);
      } catch (error) {
        this.#outcomes.set(id, h("span.problem", null, error.message));
      }
    }
    this.#isApplying = false;
    this.#onChange({ hasApplied: true });
  }
}
