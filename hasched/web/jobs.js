// The job table. The leader filters and pages, so the browser only ever holds one page.

import { get, session } from "./client.js";
import { badge, choice, dim, duration, fill, h, moment, number, table } from "./dom.js";

const PAGE = 50;
// A page may come back short when the leader has scanned its bound of rows. So many more are asked for in a row.
const MOST_REQUESTS = 60;
const STATES = ["active", "pending", "held", "running", "suspended", "ended", "done", "failed", "timeout", "cancelled", "lost"];
const PROGRESS = ["done", "failed", "timeout", "lost", "cancelled", "running", "suspended", "pending", "held"];

export const mine = (id, filter, again) => jobs(id, filter, again, "mine");

export function jobs(_, filter, again, section = "jobs") {
  let cursors = [""];
  let next = null;
  let typing;
  const narrow = (name, value) => {
    if (value) filter.set(name, value);
    else filter.delete(name);
    history.replaceState(null, "", `#/${section}?${filter}`);
    cursors = [""];
    again();
  };
  const search = h("input.grow", {
    type: "search",
    placeholder: "Search by id, name, user, queue or project",
    value: filter.get("search") ?? "",
    maxlength: 256,
    oninput() {
      clearTimeout(typing);
      typing = setTimeout(() => narrow("search", search.value.trim()), 200);
    },
  });
  const state = filter.get("state") ?? "";
  const states = { "": "Any state", ...Object.fromEntries([...STATES, state].filter(Boolean).map((s) => [s, s])) };
  const scope = ["queue", "host", "user", "ids"].filter((name) => filter.has(name));
  const turn = (change) => () => {
    change();
    newer.disabled = older.disabled = true;
    again();
  };
  const newer = h("button", { id: "newer", disabled: "", onclick: turn(() => cursors.pop()) }, "Newer");
  const older = h("button", { id: "older", disabled: "", onclick: turn(() => cursors.push(next)) }, "Older");
  const [list, position] = [h("section.panel"), h("span.dim.grow")];

  async function refresh() {
    const asked = () => `${filter} ${cursors}`;
    const before = asked();
    const whose = section === "mine" ? [["user", session.caller.user]] : [];
    const page = await fetchPage(new URLSearchParams([...filter, ...whose]), cursors.at(-1), () => asked() === before);
    if (asked() !== before) return;
    next = page.next;
    fill(list, table(COLUMNS, page.rows, next ? "Nothing yet. Older searches further." : "No job matches."));
    fill(position, `Page ${cursors.length}`);
    [newer.disabled, older.disabled] = [cursors.length === 1, next === null];
  }

  const controls = [
    search,
    choice("State", states, state, (event) => narrow("state", event.target.value)),
    scope.map((name) => h("a.badge", { href: "#/jobs", title: "Show all jobs" }, `${name}: ${filter.get(name)} ×`)),
  ];
  return { node: h("div.stack", {}, h("div.row", {}, controls), list, h("div.row", {}, position, newer, older)), refresh };
}

async function fetchPage(filter, cursor, wanted) {
  const rows = [];
  for (let count = 0; count < MOST_REQUESTS && cursor !== null && rows.length < PAGE && wanted(); count++) {
    const query = { ...Object.fromEntries(filter), order: "desc", reasons: 1, limit: PAGE - rows.length, cursor };
    // The jobs on a host are elements of arrays, not the arrays themselves.
    const page = await get("jobs", filter.has("host") ? { ...query, expand: 1 } : query);
    rows.push(...page.jobs);
    cursor = page.next;
  }
  return { rows, next: cursor };
}

export function progress({ counts, size }) {
  const present = Object.entries(counts).filter(([, count]) => count);
  present.sort(([a], [b]) => PROGRESS.indexOf(a) - PROGRESS.indexOf(b));
  const part = ([state, count]) => {
    const bar = h(`i.${state}`);
    bar.style.width = `${((100 * count) / size).toFixed(1)}%`;
    return bar;
  };
  const text = present.map(([state, count]) => `${number(count)} ${state}`).join(", ");
  return h("span.gauge", { title: text }, h("span.dim", {}, text), h("span.meter.parts", {}, present.map(part)));
}

// The line that `sbatch --wrap` was given. Only its owner and admins are sent it.
export const wrapped = (job) => job.as_given.find((item) => item.startsWith("wrap="))?.slice("wrap=".length);
export const nameOf = (job) => (job.name === "wrap" && wrapped(job)) || job.name;

function remark(job) {
  if (job.array) return progress(job.array);
  const text = [job.entry, job.reason || job.allocation.map(({ host }) => host).join(", ")].filter(Boolean).join("; ");
  return h("span.dim", { title: text }, text);
}

const COLUMNS = {
  Id: (job) => h("a", { href: `#/jobs/${job.id}` }, job.array ? `${job.id}_[${job.array.indexes}]` : job.label),
  Name: (job) => h("span", { title: nameOf(job) }, nameOf(job)),
  State: (job) => badge(job.state),
  User: (job) => job.user,
  Queue: (job) => job.queue,
  ">CPUs": (job) => number(job.cpus),
  ">GPUs": (job) => (job.gpus ? number(job.gpus) : ""),
  ">Ran for": (job) => (job.started === null ? "" : duration(job.elapsed)),
  Submitted: (job) => dim(moment(job.submitted)),
  "Hosts or reason": remark,
};
