// Follows the address and the log: load the page, wait until the log moves, load it again.

import { h, show } from "./dom.js";
import { address, here, inProject, number, setClock } from "./format.js";
import { PAGES } from "./pages.js";
import { projectsShown } from "./parts.js";
import { noteHead } from "./rate.js";

const TABS = { overview: "Overview", threads: "Threads", work: "Work", fleet: "Fleet", memory: "Memory", health: "Health" };
const REFRESH_MS = 500; // however busy the log is
const RETRY_MS = 2000;
const REQUEST_MS = 30_000;

const state = { page: "overview", query: {}, data: null, pulse: null, problem: null, paused: false };
let following = new AbortController();

async function ask(name, query, signal) {
  let reply;
  try {
    reply = await fetch(`console/api/${name}?${new URLSearchParams(query)}`, {
      signal: AbortSignal.any([signal, AbortSignal.timeout(REQUEST_MS)]),
    });
  } catch {
    throw new Error("The server does not answer. Trying again…");
  }
  if (reply.ok) return reply.json();
  if (reply.status === 401) {
    state.data = null;
    throw Object.assign(new Error("Your token is no longer accepted. Reload the page to sign in."), { isFinal: true });
  }
  const { error } = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(error ?? `The server answered ${reply.status}.`), { isFinal: reply.status === 400 });
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function follow(signal) {
  const { page, query } = state;
  let since = {};
  while (!signal.aborted) {
    let pauseMs = REFRESH_MS;
    try {
      // The head is read before the page, so that no event can fall between the two unnoticed.
      const pulse = await ask("pulse", since, signal);
      setClock(pulse.now_ms);
      noteHead(pulse.head, pulse.now_ms);
      const startedMs = performance.now();
      const data = await ask(page, query, signal);
      pauseMs += 4 * (performance.now() - startedMs); // a slow server is asked less often
      if (signal.aborted) return;
      Object.assign(state, { pulse, data, problem: null });
      if (page === "threads" && data.entity && !query.entity) {
        query.entity = data.entity; // or the page would jump to whichever thread spoke last
        history.replaceState(null, "", address(page, query));
      }
      since = { after: pulse.head };
    } catch (error) {
      if (signal.aborted) return;
      state.problem = error;
      [since, pauseMs] = [{}, RETRY_MS];
    }
    render();
    if (state.problem?.isFinal || state.paused || document.hidden) return;
    await sleep(pauseMs);
  }
}

function restart() {
  following.abort();
  following = new AbortController();
  follow(following.signal);
}

function render() {
  const { page, query, data, pulse, problem, paused } = state;
  const status = problem && !problem.isFinal ? "offline" : paused || problem ? "paused" : pulse ? "live" : "connecting";
  const urgent = pulse?.needs_human;
  document.title = `${urgent ? `(${urgent}) ` : ""}${TABS[page] ?? query.entity ?? query.id} · acmi-bus`;
  show(document.getElementById("pages"), Object.entries(TABS).map(([name, title]) =>
    h("a", { href: address(name), "aria-current": name === page && "page" },
      title, name === "fleet" && urgent > 0 && h("span.alarm", { title: "Needs a human" }, number(urgent)))));
  show(document.getElementById("connection"),
    pulse?.tenant && h("span.tag", { title: "Tenant" }, pulse.tenant),
    h("button.status", { type: "button", "data-status": status, "aria-pressed": String(paused), title: paused ? "Resume" : "Pause" }, status),
    pulse?.signed_in && h("form", { method: "post", action: "/sign-out" }, h("button", "Sign out")));
  show(document.getElementById("problem"), problem && h("p", problem.message));
  show(document.getElementById("page"), data && h("div.view", { "data-key": location.hash }, PAGES[page](data, query, pulse)));
  renderProjects();
}

function renderProjects() {
  const select = document.getElementById("project");
  const chosen = state.query.project?.trim().toLowerCase() ?? "";
  const names = [...new Set([chosen, ...(state.pulse?.projects ?? []), ...projectsShown])].filter(Boolean).sort();
  show(select, ["", ...names].map((name) => h("option", { value: name, "data-key": name }, name || "All projects")));
  if (select.value !== chosen) select.value = chosen;
  select.hidden = !names.length;
}

function navigate() {
  const { page, query } = here();
  Object.assign(state, {
    page: Object.hasOwn(PAGES, page) ? page : "overview",
    query,
    data: null,
    problem: null,
  });
  restart();
}

addEventListener("hashchange", navigate);
document.getElementById("project").addEventListener("change", (event) => location.assign(inProject(event.target.value)));
document.addEventListener("visibilitychange", () => !document.hidden && !state.paused && restart());
document.addEventListener("submit", (event) => {
  const { page } = event.target.dataset;
  if (!page) return;
  event.preventDefault();
  const query = Object.fromEntries(new FormData(event.target));
  if (page === "find") {
    const name = query.name.trim().replace(/^#/, "thread:").replace(/^@/, "agent:");
    location.hash = name.includes(":") ? address("entity", { entity: name }) : address("chain", { id: name });
    event.target.reset();
  } else {
    location.hash = address(page, query);
  }
});
document.addEventListener("click", (event) => {
  if (!event.target.matches("button.status")) return;
  state.paused = !state.paused;
  if (state.paused) following.abort();
  else restart();
  render();
});
document.addEventListener("keydown", (event) => {
  if (event.key === "/" && !event.target.matches("input, select")) {
    event.preventDefault();
    document.getElementById("jump").focus();
  }
});
setInterval(() => state.data && !document.hidden && render(), 1000); // ages and countdowns
navigate();
render();
