// What a person can do. None of it is drawn for a session that may only read.

import { address, here } from "./address.js";
import { h } from "./dom.js";
import { actionForm, composer, dialogButton, draft, field } from "./forms.js";
import { bare } from "./parts.js";
import { state } from "./state.js";
import { literal, prose } from "./text.js";

const PRIORITIES = ["P0, first", "P1, high", "P2, normal", "P3, low", "P4, last"];

/** The list moves up once a row has gone, so the second half of a double click would press or focus the next row's button. */
function once(event) {
  if (event.detail > 1) event.preventDefault();
}

function input(name, attributes) {
  return h("input", { name, autocomplete: "off", ...attributes });
}

function name(fieldName, attributes) {
  return input(fieldName, { autocapitalize: "none", spellcheck: false, ...attributes });
}

function textArea(fieldName, attributes) {
  return h("textarea", { name: fieldName, rows: 4, dir: "auto", ...attributes });
}

function quote(text) {
  return h("blockquote", prose(text));
}

function priority(chosen = 2) {
  return field("Priority", h("select", { name: "priority" },
    PRIORITIES.map((text, value) => h("option", { value, defaultSelected: value === chosen }, text))));
}

function suggested(label, fieldName, suggestions, attributes) {
  return [
    field(label, name(fieldName, { list: `${fieldName}-suggestions`, ...attributes })),
    h("datalist", { id: `${fieldName}-suggestions` }, suggestions.map((value) => h("option", { value }))),
  ];
}

function assignee(chosen = "") {
  return suggested("Assigned to", "owner", state.pulse.agents, { defaultValue: chosen, placeholder: "Anyone" });
}

function project() {
  return suggested("Project", "project", state.pulse.projects, { defaultValue: here().query.project ?? "", placeholder: "All projects" });
}

export function answer({ position, choices, source }) {
  const buttons = choices.map((choice) => h("button", { name: "text", value: choice, dir: "auto", onClick: once, onMouseDown: once }, literal(choice)));
  return [
    choices.length > 0 && h("div", actionForm("answer", { position }, h("div.buttons.choices", { role: "group", "aria-label": "Choices" }, buttons))),
    composer("answer", { position }, choices.length ? "Or in your own words" : `Answer ${bare(source)}`, "Answer"),
  ];
}

export function postOn(entity) {
  return composer("post", { entity, project: here().query.project }, "Write here, or to @name", "Post");
}

export function newPost({ text = "New post", entity = "#agent-coordination", to = "" } = {}) {
  return dialogButton(text, null, () => ({
    title: text,
    action: "post",
    verb: "Post",
    body: [
      field("Text", textArea("text", { required: true, ...draft(`post ${to}`) })),
      field("Thread", name("entity", { required: true, defaultValue: entity })),
      suggested("To", "to", state.pulse.agents, { defaultValue: to, placeholder: "Whoever follows the thread" }),
      project(),
    ],
  }), "primary");
}

export function reply({ position, source, summary }) {
  return position && dialogButton("Reply", `to ${source}`, () => ({
    title: `Reply to ${source}`,
    action: "reply",
    given: { position },
    verb: "Reply",
    body: [quote(summary), field("Text", textArea("text", { required: true, ...draft(`reply ${position}`) }))],
  }), "link");
}

export function markRead(cursors) {
  return actionForm("mark_read", { cursors }, h("button.small", { onClick: once, onMouseDown: once }, "Mark these read"));
}

export function addWork() {
  return dialogButton("Add work", null, () => ({
    title: "Add work",
    action: "add_work",
    verb: "Add",
    body: [
      field("Title", input("title", { required: true, dir: "auto", ...draft("work title") })),
      field("Description", textArea("description", draft("work description"))),
      h("div.pair", priority(), assignee(), project(), field("Id", name("work_id", { placeholder: "From the title" }))),
      field("Waits for", name("depends_on", { placeholder: "Ids, with commas between them" })),
    ],
  }), "primary");
}

export function changeWork({ work_id, title, priority: rank, owner }) {
  return dialogButton("Change", title, () => ({
    title: "Reorder or assign",
    action: "change_work",
    given: { work_id, was_priority: rank, was_owner: owner },
    verb: "Save",
    body: [quote(title), h("div.pair", priority(rank), assignee(owner))],
  }));
}

export function retryWork({ work_id, title }) {
  return actionForm("retry_work", { work_id }, h("button.small", { "aria-label": `Retry ${title}`, onClick: once, onMouseDown: once }, "Retry"));
}

function confirmed(text, about, { consequence, quoted, ...dialog }) {
  return dialogButton(text, about, () => ({ ...dialog, isDestructive: true, body: [quote(quoted), h("p", consequence)] }));
}

export function cancelWork({ work_id, title }) {
  return confirmed("Cancel item", title, {
    title: "Cancel this item?",
    action: "cancel_work",
    given: { work_id },
    verb: "Cancel the item",
    quoted: title,
    consequence: "It leaves the queue, and items that depend on it stay blocked.",
  });
}

export function freeClaim({ resource, project: itsProject, holder }) {
  return confirmed("Free claim", `on ${resource}`, {
    title: "Free this claim?",
    action: "free_claim",
    given: { resource, project: itsProject, holder },
    verb: "Free the claim",
    quoted: resource,
    consequence: `${holder} is told to stop, and another agent may take it at once.`,
  });
}

export function correctMemory({ id, content, is_cut }) {
  return !is_cut && dialogButton("Correct", `memory ${id}`, () => ({
    title: "Correct this memory",
    action: "correct_memory",
    given: { memory_id: id },
    verb: "Save",
    body: [
      field("What is true", textArea("text", { required: true, defaultValue: content })),
      h("p", "Agents recall the new text from now on. The old one is kept, marked as superseded."),
    ],
  }));
}

export function retireMemory({ id, content }) {
  return confirmed("Retire", `memory ${id}`, {
    title: "Retire this memory?",
    action: "retire_memory",
    given: { memory_id: id },
    verb: "Retire the memory",
    quoted: content,
    consequence: "No agent recalls it again. It stays here, marked as retired.",
  });
}

export function deleteMemory({ id, content }) {
  return confirmed("Delete", `memory ${id}`, {
    title: "Delete this memory?",
    action: "delete_memory",
    given: { memory_id: id },
    onDone: () => here().query.id && location.replace(address("memory")), // its own page has gone with it
    verb: "Delete the memory",
    quoted: content,
    consequence: "It is removed with its links. This cannot be undone.",
  });
}
