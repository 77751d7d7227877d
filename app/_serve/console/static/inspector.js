// What went into one node of the timeline, and what came out.

import { get } from "./api.js";
import { badge, block, facts, h, panel } from "./dom.js";
import { count, duration, tokens, usd, words } from "./format.js";
import { kindOf } from "./waterfall.js";

export function inspector(task, node) {
  const { total, failure } = node;
  const used = total.model_calls > 0 && node.kind !== "task";
  const values = Object.entries(node.values).map(([name, value]) =>
    h("div", { "data-key": `${node.id} ${name}` },
      h("h3", null, name),
      block(value.text, name, value.json ? "json" : "prose"),
      value.cut && h("p.muted", null, "Only the start is shown. ",
        h("button", { onclick: (event) => download(task, node.id, name, event.target) }, `Download the whole ${name}`))));
  return panel("Details",
    h("div.row", null, h("b.subject", null, node.name), h("span.muted", null, kindOf(node)), badge(node.status)),
    failure && h("p.problem", null, h("code", null, failure.code), " ", failure.message),
    facts([
      ["model", node.model],
      ["tokens", used ? count(tokens(total)) : null],
      ["cost", used ? usd(total.usd) : null],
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
    const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
    h("a", { href, download: `${name}.${json ? "json" : "txt"}` }).click();
    URL.revokeObjectURL(href);
  } catch (error) {
    button.textContent = `${error.message} Try again`;
  }
}
