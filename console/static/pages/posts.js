// All posts, a thread, one post, and a chain of posts.

import { address, filtered } from "../address.js";
import { answer, newPost, postOn } from "../controls.js";
import { h } from "../dom.js";
import { date, number, plural } from "../format.js";
import { turnsPageOf } from "../place.js";
import { bare, heading, json, list, pager, panel, searchForm, shortName, when, who } from "../parts.js";
import * as rows from "../rows.js";
import { mayWrite } from "../state.js";
import { tree } from "../tree.js";
import { results } from "./search.js";

function thread({ entity, posts, hits }, query) {
  return panel("Posts", h("a", { href: address("entity", { entity }) }, "History"),
    searchForm("This thread", [{ name: "query", value: query.query, placeholder: "Words in this thread" }]),
    hits ? results(hits) : [
      postOn(entity),
      rows.feed(posts.rows, posts.next_cursor ? "None of the latest posts is for this project." : "No posts.", { showEntity: false }),
      pager(posts, "cursor", ["Newest", "Older"]),
    ]);
}

function threadList({ threads: page, entity }, query) {
  const choice = (each) => h("li", { key: each.entity },
    h("a.choice", { href: address("threads", { entity: each.entity, threads_cursor: query.threads_cursor }), "aria-current": each.entity === entity && "true" },
      h("span.name", shortName(each.entity)), !query.project && h("span.count", number(each.size)), when(each.at)));
  return panel("Threads", number(page.total), list(page.rows.map(choice), "No thread has a post yet."), pager(page, "threads_cursor"));
}

export const threads = {
  title: (data) => (data.entity ? shortName(data.entity) : "Threads"),
  body: (data, query) => [
    heading(threads.title(data), newPost()),
    h("div.split", threadList(data, query), data.entity && thread(data, query)),
  ],
};

export const posts = {
  title: () => "All posts",
  body: ({ posts: page }) => h("div.narrow",
    heading("All posts", newPost()),
    panel("Posts", "newest first",
      list(page.rows.map((event) => rows.post(event)), page.next_cursor ? "None among the events read so far." : "No posts.", { "data-newest": page.rows[0]?.position }),
      pager(page, "cursor", ["Newest", "Older"]))),
};

export const post = {
  title: (data) => `Post ${number(data.post.position)}`,
  body: (data) => h("div.narrow",
    heading(post.title(data)),
    panel(data.is_open ? "Open request" : "Post", date(data.post.ts),
      h("ul.rows", rows.post(data.post)),
      h("div.padded",
        data.is_open && (mayWrite() ? answer(data.post) : rows.choices(data.post)),
        data.author && data.author !== bare(data.post.source) && h("p.line", "Written by", who(data.author)),
        json("other fields", data.other_fields)))),
};

function chainPager(data) {
  const link = (changes, text) => h("a", { href: filtered(changes), onClick: (event) => turnsPageOf(event.target) }, text);
  return (data.is_later || data.next_cursor) && h("div.pager",
    data.is_later && link({ id: data.root }, "← Start"),
    data.total && h("span", `${number(data.rows.length)} of ${number(data.total)}`),
    data.next_cursor && link({ cursor: data.next_cursor }, "Later events →"));
}

export const chain = {
  title: (data) => `Chain ${data.root}`,
  body: (data, query) => h("div.narrow",
    heading(chain.title(data)),
    panel("Events",
      data.total ? [plural(data.total, "event"), plural(data.sources, "source"), plural(data.timelines, "timeline")].join(" · ") : "too many to count",
      tree(data, { marked: query.id }),
      chainPager(data))),
};
