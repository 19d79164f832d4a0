// The pieces that several pages share.

import { address, amended, entityAddress, filtered, here } from "./address.js";
import { h } from "./dom.js";
import { age, date, number } from "./format.js";
import { turnsPageOf } from "./place.js";
import { literal } from "./text.js";

const HUES = 12;
const TONES = [
  [/^hitl-required|error|fail|blocked|escalat|overdue|stalled|deleted/, "bad"],
  [/complete|resolved|done|approved|passed|shipped/, "good"],
  [/^handoff/, "accent"],
  [/decision|review/, "warn"],
];
const BRANCH = "M3.5 2v8a2.5 2.5 0 0 0 2.5 2.5h7M3.5 6H13";

export function heading(text, ...rest) {
  return h("div.heading", h("h1", { tabindex: -1, dir: "auto" }, literal(text)), rest);
}

export function panel(title, note, ...body) {
  return h("section.panel", { key: title, "aria-label": title, tabindex: -1 },
    h("header", h("h2", title), note && h("div.note", note)), ...body);
}

export function empty(text) {
  return h("p.empty", text);
}

export function list(rows, whenEmpty, attributes = {}) {
  return rows.length ? h("ul.rows", attributes, rows) : empty(whenEmpty);
}

/** Links to the other pages of a list, whose cursor is the query's `name`. */
export function pager({ rows, total, next_cursor }, name = "cursor", [first, next] = ["First", "Next"]) {
  const isLater = Boolean(here().query[name]);
  const link = (cursor, text) => h("a", { href: amended({ [name]: cursor }), onClick: (event) => turnsPageOf(event.target) }, text);
  return (next_cursor || isLater) && h("div.pager",
    isLater && link(null, `← ${first}`),
    total > 0 && h("span", `${number(rows.length)} of ${number(total)}`),
    next_cursor && link(next_cursor, `${next} →`));
}

/** For a list that is shown only in part here, and whole at `href`. */
export function more({ rows, total }, href) {
  return total > rows.length && h("a.more", { href }, `and ${number(total - rows.length)} more`);
}

/** Links that each set the query's `name`. */
export function chips(label, name, options, chosen = "") {
  return h("nav.chips", { "aria-label": label, "data-filter": true }, options.map(([value, text]) =>
    h("a", { key: value, href: filtered({ [name]: value }), "aria-current": value === chosen && "true" }, text)));
}

export function searchForm(label, fields) {
  const onSubmit = (event) => {
    event.preventDefault();
    location.assign(filtered(Object.fromEntries(new FormData(event.target))));
  };
  return h("form.search", { role: "search", "aria-label": label, "data-filter": true, onSubmit },
    fields.map(({ name, placeholder, value = "" }) => h("input", {
      name, placeholder, type: "search", autocomplete: "off", "aria-label": placeholder,
      // It follows the address when that changes, and is otherwise left as it was typed.
      ref: (input) => {
        if (input && input.dataset.shown !== value) input.value = input.dataset.shown = value;
      },
    })),
    h("button", "Search"));
}

export function tile(label, value, detail, { tone, href, extra } = {}) {
  return h(href ? "a.tile" : "div.tile", { "data-tone": tone || null, href },
    h("span.label", label), h("strong", value), h("span.detail", detail), extra);
}

export function badge(text, tone = TONES.find(([pattern]) => pattern.test(text))?.[1]) {
  return h("span.badge", { "data-tone": tone || null }, text);
}

export function icon(path) {
  return h("svg.glyph", { viewBox: "0 0 16 16", "aria-hidden": "true" }, h("path", { d: path }));
}

/** The filter offers these, beside the projects that have a window open. */
export const projectsShown = new Set();

export function project(name) {
  if (!name) return null;
  projectsShown.add(name);
  return h("a.tag.project", { href: filtered({ project: name }), title: `Only the project ${name}`, dir: "auto" }, name);
}

export function when(ms) {
  return ms ? h("time", { title: date(ms) }, age(ms)) : null;
}

export function bare(source) {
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
  const name = bare(source) || "unknown";
  const entity = name.includes(":") ? name : `agent:${name}`;
  return h("a.who", { href: address("entity", { entity }), "data-hue": hue(name) }, name);
}

export function speaker(post) {
  return [who(post.source), post.unverified && badge("unverified")];
}

export function shortName(entity) {
  return entity.replace(/^thread:/, "#");
}

export function entityLink(entity) {
  return h("a.entity", { href: entityAddress(entity) }, shortName(entity));
}

export function chainLink(id) {
  return h("a.chain", { href: address("chain", { id }), title: `The chain of ${id}` },
    icon(BRANCH), h("span", /^evt-\d+-/.test(id) ? "chain" : id));
}

export function json(title, text) {
  return text ? h("details", h("summary", title), h("pre", literal(text))) : null;
}

export function table(headings, rows) {
  return h("table",
    h("thead", h("tr", headings.map((text) => h("th", { scope: "col" }, text)))),
    h("tbody", rows.map((cells) => h("tr", cells.map((cell) => h("td", cell))))));
}
