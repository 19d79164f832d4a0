// Preact builds and updates the page. Text only ever becomes a text node, so it cannot turn into markup.

import { createElement } from "./vendor/preact.js";

export { Component, createElement, render } from "./vendor/preact.js";

/** h("a.chip.quiet", {href}, "text"). Attributes are optional, and a `data-` one that is false is left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  // An element is a plain object too, but Preact gives it no constructor.
  const given = Object.entries(rest[0]?.constructor === Object ? rest.shift() : {});
  const attributes = Object.fromEntries(given.filter(([name, value]) => value !== false || !/^data-|^aria-current/.test(name)));
  return createElement(tag, { class: classes.join(" ") || null, ...attributes }, ...rest);
}
