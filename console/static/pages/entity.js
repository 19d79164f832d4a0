// An entity: its posts, its documents and their history. An agent or a work item has more at the top.

import { address, amended } from "../address.js";
import { facts, isFinished, itemAddress, stateName } from "../board.js";
import * as controls from "../controls.js";
import { h } from "../dom.js";
import { number, plural } from "../format.js";
import { graph } from "../graph.js";
import { badge, empty, heading, list, pager, panel, project, when, who } from "../parts.js";
import { feed, post, presence } from "../rows.js";
import { literal, prose } from "../text.js";
import { claims } from "./work.js";

const LEFT_OUT_LINKS = 200;

function difference({ field, before, after }) {
  return h("li",
    h("code.name", literal(field)),
    before !== undefined && h("del", h("span.unseen", "was "), literal(before)),
    after === undefined ? badge("removed", "") : h("ins", h("span.unseen", "now "), literal(after)));
}

function change(row, query) {
  const isChosen = String(row.position) === query.position;
  const href = row.is_post ? address("post", { position: row.position }) : amended({ position: row.position });
  return h("li.change", { key: row.position, "aria-current": isChosen && "true" },
    h("div.line", { "data-filter": !row.is_post },
      h("a.position", { href, title: row.is_post ? "Open this post" : "Show the documents as they then stood" }, number(row.position)),
      badge(row.type, ""), row.author && who(row.author), when(row.at)),
    row.detail && prose(row.detail),
    row.fields && (row.fields.length ? h("ul.differences", row.fields.map(difference)) : h("p.absent", "No field changed.")));
}

function item(found) {
  return panel("Item", h("span.dot", { "data-state": found.state }, stateName(found.state)), h("div.padded",
    facts(found),
    found.description && prose(found.description),
    found.result && [h("h3", "Result"), prose(found.result)],
    h("div.buttons",
      ["failed", "held", "cancelled"].includes(found.state) && controls.retryWork(found),
      !isFinished(found) && [controls.changeWork(found), controls.cancelWork(found)],
      found.claim && controls.freeClaim(found.claim))));
}

function dependencies({ graph: found, item: own }) {
  const { left_out: leftOut } = found;
  return found.links.length > 0 && panel("Dependencies", "first to last",
    graph(found, own.work_id),
    leftOut.length > 0 && h("details.padded", h("summary", `${plural(leftOut.length, "further item")} not drawn`),
      h("div.line.meta", leftOut.slice(0, LEFT_OUT_LINKS).map((id) => h("a.tag", { href: itemAddress(id) }, id)),
        leftOut.length > LEFT_OUT_LINKS && `and ${number(leftOut.length - LEFT_OUT_LINKS)} more`)));
}

function documents(data, { position }) {
  const note = position && h("span", { "data-filter": true }, `at position ${position} · `, h("a", { href: amended({ position: null }) }, "Back to now"));
  const shown = (title, text) => panel(title, note, text === null ? empty("Not set.") : h("pre.padded", literal(text)));
  return [shown("Profile", data.profile), shown("Signals", data.signals)];
}

function title(data) {
  return data.item?.title ?? data.agent?.name ?? data.entity;
}

function body(data, query) {
  const { agent, said, posts, changes } = data;
  return [
    heading(title(data), agent && [presence(agent), project(agent.project), controls.newPost({ text: "Write to it", to: agent.name })]),
    h("div.stack",
      data.item && [item(data.item), dependencies(data)],
      h("div.halves",
        h("div.stack",
          said && panel("What it said", null, list(said.rows.map((event) => post(event)), "No posts."), pager(said, "said_cursor", ["Newest", "Older"])),
          data.claims?.rows.length > 0 && claims(data.claims),
          (!agent || posts.total > 0) && panel("Timeline", h("a", { href: address("threads", { entity: data.entity }) }, "Search it"),
            !agent && controls.postOn(data.entity),
            feed(posts.rows, "No posts.", { showEntity: false }),
            pager(posts, "cursor", ["Newest", "Older"]))),
        h("div.stack",
          documents(data, query),
          panel("History", "pick a position to look back",
            list(changes.rows.map((row) => change(row, query)), "No changes."), pager(changes, "history_cursor", ["Newest", "Older"]))))),
  ];
}

export const entity = { title, body };
