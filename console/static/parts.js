// The pieces that several pages share.

import { h } from "./dom.js";
import { address, age, date, inProject, now, number, span } from "./format.js";

const HUES = 12;
const TONES = [
  [/^hitl-required|error|fail|blocked|escalat|overdue|stalled|deleted/, "bad"],
  [/complete|resolved|done|approved|passed|shipped/, "good"],
  [/^handoff/, "accent"],
  [/decision|review/, "warn"],
];

export function panel(title, note, ...body) {
  return h("section.panel", { "aria-label": title, "data-key": title },
    h("header", h("h2", title), note && h("span.note", note)),
    h("div.body", body));
}

export function empty(text) {
  return h("p.empty", text);
}

/** A list that says so when it holds only some of `total`. */
export function list(rows, whenEmpty, total = rows.length) {
  return [
    h("ul.rows", { "data-live": "" }, rows),
    !rows.length && empty(whenEmpty),
    total > rows.length && h("p.more", `and ${number(total - rows.length)} more`),
  ];
}

export function tile(label, value, detail, tone, ...extra) {
  return h("div.tile", { "data-tone": tone || null, "data-key": label },
    h("span.label", label), h("strong", value), h("span.detail", detail), extra);
}

export function badge(text, tone = TONES.find(([pattern]) => pattern.test(text))?.[1]) {
  return h("span.badge", { "data-tone": tone || null, title: text }, text);
}

/** The filter offers these, beside the projects that have a window open. */
export const projectsShown = new Set();

export function project(name) {
  if (!name) return null;
  projectsShown.add(name);
  return h("a.tag.project", { href: inProject(name), title: `Only the project ${name}`, dir: "auto" }, name);
}

export function when(ms) {
  return ms ? h("time", { title: date(ms) }, age(ms)) : null;
}

function bare(source) {
  return source.replace(/^agent:/, "");
}

function hue(name) {
  let hash = 8;
  for (const character of name) hash = (hash * 33 + character.codePointAt(0)) % 9973;
  return hash % HUES;
}

export function avatar(source) {
  const name = bare(source);
  const initials = [...name.split(":").at(-1)].slice(0, 2).join("");
  return h("span.avatar", { "data-hue": hue(name), "aria-hidden": "true" }, initials);
}

export function who(source) {
  const name = bare(source);
  const entity = name.includes(":") ? name : `agent:${name}`;
  return h("a.who", { href: address("entity", { entity }), "data-hue": hue(name) }, name);
}

export function entityLink(entity) {
  const isThread = entity.startsWith("thread:");
  return h("a.entity", { href: address(isThread ? "threads" : "entity", { entity }), title: entity },
    isThread ? `#${entity.slice("thread:".length)}` : entity);
}

export function chainLink(id) {
  return h("a.chain", { href: address("chain", { id }), title: `The chain of ${id}` },
    h("svg", { viewBox: "0 0 12 12", "aria-hidden": "true" }, h("path", { d: "M2.5 1v6.5a2 2 0 0 0 2 2H10M2.5 4H10" })),
    h("span", id));
}

export function prose(text) {
  // An odd index is what the pattern captured.
  const pieces = text.split(/((?<![\w.+@/-])@[\w-]+(?:\.[\w-]+)*)/);
  return h("p.prose", { dir: "auto" }, pieces.map((piece, index) => (index % 2 ? h("b.mention", piece) : piece)));
}

export function json(title, text) {
  return text ? h("details", h("summary", title), h("pre", text)) : null;
}

export function post(event, { showEntity = true } = {}) {
  return h("li.post", { "data-key": `${event.entity} ${event.ts} ${event.correlation}` },
    avatar(event.source),
    h("div.content",
      h("div.line",
        who(event.source),
        event.to.length > 0 && h("span.to", "→ ", event.to.map(bare).join(", ")),
        badge(event.kind),
        when(event.ts)),
      prose(event.summary),
      h("div.line.meta",
        project(event.project),
        showEntity && entityLink(event.entity),
        event.chained && chainLink(event.correlation),
        event.tags.map((tag) => h("span.tag", tag))),
      json("payload", event.payload)));
}

export function waiting(item) {
  const left = item.due - now();
  return h("li.waiting", { "data-key": item.correlation },
    h("div.line",
      who(item.source),
      item.to.length > 0 && h("span.to", "→ ", item.to.map(bare).join(", ")),
      item.due && left < 0 ? badge(`overdue ${span(-left)}`) : null,
      when(item.ts)),
    prose(item.summary),
    h("div.line.meta", project(item.project), entityLink(item.entity), chainLink(item.correlation)));
}

function doing(text, verb = "") {
  return text ? h("p.focus", { dir: "auto", title: text }, verb, text) : null;
}

export function agent(member) {
  return h("li.agent", { "data-key": member.name, "data-alive": member.alive },
    avatar(member.name),
    h("div.content",
      h("div.line",
        who(member.name),
        member.is_window ? badge(member.alive ? "open" : "gone", member.alive ? "good" : "") : !member.alive && badge("silent"),
        when(member.seen_at)),
      h("div.line",
        project(member.project),
        member.unread > 0 && badge(`${member.unread}${member.unread >= 100 ? "+" : ""} unread`, ""),
        doing(member.focus)),
      doing(member.claims.join(", "), "holds "),
      member.alive && doing(member.editing.join(", "), "edits ")));
}

export function hold(claim) {
  return h("span.hold", { title: `Claimed until ${date(claim.expires_at)}` },
    avatar(claim.holder), who(claim.holder), h("span.left", `${span(claim.expires_at - now())} left`));
}

export function searchForm(page, fields, hidden = {}) {
  return h("form.search", { "data-page": page, role: "search" },
    Object.entries(hidden).map(([name, value]) => h("input", { type: "hidden", name, value })),
    fields.map((field) => h("input", { type: "search", autocomplete: "off", "aria-label": field.placeholder, ...field })),
    h("button", "Search"));
}

export function table(headings, rows) {
  return h("table",
    h("thead", h("tr", headings.map((heading) => h("th", { scope: "col" }, heading)))),
    h("tbody", rows.map((cells) => h("tr", cells.map((cell) => h("td", cell))))));
}
