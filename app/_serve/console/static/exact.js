// JSON that is written as it was read. JavaScript alone turns `5.0` into `5`, rounds long numbers, and
// sorts keys such as "2024". `parse` gives ordinary values, and notes beside them how they were written.

const MAX_INTEGER_DIGITS = 4300;
const NUMERIC_KEY = /([{,]\s*")(?=\d+"\s*:)/g;
const MARK = `key${Math.random()}:`;
/** For each object or list, the text of those of its numbers that JavaScript would write otherwise. */
const spellings = new WeakMap();

/** A number beyond 2^53, or one that is the whole text, may come back as `JSON.rawJSON`. */
export function parse(text) {
  const marked = text.replace(NUMERIC_KEY, `$1${MARK}`);
  if (marked !== text) JSON.parse(text); // So that a syntax error gives the true position.
  return JSON.parse(marked, function (key, value, context) {
    if (typeof value !== "number") return marked !== text && isObject(value) ? unmarked(value) : value;
    if (!context || context.source === String(value)) return value;
    if (Math.abs(value) > Number.MAX_SAFE_INTEGER || key === "") return JSON.rawJSON(context.source);
    if (!spellings.has(this)) spellings.set(this, new Map());
    spellings.get(this).set(key, context.source);
    return value;
  });
}

const unmarked = (object) => objectOf(entriesOf(object).map(([key, value]) => [key.replace(MARK, ""), value]));

export const isNumber = (value) => typeof value === "number" || Boolean(JSON.isRawJSON?.(value));

export const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value) && !isNumber(value);

/** `holder[key]`, in a form that keeps its spelling when it is put elsewhere. */
export function member(holder, key) {
  const spelling = spellings.get(holder)?.get(String(key));
  return spelling && Number(spelling) === holder[key] ? JSON.rawJSON(spelling) : holder[key];
}

export const entriesOf = (holder) => Object.keys(holder).map((key) => [key, member(holder, key)]);

export const membersOf = (list) => list.map((_, index) => member(list, index));

/** Like `Object.fromEntries`, but numeric keys stay in their order too. */
export function objectOf(entries) {
  const object = Object.fromEntries(entries);
  const ownKeys = () => [...new Set([...entries.map(([key]) => key), ...Object.keys(object)])];
  return entries.some(([key]) => /^\d+$/.test(key)) ? new Proxy(object, { ownKeys }) : object;
}

export const stringify = (value, indent) =>
  JSON.stringify(value, function (key) { return member(this, key); }, indent);

/** Throws if the store would change a number in `value`. It keeps integers whole, and other numbers as 64-bit floats. */
export function checkStorable(value) {
  if (!isNumber(value)) {
    if (typeof value === "object" && value !== null) for (const [, part] of entriesOf(value)) checkStorable(part);
    return;
  }
  if (!JSON.rawJSON) throw new Error("This browser rounds numbers, so nothing was sent. Update it, or use another.");
  const text = stringify(value);
  const nearest = Number(text);
  const isInteger = /^-?\d+$/.test(text);
  if (isInteger ? text.length <= MAX_INTEGER_DIGITS : digitsOf(text) === digitsOf(String(nearest))) return;
  const cause = Number.isFinite(nearest) ? `would be stored as ${nearest}` : "is too large to store";
  const shown = text.length > 60 ? `${text.slice(0, 60)}…` : text;
  throw new RangeError(`The number ${shown} ${cause}, so nothing was sent. Shorten it, or give it as text, in quotes.`);
}

const digitsOf = (number) => number.replace(/e.*|\D/gi, "").replace(/^0+|0+$/g, "");
