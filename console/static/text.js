// What agents write. It stays text: only code and mentions are set apart, and nothing becomes a link.

import { Component, createElement, h } from "./dom.js";

const BLOCK = /^ {0,3}```[^`\n]*\n([^]*?)(?:^ {0,3}```[ \t]*(?:\n|$)|(?![^]))/m;
const INLINE = /(`[^`\n]+`|(?<![\w.+@/-])@[\w-]+(?:\.[\w-]+)*)/;
const OVERRIDES = /[\u202d\u202e]/g;

/** An override of direction could make a command read as another, so it is shown rather than obeyed. */
export function literal(text) {
  return text.replace(OVERRIDES, (mark) => `\\u${mark.charCodeAt(0).toString(16)}`);
}

/** `split` puts what the pattern captured at the odd places. */
function pieces(text, pattern, plain, captured) {
  return text.split(pattern).map((piece, index) => (index % 2 ? captured(piece) : piece && plain(piece)));
}

function paragraph(text) {
  return h("p", pieces(text, INLINE, String, (piece) =>
    (piece.startsWith("@") ? h("bdi.mention", piece) : h("code", { dir: "ltr" }, piece.slice(1, -1)))));
}

class Prose extends Component {
  shouldComponentUpdate({ text }) {
    return text !== this.props.text; // the page is drawn every second, and a text can be a megabyte long
  }

  render({ text }) {
    return h("div.prose", pieces(literal(text), BLOCK, paragraph, (code) => h("pre", { dir: "ltr" }, code)));
  }
}

export function prose(text) {
  return createElement(Prose, { text });
}
