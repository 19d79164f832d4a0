"""Webhooks and notifiers removed from the embedded store, noted outside it so that no restore undoes that.

As with revoked tokens, each note is an empty file, which can be read when the store cannot start.
"""

from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from acmi_bus.bus.consumers import keys
from acmi_bus.bus.redis import Command, Script, files
from acmi_bus.bus.redis.backups import Backup
from acmi_bus.bus.redis.script import with_source

_REMOVE_AGAIN = Script(__file__, "remove_again.lua")
_DISABLE_ALL = Script(__file__, "disable_all.lua")
_UNKNOWN = "restored from another ACMI_HOME, where it may have been removed since"


class Removal(NamedTuple):
    prefix: str  # the tenant's
    registry: str
    consumer: str
    id: str

    def command(self) -> Command:
        """It carries its script, since Redis may replay it from a file."""
        own = (self.registry, keys.CONSUMERS, keys.parked(self.consumer), keys.retries(self.consumer))
        arguments = [self.name, self.consumer, self.id]
        return with_source(_REMOVE_AGAIN([self.prefix + key for key in own], arguments))

    @property
    def name(self) -> str:
        return self.consumer.partition(":")[2]


class Removals:
    def __init__(self, home: Path) -> None:
        self._folder = home / "removed"
        self._begun = self._folder / "begun"  # no backup that is older was made beside these notes

    def begin(self) -> None:
        if not self._begun.exists():
            files.make_private(self._folder)
            with files.explained(self._folder):
                self._begun.touch(0o600)

    def _cover(self, backup: Backup) -> bool:
        """Whether they have every removal since that backup."""
        return self._begun.exists() and int(self._begun.stat().st_mtime * 1000) <= backup.made_at

    def after_restore(self, backup: Backup) -> list[Command]:
        """What a backup must be told, before it answers anyone."""
        commands = [removal.command() for removal in self.all()]
        if not self._cover(backup):
            commands.append(with_source(_DISABLE_ALL([], [keys.CONSUMERS, _UNKNOWN])))
        self.begin()  # for the files that are being replaced
        return commands

    def add(self, removal: Removal) -> None:
        files.make_private(self._folder)
        with files.explained(self._folder):
            (self._folder / "+".join(quote(word, safe="") for word in removal)).touch(0o600)
            files.sync(self._folder, self._folder.parent)

    def all(self) -> list[Removal]:
        with files.explained(self._folder):
            notes = sorted(self._folder.iterdir()) if self._folder.is_dir() else []
        named = (note.name.split("+") for note in notes)
        return [Removal(*map(unquote, words)) for words in named if len(words) == len(Removal._fields)]
