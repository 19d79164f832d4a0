// What waits for the person: questions, then mail.

import { address } from "../address.js";
import { markRead, newPost } from "../controls.js";
import { h } from "../dom.js";
import { number } from "../format.js";
import { heading, list, pager, panel } from "../parts.js";
import { post, question } from "../rows.js";
import { state } from "../state.js";

export function questions(page, footer) {
  const elsewhere = state.view.query.project && state.pulse.waiting > page.total;
  return h("div.urgent", { "data-any": page.total > 0 },
    panel("Needs you", page.total > 0 && number(page.total),
      list(page.rows.map(question), "No question waits for you."),
      footer,
      elsewhere && h("a.more", { href: address("inbox", { project: null }) }, "See what waits in every project")));
}

function body(data) {
  const { person } = state.pulse;
  return h("div.narrow",
    heading("Inbox", newPost()),
    questions(data.questions, pager(data.questions, "questions_cursor")),
    panel("Mail", (data.mail.length > 0 || data.has_more_mail) && markRead(data.ack_token),
      list(data.mail.map((event) => post(event)),
        person ? `No unread mail. Agents reach you as ${person}.` : "Sign in with a person's token to read your mail."),
      data.has_more_mail && h("p.more", "These are the oldest. Mark them read to see the next.")));
}

export const inbox = { body };
