// The first page: load, throughput, controllers, queues and workers.

import { lines } from "./charts.js";
import { get } from "./client.js";
import { badge, dim, duration, fill, h, jobsLink, meter, notice, number, panel, sum, table } from "./dom.js";
import { workerTable } from "./workers.js";

const WORKERS_SHOWN = 8;

export function overview() {
  const node = h("div.stack");
  async function refresh(status) {
    const [{ queues }, { workers, totals }, throughput] = await Promise.all([
      get("queues"),
      get("workers", { limit: WORKERS_SHOWN }),
      get("throughput"),
    ]);
    const more = status.workers.length > workers.length && h("a", { href: "#/workers" }, ` all ${status.workers.length}`);
    fill(
      node,
      status.warnings.length > 0 && notice("amber", "Needs attention", status.warnings.map((text) => h("div", {}, text))),
      tiles(status.jobs, totals),
      h("div.pair", {}, panel(["Throughput ", dim("jobs a second")], chart(throughput)), controllers(status)),
      panel("Queues", queueTable(queues)),
      panel(["Workers", more], workerTable(workers)),
    );
  }
  return { node, refresh };
}

function tiles(jobs, totals) {
  const count = (title, tone, ...states) => {
    const value = number(sum(states, (state) => jobs[state]));
    return h(`a.panel.tile.${tone}`, { href: `#/jobs?state=${states}` }, dim(title), h("b", {}, value));
  };
  const load = (title, tone, used, total) => {
    const value = h("b", {}, number(used), dim(` / ${number(total)}`));
    return h(`a.panel.tile.${tone}`, { href: "#/workers" }, dim(title), value, meter(used, total, tone));
  };
  return h(
    "div.tiles",
    {},
    count("Running", "blue", "running"),
    count("Pending", "amber", "pending"),
    count("Held", "violet", "held"),
    count("Done", "green", "done"),
    count("Failed", "red", "failed", "timeout", "lost"),
    load("CPUs in use", "blue", totals.used_cpus, totals.cpus),
    load("GPUs in use", "violet", totals.used_gpus, totals.gpus),
  );
}

function chart({ start, step, submitted, ended }) {
  const rate = (counts) => counts.map((count) => count / step);
  return lines("Jobs submitted and ended each second", submitted.map((_, index) => start + index * step), [
    { name: "submitted", tone: "blue", values: rate(submitted) },
    { name: "ended", tone: "green", values: rate(ended) },
  ]);
}

function controllers({ controllers, scheduler, config_version }) {
  const columns = {
    Name: (member) => h("b", {}, member.name),
    Role: (member) => badge(member.role),
    ">Term": (member) => number(member.term),
    ">Applied": (member) => number(member.applied),
    ">Lag": (member) => (member.lag === null ? dim("unknown") : number(member.lag)),
    ">Clock skew": (member) => (member.clock_skew === null ? dim("unknown") : `${+member.clock_skew.toFixed(1)}s`),
    Version: (member) => member.version,
  };
  const round = scheduler.last_round_age === null ? "No round yet" : `Last round ${duration(scheduler.last_round_age)} ago`;
  return panel("Controllers", table(columns, controllers), h("p.dim", {}, `${round} · config version ${config_version}`));
}

function queueTable(queues) {
  const count = (state) => (queue) => jobsLink({ queue: queue.name, state }, number(queue.jobs[state]));
  const columns = {
    Name: (queue) => [h("b", {}, queue.name), queue.default && dim(" default")],
    State: (queue) => badge(queue.open ? "open" : "closed"),
    Description: (queue) => dim(queue.description),
    ">Priority": (queue) => String(queue.priority),
    ">Longest job": (queue) => (queue.max_time === null ? dim("no limit") : duration(queue.max_time)),
    ">Running": count("running"),
    ">Pending": count("pending"),
    ">Held": count("held"),
  };
  return table(columns, queues, "No queues.");
}
