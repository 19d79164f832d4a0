"""Any key as a series of pieces: reading them from Redis, and writing them back.

A piece holds plain values, since one server's DUMP may be of no use to another.
"""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.chunks import chunks, slices
from acmi_bus.bus.core.log import LOG_FUNCTIONS
from acmi_bus.bus.custody import census
from acmi_bus.bus.custody.workspace import Workspace, fenced_script
from acmi_bus.bus.legacy.foreign import Row
from acmi_bus.bus.legacy.key_names import is_timeline, key_bytes
from acmi_bus.bus.redis import Argument, Command, Script, Store
from acmi_bus.schemas import limits
from acmi_bus.schemas.errors import Unavailable, quoted

_PAGE = Script(__file__, "page.lua", LOG_FUNCTIONS)
_FILL = fenced_script(__file__, "fill.lua")

WRITES = {
    "string": "APPEND",
    "list": "RPUSH",
    "stream": "XADD",
    "set": "SADD",
    "hash": "HSET",
    "zset": "ZADD",
}
MAX_ROW_PARTS = 7_900  # a script can pass no more to one command

_MAX_ROW_BYTES = 64 * limits.MIB  # in base64 it still fits in a line of the file
_KEYS_AT_ONCE, _SMALL_KEY_BYTES = 100, 64 * 1024
_STEPS_PER_PAGE, _ROWS_PER_PIECE = 20, 1_000
# A round trip holds less than twice each of these, and so stays within what hosted servers accept.
_REQUEST_BYTES, _REQUEST_ARGUMENTS = 2 * limits.MIB, 1_400
_MERGED = ("set", "hash", "zset")

Keep = Callable[[str, str, list[Row]], Awaitable[list[Row]]]  # given a key's name, its type and some rows


class Piece(NamedTuple):
    """Rows are as in `foreign.stored_rows`. Those of a string are its parts, in order."""

    key: str  # without the tenant's prefix
    kind: str
    rows: list[Row]
    expires_at: int = 0  # epoch ms
    is_first: bool = True


def size_of(parts: Iterable[Argument]) -> int:
    return sum(len(part) for part in parts if isinstance(part, bytes | str))


async def _all_rows(name: str, kind: str, rows: list[Row]) -> list[Row]:
    return rows


class KeyReader:
    def __init__(self, store: Store, prefix: str, left_out: Callable[[str], None]) -> None:
        """`left_out` is told, in words, of anything that cannot be copied."""
        self._store = store
        self._prefix = prefix
        self._left_out = left_out

    async def read(self, names: Sequence[str], keep: Keep = _all_rows) -> AsyncIterator[Piece]:
        """In the order given. Small keys share a round trip, and each is read at one instant."""
        for some in slices(names, _KEYS_AT_ONCE):
            pages = await self._store.pipeline([self._page(name, b"", whole=True) for name in some])
            for name, page in zip(some, pages, strict=True):
                is_first = True
                async for kind, expires_at, found in self._pages(name, page):
                    kept = await keep(name, kind, found) if found else []
                    for rows in chunks(kept, size_of, _ROWS_PER_PIECE, limits.MIB):
                        yield Piece(name, kind, rows, expires_at, is_first)
                        is_first = False

    async def _pages(self, name: str, page: list[Any]) -> AsyncIterator[tuple[str, int, list[Row]]]:
        if page[2]:
            page = await self._store.call(*self._page(name, b""))
        first_kind, _, _, first_rows, first_size, groups = page
        kind = first_kind.decode()
        if kind not in (*WRITES, "none"):
            self._left_out(f"{quoted(name)}, a {kind}, which only its Redis module can copy")
        elif kind == "stream" and not first_rows:
            self._left_out(f"the empty stream {quoted(name)}")
        elif groups:
            self._left_out(f"the consumer groups of the stream {quoted(name)}")
        while True:
            its_kind, expires_at, cursor, found, size, _ = page
            if (its_kind, size) != (first_kind, first_size):
                self._left_out(f"the end of {quoted(name)}, which was replaced while it was read")
                return
            rows = [
                tuple(row) for row in found if len(row) <= MAX_ROW_PARTS and size_of(row) <= _MAX_ROW_BYTES
            ]
            if len(rows) < len(found):
                self._left_out(f"a member of {quoted(name)} that is too large to restore")
            yield kind, expires_at, rows
            if not cursor:
                return
            page = await self._store.call(*self._page(name, cursor))

    def _page(self, name: str, cursor: bytes, *, whole: bool = False) -> Command:
        bounds = (1, _SMALL_KEY_BYTES) if whole else (_STEPS_PER_PAGE, limits.MIB)
        flags = (int(is_timeline(name)), int(whole))
        read_keys: list[Argument] = [key_bytes(self._prefix + name), self._store.prefix + keys.DOCUMENTS]
        return _PAGE(read_keys, [key_bytes(name), cursor, *bounds, *flags])


