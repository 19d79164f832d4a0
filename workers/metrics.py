"""`/metrics`: what the store holds, read at each scrape, and what this process has timed."""

import asyncio
import logging
from collections import Counter as Tally
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cache
from typing import Any, cast

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import generate_latest
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route

from acmi_bus.bus import Bus, BusError, telemetry
from acmi_bus.schemas import ids, limits

logger = logging.getLogger(__name__)

_CONTENT_TYPE = "text/plain; version=0.0.4"
_PART_S = 3  # the store's part runs first and the others together, within Prometheus's usual 10 s
_CALL_BUCKETS = (0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 60)
_DELIVERY_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 5, 15, 60, 300, 3_600)
_PROJECTS = 50  # users name them, so only the busiest get series of their own
_Family = type[GaugeMetricFamily | CounterMetricFamily]


class _Timings:
    """Every label comes from our own code, never from a caller, so their number is fixed."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, text: str, *labels: str, buckets: Iterable[float]) -> Histogram:
            return Histogram(name, text, labels, "acmi_bus", registry=registry, buckets=tuple(buckets))

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "acmi_bus", registry=registry)

        self._histograms = {
            "append": histogram("append_seconds", "A round trip that appends", buckets=_CALL_BUCKETS),
            "tool": histogram("tool_seconds", "A tool call", "tool", buckets=_CALL_BUCKETS),
            "recall": histogram("recall_seconds", "A memory recall", buckets=_CALL_BUCKETS),
            "delivery": histogram(
                "delivery_seconds", "From an append to its delivery", "channel", buckets=_DELIVERY_BUCKETS
            ),
        }
        self._counters = {
            "tool": counter("tool_calls", "Tool calls, by `ok` or the error's code", "tool", "code"),
            "claim": counter("claim_attempts", "Claims granted, lost to a holder, or fenced", "outcome"),
            "delivery_failure": counter("delivery_failures", "Failed attempts to deliver", "channel"),
            "worker_failure": counter("worker_restarts", "Restarts of a worker loop", "worker"),
        }
        # A series that first appears at 1 has no increase, so the first of each would go unseen.
        for outcome in ("granted", "conflict", "fenced"):
            self._counters["claim"].labels(outcome)
        for channel in ("webhook", "notion", "notification"):
            self._counters["delivery_failure"].labels(channel)

    def observe(self, measure: str, labels: tuple[str, ...], seconds: float) -> None:
        if histogram := self._histograms.get(measure):
            (histogram.labels(labels[0]) if labels else histogram).observe(max(seconds, 0))
        if counter := self._counters.get(measure):
            counter.labels(*labels).inc()


@cache
def _timings() -> _Timings:
    timings = _Timings()
    telemetry.observers.append(timings.observe)
    return timings


class _Scrape:
    """One tenant's figures. They are the store's, so every replica reports the same."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._tenant = bus.settings.tenant or ""
        self._families: list[Metric] = []
        self._succeeded: dict[str, float] = {}

    def collect(self) -> list[Metric]:
        return self._families

    async def read(self) -> None:
        await self._part("store", self._store)  # first, since the others bring the views up to date
        await asyncio.gather(
            self._part("events", self._events),
            self._part("consumers", self._consumers),
            self._part("fleet", self._fleet),
        )
        self._each("scrape_success", "1 if this part could be read", "part", self._succeeded)

    async def _part(self, name: str, read: Callable[[], Awaitable[None]]) -> None:
        """Views that are stuck must not hide the lag that says so."""
        self._succeeded[name] = 0
        try:
            async with asyncio.timeout(_PART_S):
                await read()
            self._succeeded[name] = 1
        except (BusError, TimeoutError) as error:
            logger.warning("/metrics lacks the %s figures: %s", name, str(error) or "they took too long")

    def _one(self, name: str, text: str, value: float) -> None:
        family = GaugeMetricFamily(f"acmi_bus_{name}", text, labels=["tenant"])
        family.add_metric([self._tenant], value)
        self._families.append(family)

    def _each(
        self, name: str, text: str, label: str, values: Mapping[str, float], kind: _Family = GaugeMetricFamily
    ) -> None:
        family = kind(f"acmi_bus_{name}", text, labels=["tenant", label])
        for member, value in values.items():
            family.add_metric([self._tenant, member], value)
        self._families.append(family)

    async def _store(self) -> None:
        status = await self._bus.log.status()
        self._one("log_events", "Events in the log", status["head"])
        if (log_bytes := status["log_bytes"]) is not None:
            self._one("log_bytes", "Redis's estimate of the log's size", log_bytes)
        self._one("parked_events", "Events that a projection could not apply", status["parked_count"])
        set_aside = status["set_aside_count"]
        self._one("set_aside_values", "Values of other programs, kept from being overwritten", set_aside)
        self._one("redis_memory_used_bytes", "Memory that Redis uses", status["used_memory_bytes"])
        self._one("redis_memory_max_bytes", "Redis's maxmemory; 0 means no limit", status["max_memory_bytes"])
        self._one("redis_aof_enabled", "1 if Redis keeps an append-only file", status["durable"])
        for name, text, field in (
            ("lag_events", "Events that the projection lacks", "lag"),
            ("lag_seconds", "The age of the oldest event that the projection lacks", "lag_s"),
            ("worker", "1 if a worker keeps the projection", "worker"),
        ):
            values = {group: cast(Any, figures)[field] for group, figures in status["groups"].items()}
            self._each(f"projection_{name}", text, "projection", values)

    async def _events(self) -> None:
        counts = await self._bus.measures.events()
        self._each("events", "Events appended, by any process", "type", counts, CounterMetricFamily)

    async def _consumers(self) -> None:
        rows = await self._bus.consumers.list()
        for name, text, values in (
            ("lag_events", "Events past the consumer's checkpoint", [row["lag"] for row in rows]),
            ("lag_seconds", "The age of the oldest of those", [row["lag_s"] for row in rows]),
            ("parked_events", "Events that the consumer gave up on", [row["parked"] for row in rows]),
            ("running", "1 if the consumer has a runner", [row["running"] for row in rows]),
        ):
            by_name = {row["name"]: value for row, value in zip(rows, values, strict=True)}
            self._each(f"consumer_{name}", text, "consumer", by_name)

    async def _fleet(self) -> None:
        bus = self._bus.in_project(ids.ALL_PROJECTS)
        fleet, windows = await asyncio.gather(bus.fleet.get(limit=limits.PAGE_ROWS), bus.windows.list())
        totals, unread = fleet.counts, await bus.measures.backlog(fleet.agents.rows)
        alive, waiting = totals["agents_alive"], sum(unread.values())
        self._one("agents_alive", "Open windows, and other agents seen in the last 15 minutes", alive)
        self._one("claims_held", "Claims that have not expired", totals["claims"])
        self._one("handoffs_open", "Handoffs that are not completed", totals["handoffs"])
        self._one("handoffs_overdue", "Open handoffs past their due time", totals["overdue_handoffs"])
        self._one("needs_human", "Open hitl-required events", totals["needs_human"])
        self._one("work_stalled", "Unfinished work items that have gone silent", totals["stalled_work"])
        self._one("unread_messages", "Unread mail in the inboxes counted, up to 100 each", waiting)
        self._one("inboxes_behind", "Inboxes counted that hold unread mail", sum(map(bool, unread.values())))
        self._one("inboxes_counted", "The agents seen last, whose inboxes are counted", len(unread))
        self._by_project(
            ("windows_open", "Open windows", [seat._asdict() for seat in windows.values()]),
            ("project_claims_held", "Of the 1,000 claims that expire first", fleet.claims.rows),
            ("project_handoffs_open", "Of the 1,000 open handoffs due first", fleet.handoffs.rows),
            ("project_needs_human", "Of the 1,000 requests for a human due first", fleet.needs_human.rows),
        )

    def _by_project(self, *gauges: tuple[str, str, Iterable[Mapping[str, Any]]]) -> None:
        """Counts each gauge's rows. The label is empty for no project, and `*` for all past the busiest."""
        tallies = [Tally(ids.project_in(row.get("project")) or "" for row in rows) for *_, rows in gauges]
        total = sum(tallies, Tally[str]())
        named = ["", *sorted(filter(None, total), key=lambda name: (-total[name], name))[:_PROJECTS]]
        for (name, text, _), tally in zip(gauges, tallies, strict=True):
            values = {project: tally.pop(project, 0) for project in named}
            self._each(name, text, "project", values | ({ids.ALL_PROJECTS: tally.total()} if tally else {}))


def routes(home: Bus) -> list[BaseRoute]:
    """Starts the timers. `home` is the server's own bus; the caller's is in `request.state.bus`."""
    timings = _timings()

    async def metrics(request: Request) -> Response:
        bus: Bus = request.state.bus
        scrape = _Scrape(bus)
        await scrape.read()
        text = generate_latest(scrape)
        # Timings mix all tenants' calls, so a guest tenant gets none.
        if bus.settings.tenant == home.settings.tenant:
            text += generate_latest(timings.registry)
        return Response(text, media_type=_CONTENT_TYPE, headers={"Cache-Control": "no-store"})

    return [Route("/metrics", metrics)]
