"""Makes one entity's row equal to the entity. Notion has no idempotency key, so creating takes care."""

import time
from typing import Any
from urllib.parse import unquote

from acmi_bus.bus.consumers.notion_state import Database, NotionState, Row
from acmi_bus.workers.notion import columns
from acmi_bus.workers.notion.api import Api, NotionFailed, OutcomeUnknown, Refused
from acmi_bus.workers.notion.databases import Databases


class Rows:
    def __init__(self, api: Api, state: NotionState, databases: Databases, doubt_s: float) -> None:
        self._api = api
        self._notion = api.client
        self._state = state
        self._databases = databases
        self._doubt_s = doubt_s

    async def write(self, entity: str, view: columns.Shown, row: Row) -> bool:
        """False if it must be done again later. Raises Refused only if the row itself is at fault."""
        namespace = entity.partition(":")[0]
        for _ in range(3):  # someone may have removed the row, and a column or the database too
            database = await self._databases.get(namespace, create=columns.exists(view))
            if database is None or row.source != database.source:
                row.source, row.page, row.doubt_until_s = database.source if database else None, None, 0
            if database is None:
                return True
            try:
                return await self._write(entity, view, row, database)
            except Refused:
                if await self._databases.repair(namespace, database):
                    continue
                if row.page is None or await self._api.retrieve(self._notion.pages.retrieve, row.page):
                    raise
                row.page = None
        return False

    async def _write(self, entity: str, view: columns.Shown, row: Row, database: Database) -> bool:
        properties = columns.properties(entity, view, database.columns)
        # Looked up before every creation: our note of a row can be lost, as in a failover or a restore.
        row.page = row.page or await self._find(entity, database)
        if row.page is None:
            if time.time() < row.doubt_until_s:
                return False
            row.doubt_until_s = 0
            if columns.exists(view):
                await self._create(entity, row, properties)
            return True
        row.doubt_until_s = 0
        if columns.exists(view):
            await self._api.call(self._notion.pages.update, row.page, properties=properties)
        else:  # emptied as well, since the trash can be read
            await self._api.call(self._notion.pages.update, row.page, properties=properties, in_trash=True)
            row.page = None
        return True

    async def _find(self, entity: str, database: Database) -> str | None:
        key_id = database.columns[columns.KEY]
        found = await self._api.call(
            self._notion.data_sources.query,
            str(database.source),
            filter={"property": key_id, "rich_text": {"equals": entity}},
            sorts=[{"timestamp": "created_time", "direction": "ascending"}],
            filter_properties=[unquote(key_id)],  # ids come URL-encoded, and the client encodes again
        )
        for page in found["results"]:
            # Compared here too: to us `Login` and `login` are two entities, whatever Notion's filter does.
            keys = [value["rich_text"] for value in page["properties"].values() if value["id"] == key_id]
            if "".join(part["plain_text"] for key in keys for part in key) == entity:
                return str(page["id"])
        return None

    async def _create(self, entity: str, row: Row, properties: dict[str, Any]) -> None:
        # Stored first, so that whoever goes on after a crash waits for this request too.
        row.doubt_until_s = time.time() + self._doubt_s
        await self._state.save_row(entity, row)
        try:
            page = await self._api.call(
                self._notion.pages.create,
                parent={"type": "data_source_id", "data_source_id": row.source},
                properties=properties,
            )
        except NotionFailed as error:
            if not isinstance(error, OutcomeUnknown):
                row.doubt_until_s = 0
            raise
        row.page, row.doubt_until_s = page["id"], 0
