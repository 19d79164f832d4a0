// What surrounds every page: the bar, a problem if there is one, and the last action's outcome.

import { address, filtered, here } from "./address.js";
import { h } from "./dom.js";
import { number, plural } from "./format.js";
import { forgetDrafts } from "./forms.js";
import * as notifications from "./notifications.js";
import { PAGES, TABS } from "./pages.js";
import { icon, projectsShown } from "./parts.js";
import { read } from "./server.js";
import { announce, draw, load, state } from "./state.js";

const BELL = "M4 11V7a4 4 0 0 1 8 0v4l1.2 1.5H2.8zM6.8 14.5h2.4";

function waiting() {
  return state.pulse?.waiting ?? 0;
}

function heading() {
  const { page, query, data } = state.view;
  return PAGES[page].title?.(data, query) ?? TABS[page];
}

export function title() {
  return `${waiting() ? `(${waiting()}) ` : ""}${state.view ? `${heading()} · ` : ""}acmi-bus`;
}

function tabs() {
  return h("nav.tabs", { "aria-label": "Pages" }, Object.entries(TABS).map(([name, text]) =>
    h("a", { href: address(name), "aria-current": name === here().page && "page" },
      text, name === "inbox" && waiting() > 0 && h("span.alarm", number(waiting())))));
}

function projects() {
  const chosen = here().query.project?.trim().toLowerCase() ?? "";
  const names = [...new Set([chosen, ...(state.pulse?.projects ?? []), ...projectsShown])].filter(Boolean).sort();
  return names.length > 0 && h("select.projects",
    { "aria-label": "Project", "data-filter": true, value: chosen, onChange: (event) => location.assign(filtered({ project: event.target.value })) },
    ["", ...names].map((name) => h("option", { key: name, value: name }, name || "All projects")));
}

async function find(event) {
  event.preventDefault();
  const words = event.target.elements.find.value.trim();
  const from = location.hash;
  // If the server cannot say what the words name, the search's page says why.
  const { page, query } = await read("destination", { words }).catch(() => ({ page: "search", query: { words } }));
  if (location.hash === from) location.assign(address(page, query)); // unless the person has moved on
}

function togglePause() {
  state.paused = !state.paused;
  draw();
  if (!state.paused) load();
}

function session() {
  const { pulse, problem, paused } = state;
  const status = paused ? "paused" : problem && !problem.isFinal ? "offline" : pulse ? "live" : "connecting";
  return h("div.session",
    pulse && h("button.icon", { type: "button", title: "Notifications", "aria-label": "Notifications", "aria-pressed": notifications.areOn(), onClick: notifications.toggle },
      icon(BELL)),
    h("button.status", { type: "button", "data-status": status, title: paused ? "Resume" : "Pause", onClick: togglePause }, status));
}

function footer({ person, may_write, tenant, signed_in }) {
  return h("footer",
    h("span", may_write ? `You act as ${person}` : "Read-only"),
    tenant && h("span", `Tenant ${tenant}`),
    signed_in && h("form", { method: "post", action: "/sign-out", onSubmit: forgetDrafts }, h("button.small", "Sign out")));
}

function showNewer() {
  scrollTo(0, 0);
  document.querySelector("h1").focus();
  load();
}

export function frame() {
  const { view, pulse, problem, notice } = state;
  // Before the bar, which offers the projects that the page has shown.
  const page = view && h("div.view", { key: view.page, "data-page": view.page }, PAGES[view.page].body(view.data, view.query));
  const newer = view?.data.posts?.newer;
  return [
    h("header.bar",
      h("button.skip", { type: "button", onClick: () => document.querySelector("main").focus() }, "Skip to the page"),
      h("a.brand", { href: address("overview"), "aria-label": "acmi-bus" }, h("img", { src: "console/icon.svg", alt: "", width: 24, height: 24 }), h("span", "acmi-bus")),
      tabs(),
      h("form.find", { role: "search", "aria-label": "Everything", onSubmit: find },
        h("input", { id: "find", type: "search", autocomplete: "off", autocapitalize: "none", spellcheck: false, required: true, "aria-label": "Search or go to", placeholder: "Search or go to" }),
        h("kbd", { "aria-hidden": "true" }, "/")),
      projects(),
      session()),
    h("main", { tabindex: -1 },
      h("div.problem", { role: "alert" }, problem && h("p", problem.message, !problem.isFinal && h("span", "Trying again…"))),
      view?.query.asked && h("p.instead", h("a", { href: address("search", { words: view.query.asked }) }, `Search for “${view.query.asked}” instead`)),
      page || (problem && h("h1.unseen", { tabindex: -1 }, "This page cannot be shown")),
      h("div.floating",
        newer > 0 && h("button.primary", { type: "button", onClick: showNewer }, `↑ ${plural(newer, "newer post")}${view.data.posts.has_more_newer ? " or more" : ""}`),
        h("div", { role: "status" }, notice && h("p.notice", { onClick: () => announce("") }, notice)))),
    pulse && footer(pulse),
  ];
}
