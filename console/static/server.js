// Requests to the server, and what their failures mean.

const REQUEST_MS = 30_000;

class Problem extends Error {
  /** `isFinal` if asking again cannot help. */
  constructor(message, isFinal = false) {
    super(message);
    this.isFinal = isFinal;
  }
}

async function request(path, { signal, ...options }) {
  let reply;
  try {
    const signals = [AbortSignal.timeout(REQUEST_MS), signal].filter(Boolean);
    reply = await fetch(`console/api/${path}`, { ...options, signal: AbortSignal.any(signals) });
    if (reply.ok) return await reply.json();
  } catch {
    throw new Problem("The server does not answer.");
  }
  if (reply.status === 401) {
    location.reload(); // the server shows its sign-in form at this same address
    throw new Problem("Your session has ended.", true);
  }
  const { error } = await reply.json().catch(() => ({}));
  const mayPass = reply.status >= 500 || reply.status === 429;
  throw new Problem(error?.message ?? error ?? `The server answered ${reply.status}.`, !mayPass);
}

export function read(name, query, signal) {
  return request(`${name}?${new URLSearchParams(query)}`, { signal });
}

export function write(action, fields) {
  return request(`actions/${action}`, {
    method: "POST",
    // The sign-in form stores the key. Another port of this host gets the cookie too, but not the key.
    headers: { "Content-Type": "application/json", "X-Acmi-Key": localStorage.getItem("acmi-bus-key") ?? "" },
    body: JSON.stringify(fields),
  });
}
