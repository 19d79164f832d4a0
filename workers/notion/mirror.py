"""A consumer notes which rows are behind, and one arq job writes them from the current views."""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress

import anyio

from acmi_bus.bus import Bus, Entry, InvalidArgument, telemetry
from acmi_bus.bus.consumers import keys
from acmi_bus.bus.consumers.notion_state import CONSUMER, Behind, NotionState
from acmi_bus.bus.consumers.selection import key_of
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.coordination import ClaimAcquired, ClaimLapsed, ClaimReleased
from acmi_bus.schemas.errors import Unavailable
from acmi_bus.workers.job_queue import JobQueue, Retry
from acmi_bus.workers.notion import columns
from acmi_bus.workers.notion.api import Api, NotionFailed, Refused
from acmi_bus.workers.notion.databases import Databases
from acmi_bus.workers.notion.rows import Rows
from acmi_bus.workers.notion.settings import NotionSettings
from acmi_bus.workers.outbound import http_client

logger = logging.getLogger(__name__)

_JOB_S = 5.0  # then it makes way for a new job, so that a long backlog never meets arq's timeout
_ROW_S = 40.0
_JOB_TIMEOUT_S = 50.0
_ROWS_PER_LOOK = 200
_LONGEST_PAUSE_S = 60.0
_CHANGES_OF_HOLDER = {event.event_type for event in (ClaimAcquired, ClaimReleased, ClaimLapsed)}


async def mirror_to_notion(bus: Bus, settings: NotionSettings) -> None:
    async with http_client() as http:
        await Mirror(bus, settings, Api(settings, http)).run()


class Mirror:
    def __init__(self, bus: Bus, settings: NotionSettings, api: Api) -> None:
        self._bus = bus
        self._interval_s = settings.interval_s
        self._state = NotionState(bus._handle.engine)
        self._databases = Databases(api, self._state, settings, bus.settings.tenant)
        self._rows = Rows(api, self._state, self._databases, settings.doubt_s)
        self._may_be_behind = asyncio.Event()
        self._failures = 0

    async def run(self) -> None:
        await self._databases.leave_former_parent()
        queue = JobQueue(
            self._bus,
            keys.NOTION_QUEUE,
            {"write_rows": self._write_rows},
            timeout_s=_JOB_TIMEOUT_S,
            after_job=self._may_be_behind.set,
        )
        async with queue, anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_job_queued, queue)
            await self._bus.consumers.run_batches(CONSUMER, self._note, attempts=None)

    async def _note(self, entries: Sequence[Entry]) -> None:
        if changes := [(entity, entry) for entry in entries if (entity := _mirrored(entry))]:
            await self._state.note_changes(changes)
            self._may_be_behind.set()

    async def _keep_job_queued(self, queue: JobQueue) -> None:
        gather_s = self._interval_s / 10  # a burst's first events share an update too
        while True:
            self._may_be_behind.clear()
            try:
                if await self._state.behind(1):
                    await queue.enqueue("write_rows", job_id="rows", defer_s=gather_s)
                    await asyncio.sleep(gather_s)
            except Unavailable as error:
                logger.info("the Notion mirror is waiting for the bus: %s", error)
                await asyncio.sleep(1)
                continue
            with anyio.move_on_after(limits.WAIT_SECONDS):
                await self._may_be_behind.wait()

    async def _write_rows(self) -> None:
        deadline_s = time.monotonic() + _JOB_S
        while behind := await self._state.behind(_ROWS_PER_LOOK):
            now_s = time.time()
            if not (due := [each for each in behind if each.row.not_before_s <= now_s]):
                raise Retry(min(min(each.row.not_before_s for each in behind) - now_s, self._interval_s))
            for each in due:
                await self._write_row(each)
                if time.monotonic() > deadline_s:
                    raise Retry(0)

    async def _write_row(self, behind: Behind) -> None:
        entity, latest, row = behind
        through, row.not_before_s = await self._bus.log.head(), time.time() + self._interval_s
        try:
            view = await self._shown(entity)
            async with asyncio.timeout(_ROW_S):
                is_written = await self._rows.write(entity, view, row)
        except Refused as error:
            logger.error("the Notion mirror parked %r: %s", entity, error)
            telemetry.record("delivery_failure", ("notion",))
            await self._state.settle(behind, through, f"{error} ({entity})")
        except (NotionFailed, TimeoutError) as error:
            failure = error if isinstance(error, NotionFailed) else NotionFailed("Notion is too slow")
            raise Retry(await self._back_off(behind, failure)) from None
        except Unavailable:
            raise
        except Exception as error:  # such as an answer of another shape; it must not hold up the other rows
            logger.exception("the Notion mirror could not write %r", entity)
            failure = NotionFailed(f"unexpected {type(error).__name__} ({entity}); see the worker's log")
            raise Retry(await self._back_off(behind, failure)) from None
        else:
            if is_written:
                await self._state.settle(behind, through)
                waited_ms = self._bus.now_ms() - latest.at
                telemetry.record("delivery", ("notion",), max(waited_ms, 0) / 1000)
            else:
                await self._state.save_row(entity, row)
        self._failures = 0
        await self._state.note_error(None)

    async def _shown(self, entity: str) -> columns.Shown:
        view = await self._bus.entities.get(entity, events=columns.EVENTS_SHOWN)
        is_claimable = entity.startswith("work:") and columns.exists(view)
        claims = (await self._bus.claims.list(resource=entity)).rows if is_claimable else []
        return {**view, "holder": claims[0]["holder"] if claims else None}

    async def _back_off(self, behind: Behind, failure: NotionFailed) -> float:
        self._failures += 1
        doubling_s = self._interval_s / 10 * 2.0 ** min(self._failures - 1, 16)
        pause_s = failure.retry_after_s or min(doubling_s, _LONGEST_PAUSE_S)
        logger.warning("the Notion mirror will try again in %.0f s: %s", pause_s, failure)
        telemetry.record("delivery_failure", ("notion",))
        # Other rows go first next time, in case the fault is this row's alone.
        behind.row.not_before_s = 0 if failure.retry_after_s else time.time() + pause_s + self._interval_s
        await self._state.save_row(behind.entity, behind.row)
        await self._state.note_error(str(failure))
        return pause_s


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
