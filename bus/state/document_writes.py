"""Deciding a write to a document: its version, its size, and what another program left there."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from pydantic_core import to_json

from acmi_bus.bus.core import Capability, Change, Draft, Engine, Entry, Mark, Part, Projection, Snapshot, keys
from acmi_bus.bus.core.log import Condition, Quota
from acmi_bus.bus.legacy import foreign
from acmi_bus.bus.legacy.adoption import Adoption, DocumentState, adopted_bytes, document_state
from acmi_bus.bus.state.kept_keys import KeysBefore
from acmi_bus.bus.state.rules import DocumentRule
from acmi_bus.schemas import ids, limits
from acmi_bus.schemas.errors import Conflict, InvalidArgument
from acmi_bus.schemas.events import DocumentWritten, KeyDeleted, RollupWritten, ValueAdopted
from acmi_bus.schemas.values import check_choice, check_json, check_size

Mode = Literal["replace", "merge"]

documents = Projection()


def apply_write(current: Any, write: dict[str, Any]) -> Any:
    """The document after a DocumentWritten event. Neither argument is changed."""
    value = write.get("value")
    if not isinstance(value, dict):
        return value
    document = (current if write["mode"] == "merge" and isinstance(current, dict) else {}) | value
    for name in write.get("unset") or ():
        document.pop(name, None)
    entity, slot = ids.split_key(write["key"])
    if entity and slot == "profile" and (actor_type := ids.actor_type(entity)):
        document.setdefault("actor_type", actor_type)
    return document


@documents.on(DocumentWritten)
def _write(view: Draft, entry: Entry) -> None:
    key = entry.data["key"]
    current = view.get(keys.DOCUMENTS, key) if entry.data["mode"] == "merge" else None
    view.put(keys.DOCUMENTS, key, apply_write(current, entry.data))
    view.put(keys.VERSIONS, key, entry.position)


@documents.on(ValueAdopted)
def _adopt(view: Draft, entry: Entry) -> None:
    view.adopt(entry.data["key"], adopted_bytes(entry))
    view.put(keys.VERSIONS, entry.data["key"], entry.position)


@documents.on(KeyDeleted)
def _delete(view: Draft, entry: Entry) -> None:
    view.remove(keys.DOCUMENTS, entry.data["target"])
    view.remove(keys.VERSIONS, entry.data["target"])


def checked_write(
    kind: type[DocumentWritten], key: str, value: Any, field: str, mode: Mode, unset: Sequence[str] = ()
) -> DocumentWritten:
    """`field` is what the caller calls the value."""
    if not isinstance(value, dict) and kind is not RollupWritten:
        raise InvalidArgument("must be a JSON object", field=field)
    if isinstance(unset, str):
        raise InvalidArgument("must be a list of keys", field="unset")
    check_size(len(to_json(check_json(value, field))), field)
    mode = check_choice(mode, Mode, "mode")
    return kind(key=key, value=value, mode=mode, unset=check_json(list(unset), "unset") if unset else None)


class LastWrite(NamedTuple):
    """A document as this process left it."""

    mark: Mark
    names: Sequence[str]
    quota: Quota  # its position and size are still a true start for the next one


def last_writes(engine: Engine) -> dict[str, LastWrite]:
    return {}


class DocumentWrites(Capability):
    _adoption = Part(Adoption)

    async def follow_up(self, write: DocumentWritten, fence: str | None, last: LastWrite) -> Change:
        """Without a read. It is stored only if nobody, nor any other program, has written there since."""
        subject, position, used, _, limit, _ = last.quota
        quota = Quota(subject, position, used, len(to_json(write.value)), limit, write.mode == "replace")
        condition = Condition(last.mark, [write.key], shown=write.key)
        before = KeysBefore(last.mark.position, last.names, quota, is_exact=True)
        return await self._with_rules(
            Change([write], [condition], quotas=[quota], result=before), write, fence
        )

    async def guess(self, write: DocumentWritten, fence: str | None) -> Change | None:
        """From views that may lag, if they show nothing foreign and plenty of room."""
        snapshot = await self._read(document_state(write.key), fresh=False)
        logged = snapshot.value.logged
        if snapshot.value.visible != logged:
            return None
        if write.mode == "merge" and logged is not None:
            has_room = len(logged) + len(to_json(write.value)) < limits.DOCUMENT_BYTES
            if not has_room or _names_in(logged) is None:
                return None
        return await self._with_rules(_sized(write, len(logged or b""), snapshot), write, fence)

    async def decide(
        self, write: DocumentWritten, field: str, fence: str | None, expected_version: int | None = None
    ) -> Change:
        snapshot, version = await self._logged_state(write.key)
        if expected_version not in (None, version):
            raise Conflict(
                f"{write.key} is at version {version}, not {expected_version}; read it again",
                field="expected_version",
            )
        stored = snapshot.value.logged
        if write.mode == "merge" and stored is not None:
            if _names_in(stored) is None:
                raise Conflict(
                    f"{write.key} holds something other than a JSON object; use mode 'replace'", field="mode"
                )
            if len(stored) + len(to_json(write.value)) > limits.DOCUMENT_BYTES:
                merged_bytes = len(to_json(apply_write(foreign.json_or_text(stored), vars(write))))
                check_size(merged_bytes, field, max(limits.DOCUMENT_BYTES, len(stored)), "once merged, it ")
        change = _sized(write, len(stored or b""), snapshot)
        if expected_version is not None:
            change.conditions = [snapshot.unchanged(write.key)]
        return await self._with_rules(change, write, fence)

    async def _with_rules(self, change: Change, write: DocumentWritten, fence: str | None) -> Change:
        for rule in self._handle.rules(DocumentRule):
            if write.key.startswith(rule.key_prefix):
                change = Change.join([change, await rule.on_write(write, fence)])
        return change

    async def _logged_state(self, key: str) -> tuple[Snapshot[DocumentState], int]:
        """The document and its version, once the log holds whatever another program wrote there."""
        before = await self._read(document_state(key))
        if before.value.visible == before.value.logged:
            return before, before.value.version
        await self._adoption.document(key)
        after = await self._read(document_state(key))
        # A first adoption changes nothing that the caller saw when it read version 0.
        visible, logged, _ = before.value
        is_first = logged is None and (not isinstance(visible, bytes) or after.value.logged == visible)
        return after, 0 if is_first else after.value.version


@lru_cache(1)  # concurrent merges ask about the same bytes
def _names_in(stored: bytes) -> Sequence[str] | None:
    """None unless it is a JSON object."""
    return list(value) if isinstance(value := foreign.json_or_text(stored), dict) else None


def _sized(write: DocumentWritten, stored_bytes: int, snapshot: Snapshot[DocumentState]) -> Change:
    """A merge must still fit after the writes that race it."""
    size_bytes, replaces = len(to_json(write.value)), write.mode == "replace"
    quota = Quota(
        write.key, snapshot.mark.position, stored_bytes, size_bytes, limits.DOCUMENT_BYTES, replaces
    )
    names = () if replaces else _names_in(snapshot.value.logged or b"{}") or ()
    return Change([write], quotas=[quota], result=KeysBefore(snapshot.mark.position, names, quota))
