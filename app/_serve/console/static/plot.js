// A plot over time, as SVG. Positions are percentages, so that its text keeps its size at any width.

const SVG = "http://www.w3.org/2000/svg";
const MOST_TICKS = 4;
const TIME_LABELS = 4;
const [MINUTE, HOUR, DAY] = [60, 3600, 86400];
const ROUND_SECONDS = [1, 2, 5, 10, 15, 30, ...[1, 2, 5, 10, 15, 30].map((n) => n * MINUTE), ...[1, 2, 3, 6, 12].map((n) => n * HOUR)];

function svg(tag, attributes, ...children) {
  const element = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

const percent = (share) => `${(share * 100).toFixed(2)}%`;

/** The least of 1, 2, 5, 10, 20… at any power of ten that is at least this. */
function roundUp(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return [1, 2, 5, 10].map((factor) => factor * power).find((gap) => gap >= least);
}

const short = (number) => number.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 });

const placesOf = (fraction) => -Number(fraction.toExponential(0).split("e")[1]);

function shortTime(seconds, gap) {
  const [size, unit] = [[DAY, "d"], [HOUR, "h"], [MINUTE, "min"], [1, "s"]].find(([each]) => gap >= each) ?? [0.001, "ms"];
  return `${short(seconds / size)} ${unit}`;
}

/** Each gives the gap between an axis's ticks, from the least that will do, and a tick's label. */
export const SCALES = {
  count: { gap: (least) => roundUp(Math.max(least, 1)), label: short },
  usd: { gap: roundUp, label: (amount, gap) => `$${gap >= 1 ? short(amount) : amount.toFixed(gap >= 0.01 ? 2 : placesOf(gap))}` },
  seconds: {
    gap: (least) => (least < 1 ? roundUp(least) : (ROUND_SECONDS.find((gap) => gap >= least) ?? roundUp(least / DAY) * DAY)),
    label: shortTime,
  },
};

/** Days are UTC's, as the index keeps them. Shorter periods are named in the viewer's zone. */
export function periodName(start, step, { brief = false } = {}) {
  const [date, time] = [{ month: "short", day: "numeric" }, { hour: "numeric", minute: "2-digit" }];
  const briefly = step > HOUR ? date : time;
  const format = step === DAY ? { ...date, timeZone: "UTC" } : brief ? briefly : { ...date, ...time };
  return new Date(start * 1000).toLocaleString(undefined, format);
}

function valueAxis(ticks, gap, scale) {
  return Array.from({ length: ticks + 1 }, (_, n) => {
    const y = percent(1 - n / ticks);
    return [
      svg("line", { class: n ? "grid" : "base", x1: 0, x2: "100%", y1: y, y2: y }),
      svg("text", { x: -6, y, dy: 4, "text-anchor": "end" }, n ? scale.label(n * gap, gap) : "0"),
    ];
  });
}

function timeAxis(starts, step) {
  const unit = step > HOUR ? DAY / step : 1; // Labels that are dates must be whole days apart.
  const every = Math.ceil(starts.length / TIME_LABELS / unit) * unit;
  return starts.map((start, n) => {
    const x = percent((n + 0.5) / starts.length);
    return n % every === Math.floor(every / 2) && [
      svg("line", { class: "base", x1: x, x2: x, y1: "100%", y2: "103%" }),
      svg("text", { x, y: "100%", dy: 18, "text-anchor": "middle" }, periodName(start, step, { brief: true })),
    ];
  });
}

function bars(series, top) {
  const length = series[0].values.length;
  const stacked = Array(length).fill(0);
  return series.map(({ colour, values }) =>
    svg("g", { "data-colour": colour }, values.map((value, n) => {
      stacked[n] += value;
      const [x, y] = [(n + 0.12) / length, 1 - stacked[n] / top].map(percent);
      return value > 0 && svg("rect", { x, y, width: percent(0.76 / length), height: percent(value / top) });
    })));
}

/** A period with no value breaks the line. */
function lines(series, top) {
  return series.map(({ colour, values }) => {
    const points = values.map((value, n) => value !== null && [(n + 0.5) / values.length, 1 - value / top].map(percent));
    return svg("g", { "data-colour": colour }, points.map((point, n) => point && [
      points[n - 1] && svg("line", { x1: points[n - 1][0], y1: points[n - 1][1], x2: point[0], y2: point[1] }),
      svg("circle", { cx: point[0], cy: point[1], r: 2.5 }),
    ]));
  });
}

/** The whole height of each period, which gives its numbers to a pointer that rests on it. */
const hints = (starts, step, series) =>
  starts.map((start, n) =>
    svg("rect", { class: "hint", x: percent(n / starts.length), width: percent(1 / starts.length), height: "100%" },
      svg("title", {}, [periodName(start, step), ...series.map(({ name, texts }) => `${name}: ${texts[n]}`)].join("\n"))));

/** A series is `{name, colour, values, texts}`. Bars are stacked. Returns null if there is nothing to draw. */
export function plot({ label, starts, step, series, scale, asLines }) {
  const heightAt = (n) => {
    const values = series.map((each) => each.values[n] ?? 0);
    return asLines ? Math.max(...values) : values.reduce((sum, value) => sum + value, 0);
  };
  const peak = Math.max(...starts.map((_, n) => heightAt(n)));
  if (!(peak > 0)) return null;
  const gap = scale.gap(peak / MOST_TICKS);
  const ticks = Math.ceil(peak / gap);
  return svg("svg", { role: "img", "aria-label": label },
    hints(starts, step, series), valueAxis(ticks, gap, scale), timeAxis(starts, step), (asLines ? lines : bars)(series, ticks * gap));
}
