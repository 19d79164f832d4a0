// Each page is a function from what the server sent, and the address's query, to what is shown.

import { board, extent } from "./board.js";
import { h } from "./dom.js";
import { address, number, plural, size, span } from "./format.js";
import {
  agent, avatar, badge, chainLink, empty, entityLink, hold, list, panel, post, project, prose, searchForm,
  table, tile, waiting, when, who,
} from "./parts.js";
import { perMinute, sparkline } from "./rate.js";
import { busiestChain, tree } from "./tree.js";

const FEED_ROWS = 40;

function needsHuman(data) {
  return h("div.urgent", { "data-any": data.totals.needs_human > 0 },
    panel("Needs a human", null, list(data.needs_human.map(waiting), "Nothing waits for you.", data.totals.needs_human)));
}

function handoffs(data) {
  return panel("Open handoffs", null,
    list(data.handoffs.map(waiting), "Every handoff has been taken up.", data.totals.handoffs));
}

function agents(data) {
  return panel("Agents", `${number(data.totals.agents_alive)} alive`,
    list(data.agents.map(agent), "No agent has written yet.", Math.max(data.totals.agents_alive, data.agents.length)));
}

function overview(data, query, pulse) {
  const { totals } = data;
  const busiest = busiestChain(data.posts);
  const rate = perMinute();
  const late = totals.overdue_handoffs;
  return h("div.overview",
    h("div.tiles",
      tile("Events", number(pulse.head), rate === null ? "in the log" : `${number(rate)} a minute`, "", sparkline()),
      tile("Agents alive", number(totals.agents_alive), "open, or seen within 15 minutes"),
      tile("Claims held", number(totals.claims), totals.stalled_work ? `${number(totals.stalled_work)} stalled` : "no stalled work"),
      tile("Open handoffs", number(totals.handoffs), late ? `${number(late)} overdue` : "none overdue", late && "warn"),
      tile("Needs a human", number(totals.needs_human), totals.needs_human ? "waiting on you" : "all clear", totals.needs_human && "bad"),
      tile("Lag", span(pulse.lag_seconds * 1000), `${plural(pulse.lag, "event")} behind, ${number(pulse.parked)} parked`,
        (pulse.parked || pulse.lag_seconds > 30) && "warn")),
    h("div.feed", panel("Live", query.project ? "this project, and posts with none" : "every timeline",
      list(data.posts.slice(0, FEED_ROWS).map((event) => post(event)), "Nothing has been posted yet. Try: acmi-bus post --help"))),
    h("div.middle",
      panel("Work", h("a", { href: address("work") }, extent(data.work)), board(data.work, 2)),
      panel("Busiest chain", busiest && chainLink(busiest.root),
        busiest ? tree(busiest, { compact: true }) : empty("Events that name a parentCorrelationId form a tree here."))),
    h("div.side", needsHuman(data), handoffs(data), agents(data)));
}

function threads(data, query) {
  const { entity } = data;
  const rows = data.threads.map((thread) =>
    h("li", { "data-key": thread.entity },
      h("a.choice", { href: address("threads", { entity: thread.entity }), "aria-current": thread.entity === entity && "true" },
        h("span.name", `#${thread.entity.slice("thread:".length)}`), h("span.count", number(thread.size)), when(thread.at))));
  return h("div.split",
    panel("Threads", "latest first", list(rows, "No thread has an event yet.", data.total)),
    entity && panel(entity, h("a", { href: address("entity", { entity }) }, "History"),
      searchForm("threads", [{ name: "query", value: query.query, placeholder: "Words in this thread" }], { entity }),
      list(data.posts.map((event) => post(event, { showEntity: false })), query.query ? "No event here holds those words." : "No events."),
      pager("threads", { ...query, entity }, data.next_cursor)));
}

function pager(page, query, cursor, [first, next] = ["Newest", "Older"]) {
  return (cursor || query.cursor) && h("div.pager",
    query.cursor && h("a", { href: address(page, { ...query, cursor: null }) }, `← ${first}`),
    cursor && h("a", { href: address(page, { ...query, cursor }) }, `${next} →`));
}

function chain(data, query) {
  const voices = new Set(data.events.map((event) => event.source.replace(/^agent:/, "")));
  const places = new Set(data.events.map((event) => event.entity));
  return h("div.narrow", panel(`Chain ${data.root}`,
    [plural(data.events.length, "event"), plural(voices.size, "source"), plural(places.size, "timeline")].join(" · "),
    data.events.length ? tree(data, { marked: query.id }) : empty("No event has this correlation id."),
    pager("chain", query, data.next_cursor, ["Start", "Later events"])));
}

