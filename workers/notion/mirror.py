"""Notes which rows the log's events leave behind, and writes those rows from the current views."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress

from acmi_bus.bus import Bus, Entry, InvalidArgument, Unavailable, telemetry
from acmi_bus.bus.consumers.notion_state import NotionState, StaleRow
from acmi_bus.bus.consumers.selection import key_of
from acmi_bus.schemas import ids
from acmi_bus.schemas.coordination import ClaimAcquired, ClaimLapsed, ClaimReleased
from acmi_bus.workers.notion import columns
from acmi_bus.workers.notion.api import Api, NotionFailed, Refused
from acmi_bus.workers.notion.databases import Databases
from acmi_bus.workers.notion.rows import Rows
from acmi_bus.workers.notion.settings import NotionSettings
from acmi_bus.workers.outbound import http_client

logger = logging.getLogger(__name__)

_ROWS_PER_LOOK = 200
_LONGEST_PAUSE_S = 60.0
_CHANGES_OF_HOLDER = {event.event_type for event in (ClaimAcquired, ClaimReleased, ClaimLapsed)}


async def mirror_to_notion(bus: Bus, settings: NotionSettings) -> None:
    async with http_client() as http:
        await bus.consumers.run_notion_mirror(lambda state: Mirror(bus, state, settings, Api(settings, http)))


class Mirror:
    def __init__(self, bus: Bus, state: NotionState, settings: NotionSettings, api: Api) -> None:
        self._bus = bus
        self._state = state
        self._interval_s = settings.interval_s
        self._gather_s = settings.interval_s / 10  # so that a burst's first events share an update too
        self._databases = Databases(api, state, settings, bus.settings.tenant)
        self._rows = Rows(api, state, self._databases, settings.doubt_s)
        self._resume_at_s: float | None = None  # None while no row is stale
        self._has_checked_parent = False
        self._failures = 0

    async def note(self, entries: Sequence[Entry]) -> None:
        await self._state.note_changes([(entity, entry) for entry in entries if (entity := _mirrored(entry))])

    async def write_next(self) -> float | None:
        if not self._has_checked_parent:
            await self._databases.forget_those_of_other_pages()
            self._has_checked_parent = True
        if not (stale := await self._state.stale_rows(_ROWS_PER_LOOK)):
            self._resume_at_s = None
            return None
        now_s = time.time()
        self._resume_at_s = self._resume_at_s or now_s + self._gather_s
        first = min(stale, key=lambda each: max(each.row.not_before_s, now_s))
        if (left_s := max(first.row.not_before_s, self._resume_at_s) - now_s) > 0:
            return min(left_s, self._gather_s)  # a row that changes meanwhile may be due sooner
        await self._write_row(first)
        return 0

    async def _write_row(self, stale: StaleRow) -> None:
        entity, latest, row = stale
        row.not_before_s = time.time() + self._interval_s
        try:
            is_written = await self._rows.write(entity, await self._shown(entity), row)
        except Refused as error:
            logger.error("the Notion mirror parked %r: %s", entity, error)
            telemetry.record("delivery_failure", ("notion",))
            await self._state.settle(stale, f"{error} ({entity})")
        except NotionFailed as error:
            return await self._back_off(stale, error)
        except Unavailable:
            raise
        except Exception as error:  # such as an answer of another shape; it must not hold up the other rows
            logger.exception("the Notion mirror could not write %r", entity)
            reason = f"unexpected {type(error).__name__} ({entity}); see the worker's log"
            return await self._back_off(stale, NotionFailed(reason))
        else:
            if is_written:
                await self._state.settle(stale)
                telemetry.record("delivery", ("notion",), max(self._bus.now_ms() - latest.at, 0) / 1000)
            else:
                await self._state.save_row(entity, row)
        self._failures = 0
        await self._state.note_error(None)

    async def _shown(self, entity: str) -> columns.Shown:
        view = await self._bus.entities.get(entity, events=columns.EVENTS_SHOWN)
        is_claimable = entity.startswith("work:") and columns.exists(view)
        claims = (await self._bus.claims.list(resource=entity)).rows if is_claimable else []
        return {**view, "holder": claims[0]["holder"] if claims else None}

    async def _back_off(self, stale: StaleRow, failure: NotionFailed) -> None:
        pause_s = failure.retry_after_s or min(
            self._gather_s * 2 ** min(self._failures, 16), _LONGEST_PAUSE_S
        )
        self._failures += 1
        self._resume_at_s = time.time() + pause_s
        logger.warning("the Notion mirror will try again in %.0f s: %s", pause_s, failure)
        telemetry.record("delivery_failure", ("notion",))
        # Other rows go first next time, in case the fault is this row's alone.
        stale.row.not_before_s = 0 if failure.retry_after_s else self._resume_at_s + self._interval_s
        await self._state.save_row(stale.entity, stale.row)
        await self._state.note_error(str(failure))


def _mirrored(entry: Entry) -> str | None:
    """The entity whose row an event changes."""
    if entry.type in _CHANGES_OF_HOLDER:
        entity: str | None = entry.data["resource"] if entry.data["resource"].startswith("work:") else None
    else:
        entity, slot = ids.split_key(key_of(entry))
        entity = entity if slot in ids.LISTED_SLOTS else None
    if entity and entity.partition(":")[0] in columns.DATABASES:
        with suppress(InvalidArgument):  # another program's id, such as one with a colon
            return ids.entity(entity)
    return None
