// A correlation chain, drawn as a tree. The rows are one flat list, so that no depth is too deep to draw.

import { reply } from "./controls.js";
import { h } from "./dom.js";
import { date, span } from "./format.js";
import { badge, entityLink, json, project, speaker } from "./parts.js";
import { permalink, recipients, words } from "./rows.js";

const LEVELS_ON_A_PHONE = 4; // as in parts.css; a deeper row states its depth

/** Each id with its events, in the order of a walk from the root. */
function walk({ root, rows }) {
  const nodes = new Map();
  const node = (id) => nodes.get(id) ?? nodes.set(id, { id, events: [], children: [] }).get(id);
  for (const event of rows) {
    const own = node(event.correlation);
    own.events.push(event);
    if (event.parent && event.parent !== own.id && own.id !== root && !own.parent) {
      own.parent = node(event.parent);
      own.parent.children.push(own);
    }
  }
  const order = [];
  const pending = [...nodes.values()].filter((each) => !each.parent).reverse();
  while (pending.length) {
    const next = pending.pop();
    const below = next.children[0]?.events[0]?.depth ?? 1;
    next.depth = next.parent ? next.parent.depth + 1 : next.events[0]?.depth ?? below - 1;
    order.push(next);
    pending.push(...next.children.toReversed());
  }
  return order;
}

export function tree(chain, { marked, compact = false } = {}) {
  const startMs = chain.started_at ?? chain.rows[0]?.ts;
  const step = (event) => h("div.step", { key: event.position },
    h("div.line",
      ...speaker(event), !compact && recipients(event), badge(event.kind),
      permalink(event, h("time", { title: date(event.ts) }, `+${span(event.ts - startMs)}`))),
    words(event),
    !compact && [h("div.line.meta", project(event.project), entityLink(event.entity), reply(event)), json("payload", event.payload)]);

  return h("ol.tree", { "data-compact": compact }, walk(chain).map(({ id, events, depth }) =>
    h("li", { key: id, style: { "--depth": depth } },
      h("div.node", { "aria-current": id === marked && "true", "data-landing": id === marked, tabindex: -1 },
        events.length ? events.map(step) : h("p.absent", compact ? id : "No event on this page has this id."),
        !compact && h("code.id", id, depth > LEVELS_ON_A_PHONE && ` · depth ${depth}`)))));
}

/** Of these posts, newest first, the largest group that parent ids link. It asks the server for nothing. */
export function busiestChain(posts) {
  const parents = new Map(posts.filter((post) => post.parent).map((post) => [post.correlation, post.parent]));
  const rootOf = (post) => {
    const climbed = new Set();
    let id = post.correlation;
    for (; parents.has(id) && !climbed.has(id); id = parents.get(id)) climbed.add(id);
    return id;
  };
  const [busiest] = [...Map.groupBy(posts, rootOf)]
    .filter(([, events]) => events.some((event) => event.parent))
    .sort(([, some], [, others]) => others.length - some.length);
  return busiest && { root: busiest[0], rows: busiest[1].toReversed() };
}
