// Keeps a page current: by polling, and by a task's server-sent events.

import { Refusal, request, taskPath } from "./api.js";

const REST_MS = 250;
const RECONNECT_MS = 2000;
const troubles = new Map();
const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

function report(source, message) {
  if (message) troubles.set(source, message);
  else troubles.delete(source);
  const text = [...new Set(troubles.values())].join(" ");
  const line = document.getElementById("trouble");
  if (line.textContent !== text) line.textContent = text;
}

/**
 * Runs `load` now and then every `seconds`, one at a time, and not while the tab is hidden.
 * `load` returns false when nothing more can change. The function returned asks for a run soon.
 */
export function poll(load, seconds, signal, { whileHidden = false } = {}) {
  let wake = () => {};
  const soon = () => wake();
  document.addEventListener("visibilitychange", soon, { signal });
  signal.addEventListener("abort", () => (report(load, null), soon()));
  (async () => {
    for (let first = true; !signal.aborted; first = false) {
      const woken = new Promise((resolve) => (wake = resolve));
      const began = performance.now();
      let again = true;
      try {
        if (first || whileHidden || !document.hidden) again = (await load()) !== false;
        report(load, null);
      } catch (error) {
        if (!signal.aborted) report(load, `${error.message} What is shown may be out of date.`);
      }
      // A record that is slow to read is read less often, so that watching stays cheap.
      await sleep(Math.max(REST_MS, Math.min(2 * (performance.now() - began), 10_000)));
      await (again ? Promise.race([woken, sleep(seconds * 1000)]) : woken);
    }
  })();
  return soon;
}

/**
 * Hands each event to `hear` until the task ends, resuming after a broken connection.
 * A hidden tab hangs up, because a browser allows only six connections to a host.
 */
export async function follow(id, hear, leaving) {
  let [seq, visit] = [0, null];
  document.addEventListener("visibilitychange", () => visit?.abort(), { signal: leaving });
  for (; !leaving.aborted; await sleep(RECONNECT_MS)) {
    if (document.hidden) continue;
    visit = new AbortController();
    const signal = AbortSignal.any([leaving, visit.signal]);
    try {
      const headers = seq ? { "Last-Event-ID": seq } : {};
      const response = await request(`${taskPath(id)}/events`, { headers, signal });
      let ended = false;
      for await (const event of events(response.body)) {
        seq = event.seq ?? seq;
        ended ||= event.type === "task.ended";
        hear(event);
      }
      if (ended) return;
    } catch (error) {
      // The page's own polling reports the cause.
      if (error instanceof Refusal && error.status < 429) return;
    }
  }
}

// EventSource cannot send an Authorization header.
async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines) if (line.startsWith("data:")) yield JSON.parse(line.slice(5));
  }
}
