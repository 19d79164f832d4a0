// The fleet at a glance. What needs a person comes first.

import { address } from "../address.js";
import { board } from "../board.js";
import { h } from "../dom.js";
import { number, plural, span } from "../format.js";
import { chainLink, list, more, panel, tile } from "../parts.js";
import { perMinute, sparkline } from "../rate.js";
import { agent, feed, handoff } from "../rows.js";
import { state } from "../state.js";
import { busiestChain, tree } from "../tree.js";
import { questions } from "./inbox.js";

function tiles({ totals, absent, parked_by_consumers }) {
  const { pulse } = state;
  const rate = perMinute();
  const late = totals.overdue_handoffs;
  const parked = pulse.parked + parked_by_consumers;
  return h("div.tiles",
    tile("Agents alive", number(totals.agents_alive), `${number(absent)} gone or silent`, { href: address("fleet") }),
    tile("Claims held", number(totals.claims), totals.stalled_work ? `${plural(totals.stalled_work, "item")} stalled` : "no stalled work", { href: address("work") }),
    tile("Open handoffs", number(totals.handoffs), late ? `${number(late)} overdue` : "none overdue", { href: address("fleet"), tone: late && "warn" }),
    tile("Events", number(pulse.head), rate === null ? "in the log" : `${number(rate)} a minute`, { href: address("health"), extra: sparkline() }),
    tile("Lag", span(pulse.lag_seconds * 1000), `${plural(pulse.lag, "event")} behind`, { href: address("health"), tone: pulse.lag_seconds > 30 && "warn" }),
    tile("Parked", number(parked), parked ? "not applied or delivered" : "nothing is stuck", { href: address("health"), tone: parked && "bad" }));
}

function body(data, query) {
  const { done, cancelled: _, ...unfinished } = data.board;
  const busiest = busiestChain(data.posts.rows);
  return h("div.overview",
    h("h1.unseen", { tabindex: -1 }, "Overview"),
    questions(data.questions, more(data.questions, address("inbox"))),
    tiles(data),
    h("div.stack.middle",
      panel("Work", h("a", { href: address("work") }, done.total ? `The board, with ${number(done.total)} done` : "The board"), board(unfinished, { withControls: false })),
      data.handoffs.total > 0 && panel("Open handoffs", number(data.handoffs.total), list(data.handoffs.rows.map(handoff)), more(data.handoffs, address("fleet"))),
      busiest && panel("Busiest chain", chainLink(busiest.root), tree(busiest, { compact: true }))),
    panel("Agents", `${number(data.agents.total)} alive`,
      list(data.agents.rows.map(agent), data.absent ? "No agent is here now." : "No agent has written yet."), more(data.agents, address("fleet"))),
    panel("Live", h("a", { href: address("posts") }, "All posts"),
      feed(data.posts.rows, query.project ? "No recent post is for this project." : "Nothing has been posted yet.")));
}

export const overview = { body };
