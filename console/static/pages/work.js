// The board, or all the items in one state; and every claim.

import { board, card, STATES } from "../board.js";
import { addWork } from "../controls.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { chips, empty, heading, list, pager, panel } from "../parts.js";
import { claim } from "../rows.js";

export function claims(page) {
  return panel("Claims", page.total !== null && number(page.total), list(page.rows.map(claim), "Nothing is claimed."), pager(page, "claims_cursor"));
}

function body(data, { state }) {
  const states = Object.entries(data.board).filter(([name, page]) => page.total > 0 || name === state);
  const chosen = data.board[state];
  return [
    heading("Work", addWork()),
    states.length > 0 && chips("State", "state", [["", "Board"], ...states.map(([name, page]) => [name, `${STATES[name]} ${number(page.total)}`])], state),
    h("div.wide",
      chosen
        ? panel(STATES[state], number(chosen.total),
          chosen.rows.length ? h("ul.cards", chosen.rows.map((item) => card(item))) : empty("No item is in this state."), pager(chosen))
        : panel("Board", "most urgent first", board(data.board)),
      claims(data.claims)),
  ];
}

export const work = { body };
