// The two kinds of chart: lines over time, and ranked bars.

import { empty, h, meter, moment, number, svg } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [620, 180, 42, 26, 8, 22];

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].find((step) => step * power >= value) * power;
}

// Each of `series` is {name, tone, values}, with a value for each of `times`. One that is a `bound` is dashed.
export function lines(label, times, series) {
  const top = roundUp(Math.max(0.02, ...series.flatMap(({ values }) => values)));
  const span = times.at(-1) - times[0];
  const x = (index) => (LEFT + ((WIDTH - LEFT - RIGHT) * (times[index] - times[0])) / span).toFixed(1);
  const y = (value) => (HEIGHT - BOTTOM - ((HEIGHT - TOP - BOTTOM) * value) / top).toFixed(1);
  const grid = [0, top / 2, top].map((value) => [
    svg("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: y(value), y2: y(value) }),
    svg("text", { x: LEFT - 8, y: y(value), dy: 4, "text-anchor": "end" }, number(value)),
  ]);
  const clock = span > 86400 ? { month: "short", day: "numeric" } : { timeStyle: span < 600 ? "medium" : "short" };
  const marks = [0, 1, 2, 3, 4].map((quarter) => {
    const index = Math.round((quarter * (times.length - 1)) / 4);
    return svg("text", { x: x(index), y: HEIGHT - 4, "text-anchor": "middle" }, moment(times[index], clock));
  });
  const curves = series.map(({ tone, values, bound }) => {
    const path = `M${values.map((value, index) => `${x(index)},${y(value)}`).join("L")}`;
    if (bound) return svg("g", { class: tone }, svg("path", { class: "line bound", d: path }));
    const area = svg("path", { class: "area", d: `${path}V${y(0)}H${LEFT}Z` });
    return svg("g", { class: tone }, area, svg("path", { class: "line", d: path }));
  });
  const frame = { class: "chart", viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label };
  const legend = h("div.legend", {}, series.map(({ name, tone }) => h(`span.${tone}`, {}, name)));
  return [svg("svg", frame, grid, marks, curves), legend];
}

// `rows` are [name, value]. Beyond `most`, the smallest share one bar.
export function bars(rows, tone, most = 15) {
  const ranked = rows.filter(([, value]) => value > 0).sort((a, b) => b[1] - a[1]);
  if (!ranked.length) return empty("None in this period.");
  const rest = ranked.splice(most);
  if (rest.length) ranked.push([`${rest.length} others`, rest.reduce((total, [, value]) => total + value, 0)]);
  const top = Math.max(...ranked.map(([, value]) => value));
  const bar = ([name, value]) => [h("span", {}, name), meter(value, top, tone), h("span.number", {}, number(value))];
  return h("div.bars", {}, ranked.map(bar));
}
