// A form for a JSON value, made from its schema, or from the value itself where the schema says nothing.
//
// Each control is `{ element, read }`. `read(complain)` gives the control's value, exactly as it came if it is
// untouched, or undefined if there is none. It calls `complain(input, message)` for what cannot be read.

import { h } from "./dom.js";
import { entriesOf, isNumber, isObject, member, membersOf, objectOf, parse, stringify } from "./exact.js";
import { asText, json, unmasked } from "./format.js";
import { FORMATS, shapeOf, typeOf } from "./schema.js";

const MAX_DEPTH = 6;
const MAX_MEMBERS = 50;
const MAX_FIELDS = 300;
let fieldCount = 0;

export function valueForm(label, value, schema) {
  const place = { label, path: [], root: schema, room: { fields: MAX_FIELDS } };
  return control(place, shapeOf(schema, value, schema), value);
}

function control(place, shape, value) {
  if (shape.choices || shape.type === "boolean") return choice(place, shape, value);
  if (shape.type === "string" && isTypable(value ?? "")) return text(place, shape, value);
  if (shape.type === "number" || shape.type === "integer") return number(place, shape, value);
  const size = Object.keys({ ...shape.properties, ...(typeof value === "object" && value) }).length;
  const fits = size <= MAX_MEMBERS && place.path.length < MAX_DEPTH && (place.room.fields -= size) >= 0;
  if (fits && shape.type === "array") return list(place, shape, value ?? []);
  if (fits && shape.type === "object" && size && !isObject(value?.$file)) return group(place, shape, value);
  return jsonField(place, shape, value);
}

/** A text box would drop carriage returns and hide other characters. As JSON, they are escapes. */
const isTypable = (value) => unmasked(value) === value && !value.includes("\r");

const nameOf = ({ label, path }) => (path.length ? unmasked(path.join(".")) : label);

const inside = (place, key) => ({ ...place, label: unmasked(String(key)), path: [...place.path, key], tools: null });

function labelled(place, shape, input, kind) {
  input.id = `field-${++fieldCount}`;
  if (place.path.length > 1) input.setAttribute("aria-label", nameOf(place));
  return h("div.member", null, caption(place, h("label", { for: input.id }, place.label), kind), input, hint(shape));
}

const caption = (place, name, kind) => h("div.caption", null, name, kind && h("small", null, kind), place.tools);

const hint = ({ description }) => typeof description === "string" && h("small", null, unmasked(description));

function text(place, shape, value) {
  const input = h("textarea", { rows: place.path.length ? 1 : 3, spellcheck: "false", autocapitalize: "off", dir: "auto" });
  input.value = value ?? "";
  const format = FORMATS.get(shape.format);
  const read = (complain) => {
    const isWrong = format && input.value !== value && !format.fits(input.value);
    if (isWrong) complain(input, `${nameOf(place)} must be a ${shape.format}, such as ${format.example}.`);
    return input.value;
  };
  return { element: labelled(place, shape, input, format && shape.format), read };
}

function number(place, shape, value) {
  // A phone's keypad for numbers has no minus sign, and in many languages no point.
  const keypad = shape.type === "integer" && Number(stringify(shape.minimum ?? shape.exclusiveMinimum)) >= 0 && "numeric";
  const input = h("input.mono", { inputmode: keypad, autocomplete: "off", value: stringify(value) });
  const read = (complain) => {
    const typed = parsed(input.value);
    if (isNumber(typed)) return typed;
    complain(input, `${nameOf(place)} must be a number, such as 12 or 0.5.`);
    return input.value || undefined;
  };
  return { element: labelled(place, shape, input, shape.type), read };
}

function choice(place, shape, value) {
  const choices = [...(shape.choices ?? [true, false])];
  const isHeld = (each) => stringify(each) === stringify(value);
  if (!choices.some(isHeld)) choices.unshift(value);
  const input = h("select", null,
    choices.map((each) => h("option", { selected: isHeld(each) }, each === undefined ? "Choose…" : asText(each) || '""')));
  const read = (complain) => {
    if (choices[input.selectedIndex] === undefined) complain(input, `Choose a value for ${nameOf(place)}.`);
    return choices[input.selectedIndex];
  };
  return { element: labelled(place, shape, input), read };
}

