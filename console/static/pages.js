// A page has a `body`, and perhaps a `title`: functions of what the server sent and of the address's query.

import { digest } from "./pages/digest.js";
import { entity } from "./pages/entity.js";
import { fleet } from "./pages/fleet.js";
import { health } from "./pages/health.js";
import { inbox } from "./pages/inbox.js";
import { memory } from "./pages/memory.js";
import { overview } from "./pages/overview.js";
import { chain, post, posts, threads } from "./pages/posts.js";
import { search } from "./pages/search.js";
import { work } from "./pages/work.js";

export const PAGES = { overview, inbox, threads, work, fleet, memory, digest, health, posts, post, chain, entity, search };

export const TABS = {
  overview: "Overview",
  inbox: "Inbox",
  threads: "Threads",
  work: "Work",
  fleet: "Fleet",
  memory: "Memory",
  digest: "Digest",
  health: "Health",
};
