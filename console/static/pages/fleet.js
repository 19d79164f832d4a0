// Who is here, who has gone, and what they have handed each other.

import { h } from "../dom.js";
import { number } from "../format.js";
import { heading, list, pager, panel } from "../parts.js";
import { agent, handoff } from "../rows.js";

function body(data) {
  const section = (title, name, row, whenEmpty) =>
    panel(title, number(data[name].total), list(data[name].rows.map(row), whenEmpty), pager(data[name], `${name}_cursor`));
  return [
    heading("Fleet"),
    h("div.thirds",
      section("Agents", "agents", agent, data.absent.total ? "No agent is here now." : "No agent has written yet."),
      section("Open handoffs", "handoffs", handoff, "Every handoff has been completed."),
      section("Gone or silent", "absent", agent, "Nobody has gone.")),
  ];
}

export const fleet = { body };
