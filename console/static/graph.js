// An item's dependencies as a graph: what it needs lies to its left, and what needs it to its right.

import { itemAddress, stateName } from "./board.js";
import { h } from "./dom.js";
import { literal } from "./text.js";

const [WIDTH, HEIGHT, COLUMN_GAP, ROW_GAP] = [184, 64, 44, 14];
const LANE = 4; // the height that a line takes up in a column that it only crosses

/** Columns of places. An item lies right of all that it needs, and a long link has a place in each column between. */
function layOut(items, links) {
  const places = new Map(items.map((item) => [item.work_id, { item, column: 0, before: [] }]));
  // The server lists each item's links after those of the items that it needs.
  for (const [from, to] of links) places.get(to).column = Math.max(places.get(to).column, places.get(from).column + 1);
  const columns = [];
  const add = (place) => (columns[place.column] ??= []).push(place);
  places.forEach(add);
  const paths = links.map(([from, to]) => {
    const path = [places.get(from)];
    while (path.at(-1).column + 1 < places.get(to).column) {
      path.push({ column: path.at(-1).column + 1, before: [path.at(-1)] });
      add(path.at(-1));
    }
    places.get(to).before.push(path.at(-1));
    return [...path, places.get(to)];
  });
  const heightOf = (place) => (place.item ? HEIGHT : LANE) + ROW_GAP;
  const sum = (numbers) => numbers.reduce((total, each) => total + each, 0);
  const height = Math.max(...columns.map((column) => sum(column.map(heightOf))));
  for (const column of columns) {
    // Level with what leads to it, so that few lines cross.
    const level = (place) => sum(place.before.map(({ y }) => y)) / (place.before.length || 1);
    let top = (height - sum(column.map(heightOf))) / 2;
    for (const place of column.sort((one, other) => level(one) - level(other))) {
      Object.assign(place, { x: place.column * (WIDTH + COLUMN_GAP), y: top + heightOf(place) / 2 });
      top += heightOf(place);
    }
  }
  return { nodes: columns.flat().filter((place) => place.item), paths, height, width: columns.length * (WIDTH + COLUMN_GAP) - COLUMN_GAP };
}

function line(path) {
  const curves = path.slice(1).map(({ x, y, item }, index) =>
    `C${x - COLUMN_GAP / 2} ${path[index].y} ${x - COLUMN_GAP / 2} ${y} ${x} ${y}${item ? "m-6 -4l6 4l-6 4" : `h${WIDTH}`}`);
  return h("path", { d: `M${path[0].x + WIDTH} ${path[0].y}${curves.join("")}`, "data-met": path[0].item.state === "done" });
}

/** Once, so that the reader's own scrolling is left alone. */
function centre(node) {
  const frame = node?.closest(".graph");
  if (!frame || frame.dataset.centred) return;
  frame.dataset.centred = "yes";
  frame.scrollTo(node.offsetLeft - (frame.clientWidth - WIDTH) / 2, node.offsetTop - frame.clientHeight / 2);
}

export function graph({ items, links }, ownId) {
  const { nodes, paths, width, height } = layOut(items, links);
  const needs = Map.groupBy(links, ([, to]) => to);
  return h("div.graph", { key: ownId }, h("div.canvas", { style: { width: `${width}px`, height: `${height}px` } },
    h("svg", { width, height, "aria-hidden": "true" }, paths.map(line)),
    nodes.map(({ item, x, y }) => h("a.vertex", {
      key: item.work_id,
      href: itemAddress(item.work_id),
      title: item.title,
      "data-state": item.state,
      "aria-current": item.work_id === ownId && "true",
      ref: item.work_id === ownId ? centre : null,
      style: { left: `${x}px`, top: `${y - HEIGHT / 2}px`, width: `${WIDTH}px`, height: `${HEIGHT}px` },
    },
    h("span.name", { dir: "auto" }, literal(item.title)),
    h("span.dot", stateName(item.state)),
    needs.has(item.work_id) && h("span.unseen", `needs ${needs.get(item.work_id).map(([from]) => from).join(", ")}`)))));
}
