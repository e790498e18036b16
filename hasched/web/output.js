// The end of a job's output, followed by long polls from a byte offset, so that it carries on across a failover.

import { request, sleep } from "./client.js";
import { choice, fill, h } from "./dom.js";

const TAIL_BYTES = 64 * 1024;
const KEPT_CHARACTERS = 200000;
const COLOUR_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

export function output(id) {
  let [attempt, stream, reading] = [0, "stdout", null];
  const [text, remark] = [h("pre.output", { id: "output" }), h("span.dim.grow")];
  const streams = choice("Stream", { stdout: "stdout", stderr: "stderr" }, stream, (event) => {
    stream = event.target.value;
    restart();
  });
  const node = h("section.panel", { hidden: "" }, h("div.row", {}, h("b", {}, "Output"), remark, streams), text);

  function restart() {
    reading?.abort();
    reading = new AbortController();
    node.hidden = false;
    text.replaceChildren();
    read(reading.signal);
  }

  function append(more) {
    const atEnd = text.scrollHeight - text.scrollTop - text.clientHeight < 30;
    text.append(more.replace(COLOUR_CODES, ""));
    if (text.textContent.length > KEPT_CHARACTERS) text.textContent = text.textContent.slice(-KEPT_CHARACTERS / 2);
    if (atEnd) text.scrollTop = text.scrollHeight;
  }

  async function read(signal) {
    const decoder = new TextDecoder();
    let [offset, expected] = [-TAIL_BYTES, 0];
    for (let ended = false; !ended && !signal.aborted; await sleep(document.hidden ? 2000 : 200)) {
      try {
        const query = { attempt, stream, offset, limit: TAIL_BYTES, wait: document.hidden ? 0 : 20 };
        const response = await request(`jobs/${id}/logs`, { query, signal });
        const data = await response.arrayBuffer();
        const header = (name) => response.headers.get(`X-Hasched-${name}`);
        const start = Number(header("Offset"));
        if (start > expected) append(`\n[${(start - expected).toLocaleString()} bytes are not shown]\n`);
        ended = header("Ended") === "true";
        if (data.byteLength || ended) append(decoder.decode(data, { stream: !ended }));
        expected = start + data.byteLength;
        // A job that writes faster than this reads is followed at its end.
        offset = Number(header("Size")) - expected > TAIL_BYTES ? -TAIL_BYTES : expected;
        fill(remark, `attempt ${attempt} on ${header("Host")}${ended ? "" : ", live"}`);
      } catch (error) {
        if (signal.aborted) return;
        if (!document.hidden) fill(remark, error.message);
        await sleep(3000);
      }
    }
  }

  return {
    node,
    close: () => reading?.abort(),
    follow(latest) {
      if (latest === attempt) return;
      attempt = latest;
      restart();
    },
  };
}
