import { stringify } from "./exact.js";

export const count = (number) => number.toLocaleString("en-US");

export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const tokens = (usage) => usage.input_tokens + usage.output_tokens;

/** With as many places as `callboard show` gives, so that no cost reads as nothing. */
export function usd(amount) {
  const places = amount === 0 || amount >= 1 ? 2 : amount >= 0.001 ? 4 : amount >= 0.000001 ? 6 : 9;
  return `$${amount.toLocaleString("en-US", { minimumFractionDigits: places, maximumFractionDigits: places })}`;
}

export const knownCost = (usage) => usage.usd ?? usage.partial_usd;

/** What is known is not the whole if a model has no price, or a call was cut off and may have been billed. */
export function cost(usage) {
  const known = knownCost(usage);
  if (usage.usd === null) return known > 0 ? `${usd(known)} (partial)` : "no price";
  if (!usage.unreported_calls) return usd(known);
  return known > 0 ? `${usd(known)} or more` : "unknown";
}

export const anyCalls = (usage) => usage.model_calls + usage.unreported_calls > 0;

export const usageFacts = (usage) => [
  ["unreported calls", usage.unreported_calls ? `${count(usage.unreported_calls)} (cut off, perhaps billed)` : null],
  ["tokens", tokensOrUnknown(usage)],
  ["cached", usage.cached_tokens ? count(usage.cached_tokens) : null],
  ["reasoning", usage.reasoning_tokens ? count(usage.reasoning_tokens) : null],
  ["cost", cost(usage)],
];

export const tokensOrUnknown = (usage) => (usage.unreported_calls && !tokens(usage) ? "unknown" : count(tokens(usage)));

export function bytes(size) {
  if (size < 1024) return plural(size, "byte");
  return size < 2 ** 20 ? `${(size / 1024).toFixed(1)} KiB` : `${(size / 2 ** 20).toFixed(1)} MiB`;
}

export function duration(seconds) {
  if (seconds < 0.9995) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const [size, unit, part, partUnit] =
    seconds < 3600 ? [60, "m", 1, "s"] : seconds < 86400 ? [3600, "h", 60, "m"] : [86400, "d", 3600, "h"];
  return `${Math.floor(seconds / size)}${unit} ${Math.floor((seconds % size) / part)}${partUnit}`;
}

export const timeLeft = (time, now) => (time - now >= 1 ? duration(Math.floor(time - now)).replace(".0 s", " s") : "none");

export function ago(time) {
  const minutes = Math.floor((Date.now() / 1000 - time) / 60);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h ago` : moment(time);
}

export const moment = (time) =>
  new Date(time * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const until = (time, now) => `until ${moment(time)} (time left: ${timeLeft(time, now)})`;

export const words = (name) => name.replaceAll("_", " ");

// Joiners and variation selectors are left alone, since emoji and several scripts need them.
const HIDDEN = /(?![\t\n\r\u200c\u200d\ufe00-\ufe0f])[\p{Cc}\p{Default_Ignorable_Code_Point}\u2028\u2029]/gu;

/** Spells out characters that hide or reorder text, so that a reviewer sees what a tool gets. */
export const unmasked = (text) =>
  text.replace(HIDDEN, (found) => found.split("").map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`).join(""));

export const json = (value) => unmasked(stringify(value, 2));

export const asText = (value) => (typeof value === "string" ? unmasked(value) : json(value));

export const taskLink = (id) => `#/task?${new URLSearchParams({ id })}`;
