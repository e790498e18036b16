// The buttons that act on one job, or on the elements of an array.

import { post } from "./client.js";
import { fill, h, notice } from "./dom.js";

const FAILED = ["failed", "timeout", "lost"];
const LIVE = ["running", "suspended"];
const ENDED = ["done", "cancelled", ...FAILED];
const has = (job, states) => states.some((state) => (job.array ? job.array.counts[state] : job.state === state));

// Each is offered for jobs in its `states`. One that ends or repeats work `asks` first.
const ACTIONS = {
  hold: { label: "Hold", done: "held", states: ["pending"], send: (ids) => post("jobs/hold", { ids }) },
  release: { label: "Release", done: "released", states: ["held"], send: (ids) => post("jobs/release", { ids }) },
  "requeue-failed": {
    label: "Requeue failed",
    done: "requeued",
    states: FAILED,
    send: (ids) => post("jobs/requeue", { ids, states: FAILED }),
    forArrays: true,
    asks: (id) => `Run the failed elements of ${id} again?`,
  },
  requeue: {
    label: "Requeue",
    done: "requeued",
    states: [...LIVE, ...ENDED],
    send: (ids) => post("jobs/requeue", { ids }),
    asks: (id) => `Run all of job ${id} again? What is running is stopped first.`,
  },
  cancel: {
    label: "Cancel job",
    done: "cancelled",
    states: ["pending", "held", ...LIVE],
    send: (ids) => post("jobs/cancel", { ids }),
    asks: (id) => `Cancel job ${id}?`,
  },
};

export function actions(id, again) {
  const problem = h("div", { hidden: "" });

  async function act({ send, asks, done }) {
    if (asks && !confirm(asks(id))) return;
    const refusal = await send([id]).then(
      ({ skipped }) => Object.values(skipped)[0],
      (error) => error.message,
    );
    problem.hidden = !refusal;
    fill(problem, notice("red", `Not ${done}`, refusal));
    again();
  }

  const buttons = Object.entries(ACTIONS).map(([name, action]) =>
    h(name === "cancel" ? "button.danger" : "button", { id: name, hidden: "", onclick: () => act(action) }, action.label),
  );

  function offer(job, own) {
    for (const button of buttons) {
      const { states, forArrays } = ACTIONS[button.id];
      button.hidden = !own || !has(job, states) || (forArrays && !job.array);
    }
  }

  return { buttons, problem, offer };
}
