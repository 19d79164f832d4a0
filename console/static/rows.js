// The rows of lists: a post, a request, an agent, a claim and a memory.

import { address, filtered } from "./address.js";
import * as controls from "./controls.js";
import { h } from "./dom.js";
import { date, now, number, span } from "./format.js";
import { avatar, badge, bare, chainLink, entityLink, json, list, project, speaker, when, who } from "./parts.js";
import { mayWrite } from "./state.js";
import { literal, prose } from "./text.js";

const OLDEST_MS = 1e12; // other programs give posts all sorts of times

export function recipients({ to }) {
  return to.length > 0 && h("span.to", "→ ", to.map(bare).join(", "));
}

/** A post's time leads to its own page. */
export function permalink({ position }, time) {
  return position ? h("a.permalink", { href: address("post", { position }) }, time ?? "open") : time;
}

export function words(event, excerpt) {
  return [
    prose(event.summary),
    excerpt && !event.summary.includes(excerpt) && (event.is_cut || event.payload) && h("blockquote", prose(excerpt)),
    event.is_cut && h("a.whole", { href: address("post", { position: event.position }) }, "Read it whole"),
  ];
}

export function post(event, { showEntity = true, excerpt } = {}) {
  return h("li.post", { key: event.position ?? `${event.entity} ${event.ts} ${event.summary}` },
    avatar(event.source),
    h("div.content",
      h("div.line", ...speaker(event), recipients(event), badge(event.kind), permalink(event, when(event.ts))),
      words(event, excerpt),
      h("div.line.meta",
        project(event.project),
        showEntity && entityLink(event.entity),
        event.correlation && chainLink(event.correlation),
        event.tags.map((tag) => h("span.tag", tag)),
        controls.reply(event)),
      json("payload", event.payload)));
}

/** Newest first. place.js holds the list still while it is being read. */
export function feed(posts, whenEmpty, options) {
  const newest = posts[0]?.ts > OLDEST_MS && posts[0].ts < now() + 60_000 && Math.ceil(posts[0].ts);
  return list(posts.map((event) => post(event, options)), whenEmpty, { "data-newest": newest });
}

export function choices(event) {
  return event.choices.length > 0 && h("div.line.meta", "Choices", event.choices.map((choice) => h("span.tag", choice)));
}

function request(item, ...rest) {
  const lateMs = now() - item.due;
  return h("li.request", { key: item.position },
    h("div.line", ...speaker(item), recipients(item), lateMs > 0 && badge(`overdue ${span(lateMs)}`),
      item.accepted_by && badge(`accepted by ${item.accepted_by}`, "good"), permalink(item, when(item.ts))),
    words(item),
    h("div.line.meta", project(item.project), entityLink(item.entity), chainLink(item.correlation)),
    json("payload", item.payload),
    rest);
}

export function handoff(item) {
  return request(item);
}

export function question(item) {
  return request(item, mayWrite() ? controls.answer(item) : choices(item));
}

function doing(text, verb = "") {
  return text ? h("p.focus", { dir: "auto", title: text }, verb, literal(text)) : null;
}

export function presence({ is_window, alive }) {
  return is_window ? badge(alive ? "open" : "gone", alive ? "good" : "") : !alive && badge("silent");
}

export function agent(member) {
  return h("li.agent", { key: member.name, "data-alive": member.alive },
    avatar(member.name),
    h("div.content",
      h("div.line", who(member.name), presence(member), project(member.project),
        member.unread > 0 && badge(`${member.unread}${member.unread >= 100 ? "+" : ""} unread`, ""), when(member.seen_at)),
      doing(member.focus),
      doing(member.claims.join(", "), "holds "),
      member.alive && doing(member.editing.join(", "), "edits ")));
}

export function hold(held) {
  return h("div.line.hold",
    who(held.holder),
    held.is_silent && badge("holder is silent", "warn"),
    h("span.left", { title: `Claimed until ${date(held.expires_at)}` }, `${span(held.expires_at - now())} left`));
}

export function claim(held) {
  return h("li.claim", { key: `${held.project} ${held.resource}` },
    h("div.line", held.resource.startsWith("work:") ? entityLink(held.resource) : h("code", held.resource), project(held.project)),
    hold(held),
    controls.freeClaim(held));
}

export function memory(found) {
  const isCurrent = found.state === "current" || found.state === "suppressed";
  return h("li.memory", { key: found.id, "data-state": found.state },
    prose(found.content),
    found.is_cut && h("a.whole", { href: address("memory", { id: found.id }) }, "Read it whole"),
    h("div.line.meta",
      found.state !== "current" && badge(found.state, "warn"),
      found.successor && h("a", { href: address("memory", { id: found.successor }) }, "See what replaced it"),
      found.is_weak && badge("weak match", ""),
      project(found.project),
      badge(found.class, ""),
      found.context && h("a.tag", { href: filtered({ context: found.context, id: null }) }, found.context),
      who(found.author),
      h("span", `${number(Math.round(found.activation * 100))}% active`),
      h("a.entity", { href: address("memory", { id: found.id }) }, h("code", found.id.length > 24 ? `${found.id.slice(0, 8)}…` : found.id)),
      when(found.at)),
    mayWrite() && h("div.buttons", isCurrent && [controls.correctMemory(found), controls.retireMemory(found)], controls.deleteMemory(found)));
}
