// Reads from a JSON Schema what a form needs. Only the gateway validates.

import { isNumber, isObject, membersOf } from "./exact.js";

const MAX_REFERENCES = 20;

export function typeOf(value) {
  if (value === undefined || value === null) return value === null ? "null" : undefined;
  return isNumber(value) ? "number" : Array.isArray(value) ? "array" : typeof value;
}

/**
 * The schema that applies to `value`, with references followed and a union narrowed to one branch.
 * It has `nullable`, `choices` if there is a fixed set, and one `type`, or none if the value can only be edited as JSON.
 */
export function shapeOf(schema, value, root) {
  const all = branchesOf(schema, root, MAX_REFERENCES);
  const branches = all.filter(({ type }) => type !== "null");
  const nullable = all.some(({ type, choices }) => type === "null" || choices?.includes(null));
  const { title, description, default: preset } = all[0] ?? {};
  const common = { title, description, default: preset, nullable };
  if (branches.length && branches.every(({ choices }) => choices)) {
    return { ...common, choices: branches.flatMap(({ choices }) => choices).filter((choice) => choice !== null) };
  }
  const held = nullable && value === null ? undefined : typeOf(value);
  const fitting = branches.filter(({ type }) => !held || !type || (type === "integer" ? "number" : type) === held);
  return { type: held, ...(fitting.length === 1 && fitting[0]), ...common };
}

function branchesOf(schema, root, budget) {
  if (!isObject(schema) || budget < 0) return [{}];
  const { $ref, allOf, anyOf, oneOf, ...own } = schema;
  const parts = $ref ? [lookUp($ref, root)] : (anyOf ?? oneOf ?? (allOf?.length === 1 ? allOf : null));
  if (Array.isArray(parts)) {
    const branches = parts.flatMap((part) => branchesOf(part, root, budget - parts.length));
    return branches.map((branch) => ({ ...branch, ...own, choices: branch.choices }));
  }
  if (Array.isArray(own.type)) return own.type.flatMap((type) => branchesOf({ ...own, type }, root, budget));
  const choices = "const" in own ? [own.const] : Array.isArray(own.enum) ? membersOf(own.enum) : undefined;
  return [{ ...own, choices: choices ?? (own.type === "boolean" ? [true, false] : undefined) }];
}

const lookUp = (reference, root) =>
  String(reference).startsWith("#") &&
  reference.split("/").slice(1).reduce((part, key) => part?.[key.replaceAll("~1", "/").replaceAll("~0", "~")], root);
