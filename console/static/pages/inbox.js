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
      list(page.rows.map(question), `No question waits for you${state.view.query.project ? " in this project" : ""}.`),
      footer,
      elsewhere && h("a.more", { href: address("inbox", { project: null }) }, "See what waits in every project")));
}

function body({ questions: asked, mail, cursors }, query) {
  const { person } = state.pulse;
  const none = mail.next_cursor || query.mail_cursor ? "No unread mail on this page."
    : `No unread mail${query.project ? " for this project" : ""}. Agents reach you as ${person}.`;
  return h("div.narrow",
    heading("Inbox", newPost()),
    questions(asked, pager(asked, "questions_cursor")),
    panel("Mail", cursors.length > 0 && h("div.line", mail.total && number(mail.total), markRead(cursors)),
      list(mail.rows.map((event) => post(event)), person ? none : "Sign in with a person's token to read your mail."),
      pager(mail, "mail_cursor", ["Oldest", "Newer"])));
}

export const inbox = { body };
