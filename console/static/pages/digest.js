// Looking back: by project, what waits, and what failed, was decided and was finished.

import { address, amended, entityAddress } from "../address.js";
import { itemAddress, stateName } from "../board.js";
import { h } from "../dom.js";
import { date, number } from "../format.js";
import { badge, chips, empty, heading, panel, speaker, when, who } from "../parts.js";
import { permalink } from "../rows.js";
import { literal, prose } from "../text.js";

const SPANS = [["1h", "Last hour"], ["8h", "8 hours"], ["", "24 hours"], ["7d", "7 days"], ["30d", "30 days"]];
const MAX_ROWS = 1000;
const WORK_KINDS = new Set(["done", "cancelled", "failed"]);

function happened(row) {
  const isItem = WORK_KINDS.has(row.kind);
  return h("li", { key: row.position },
    h("div.line",
      isItem && h("a.title", { href: entityAddress(row.entity), dir: "auto" }, literal(row.summary)),
      row.by && who(row.by), badge(row.kind), isItem ? when(row.at) : permalink(row, when(row.at))),
    row.question && h("blockquote", prose(row.question)),
    !isItem && prose(row.summary));
}

function waiting(row) {
  return h("li", { key: row.position }, h("div.line", ...speaker(row), badge(row.kind), permalink(row, when(row.ts))), prose(row.summary));
}

function unfinished(row) {
  return h("li", { key: row.work_id }, h("div.line",
    h("a.title", { href: itemAddress(row.work_id), dir: "auto" }, literal(row.title ?? row.work_id)),
    h("span.dot", { "data-state": row.state }, stateName(row.state))));
}

const SECTIONS = [
  ["waiting", "Still waiting", waiting],
  ["failed", "Failed", happened],
  ["decided", "Decided", happened],
  ["finished", "Finished", happened],
  ["unfinished", "Unfinished", unfinished],
];

function rest(shown, total) {
  const text = `and ${number(total - shown)} more`;
  return shown < MAX_ROWS
    ? h("div", { "data-filter": true }, h("a.more", { href: amended({ limit: Math.min(shown * 10, MAX_ROWS) }) }, text))
    : h("a.more", { href: address("work") }, text);
}

function project(found) {
  const sections = SECTIONS.filter(([name]) => found.counts[name] > 0);
  return panel(found.project ?? "No project", null,
    h("div.sections", sections.map(([name, title, row]) => h("div", { key: name },
      h("h3", title, h("span.count", number(found.counts[name]))),
      h("ul.rows", found[name].map(row)),
      found.counts[name] > found[name].length && rest(found[name].length, found.counts[name])))));
}

function body(data, query) {
  return h("div.narrow",
    heading("Digest", h("span.note", `since ${date(data.since)}`)),
    chips("Span", "since", SPANS, query.since),
    !data.complete && h("p.fault", "There was too much to read, so this is only part of that span."),
    data.projects.length ? data.projects.map(project) : panel("Nothing to tell", null, empty("Nothing was finished or decided, and nothing waits.")));
}

export const digest = { body };
