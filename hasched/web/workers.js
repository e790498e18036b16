// Workers, with what is allocated on each of them and on each GPU.

import { get } from "./client.js";
import { badge, dim, fill, h, jobsLink, meter, number, panel, size, table } from "./dom.js";

const SHOWN = 200;

export function workers(_, __, again) {
  const search = h("input.grow", { type: "search", placeholder: "Search workers by name", oninput: again });
  const list = h("div");
  async function refresh() {
    const { workers, totals } = await get("workers", { search: search.value.trim(), limit: SHOWN });
    const cut = totals.workers > workers.length && dim(` the first ${SHOWN} of ${number(totals.workers)}`);
    fill(list, panel(["Workers", cut], workerTable(workers)));
  }
  return { node: h("div.stack", {}, h("div.row", {}, search), list), refresh };
}

export function workerTable(workers) {
  const gauge = (used, total, show) => h("span.gauge", {}, `${show(used)} / ${show(total)}`, meter(used, total));
  const columns = {
    Name: (worker) => h("b", {}, worker.name),
    State: (worker) => [badge(worker.state), worker.drain && dim(` ${worker.drain}`)],
    CPUs: (worker) => gauge(worker.used_cpus, worker.cpus, number),
    Memory: (worker) => gauge(worker.used_mem_mb, worker.mem_mb, size),
    GPUs: (worker) => (worker.gpus.length ? h("span.gpus", {}, worker.gpus.map(gpu)) : dim("none")),
    ">Jobs": (worker) => jobsLink({ host: worker.name, state: "running,suspended" }, number(worker.jobs)),
  };
  return table(columns, workers, "No workers.");
}

function gpu({ index, model, used_percent, jobs }) {
  const use = jobs.length ? `${used_percent}% allocated to job ${jobs.join(", ")}` : "free";
  return meter(used_percent, 100, "violet", `GPU ${index} ${model}: ${use}`);
}
