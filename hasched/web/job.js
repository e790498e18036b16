// One job: what it asked for and used, its event log, why it waits, its output, and the buttons that act on it.

import { actions } from "./actions.js";
import { get, session } from "./client.js";
import { badge, dim, duration, fill, h, moment, notice, number, panel, size } from "./dom.js";
import { nameOf, progress, wrapped } from "./jobs.js";
import { output } from "./output.js";
import { overTime, steps, summary } from "./use.js";

export function job(id, _, again) {
  const [title, body] = [h("div.row.grow"), h("div.stack")];
  const [log, use] = [output(id), overTime(id, again)];
  const { buttons, problem, offer } = actions(id, again);

  async function refresh() {
    const job = await get(`jobs/${id}`);
    const why = ["pending", "held"].includes(job.state) && (await get(`jobs/${id}/why`).catch(() => null));
    const summed = job.array && (await get(`jobs/${id}/summary`).catch(() => null));
    const { user, role } = session.caller;
    const own = role === "admin" || (role === "user" && user === job.user);
    fill(title, h("h1", {}, dim(`${job.label} `), nameOf(job)), badge(job.state), job.stopping && dim("stopping"));
    const details = h("div.pair", {}, panel("Details", facts(job)), panel("Events", eventLog(job)));
    fill(body, why?.reason && waiting(why), details, summed && summary(summed), steps(job));
    offer(job, own);
    if (own && job.attempt > 0) log.follow(job.attempt);
    await use.refresh(job);
  }

  const node = h("div.stack", {}, h("div.row", {}, title, buttons), problem, body, use.node, log.node);
  return { node, refresh, close: log.close };
}

function waiting({ reason, position, queue, estimated_start, order }) {
  const place = position !== null && `It is number ${number(position)} in the queue ${queue}${order ? `, by ${order}` : ""}. `;
  const start = estimated_start !== null && `Estimated start: ${moment(estimated_start)}.`;
  return notice("amber", "Why it waits", reason.text, h("div.dim", {}, place, start));
}

function eventLog(job) {
  return h("ol.events", {}, job.story.map(({ time, text }) => h("li", {}, h("time", {}, moment(time)), text)));
}

const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const counted = (count, noun) => count > 0 && `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
const link = (id) => h("a", { href: `#/jobs/${id}` }, `${id} `);

function allocated({ host, tasks, gpus }) {
  const used = gpus.length ? `, GPU ${gpus.map(({ index }) => index).join(" ")}` : "";
  return `${host} (${counted(tasks, "task")}${used})`;
}

function facts(job) {
  const asked = [counted(job.tasks, "task"), counted(job.cpus, "CPU"), job.mem_mb && size(job.mem_mb), counted(job.gpus, "GPU")];
  const rows = {
    Command: h("code", {}, wrapped(job) ?? job.command.map(quote).join(" ")),
    Line: job.entry,
    Image: job.spec.container,
    User: job.user,
    Queue: job.queue,
    Project: job.project,
    Folder: job.cwd,
    Resources: asked.filter(Boolean).join(", "),
    Request: job.spec.requests.join("\n"),
    Elements: job.array && h("a", { href: `#/jobs?ids=${job.id}&expand=1` }, progress(job.array)),
    Array: job.parent && link(job.parent),
    "Waits for": job.waits_for.length && job.waits_for.map((dependency) => link(dependency.job)),
    Hosts: job.allocation.map(allocated).join("\n"),
    "Ran for": job.started !== null && duration(job.elapsed),
    "Time limit": job.time_limit && duration(job.time_limit),
    "Exit code": job.exit_code !== null && String(job.exit_code),
    Reason: !["pending", "held"].includes(job.state) && job.reason,
    "Peak memory": job.peak_mem_mb && size(job.peak_mem_mb),
    "CPU time": job.cpu_seconds && duration(job.cpu_seconds),
    Comment: job.comment,
  };
  const given = Object.entries(rows).filter(([, value]) => value);
  return h("dl", {}, given.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}
