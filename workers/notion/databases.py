"""Finds, creates and repairs the mirror's databases under the parent page."""

import time
from typing import Any

from acmi_bus.bus.consumers.notion_state import Database, NotionState
from acmi_bus.workers.notion.api import Api, NotionFailed, OutcomeUnknown, Refused
from acmi_bus.workers.notion.columns import COLUMNS, DATABASES, KEY, rich_text
from acmi_bus.workers.notion.settings import NotionSettings

_DESCRIPTION = "Kept current by acmi-bus, which overwrites its own columns and leaves yours alone."
_NO_PARENT = (
    "ACMI_NOTION_PARENT_PAGE is in the trash, is not a page, or is not shared with the connection "
    "(on the page: ..., Connections)"
)


class Databases:
    def __init__(self, api: Api, state: NotionState, settings: NotionSettings, tenant: str | None) -> None:
        self._api = api
        self._notion = api.client
        self._state = state
        self._settings = settings
        self._tenant = tenant

    async def forget_those_of_other_pages(self) -> None:
        """When the parent page has been changed, this has every row written again under the new one."""
        for namespace in DATABASES:
            known = await self._state.database(namespace)
            if known and known.parent != self._settings.parent:
                await self._state.forget_database(namespace)

    async def get(self, namespace: str, *, create: bool) -> Database | None:
        known = await self._state.database(namespace)
        if known and known.source:
            return known
        try:
            found = await self._find(namespace)
            if found is None and create:
                found = await self._create(namespace, known)
        except Refused as error:  # not the fault of the row that needed it
            raise NotionFailed(f"cannot make the database of {DATABASES[namespace]}: {error}") from None
        if found is None:
            return None
        database = Database(self._settings.parent, found["data_sources"][0]["id"], id=found["id"])
        source = await self._api.call(self._notion.data_sources.retrieve, str(database.source))
        await self._match_columns(namespace, database, source)
        return database

    async def repair(self, namespace: str, database: Database) -> bool:
        """After a refusal. True if someone had removed the database, or changed its columns."""
        source = await self._api.retrieve(self._notion.data_sources.retrieve, str(database.source))
        await self._check_parent()  # without it, everything looks removed
        if source is None or not await self._api.retrieve(self._notion.databases.retrieve, database.id):
            await self._state.forget_database(namespace)
            return True
        before = dict(database.columns)
        await self._match_columns(namespace, database, source)
        return database.columns != before

    async def _check_parent(self) -> None:
        try:
            parent = await self._api.retrieve(self._notion.pages.retrieve, self._settings.parent)
        except Refused:
            parent = None
        if parent is None:
            raise NotionFailed(_NO_PARENT)

    def _title(self, namespace: str) -> str:
        return f"acmi-bus {DATABASES[namespace]}" + (f" ({self._tenant})" if self._tenant else "")

    async def _find(self, namespace: str) -> dict[str, Any] | None:
        await self._check_parent()
        paging: dict[str, str] = {}
        while True:
            page = await self._api.call(self._notion.blocks.children.list, self._settings.parent, **paging)
            for block in page["results"]:
                if block.get("child_database", {}).get("title") == self._title(namespace):
                    found = await self._api.retrieve(self._notion.databases.retrieve, block["id"])
                    if found and found["data_sources"]:
                        return found
            if not page["has_more"]:
                return None
            paging = {"start_cursor": page["next_cursor"]}

    async def _create(self, namespace: str, known: Database | None) -> dict[str, Any]:
        parent = self._settings.parent
        if known and time.time() < known.doubt_until_s:
            raise NotionFailed(f"waiting to learn whether Notion made the database of {DATABASES[namespace]}")
        await self._state.save_database(
            namespace, Database(parent, doubt_until_s=time.time() + self._settings.doubt_s)
        )
        try:
            return await self._api.call(
                self._notion.databases.create,
                parent={"type": "page_id", "page_id": parent},
                title=rich_text(self._title(namespace)),
                description=rich_text(_DESCRIPTION),
                initial_data_source={"properties": {name: {kind: {}} for name, kind in COLUMNS.items()}},
            )
        except NotionFailed as error:
            if not isinstance(error, OutcomeUnknown):
                await self._state.save_database(namespace, Database(parent))
            raise

    async def _match_columns(self, namespace: str, database: Database, source: dict[str, Any]) -> None:
        """A deleted column is added again. One whose type someone changed is theirs from then on."""
        columns = _our_columns(database, source["properties"])
        if missing := [name for name in COLUMNS if name not in columns and name not in source["properties"]]:
            source = await self._api.call(
                self._notion.data_sources.update,
                source["id"],
                properties={name: {COLUMNS[name]: {}} for name in missing},
            )
            columns = _our_columns(database, source["properties"])
        if KEY not in columns:
            raise NotionFailed(f"the column {KEY!r} of {self._title(namespace)!r} must be of the type Text")
        database.columns = columns
        await self._state.save_database(namespace, database)


def _our_columns(database: Database, present: dict[str, Any]) -> dict[str, str]:
    by_id = {column["id"]: column for column in present.values()}
    columns: dict[str, str] = {}
    for name, kind in COLUMNS.items():
        known_id = "title" if kind == "title" else database.columns.get(name)
        for column in (by_id.get(known_id), present.get(name)):
            if column and column["type"] == kind:
                columns.setdefault(name, column["id"])
    return columns
