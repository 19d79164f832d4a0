// A correlation chain, drawn as a tree.

import { h } from "./dom.js";
import { date, span } from "./format.js";
import { badge, entityLink, json, project, prose, who } from "./parts.js";

// Deeper than this, branches stop moving right and state their depth.
const INDENTED_LEVELS = 10;

export function tree({ root, events }, { marked, compact = false } = {}) {
  const nodes = new Map();
  const node = (id) => nodes.get(id) ?? nodes.set(id, { id, events: [], children: [] }).get(id);
  for (const event of events) {
    const own = node(event.correlation);
    own.events.push(event);
    if (event.parent && event.parent !== own.id && own.id !== root && !own.parent) {
      own.parent = node(event.parent);
      own.parent.children.push(own);
    }
  }
  const startMs = events[0]?.ts;

  const step = (event) => h("div.step", { "data-key": event.ts },
    h("div.line",
      who(event.source), badge(event.kind), project(event.project), !compact && entityLink(event.entity),
      h("time", { title: date(event.ts) }, `+${span(event.ts - startMs)}`)),
    prose(event.summary),
    !compact && json("payload", event.payload));

  const branch = ({ id, events: own, children }, depth) => h("li", { "data-key": id },
    h("div.node", { "aria-current": id === marked && "true" },
      own.length ? own.map(step) : h("p.absent", compact ? id : "No event on this page has this id."),
      !compact && h("code.id", id, depth > INDENTED_LEVELS && ` · depth ${depth}`)),
    children.length > 0 && h(depth < INDENTED_LEVELS ? "ul" : "ul.flat", children.map((child) => branch(child, depth + 1))));

  const tops = [...nodes.values()].filter((each) => !each.parent);
  return h("ul.tree", { "data-key": root }, tops.map((top) => branch(top, top.events[0]?.depth ?? 0)));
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
  return busiest && { root: busiest[0], events: busiest[1].toReversed() };
}
