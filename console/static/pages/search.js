// One search over posts, work, agents, threads, claims and memories.

import { entityAddress } from "../address.js";
import { facts, itemAddress, stateName } from "../board.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { badge, chips, heading, list, pager, panel, project, searchForm, shortName } from "../parts.js";
import { claim, memory, post } from "../rows.js";
import { literal, prose } from "../text.js";

const TYPES = [["", "Everything"], ["post", "Posts"], ["work", "Work"], ["agent", "Agents"], ["thread", "Threads"], ["claim", "Claims"], ["memory", "Memories"]];

function hit(found) {
  if (found.post) return post(found.post, { excerpt: found.excerpt });
  if (found.memory) return memory(found.memory);
  if (found.claim) return claim(found.claim);
  const { work, entity } = found;
  return h("li", { key: entity },
    h("div.line",
      work ? h("a.title", { href: itemAddress(work.work_id) }, literal(work.title)) : h("a.title", { href: entityAddress(entity) }, found.type === "agent" ? found.id : shortName(entity)),
      badge(found.type, ""),
      work ? h("span.dot", { "data-state": work.state }, stateName(work.state)) : project(found.project)),
    found.excerpt && prose(found.excerpt),
    work && facts(work));
}

/** It says "not found" only when everything has been looked at. */
export function results(page) {
  const isWhole = !page.next_cursor && !page.unsearched.length;
  return [
    list(page.rows.map(hit), isWhole ? "Not found: nothing holds those words." : "Nothing in what has been searched so far."),
    page.unsearched.map((what) => h("p.more", `Not searched: ${what}.`)),
    pager(page, "cursor", ["First", "Search on"]),
  ];
}

export const search = {
  title: (data, query) => `Search: ${query.words}`,
  body: (data, query) => h("div.narrow",
    heading("Search"),
    chips("Kind of result", "type", TYPES, query.type),
    panel("Results", data.total !== null && number(data.total),
      searchForm("These results", [{ name: "words", value: query.words, placeholder: "Words" }]),
      results(data))),
};
