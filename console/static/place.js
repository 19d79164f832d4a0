// The reader's place: where the page is scrolled to and what has the focus, across updates and navigation.

history.scrollRestoration = "manual"; // the browser would restore it before the page has been read

const REMEMBERED = 100;
const places = new Map(); // by the id of an entry in the browser's history
let entry = identify();
let move = { isFirst: true }; // until the page of a new address has been drawn
let pagedPanel = null;

function identify() {
  if (!history.state) history.replaceState({ id: Math.random() }, "");
  return history.state.id;
}

function linksTo(href) {
  return [...document.querySelectorAll("main a")].filter((link) => link.getAttribute("href") === href);
}

/** While the reader is part of the way down a list of posts, newer ones wait, so that none slides away. */
export function pin() {
  if (move) return move.back?.pin;
  const list = document.querySelector("[data-newest]");
  return list?.getBoundingClientRect().top < 0 ? { until: list.dataset.newest } : null;
}

export function isMoving() {
  return Boolean(move);
}

/** The link that is being followed turns a page of this element's panel. */
export function turnsPageOf(element) {
  pagedPanel = element.closest(".panel").getAttribute("aria-label");
}

/** The address has changed, and the old page is still shown. */
export function leave() {
  if (!move) {
    const href = document.activeElement.getAttribute("href");
    places.set(entry, { top: scrollY, pin: pin(), href, nth: linksTo(href).indexOf(document.activeElement) });
    if (places.size > REMEMBERED) places.delete(places.keys().next().value);
  }
  entry = identify();
  move = { back: places.get(entry), pagedPanel, from: document.activeElement };
  pagedPanel = null;
}

/** The page has been drawn. If it is that of a new address, go to the right place on it. */
export function settle() {
  if (!move) return;
  const { back, pagedPanel: paged, from, isFirst } = move;
  move = null;
  const heading = document.querySelector("h1");
  const target = paged
    ? [...document.querySelectorAll(".panel")].find((panel) => panel.getAttribute("aria-label") === paged)
    : document.querySelector("[data-landing]");
  if (back) {
    scrollTo(0, back.top);
    (linksTo(back.href)[back.nth] ?? heading).focus({ preventScroll: true });
  } else if (from?.isConnected && from.closest("[data-filter]")) {
    from.focus({ preventScroll: true });
  } else if (target) {
    target.scrollIntoView({ block: paged ? "start" : "center" });
    target.focus({ preventScroll: true });
  } else if (!isFirst) {
    scrollTo(0, 0);
    if (!from.closest(".tabs")) heading.focus({ preventScroll: true });
  }
}

/** If `update` takes away what had the focus, as when a question is answered, its surroundings get it. */
export function keepingFocus(update) {
  const around = [];
  for (let at = document.activeElement; at; at = at.parentElement?.closest("[tabindex]")) around.push(at);
  update();
  if (document.activeElement === document.body) around.find((element) => element.isConnected)?.focus({ preventScroll: true });
}
