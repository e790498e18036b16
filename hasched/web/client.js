// Calls to the API. The token lives in this tab's session storage and travels only in a header, so no other site can
// make the browser use it.

import { challenge, needsProof } from "./proof.js";

const PATIENCE_MS = 30000;

let token = sessionStorage.getItem("token");
let unproven = 0;

export const session = {
  get token() {
    return token;
  },
  set token(value) {
    token = value;
    if (value) sessionStorage.setItem("token", value);
    else sessionStorage.removeItem("token");
  },
  caller: null,
};

// A browser allows six connections to a host, over all its tabs and the pages that it keeps for the back button. So a
// page that goes out of sight drops its reads, which may be streams and long polls.
let inSight = new AbortController();
function dropReads() {
  inSight.abort();
  inSight = new AbortController();
}
addEventListener("pagehide", dropReads);
document.addEventListener("visibilitychange", () => document.hidden && dropReads());

export class Failure extends Error {
  // A status of 0 means that the controller did not answer.
  constructor(status, body) {
    super(body?.error?.message ?? "the controller did not answer");
    this.status = status;
    this.body = body;
  }
}

// A reload would run whatever then listens on the port. So the token is kept only in memory while the controller is away.
async function authorizationOf(secret, signal) {
  if (!needsProof) return `Bearer ${secret}`;
  const { authorization, status } = await challenge(secret, signal).catch(() => ({}));
  if (authorization) {
    if (unproven) session.token = token;
    unproven = 0;
    return authorization;
  }
  if (!signal.aborted && ++unproven > 1) sessionStorage.removeItem("token");
  if (status === 401) throw new Failure(401, { error: { message: "the token is unknown, has expired or was revoked" } });
  throw new Failure(0);
}

export async function request(path, { query = {}, body, signal = AbortSignal.timeout(PATIENCE_MS) } = {}) {
  const given = Object.entries(query).filter(([, value]) => value != null && value !== "");
  const headers = {};
  if (body) headers["Idempotency-Key"] = `auto-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
  const options = body
    ? { method: "POST", headers, body: JSON.stringify(body), signal }
    : { headers, signal: AbortSignal.any([inSight.signal, signal].filter(Boolean)) };
  headers.Authorization = await authorizationOf(session.token, options.signal);
  const response = await fetch(`v1/${path}?${new URLSearchParams(given)}`, options).catch(() => {
    throw new Failure(0);
  });
  if (!response.ok) throw new Failure(response.status, await response.json().catch(() => null));
  return response;
}

export const get = async (path, query) => (await request(path, { query })).json();
export const post = async (path, body) => (await request(path, { body })).json();
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

// Calls `changed` whenever the cluster's state moves, and whenever the stream ends, since that may be a failover.
export async function watch(changed) {
  for (;;) {
    if (session.token && !document.hidden) {
      try {
        const reader = (await request("events", { query: { kinds: "tick" }, signal: null })).body.getReader();
        for (let piece; !(piece = await reader.read()).done; ) {
          if (new TextDecoder().decode(piece.value).includes("event:")) changed();
        }
      } catch {
        // The refresh that follows shows what is wrong.
      }
      changed();
    }
    await sleep(1000);
  }
}
