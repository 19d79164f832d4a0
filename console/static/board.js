// Work items in columns by how far along they are.

import { h } from "./dom.js";
import { address, number } from "./format.js";
import { badge, hold, project, who } from "./parts.js";

const TITLES = { ready: "Ready", waiting: "Blocked", active: "In progress", finished: "Finished" };
const IMPLIED_STATUSES = new Set([null, "open", "done", "in_progress", "in-progress", "blocked"]);

function card(item) {
  return h("li.card", { "data-key": item.id },
    h("a.title", { href: address("entity", { entity: `work:${item.id}` }), dir: "auto" }, item.title),
    h("div.line.meta",
      project(item.project),
      h("code", item.id),
      !item.claim && item.owner && who(item.owner),
      !IMPLIED_STATUSES.has(item.status) && badge(item.status),
      item.stalled && badge("stalled"),
      item.claim && hold(item.claim)),
    item.waits_for.length > 0 && h("p.after", "waits for ", item.waits_for.join(", ")));
}

/** The server sends only the items that were active last. */
export function extent({ items, unfinished }) {
  const shown = items.filter((item) => item.stage !== "finished").length;
  return `${shown < unfinished ? `the latest ${number(shown)} of ` : ""}${number(unfinished)} unfinished`;
}

export function board(items, most = Infinity) {
  return h("div.board", Object.entries(TITLES).map(([stage, title]) => {
    const own = items.filter((item) => item.stage === stage);
    if (stage === "ready") own.reverse(); // what has waited longest comes first
    return h("section.column", { "data-stage": stage, "aria-label": title },
      h("h3", title, h("span.count", stage === "finished" && own.length > 0 && "last ", number(own.length))),
      h("ul", { "data-live": "" }, own.slice(0, most).map(card)),
      own.length > most && h("a.more", { href: address("work") }, `${number(own.length - most)} more`));
  }));
}
