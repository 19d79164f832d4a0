// What the page knows, and the two things that any part of it may ask for.

const NOTICE_MS = 8000;

export const state = {
  view: null, // the page that is shown, with its query and its data
  pulse: null, // what the server says of the log and of the person
  problem: null,
  paused: false,
  notice: "",
};

/** main.js listens: "draw" shows the state, and "load" reads it again first. */
export const requests = new EventTarget();
export const draw = () => requests.dispatchEvent(new Event("draw"));
export const load = () => requests.dispatchEvent(new Event("load"));

let noticeTimer;

export function announce(text) {
  state.notice = text;
  clearTimeout(noticeTimer);
  if (text) noticeTimer = setTimeout(announce, NOTICE_MS, "");
  draw();
}

export function mayWrite() {
  return Boolean(state.pulse?.may_write);
}
