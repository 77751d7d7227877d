// Reads from a JSON Schema what a form needs. The gateway validates everything but `format`.

import { isNumber, isObject, membersOf } from "./exact.js";

const MAX_REFERENCES = 20;

function isDate(text) {
  const midnight = `${text}T00:00:00.000Z`;
  return new Date(midnight).toJSON() === midnight;
}

const isTime = (text) => /^([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d+)?)?(Z|[+-]\d\d:?\d\d)?$/i.test(text);
const isDateTime = (text) => isDate(text.slice(0, 10)) && /[T ]/i.test(text.charAt(10)) && isTime(text.slice(11));

/** A tool would refuse text in the wrong format only after its call had been approved. */
export const FORMATS = new Map([
  ["date", { example: "2030-01-31", fits: isDate }],
  ["time", { example: "14:30:00", fits: isTime }],
  ["date-time", { example: "2030-01-31T14:30:00Z", fits: isDateTime }],
  ["uuid", { example: "123e4567-e89b-42d3-a456-426614174000", fits: (text) => /^[\da-f]{32}$/i.test(text.replaceAll("-", "")) }],
]);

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
