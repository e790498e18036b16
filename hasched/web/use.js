// What a job has used: its CPU and memory over time against its request, its steps, and the summary of an array.

import { lines } from "./charts.js";
import { get } from "./client.js";
import { badge, choice, dim, duration, empty, fill, h, number, panel, size, table } from "./dom.js";

const MOST_HOSTS = 100;

export function overTime(id, again) {
  const node = h("div.stack", { hidden: "" });
  let host = "";
  // What has ended is fetched once.
  let settled = "";

  async function refresh(job) {
    node.hidden = Boolean(job.array) || job.started === null;
    const hosts = job.allocation.slice(0, MOST_HOSTS).map((share) => share.host);
    if (!hosts.includes(host)) host = hosts[0];
    const asked = `${job.attempt} ${host}`;
    if (node.hidden || settled === asked) return;
    const answer = await get(`jobs/${id}/samples`, { host }).catch((error) => ({ problem: error.message }));
    settled = job.ended !== null && !answer.problem ? asked : "";
    const pick = (event) => {
      host = event.target.value;
      again();
    };
    const picker = hosts.length > 1 && choice("Host", Object.fromEntries(hosts.map((name) => [name, name])), host, pick);
    fill(node, picker && h("div.row", {}, dim("On"), picker), charts(job, answer));
  }

  return { node, refresh };
}

function charts(job, { problem, samples, cpus, mem_mb }) {
  if (problem || !samples.length) {
    const why = job.ended === null ? "No sample yet." : "It ran too briefly, or its host no longer has the samples.";
    return panel("CPU and memory", empty(problem ?? why));
  }
  // A sample stands for the time since the one before.
  const points = [{ ...samples[0], seconds: 0 }, ...samples];
  const times = points.map(({ seconds }) => job.started + seconds);
  const [unit, scale] = Math.max(mem_mb, ...points.map((point) => point.mem_mb)) >= 4096 ? ["GiB", 1024] : ["MiB", 1];
  const chart = (label, tone, used, asked, text) =>
    lines(label, times, [
      { name: "used", tone, values: points.map(used) },
      ...(asked ? [{ name: `asked for: ${text}`, tone: "grey", bound: true, values: points.map(() => asked) }] : []),
    ]);
  return h(
    "div.pair",
    { id: "use" },
    panel("CPUs", chart("Busy CPUs over time", "blue", (point) => point.cpus, cpus, number(cpus))),
    panel(["Memory ", dim(unit)], chart("Memory over time", "violet", (point) => point.mem_mb / scale, mem_mb / scale, size(mem_mb))),
  );
}

export function steps({ id, started, elapsed, steps: { count, records } }) {
  const columns = {
    Step: (step) => `${id}.${step.number}`,
    Name: (step) => h("span", { title: step.name }, step.name),
    State: (step) => badge(step.state),
    ">Exit code": (step) => (step.ended === null ? "" : String(step.signal ? 128 + step.signal : step.exit_code)),
    Hosts: (step) => step.hosts,
    ">Tasks": (step) => number(step.tasks),
    ">CPUs": (step) => number(step.cpus),
    ">Ran for": (step) => duration(Math.max(0, (step.ended ?? started + elapsed) - step.started)),
    ">CPU time": (step) => step.used && duration(step.used.cpu_seconds),
    ">Peak memory": (step) => step.used && size(step.used.peak_kb / 1024),
  };
  const part = records.length < count && dim(` ${number(records.length)} of ${number(count)}`);
  return records.length > 0 && panel(["Steps", part], table(columns, records));
}

export function summary({ failures, run_time, peak_mem_mb, asked_mem_mb, advice_options, advice_is_guess }) {
  const example = ({ id, label, entry }) => h("div", { title: entry }, h("a", { href: `#/jobs/${id}` }, label), " ", dim(entry));
  const columns = {
    ">Elements": (group) => number(group.count),
    Cause: (group) => group.text,
    "Such as": (group) => group.examples.map(example),
  };
  const spread = (figures, word) => figures && `${word(figures.least)} to ${word(figures.most)}, median ${word(figures.median)}`;
  const rows = [
    ["Run time", spread(run_time, duration)],
    ["Peak memory", peak_mem_mb && spread(peak_mem_mb, size) + (asked_mem_mb ? `, of ${size(asked_mem_mb)} asked for` : "")],
    ["Right request", advice_options && [h("code", {}, advice_options), advice_is_guess && dim(" (a guess, since some ran out)")]],
  ].filter(([, value]) => value);
  const use = h("dl", {}, rows.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
  return h("div.pair", {}, panel("Failures", table(columns, failures, "None.")), rows.length > 0 && panel("Use", use));
}
