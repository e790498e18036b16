// Signing in, routing by the URL's fragment, and the one loop that keeps the open page current.
//
// A page is a function of (id, query, again) that returns {node, refresh(status), close()}. It calls `again` to be
// refreshed at once. While the leader cannot be asked, the page is greyed out under a banner that says why.

import { Failure, get, session, sleep, watch } from "./client.js";
import { fill, h, notice } from "./dom.js";
import { job } from "./job.js";
import { jobs, mine } from "./jobs.js";
import { overview } from "./overview.js";
import { usage } from "./usage.js";
import { workers } from "./workers.js";

const PAGES = { "": overview, mine, jobs, workers, usage };
const IDLE_MS = 5000;
const RETRY_MS = 1000;
const element = (id) => document.getElementById(id);

let page = null;
let controllers = [];
let due = false;
// No page has been chosen since the link was opened or the token was given.
let landing = !location.hash;
let wake = () => {};

function again() {
  due = true;
  wake();
}

function route() {
  const linked = new URLSearchParams(location.hash.slice(1)).get("token");
  if (linked) {
    [session.token, session.caller] = [linked, null];
    history.replaceState(null, "", "#/");
    landing = true;
  }
  if (!session.token) return signIn();
  const [path, query] = location.hash.slice(2).split("?");
  const [section, id] = path.split("/");
  const open = section === "jobs" && /^[0-9_]+$/.test(id) ? job : Object.hasOwn(PAGES, section) ? PAGES[section] : overview;
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  show(open(id, new URLSearchParams(query), again));
}

function show(next) {
  page?.close?.();
  page = next;
  element("page").replaceChildren(page.node);
  element("sign-out").hidden = !session.token;
  again();
}

function signIn(why) {
  session.token = session.caller = null;
  const input = h("input.grow", { type: "password", autocomplete: "current-password", placeholder: "Token", required: "", pattern: "\\s*[!-~]+\\s*" });
  function onsubmit(event) {
    event.preventDefault();
    session.token = input.value.trim();
    landing = true;
    route();
  }
  const help = h("p.dim", {}, "Run ", h("code", {}, "hasched dashboard"), " and open its link, or paste a token here.");
  const form = h("form.row", { onsubmit }, input, h("button", {}, "Sign in"));
  show({ node: h("div.panel.stack.sign-in", {}, h("h1", {}, "Sign in"), why && notice("red", "Signed out", why), help, form) });
  fill(element("who"));
  report(null);
}

function report(pulse, banner, stale = false) {
  fill(element("pulse"), pulse);
  fill(element("banner"), banner);
  element("page").classList.toggle("stale", stale);
}

function explain(error) {
  if (!(error instanceof Failure)) reportError(error);
  if (error.status === 401) return signIn(error.message);
  if (error.status === 503) {
    const own = error.body?.controllers?.[0];
    const view = own && h("div", {}, `This page comes from ${own.name} (${own.role}, term ${own.term}).`);
    const effect = "Running jobs go on. Nothing can be read or changed, and what is shown below may be out of date.";
    const banner = notice("red", own ? "No quorum" : "Unavailable", error.message, view, h("div.dim", {}, own && effect));
    return report(h("span.badge.red", {}, own ? "no quorum" : "unavailable"), banner, true);
  }
  if (error.status === 0) {
    // Over plain HTTP, a link would give the token to whoever has taken that port.
    const others = controllers.filter(({ url }) => url.startsWith("https://") && new URL(url).origin !== location.origin);
    const links = others.map(({ name, url }) => h("a", { href: `${url}/#token=${session.token}` }, `Open ${name}`));
    const help = links.length ? links : h("div", {}, "For a link to another, run ", h("code", {}, "hasched dashboard"), ".");
    const banner = notice("red", "This controller does not answer", h("div", {}, "Trying again."), help);
    return report(h("span.badge.red", {}, "offline"), banner, true);
  }
  return report(null, notice("red", "This page cannot be shown", error.message));
}

async function refresh() {
  const status = await get("status");
  session.caller ??= await get("whoami");
  if (landing && session.caller.role === "user" && location.hash.length <= 2) {
    history.replaceState(null, "", "#/mine");
    route();
  }
  landing = false;
  controllers = status.controllers;
  document.title = status.cluster;
  fill(element("cluster"), status.cluster);
  fill(element("who"), `${session.caller.user} (${session.caller.role})`);
  await page.refresh?.(status);
  report(h("span.badge.green", {}, `live · ${status.leader} leads`));
}

async function keepCurrent() {
  for (;;) {
    let pause = IDLE_MS;
    const token = session.token;
    due = false;
    try {
      if (token && !document.hidden) await refresh();
    } catch (error) {
      if (token === session.token && !document.hidden) explain(error);
      pause = RETRY_MS;
    }
    if (!due) await Promise.race([sleep(pause), new Promise((resolve) => (wake = resolve))]);
  }
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  localStorage.setItem("theme", theme);
}

element("theme").addEventListener("click", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  setTheme((localStorage.getItem("theme") || system) === "dark" ? "light" : "dark");
});
element("sign-out").addEventListener("click", () => signIn());
document.addEventListener("visibilitychange", again);
addEventListener("hashchange", route);

setTheme(localStorage.getItem("theme") ?? "");
route();
keepCurrent();
watch(again);
