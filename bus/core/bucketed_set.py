"""Named sets that a projection can list. It can read only hash fields, so each set is spread over several."""

import zlib
from dataclasses import dataclass

from pydantic_core import from_json

from acmi_bus.bus.core.draft import Draft
from acmi_bus.bus.core.views import Views
from acmi_bus.bus.redis import reads

_BUCKETS = 256


@dataclass(frozen=True)
class BucketedSet:
    key: str  # hash: name -> its buckets; "name<tab>bucket" -> members

    def members(self, view: Draft, name: str) -> list[str]:
        buckets = view.get(self.key, name, ())
        return [member for bucket in buckets for member in view.get(self.key, f"{name}\t{bucket}", ())]

    async def read(self, views: Views, name: str) -> list[str]:
        buckets = await views.get(reads.json_field(self.key, name)) or ()
        found = await views.get(
            reads.fields(self.key, [f"{name}\t{bucket}" for bucket in buckets], from_json), fresh=False
        )
        return [member for members in found for member in members or ()]

    def set(self, view: Draft, name: str, member: str, *, present: bool) -> None:
        bucket = str(zlib.crc32(member.encode()) % _BUCKETS)
        occupied = self._toggle(view, f"{name}\t{bucket}", member, present)
        self._toggle(view, name, bucket, occupied)

    def _toggle(self, view: Draft, field: str, value: str, present: bool) -> bool:
        values = set(view.get(self.key, field, ()))
        if (value in values) != present:
            values ^= {value}
            if values:
                view.put(self.key, field, sorted(values))
            else:
                view.remove(self.key, field)
        return bool(values)