def arguments_of(kind: str, rows: list[Row]) -> Iterator[Row]:
    """Of each call of the command that writes this type."""
    if kind in ("string", "stream"):
        yield from rows
        return
    in_order = [row[::-1] for row in rows] if kind == "zset" else rows
    for some in chunks(in_order, size_of, _REQUEST_ARGUMENTS // 2, _REQUEST_BYTES):
        yield tuple(part for row in some for part in row)


class KeyWriter:
    """A key appears whole, and never in the place of one that exists. So an import can be repeated.

    In a key that the log shares, members join ours, and any other value replaces the view.
    """

    def __init__(self, space: Workspace, last_position: int) -> None:
        self._space = space
        self._last_position = last_position
        scratch, prefix = space.new_prefix(), space.store.prefix
        self._keys = [scratch + "key", scratch + "row", prefix + keys.DOCUMENTS, prefix + keys.VERSIONS]
        self._steps = 0

    async def write(self, pieces: Iterable[Piece]) -> None:
        batch: list[Command] = []
        size_bytes = arguments = 0
        for step in self._all_steps(pieces):
            batch.append(step)
            size_bytes, arguments = size_bytes + size_of(step), arguments + len(step)
            if size_bytes >= _REQUEST_BYTES or arguments >= _REQUEST_ARGUMENTS:
                await self._send(batch)
                batch, size_bytes, arguments = [], 0, 0
        await self._send(batch)

    async def _send(self, steps: Sequence[Command]) -> None:
        if steps and not all(await self._space.store.pipeline(steps)):
            raise Unavailable("Redis lost part of the import, as in a failover; run it again")

    def _all_steps(self, pieces: Iterable[Piece]) -> Iterator[Command]:
        unplaced: Piece | None = None
        for piece in pieces:
            if unplaced and piece.is_first:
                yield self._step(unplaced, "place")
            unplaced = None if _is_merged(piece) else piece
            for parts in arguments_of(piece.kind, piece.rows):
                if size_of(parts) <= _REQUEST_BYTES and len(parts) <= _REQUEST_ARGUMENTS:
                    yield self._step(piece, "write", WRITES[piece.kind], *parts)
                    continue
                joined = b"".join(parts)
                for start in range(0, len(joined), _REQUEST_BYTES):
                    yield self._step(piece, "stage", joined[start : start + _REQUEST_BYTES])
                yield self._step(piece, "write staged", WRITES[piece.kind], to_json(list(map(len, parts))))
        if unplaced:
            yield self._step(unplaced, "place")

    def _step(self, piece: Piece, action: str, *arguments: Argument) -> Command:
        self._steps += 1
        shared_name = key_bytes(piece.key) if census.is_shared(piece.key) else b""
        about = (piece.kind, piece.expires_at, shared_name, self._last_position, int(_is_merged(piece)))
        step_keys: list[Argument] = [key_bytes(self._space.store.prefix + piece.key), *self._keys]
        return self._space.script(_FILL, step_keys, [self._steps, action, *about, *arguments])


def _is_merged(piece: Piece) -> bool:
    return piece.kind in _MERGED and census.is_shared(piece.key)
