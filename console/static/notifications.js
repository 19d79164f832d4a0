// The browser's notifications, for questions and mail that arrive while the console is open.

import { address } from "./address.js";
import { plural } from "./format.js";
import { read } from "./server.js";
import { announce, state } from "./state.js";

const SETTING = "acmi-bus notifications";

let toldUpTo = null; // a position in the log

export function areOn() {
  return globalThis.Notification?.permission === "granted" && localStorage.getItem(SETTING) === "on";
}

export async function toggle() {
  if (areOn()) {
    localStorage.removeItem(SETTING);
    return announce("Notifications are off.");
  }
  try {
    if (await Notification.requestPermission() !== "granted") {
      return announce("The browser blocks notifications from this address. Allow them in its settings for the site.");
    }
    show("Notifications are on", "You will hear of questions and mail while this tab is open.", address("inbox"));
  } catch { // there is no such class without HTTPS, and a phone's browser refuses to make one
    return announce("This browser cannot show notifications here. Use: acmi-bus notify add URL");
  }
  localStorage.setItem(SETTING, "on");
  toldUpTo = state.pulse.head;
  announce("Notifications are on.");
}

function show(title, body, href) {
  // The tag lets several tabs show one notification between them.
  new Notification(title, { body, tag: `${href} ${body}` }).addEventListener("click", (event) => {
    focus();
    location.assign(href);
    event.target.close();
  });
}

/** Tell of what has come for the person up to `head`. A burst becomes one notification. */
export async function tell(head, signal) {
  if (areOn() && toldUpTo !== null && head > toldUpTo) {
    // A failure is for the page's own read to report. These are then told the next time.
    const news = await read("news", { after: toldUpTo, through: head }, signal).catch(() => null);
    if (!news) return;
    const { first, total } = news;
    if (total === 1) show(first.source, first.summary, address("post", { position: first.position }));
    if (total > 1) show(`${plural(total, "thing")} need you`, `${first.source}: ${first.summary}`, address("inbox"));
  }
  toldUpTo = head;
}