/** What has no control of its own. With no `path`, it is the whole value as JSON. */
export function jsonField(place, shape, value) {
  const input = h("textarea.mono", { spellcheck: "false", autocapitalize: "off" });
  input.value = value === undefined ? "" : json(value);
  input.rows = Math.min(input.value.split("\n").length, 16);
  const read = (complain) => {
    try {
      return place.path.length || input.value.trim() ? parse(input.value) : undefined;
    } catch (error) {
      complain(input, `${place.path.length ? nameOf(place) : "This"} is not JSON: ${error.message}`);
      return input.value || undefined;
    }
  };
  return { element: labelled(place, shape, input, "JSON"), read };
}

function parsed(typed) {
  try {
    return parse(typed);
  } catch {
    return undefined;
  }
}

const nested = (place, shape, ...body) =>
  h("div.member", { role: "group", "aria-label": nameOf(place) },
    caption(place, h("span", null, place.label)),
    place.path.length > 0 && hint(shape),
    h(place.path.length ? "div.members.nested" : "div.members", null, body));

function group(place, shape, value) {
  const [described, held] = [shape.properties, value].map((holder) => new Map(entriesOf(holder ?? {})));
  const members = [...new Set([...held.keys(), ...described.keys()])].map((key) => {
    // What the value lacks stays left out even if it is required, or merely drawing the form would be an edit.
    const optional = described.has(key) && (!shape.required?.includes?.(key) || (value !== undefined && !held.has(key)));
    return [key, slot(inside(place, key), described.get(key) ?? shape.additionalProperties, held.get(key), optional)];
  });
  return {
    element: nested(place, shape, members.map(([, { element }]) => element)),
    read: (complain) =>
      objectOf(members.map(([key, { read }]) => [key, read(complain)]).filter(([, part]) => part !== undefined)),
  };
}

function list(place, shape, value) {
  const [items, rows] = [new Set(), h("div.members")];
  let made = 0;
  const edited = () => rows.dispatchEvent(new Event("input", { bubbles: true }));
  function append(held) {
    const schema = shape.prefixItems?.[items.size] ?? shape.items ?? (held === undefined && { type: typeOf(value[0]) });
    const at = inside(place, ++made);
    const onclick = () => (items.delete(item), item.element.remove(), add.focus(), edited());
    const tools = h("button.link", { onclick, "aria-label": `Remove ${nameOf(at)}` }, "Remove");
    const item = slot({ ...at, tools }, schema, held, false);
    items.add(item);
    rows.append(item.element);
    return item.element;
  }
  const onclick = () => (append().querySelector("input, textarea, select")?.focus(), edited());
  const add = h("button.link", { onclick, "aria-label": `Add an item to ${nameOf(place)}` }, "Add an item");
  membersOf(value).forEach(append);
  return { element: nested(place, shape, rows, add), read: (complain) => [...items].map(({ read }) => read(complain)) };
}

/** A member that may be null or left out says which it is. Its control is made when needed, since a schema can recur. */
function slot(place, schema, value, optional) {
  const shape = shapeOf(schema, value, place.root);
  if (!optional && !shape.nullable) return control(place, shape, value);
  const isNull = value === null && shape.nullable;
  const states = ["given", shape.nullable && "null", optional && "left out"].filter(Boolean);
  const state = h("select.presence", { "aria-label": `Whether ${nameOf(place)} is given`, oninput: () => (draw(), state.focus()) },
    states.map((name) => h("option", null, name)));
  state.value = value === undefined ? states.at(-1) : isNull ? "null" : "given";
  const preset = member(shape, "default");
  const [element, tools] = [h("div"), h("span.tools")];
  let given;
  function draw() {
    if (state.value !== "given") {
      const note = state.value === "left out" && preset !== undefined && `default: ${json(preset)}`;
      const name = h("span", null, place.label);
      return element.replaceChildren(h("div.member", null, caption({ tools: [place.tools, state] }, name, note), hint(shape)));
    }
    const start = value === undefined || isNull ? (preset ?? undefined) : value;
    given ??= control({ ...place, tools }, shapeOf(schema, start, place.root), start);
    tools.replaceChildren(...[place.tools, state].filter(Boolean));
    element.replaceChildren(given.element);
  }
  draw();
  const read = (complain) => (state.value === "given" ? given.read(complain) : state.value === "null" ? null : undefined);
  return { element, read };
}