function work(data) {
  const claims = data.claims.map((claim) =>
    h("li.claim", { "data-key": `${claim.project} ${claim.resource}` },
      claim.resource.startsWith("work:") ? entityLink(claim.resource) : h("code", claim.resource),
      project(claim.project),
      hold(claim)));
  return h("div.wide",
    panel("Work", extent(data.work), board(data.work)),
    panel("Claims", null, list(claims, "Nothing is claimed.", data.totals.claims)));
}

function fleet(data) {
  return h("div.thirds", agents(data), handoffs(data), needsHuman(data));
}

function entity(data, query) {
  const name = data.entity;
  const isPast = query.position !== undefined;
  const changes = data.changes.map((change) =>
    h("li.change", { "data-key": change.position, "aria-current": String(change.position) === query.position && "true" },
      h("div.line",
        h("a.position", { href: address("entity", { ...query, position: change.position }), title: "Show the state at this position" },
          number(change.position)),
        badge(change.type, ""), change.author && who(change.author), when(change.at)),
      change.detail && prose(change.detail)));
  const state = (title, text) => panel(title, isPast && `at position ${query.position}`, text === null ? empty("Not set.") : h("pre", text));
  return h("div.detail-page",
    h("div.heading",
      name.startsWith("agent:") && avatar(name), h("h1", name),
      !changes.length && h("a", { href: address("chain", { id: name }) }, "Is it a correlation id?"),
      isPast && h("a.button", { href: address("entity", { entity: name }) }, "Back to now")),
    h("div.thirds",
      h("div.stack", state("Profile", data.profile), state("Signals", data.signals)),
      panel("History", "pick a position to look back", list(changes, "No changes."), pager("entity", query, data.next_cursor)),
      panel("Timeline", h("a", { href: address("threads", { entity: name }) }, "All events"),
        list(data.posts.map((event) => post(event, { showEntity: false })), "No events."))));
}

function memory(data, query) {
  const rows = data.memories.map((found) =>
    h("li.memory", { "data-key": found.id },
      prose(found.content),
      h("div.line.meta",
        project(found.project),
        badge(found.class, "accent"),
        found.context && h("a.tag", { href: address("memory", { ...query, context: found.context }) }, found.context),
        found.author && who(found.author),
        found.score !== null && h("span", `score ${found.score.toFixed(2)}`),
        h("label.gauge", "activation", h("progress", { value: found.activation, max: 1 })),
        h("code", found.id),
        when(found.at))));
  return h("div.narrow", panel("Memory", "searching here changes no memory",
    searchForm("memory", [
      { name: "query", value: query.query, placeholder: "What has the fleet learned?" },
      { name: "context", value: query.context, placeholder: "Context (optional)" },
    ]),
    list(rows, query.query ? "No memory matches." : "No memories yet.")));
}

function health(data) {
  const { store } = data;
  const share = store.max_memory_bytes && store.used_memory_bytes / store.max_memory_bytes;
  const lag = (reader) => [number(reader.lag), span(reader.lag_s * 1000)];
  const counts = Object.entries(data.events).filter(([, count]) => count).sort((a, b) => b[1] - a[1]);
  const parked = data.parked + data.consumers.reduce((sum, consumer) => sum + consumer.parked, 0);
  return h("div.health",
    h("div.tiles",
      tile("Log", number(data.head), data.log_bytes === null ? "events" : `events, about ${size(data.log_bytes)}`),
      tile("Redis memory", size(store.used_memory_bytes),
        share ? `${Math.round(share * 100)}% of ${size(store.max_memory_bytes)}` : "no limit set", share >= 0.8 && "bad"),
      tile("Durability", store.durable ? "AOF on" : "No AOF",
        store.durable ? `server ${store.version}` : "a restart can lose writes", !store.durable && "warn"),
      tile("Parked", number(parked), parked ? "see acmi-bus status" : "every event was applied", parked && "bad"),
      tile("Set aside", number(data.set_aside), "values that other programs wrote", data.set_aside && "warn")),
    h("div.halves",
      h("div.stack",
        panel("Projections", null, table(["Group", "Kept by", "Events behind", "Time behind"],
          data.projections.map((group) => [group.name, group.worker ? badge("worker", "good") : badge("readers and writers"), ...lag(group)]))),
        panel("Consumers", null, data.consumers.length
          ? table(["Name", "Parked", "Events behind", "Time behind"],
            data.consumers.map((consumer) => [
              [consumer.name, !consumer.running && badge("stopped", "warn"), consumer.error && h("p.fault", consumer.error)],
              consumer.parked ? badge(number(consumer.parked), "bad") : "0", ...lag(consumer)]))
          : empty("No consumer has run."))),
      panel("Events by type", null, counts.length
        ? h("ul.bars", counts.map(([type, count]) =>
          h("li", { "data-key": type }, h("code", type), h("progress", { value: count, max: counts[0][1] }), h("span", number(count)))))
        : empty(data.stuck ?? "The log is empty."))));
}

export const PAGES = { overview, threads, chain, work, fleet, entity, memory, health };
