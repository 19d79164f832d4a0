"""Whether an agent could have new mail or a claim to renew, for processes too brief to import the SDK.

It imports no pydantic. It may see mail that a read of the inbox then does not find, but never misses any.
"""

import json
from typing import NamedTuple

from acmi_bus.bus.coordination.claims.holdings import CLAIMS, held_key
from acmi_bus.bus.core import keys
from acmi_bus.bus.mail.keys import FEED_HEADS, READ_MARKS, inbox_name, subscriptions_key
from acmi_bus.bus.redis import Command, Store
from acmi_bus.schemas import limits


class Term(NamedTuple):
    """Of a claim."""

    ttl_s: float
    left_s: float


class Glance(NamedTuple):
    holds_cursor: bool  # false once a failover or a restore has lost the mail that it names
    # No unread mail lies past these positions. While the feeds are behind the log, both are its end.
    newest_direct: int
    newest: int
    claims: list[Term]

    def may_have_mail(self, after: int, *, direct_only: bool = False) -> bool:
        # Reading an inbox is what logs a lapsed claim and tells its holder.
        has_lapse = any(claim.left_s <= 0 for claim in self.claims)
        return has_lapse or (self.newest_direct if direct_only else self.newest) > after


async def glance(store: Store, agent: str, seen: int, stamp: str) -> Glance:
    """`seen` and `stamp` are the parts of an inbox's cursor; a bare position has no stamp."""
    prefix = store.prefix
    # In this order, the feeds are at least as new as the checkpoint that vouches for them.
    head, checkpoint, marks, subscriptions, held, clock, rows = await store.pipeline(
        [
            ("XLEN", prefix + keys.LOG),
            ("HGET", prefix + keys.CHECKPOINTS, "fanout"),
            ("HGET", prefix + READ_MARKS, agent),
            ("HGETALL", prefix + subscriptions_key(agent)),
            ("ZRANGE", prefix + held_key(agent), -limits.PAGE_ROWS, -1),
            ("TIME",),
            ("XRANGE", prefix + keys.LOG, seen, seen),
        ]
    )
    reads: list[Command] = [
        ("HMGET", prefix + FEED_HEADS, inbox_name(agent), *subscriptions[::2]),
        ("HMGET", prefix + CLAIMS, "", *held),
    ]
    (own, *followed), holdings = await store.pipeline(reads)
    holds_cursor = bool(rows and rows[0][1][3].decode() == stamp) if stamp else seen <= head
    now_s = int(clock[0]) + int(clock[1]) / 1e6
    claims = [
        Term(claim["ttl_ms"] / 1000, claim["expires_at"] / 1000 - now_s)
        for claim in map(json.loads, filter(None, holdings))
    ]
    if int((checkpoint or b"0").split()[0]) < head:
        return Glance(holds_cursor, head, head, claims)
    direct_mark, broadcast_mark = json.loads(marks) if marks else (0, 0)
    newest = direct = last if own and (last := json.loads(own)[0]) > direct_mark else 0
    for feed_head, joined in zip(followed, subscriptions[1::2], strict=True):
        last, sender, last_of_others = json.loads(feed_head) if feed_head else (0, "", 0)
        if (theirs := last_of_others if sender == agent else last) > max(broadcast_mark, int(joined)):
            newest = max(newest, theirs)
    return Glance(holds_cursor, direct, newest, claims)
