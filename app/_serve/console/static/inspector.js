// What went into one node of the timeline, and what came out.

import { get } from "./api.js";
import { badge, block, facts, h, panel } from "./dom.js";
import { files, save } from "./files.js";
import { forkForm } from "./fork.js";
import { anyCalls, duration, unmasked, usageFacts, words } from "./format.js";
import { prose } from "./messages.js";
import { itemLabel, kindOf } from "./waterfall.js";

export const loadingDetails = () => panel("Details", h("p.muted", { role: "status" }, "Loading…"));

export function inspector(task, node, me) {
  const { total, failure } = node;
  const used = anyCalls(total) && node.kind !== "task";
  const downloader = (name, pick) =>
    h("button", { onclick: (event) => download(task, node.id, name, pick, event.target) }, `Download the whole ${name}`);
  const values = Object.entries(node.values).map(([name, value]) =>
    h("div", { "data-key": `${node.id} ${name}` },
      h("h3", null, name),
      files(task, value.files),
      shown(value, name),
      value.cut && downloader(name, (whole) => whole.values[name])));
  return panel("Details",
    h("div.row", null,
      h("b.subject", null, unmasked(node.name)),
      h("span.muted", null, [kindOf(node), itemLabel(node.items)].filter(Boolean).join(" · ")),
      badge(node.status)),
    failure && h("p.problem", null, h("code", null, failure.code), " ", prose(unmasked(failure.message))),
    facts([
      ["model", node.model],
      ...(used ? usageFacts(total) : []),
      ["confidence", node.confidence],
      ...(node.kind === "task" ? [] : Object.entries(node.facts)).map(fact),
    ]),
    node.prompt && prompt(node, downloader("prompt", (whole) => whole.prompt.whole)),
    node.kind === "model" && !me.may.see_prompts && h("p.muted", null, "Seeing its prompt takes the role read or approve."),
    values,
    node.forks && me.may.fork && me.may.submit && forkForm(task, node));
}

const fact = ([name, text]) =>
  name === "queued_seconds" ? ["queued", duration(Number(text))] : [words(name), unmasked(text)];

const shown = ({ text, json, cut }, label) => [
  text === "" ? h("p.muted", null, "Empty text.") : block(unmasked(text), label, json ? "json" : "prose"),
  cut && h("p.muted", null, "Only the start is shown."),
];

const prompt = ({ id, prompt: { matches, messages, settings } }, downloadButton) =>
  h("div.prompt", { "data-key": `${id} prompt` },
    h("h3", null, "prompt"),
    !matches && h("p.problem", null, "This is rebuilt from the record, and differs from what the model was sent."),
    messages.map((message, n) => h("div", null, h("small", null, message.role), shown(message, `Message ${n + 1}, ${message.role}`))),
    h("details", null, h("summary", null, "Tools and settings"), shown(settings, "Tools and settings")),
    downloadButton);

async function download(task, node, name, pick, button) {
  try {
    const { text, json } = pick(await get("console/api/node", { task, node, whole: true }));
    save(text, `${name}.${json ? "json" : "txt"}`);
  } catch (error) {
    button.textContent = `${error.message} Try again`;
  }
}
