// Work items in columns by how far along they are.

import { h } from "./dom.js";
import { address, age, number, plural } from "./format.js";
import { badge, hold, project, who } from "./parts.js";

const TITLES = {
  failed: "Failed", claimed: "In progress", ready: "Ready", waiting: "Waiting", blocked: "Blocked", held: "On hold", done: "Done", cancelled: "Cancelled",
};
const ALWAYS_SHOWN = new Set(["claimed", "ready", "blocked", "done"]);

function card(item) {
  const waitsFor = Object.entries(item.waits_for ?? {}).map(([id, state]) => `${id} (${state})`);
  return h("li.card", { "data-key": item.work_id },
    h("a.title", { href: address("entity", { entity: `work:${item.work_id}` }), dir: "auto" }, item.title),
    h("div.line.meta",
      project(item.project),
      h("code", item.work_id),
      !item.claim && item.owner && who(item.owner),
      badge(`P${item.priority}`, item.priority < 2 ? "warn" : ""),
      item.state === "held" && badge(item.status),
      item.failed_attempts && badge(plural(item.failed_attempts, "failure")),
      item.stalled && badge("stalled"),
      item.claim && hold(item.claim)),
    item.not_before && h("p.after", "starts ", age(item.not_before)),
    waitsFor.length > 0 && h("p.after", "waits for ", waitsFor.join(", ")));
}

export function extent(columns) {
  return plural(Object.values(columns).reduce((sum, column) => sum + column.total, 0), "item");
}

export function board(columns, most = Infinity) {
  return h("div.board", Object.entries(columns).map(([state, { rows, total }]) => {
    const shown = rows.slice(0, most);
    return (total > 0 || ALWAYS_SHOWN.has(state)) && h("section.column", { "data-stage": state, "aria-label": TITLES[state] },
      h("h3", TITLES[state], h("span.count", number(total))),
      h("ul", { "data-live": "" }, shown.map(card)),
      total > shown.length && h("a.more", { href: address("work") }, `${number(total - shown.length)} more`));
  }));
}
