// What the fleet has learned. Looking here reinforces nothing.

import { address } from "../address.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { heading, list, pager, panel, searchForm } from "../parts.js";
import { memory as row } from "../rows.js";

function body({ one, all, recalled, others }, query) {
  if (one) return h("div.narrow", heading("Memory"), panel(one.id, h("a", { href: address("memory") }, "All memories"), list([row(one)])));
  const hasOthers = others && (others.rows.length > 0 || others.next_cursor || query.cursor);
  const none = hasOthers ? "An agent would recall nothing for this." : "No memory matches.";
  return h("div.narrow",
    heading("Memory"),
    panel("Memories", all ? number(all.total) : "what an agent would recall",
      searchForm("Memories", [
        { name: "query", value: query.query, placeholder: "What has the fleet learned?" },
        { name: "context", value: query.context, placeholder: "Context" },
      ]),
      all
        ? [list(all.rows.map(row), query.context ? "No memory has this context." : "No memories yet."), pager(all, "cursor", ["Newest", "Older"])]
        : list(recalled.map(row), none)),
    hasOthers && panel("Other memories with these words", null,
      list(others.rows.map(row), "None in what has been searched so far."), pager(others, "cursor", ["Newest", "Older"])));
}

export const memory = { body };
