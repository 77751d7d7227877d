// The server words its messages for a terminal. Every page shows them through this module.

import { h } from "./dom.js";

// A quoted name is a user's text, so each pattern matches it first in order to leave it alone.
const QUOTED = /(?<!\w)'[^']*'|(?<!\w)"[^"]*"/.source;
const CODE = new RegExp(`${QUOTED}|\`([^\`\\n]+)\``, "g");
const POINTER_TO_CLI = new RegExp(`(${QUOTED})|[.:] \`callboard [^\`]+\`[^.]*(?=\\.)`, "g");

/** A refusal as plain text: no backticks, and no pointer to a command that a page replaces. */
export const plain = (message) =>
  message.replace(POINTER_TO_CLI, (_, quoted) => quoted ?? "").replace(CODE, (found, code) => code ?? found);

/** A failure or a cure as nodes, with what stood between backticks set as code. */
export function prose(text) {
  const nodes = [];
  let end = 0;
  for (const { 0: found, 1: code, index } of text.matchAll(CODE)) {
    if (code === undefined) continue;
    nodes.push(text.slice(end, index), h("code", null, code));
    end = index + found.length;
  }
  return [...nodes, text.slice(end)];
}

/** What to tell someone whose form could not be sent. */
export const explain = (error) => (error instanceof SyntaxError ? `This is not JSON: ${error.message}. Text needs double quotes.` : error.message);
