// What went into one node of the timeline, and what came out.

import { get } from "./api.js";
import { badge, block, facts, h, panel } from "./dom.js";
import { files, save } from "./files.js";
import { anyCalls, duration, usageFacts, words } from "./format.js";
import { kindOf } from "./waterfall.js";

export function inspector(task, node) {
  const { total, failure } = node;
  const used = anyCalls(total) && node.kind !== "task";
  const values = Object.entries(node.values).map(([name, value]) =>
    h("div", { "data-key": `${node.id} ${name}` },
      h("h3", null, name),
      files(task, value.files),
      block(value.text, name, value.json ? "json" : "prose"),
      value.cut && h("p.muted", null, "Only the start is shown. ",
        h("button", { onclick: (event) => download(task, node.id, name, event.target) }, `Download the whole ${name}`))));
  return panel("Details",
    h("div.row", null, h("b.subject", null, node.name), h("span.muted", null, kindOf(node)), badge(node.status)),
    failure && h("p.problem", null, h("code", null, failure.code), " ", failure.message),
    facts([
      ["model", node.model],
      ...(used ? usageFacts(total) : []),
      ["confidence", node.confidence],
      ...(node.kind === "task" ? [] : Object.entries(node.facts)).map(fact),
    ]),
    values,
    node.kind === "model" && h("p.muted", null, "A prompt is not stored: it is the agent's instructions and input, and the calls before this one."));
}

const fact = ([name, text]) =>
  name === "queued_seconds" ? ["queued", duration(Number(text))] : [words(name), text];

async function download(task, node, name, button) {
  try {
    const { text, json } = (await get("console/api/node", { task, node, whole: true })).values[name];
    save(text, `${name}.${json ? "json" : "txt"}`);
  } catch (error) {
    button.textContent = `${error.message} Try again`;
  }
}
