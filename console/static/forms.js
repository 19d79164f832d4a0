// Forms that act. Each sends one action to the server, which has every rule, and shows what comes back.

import { Component, createElement, h, render } from "./dom.js";
import { keepingFocus } from "./place.js";
import { write } from "./server.js";
import { announce, load, mayWrite } from "./state.js";

const DRAFT = "draft ";

export function forgetDrafts() {
  sessionStorage.clear();
}

/** What is typed here outlasts a reload, as when a session ends in the middle of a sentence. */
export function draft(name) {
  const key = DRAFT + name;
  return { "data-draft": key, defaultValue: sessionStorage.getItem(key) ?? "", onInput: (event) => sessionStorage.setItem(key, event.target.value) };
}

class ActionForm extends Component {
  submit = async (event) => {
    event.preventDefault();
    if (this.state.isBusy) return;
    const { action, given, onDone } = this.props;
    const form = event.target;
    const fields = { ...given, ...Object.fromEntries(new FormData(form, event.submitter)) };
    // Sent again after a lost reply, the same fields have the same key, and so are stored once.
    if (JSON.stringify(fields) !== this.sent?.text) {
      this.sent = { text: JSON.stringify(fields), key: crypto.getRandomValues(new Uint32Array(4)).join("-") };
    }
    this.setState({ isBusy: true, error: null });
    try {
      const { said } = await write(action, { ...fields, key: this.sent.key });
      this.sent = null;
      for (const field of form.querySelectorAll("[data-draft]")) {
        sessionStorage.removeItem(field.dataset.draft);
        field.value = "";
      }
      onDone?.();
      announce(said);
      load();
    } catch (error) {
      this.setState({ error: error.message });
    }
    this.setState({ isBusy: false });
  };

  /** Outside a dialog, Enter sends and Shift+Enter starts a line. Ctrl+Enter always sends. */
  keyDown = (event) => {
    const isPlain = !event.shiftKey && !event.target.closest("dialog");
    if (event.key === "Enter" && event.target.matches("textarea") && !event.isComposing && (isPlain || event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      event.target.form.requestSubmit();
    }
  };

  render({ children }, { isBusy, error }) {
    return h("form.action", { "aria-busy": Boolean(isBusy), onSubmit: this.submit, onKeyDown: this.keyDown },
      children, error && h("p.fault", { role: "alert" }, error));
  }
}

/** `given` holds the action's fields that the person does not fill in. */
export function actionForm(action, given, ...children) {
  return mayWrite() && createElement(ActionForm, { key: `${action} ${JSON.stringify(given)}`, action, given }, ...children);
}

/** One line to write on, and the button that sends it. */
export function composer(action, given, label, verb) {
  return actionForm(action, given, h("div.composer",
    h("textarea", { name: "text", rows: 1, required: true, dir: "auto", "aria-label": label, placeholder: label, ...draft(`${action} ${JSON.stringify(given)}`) }),
    h("button.primary", verb)));
}

export function field(label, control) {
  return h("label.field", h("span", label), control);
}

function openDialog({ title, action, given, body, verb, isDestructive, onDone }) {
  const root = document.getElementById("dialog");
  const close = () => root.firstChild?.close();
  render(null, root);
  render(h("dialog", { "aria-label": title, onClose: () => keepingFocus(() => render(null, root)) },
    h("h2", title),
    createElement(ActionForm, { action, given, onDone: () => { close(); onDone?.(); } },
      body,
      h("div.buttons",
        h("button", { type: "button", autofocus: isDestructive, onClick: close }, "Go back"),
        h(isDestructive ? "button.danger" : "button.primary", verb)))), root);
  root.firstChild.showModal();
}

/** A button that opens a dialog. `describe` gives its title, action, given fields, body and verb. */
export function dialogButton(text, about, describe, style = "small") {
  return mayWrite() && h(`button.${style}`,
    { key: text, type: "button", "aria-haspopup": "dialog", "aria-label": about ? `${text} ${about}` : null, onClick: () => openDialog(describe()) }, text);
}
