// What is shown is all in the address, so that every page can be shared, reloaded and gone back to.

/** The page and the query that the address bar holds. In `#/post/42`, 42 is the query's `position`. */
export function here() {
  const [, page, position, search] = location.hash.match(/^#?\/?([^/?]*)\/?([^?]*)\??(.*)$/s);
  const query = Object.fromEntries(new URLSearchParams(search));
  return { page: page || "overview", query: position ? { ...query, position } : query };
}

/** Every link keeps the project that is chosen. */
export function address(page, query = {}) {
  const whole = { project: here().query.project, ...query };
  if (page === "post") [page, whole.position] = [`post/${whole.position}`, null];
  const given = Object.entries(whole).filter(([, value]) => (value ?? "") !== "");
  return `#/${page}${given.length ? `?${new URLSearchParams(given)}` : ""}`;
}

/** This page, with some of its query changed. */
export function amended(changes) {
  const { page, query } = here();
  return address(page, { ...query, ...changes });
}

/** This page with other filters, and so each of its lists from the start. */
export function filtered(filters) {
  const cursors = Object.keys(here().query).filter((name) => name.endsWith("cursor"));
  return amended({ ...Object.fromEntries(cursors.map((name) => [name, null])), ...filters });
}

export function entityAddress(entity) {
  return address(entity.startsWith("thread:") ? "threads" : "entity", { entity });
}
