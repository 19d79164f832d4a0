// Work items as cards, in a column for each of the bus's states.

import { address } from "./address.js";
import { changeWork, retryWork } from "./controls.js";
import { h } from "./dom.js";
import { age, number, plural } from "./format.js";
import { badge, more, project, who } from "./parts.js";
import { hold } from "./rows.js";
import { mayWrite } from "./state.js";
import { literal } from "./text.js";

export const STATES = {
  failed: "Failed",
  claimed: "In progress",
  ready: "Ready",
  waiting: "Waiting",
  blocked: "Blocked",
  held: "On hold",
  done: "Done",
  cancelled: "Cancelled",
};
const ALWAYS_SHOWN = new Set(["claimed", "ready", "blocked", "done"]);

export function stateName(state) {
  return STATES[state] ?? "Not created";
}

export function itemAddress(id) {
  return address("entity", { entity: `work:${id}` });
}

export function isFinished({ state }) {
  return state === "done" || state === "cancelled";
}

/** What is known of an item besides its title and its state. */
export function facts(item) {
  const blockers = Object.entries(item.waits_for ?? {});
  return [
    h("div.line.meta",
      !isFinished(item) && badge(`P${item.priority}`, item.priority < 2 ? "warn" : ""),
      project(item.project),
      h("code", item.work_id),
      item.state === "held" && badge(item.status),
      item.failed_attempts && badge(plural(item.failed_attempts, "failure")),
      item.stalled && badge("stalled"),
      item.owner && item.owner !== item.claim?.holder && h("span", "for ", who(item.owner))),
    item.claim && hold(item.claim),
    item.not_before && h("p.after", "starts ", age(item.not_before)),
    blockers.length > 0 && h("div.line.after", "waits for", blockers.map(([id, state]) =>
      h("a.tag.dot", { href: itemAddress(id), "data-state": state, title: stateName(state) }, id))),
  ];
}

export function card(item, { withControls = true } = {}) {
  return h("li.card", { key: item.work_id },
    h("a.title", { href: itemAddress(item.work_id), dir: "auto" }, literal(item.title)),
    facts(item),
    withControls && mayWrite() && !isFinished(item) && h("div.buttons", item.state === "failed" && retryWork(item), changeWork(item)));
}

export function board(columns, options) {
  return h("div.board", Object.entries(columns).map(([state, page]) =>
    (page.total > 0 || ALWAYS_SHOWN.has(state)) && h("section.column", { key: state, "data-state": state, "aria-label": STATES[state], tabindex: -1 },
      h("h3.dot", STATES[state], h("span.count", number(page.total))),
      h("ul", page.rows.map((item) => card(item, options))),
      more(page, address("work", { state })))));
}
