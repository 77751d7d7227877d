// What a running task's agents are doing now: calls, notes and handoffs, from its events.

import { badge, h, panel } from "./dom.js";
import { count, unmasked } from "./format.js";

const SHOWN = 8;
const REMEMBERED_ENDED = 50;
const hasEnded = ([, { state }]) => state === "completed" || state === "failed";

export class Activity {
  #items = new Map();
  #agents = new Map();

  agentOf(step) {
    return this.#agents.get(step);
  }

  /** An event can come twice, after a broken connection. */
  hear({ type, data }) {
    const items = this.#items;
    if (type === "step.dispatched") this.#agents.set(data.id, data.agent);
    else if (type === "task.ended") items.clear();
    else if (type === "step.ended") {
      this.#agents.delete(data.id);
      items.delete(data.id);
    } else if (type === "handoff") {
      items.delete(data.id);
      items.set(`${data.id} ${data.time}`, { node: data.id, title: `${data.from} → ${data.to}`, note: data.note, state: "completed", label: "handoff" });
    } else if (type === "progress" && !data.call) {
      items.set(data.id, { node: data.id, title: this.agentOf(data.id), note: data.text, state: "running" });
    } else if (type === "progress" && items.has(data.call)) items.get(data.call).note = data.text;
    else if (type === "question.asked") {
      const isAsked = (item) => item.step === data.id && item.tool === data.question.tool && item.state === "running";
      Object.assign([...items.values()].find(isAsked) ?? {}, { state: "waiting", question: data.question.id });
    } else if (type === "question.closed") {
      const isClosed = (item) => item.question === data.question_id && item.state === "waiting";
      Object.assign([...items.values()].find(isClosed) ?? {}, { state: "running" });
    } else if (type.startsWith("tool.")) {
      const state = type === "tool.started" ? (data.kind === "wait" ? "waiting" : "running") : data.error ? "failed" : "completed";
      const note = type === "tool.started" ? items.get(data.call)?.note : data.error?.message;
      items.set(data.call, { node: data.call, step: data.id, tool: data.tool, title: `${data.agent}: ${data.kind === "wait" ? "signal " : ""}${data.tool}`, note, state });
    }
    const ended = [...items].filter(hasEnded);
    for (const [key] of ended.slice(0, -REMEMBERED_ENDED)) items.delete(key);
  }

  /** Whatever is running comes before the latest that has ended. */
  draw(select) {
    const all = [...this.#items];
    const running = all.filter((each) => !hasEnded(each));
    const ended = all.filter(hasEnded).reverse();
    const line = ([key, { node, title, note, state, label }]) =>
      h("li", { "data-key": key },
        h("div.row", null, h("button.link", { onclick: () => select(node) }, unmasked(title ?? "").slice(0, 200)), badge(state, label)),
        note && h("p.muted", null, unmasked(note).slice(0, 300)));
    return all.length > 0 && panel("Activity",
      h("ul.activity", null, [...running, ...ended].slice(0, SHOWN).map(line)),
      running.length > SHOWN && h("p.muted", null, `And ${count(running.length - SHOWN)} more running.`));
  }
}
