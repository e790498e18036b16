// Allocated CPU-hours and GPU-hours, over time and by user, project or queue.

import { bars, lines } from "./charts.js";
import { get } from "./client.js";
import { choice, dim, fill, h, number, panel } from "./dom.js";

const [HOUR, DAY] = [3600, 86400];
const PERIODS = {
  hour: { name: "Last hour", span: HOUR, step: 60, each: "minute" },
  day: { name: "Last 24 hours", span: DAY, step: HOUR, each: "hour" },
  week: { name: "Last 7 days", span: 7 * DAY, step: 6 * HOUR, each: "6 hours" },
  month: { name: "Last 30 days", span: 30 * DAY, step: DAY, each: "day" },
  year: { name: "Last 52 weeks", span: 364 * DAY, step: 7 * DAY, each: "week" },
};
const KINDS = [["CPU-hours", "cpu_hours", "blue"], ["GPU-hours", "gpu_hours", "violet"]];
// A report adds up the history, so it is not made again for every change.
const FRESH_SECONDS = 30;

export function usage(_, __, again) {
  const chosen = { period: "week", by: "user" };
  const charts = h("div.pair");
  let shownAt = 0;
  const pick = (name) => (event) => {
    chosen[name] = event.target.value;
    shownAt = 0;
    again();
  };

  async function refresh(status) {
    if (Math.abs(status.time - shownAt) < FRESH_SECONDS) return;
    const { period, by } = chosen;
    const { span, step, each } = PERIODS[period];
    const to = Math.ceil(status.time);
    const [overTime, byGroup] = await Promise.all([
      get("usage", { from: to - span, to, step, by: "none" }),
      get("usage", { from: to - span, to, by }),
    ]);
    if (period === chosen.period && by === chosen.by) shownAt = status.time;
    const periods = new Map(overTime.rows.map((row) => [row.to, row]));
    const ends = overTime.edges.slice(1);
    fill(
      charts,
      KINDS.map(([name, field, tone]) => {
        const values = ends.map((end) => periods.get(end)?.[field] ?? 0);
        const groups = byGroup.rows.map((row) => [row[by] || "(none)", row[field]]);
        const total = dim(` ${number(byGroup[field])} in all`);
        const curve = lines(name, ends, [{ name: `${name} each ${each}`, tone, values }]);
        return h("div.stack", {}, panel([name, total], curve), panel(`${name} by ${by}`, bars(groups, tone)));
      }),
    );
  }

  const periods = Object.fromEntries(Object.entries(PERIODS).map(([key, { name }]) => [key, name]));
  const controls = [
    choice("Period", periods, chosen.period, pick("period")),
    choice("Group", { user: "By user", project: "By project", queue: "By queue" }, chosen.by, pick("by")),
  ];
  return { node: h("div.stack", {}, h("div.row", {}, controls), charts), refresh };
}
