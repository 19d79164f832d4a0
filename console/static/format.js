// Times and numbers as the page writes them.

let clockOffsetMs = 0;

/** Ages are measured on the store's clock, since the browser's may be wrong. */
export function setClock(storeMs) {
  clockOffsetMs = storeMs - Date.now();
}

export function now() {
  return Date.now() + clockOffsetMs;
}

export function span(ms) {
  const seconds = Math.max(0, Math.floor(ms / 1000));
  if (seconds < 60) return `${seconds}s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}m`;
  if (seconds < 2 * 86400) return `${Math.floor(seconds / 3600)}h`;
  return `${Math.floor(seconds / 86400)}d`;
}

export function age(ms) {
  const past = now() - ms;
  if (past < -2000) return `in ${span(-past)}`;
  return past < 2000 ? "now" : `${span(past)} ago`;
}

const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const NUMBER = new Intl.NumberFormat();

export function date(ms) {
  return Number.isNaN(new Date(ms).getTime()) ? String(ms) : DATE.format(ms);
}

export const number = NUMBER.format;

export function plural(count, one, many = `${one}s`) {
  return `${number(count)} ${count === 1 ? one : many}`;
}

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
