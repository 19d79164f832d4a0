"""The request that applies drafts and moves their groups' checkpoints, within what hosted Redis accepts."""

import secrets
from collections.abc import Sequence

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.draft import Draft
from acmi_bus.bus.core.entry import Entry
from acmi_bus.bus.core.log import LOG_FUNCTIONS, Log
from acmi_bus.bus.redis import Argument, Command, Script
from acmi_bus.bus.redis.wire import pack
from acmi_bus.schemas import limits
from acmi_bus.schemas.events import KeyDeleted

_COMMIT = Script(__file__, "commit.lua", LOG_FUNCTIONS)
_STAGE = Script(__file__, "stage.lua")

DONE, HELD = 1, -1
REACHED = "="  # a wake-up may begin with this, and the position that the views have reached

_OWN_KEYS = (
    keys.CHECKPOINTS,
    keys.DOCUMENTS,
    keys.ASIDE,
    keys.HOLD,
    keys.SHARED,
    keys.UNSHOWN,
    keys.OVERFLOW,
)
_KEY_OVERHEAD_BYTES = 16
_SCRIPT_WORDS = 5  # its name, its number of keys, and a lent clock
_WRITES = ("DOCUMENT", "ZADD", "ZREM", "SADD", "SREM", "HSET", "HDEL")


def _echoes(entries: Sequence[Entry]) -> set[tuple[str, str]]:
    """The commands, each with its key, that would only repeat what another program was seen to do."""
    if not any("observed" in entry.data for entry in entries):
        return set()
    theirs, ours = set[tuple[str, str]](), set[tuple[str, str]]()
    for entry in entries:
        commands = theirs if "observed" in entry.data else ours
        if entry.type == KeyDeleted.event_type:
            commands.add(("UNLINK", entry.data["target"]))
        elif isinstance(key := entry.data.get("key"), str):
            commands.update((command, key) for command in _WRITES)
    return theirs - ours


class Commit:
    def __init__(self, log: Log, prefix: str, channel: str, last: Entry) -> None:
        self._log = log
        self._prefix = prefix
        self._channel = channel
        self._last = last
        self._groups: list[Argument] = []
        self._mutations: list[Argument] = []
        self._keys = dict.fromkeys(_OWN_KEYS)
        self._woken: list[str] = []
        self._count = 0

    def add(
        self, group: str, expected: bytes | None, moved: bytes, entries: list[Entry], draft: Draft
    ) -> None:
        echoes, mutations, before = _echoes(entries), self._mutations, self._count
        for command, key, values in draft.mutations():
            is_echo = echoes and (command, key) in echoes
            mutations += (f"?{command}" if is_echo else command, key, len(values), *values)
            self._keys[key] = None
            self._count += 1
        self._groups += (group, expected or b"", moved, self._count - before)
        self._woken += draft.woken

    def list_families(self, families: set[str]) -> None:
        """After the last `add`, so that one command serves every group."""
        if families:
            self._mutations += ("SADD", keys.FAMILIES, len(families), *families)
            self._keys[keys.FAMILIES] = None
            self._groups[-1] = int(self._groups[-1]) + 1

    def wake_with_position(self) -> None:
        self._woken.insert(0, f"{REACHED}{self._last.position}")

    def commands(self, *, at_any_size: bool) -> list[Command] | None:
        """The last one commits. None if it should be made for fewer events."""
        last, prefix, log = self._last, self._prefix, self._log
        heading = (last.position, last.stamp, prefix, self._channel, "\n".join(self._woken))
        words = (*heading, len(self._groups) // 4, *self._groups, *self._mutations)
        declared = [log.key, *[prefix + key for key in self._keys]]
        if len(declared) > limits.COMMAND_KEYS and not at_any_size:
            return None
        declared[limits.COMMAND_KEYS :] = ()  # Redis lets a script reach the rest by name
        declared += log.keys_for([last.position])
        room = limits.COMMAND_BYTES - len("".join(declared).encode()) - _KEY_OVERHEAD_BYTES * len(declared)
        if len(packed := pack(words)) <= room:
            has_few_words = len(declared) + len(words) < limits.COMMAND_ARGUMENTS - _SCRIPT_WORDS
            return [_COMMIT(declared, words if has_few_words else [packed])]
        if not at_any_size:
            return None
        staged, step = f"{prefix}{keys.CACHE}commit:{secrets.token_hex(12)}", limits.BATCH_BYTES
        parts = [packed[start : start + step] for start in range(0, len(packed), step)]
        stages = [_STAGE([staged], numbered) for numbered in enumerate(parts, 1)]
        return [*stages, _COMMIT([*declared, staged], ["", len(parts)])]
