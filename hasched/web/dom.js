// Building blocks of the pages. Text only ever enters the page as text nodes, so nothing that a user wrote is markup.

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined && value !== false) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(2).filter((child) => child != null && child !== false && child !== "");

// `tag` may carry classes, as in "div.panel".
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  return build(document.createElement(name), { class: classes.join(" ") || undefined, ...attributes }, children);
}

export function svg(name, attributes = {}, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);
}

// Changes only the nodes that differ, so that a refresh keeps the selection, the focus and a click under way.
export function fill(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  wanted.forEach((node, position) => {
    const old = parent.childNodes[position];
    if (!old) parent.append(node);
    else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (!old.isEqualNode(node)) fill(old, [...node.childNodes]);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

export const dim = (text) => h("span.dim", {}, text);
export const badge = (word) => h(`span.badge.${word}`, {}, word);
export const panel = (title, ...body) => h("section.panel", {}, h("h2", {}, title), body);
export const empty = (text) => h("p.empty", {}, text);
export const notice = (tone, title, ...body) => h(`div.notice.${tone}`, {}, h("strong", {}, title), body);
export const jobsLink = (filter, text) => h("a", { href: `#/jobs?${new URLSearchParams(filter)}` }, text);

export function meter(used, total, tone = "blue", title = undefined) {
  const bar = h("i");
  bar.style.width = `${total ? Math.min(100, (100 * used) / total).toFixed(1) : 0}%`;
  return h(`span.meter.${tone}`, { title }, bar);
}

export function choice(label, options, value, onchange) {
  const items = Object.entries(options).map(([key, text]) => h("option", { value: key, selected: key === value }, text));
  return h("select", { "aria-label": label, onchange }, items);
}

// `columns` maps each heading to a function of the row. A heading that starts with ">" is aligned right.
export function table(columns, rows, nothing) {
  if (!rows.length) return empty(nothing);
  const entries = Object.entries(columns);
  const kind = (heading) => (heading.startsWith(">") ? ".number" : "");
  const head = entries.map(([heading]) => h(`th${kind(heading)}`, {}, heading.replace(">", "")));
  const line = (row) => h("tr", {}, entries.map(([heading, cell]) => h(`td${kind(heading)}`, {}, cell(row))));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows.map(line))));
}

export const sum = (items, value = (item) => item) => items.reduce((total, item) => total + value(item), 0);
export const number = (value = 0) => value.toLocaleString(undefined, { maximumFractionDigits: value < 100 ? 2 : 0 });

export function size(mebibytes) {
  const [unit, scale] = mebibytes >= 2 ** 20 ? ["T", 2 ** 20] : mebibytes >= 1024 ? ["G", 1024] : ["M", 1];
  return `${+(mebibytes / scale).toFixed(1)}${unit}`;
}

export function duration(seconds) {
  if (seconds < 10) return `${+seconds.toFixed(seconds < 1 ? 2 : 1)}s`;
  const whole = Math.round(seconds);
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const first = parts.findIndex(([count]) => count >= 1);
  const shown = parts.slice(first, first + 2).filter(([count]) => count >= 1);
  return shown.map(([count, unit]) => `${Math.floor(count)}${unit}`).join(" ");
}

export function moment(seconds, style = { dateStyle: "medium", timeStyle: "medium" }) {
  return seconds == null ? "" : new Date(seconds * 1000).toLocaleString(undefined, { hourCycle: "h23", ...style });
}
