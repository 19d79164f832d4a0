"""A graph that grows with the log, at eight bytes an edge. A projection adds to it without reading it.

Nodes are numbers, such as short hashes, so two things may share one: check what a walk finds against the log.
A node's low bits choose one of a fixed number of buckets. An edge is the node's other bits and its target.
commit.lua appends edges to buckets, and read.lua searches them.
"""

from collections import deque
from collections.abc import AsyncIterator
from dataclasses import dataclass
from hashlib import blake2b

from acmi_bus.bus.core.draft import Draft
from acmi_bus.bus.core.views import Views
from acmi_bus.bus.redis import Read, reads

NODES = 2**36
FOLLOWED = 2**39  # a walk goes on from a target that has this bit, to the node in its low bits
_MARK = 2**37  # and it passes over one that has this

_BUCKETS = 4096
_STARTS_PER_READ, _HINTS_PER_READ = 500, 1_000


def hashed(name: str, below: int = NODES) -> int:
    return int.from_bytes(blake2b(name.encode(errors="surrogatepass"), digest_size=16).digest()) % below


def _mark(name: str) -> tuple[int, int]:
    target, node = divmod(hashed(name, NODES * _MARK), NODES)
    return node, _MARK | target


@dataclass(frozen=True)
class Graph:
    key: str  # hash: bucket -> its count of full pages, and its newest edges; "bucket:number" -> a full page

    def add(self, view: Draft, node: int, target: int) -> None:
        view.append(self.key, node % _BUCKETS, (node // _BUCKETS).to_bytes(3) + target.to_bytes(5))

    def mark(self, view: Draft, name: str) -> None:
        """Use the buckets as a set of names too. A mark is an edge made of 73 bits of the name's hash."""
        self.add(view, *_mark(name))

    def is_marked(self, name: str) -> Read[bool]:
        return reads.command(bool, "EDGE", self.key, *_mark(name))

    def targets(self, node: int) -> Read[list[int]]:
        """One node's own, oldest first, as many as one read finds."""

        def unmarked(reply: list[list[int]]) -> list[int]:
            return [target for target in reply[0] if not target & _MARK]

        return reads.command(unmarked, "WALK", self.key, [(node, 0)], [], 1)

    async def walk(self, views: Views, start: int) -> AsyncIterator[list[int]]:
        """The targets of every node that `start` leads to, a read at a time. Some may come twice."""
        waiting, known = (
            deque([(start, 0)]),
            {start},
        )  # a node waits with the page of its bucket to go on from
        nearby: list[int] = []  # a read need not walk back through these
        fresh = True
        while waiting:
            starts = dict(waiting.popleft() for _ in range(min(len(waiting), _STARTS_PER_READ)))
            step: Read[list[list[int]]] = reads.command(list, "WALK", self.key, list(starts.items()), nearby)
            targets, unfinished = await views.get(step, fresh=fresh)
            waiting += [
                (node, page) for node, page in reads.pairs(unfinished) if node in starts or node not in known
            ]
            reached = [target % NODES for target in targets if target & FOLLOWED]
            known.update(reached)
            nearby, fresh = [*starts, *reached][-_HINTS_PER_READ:], False
            yield [target for target in targets if not target & _MARK]
