"""Noticing what other programs wrote under ACMI's keys: until it is adopted, the log does not hold it."""

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.feeds import FeedSet
from acmi_bus.bus.core.trimmed import summary_of
from acmi_bus.bus.legacy.adoption import BRIDGED, digests_key
from acmi_bus.bus.redis import Read, each, reads, together
from acmi_bus.schemas import ids

FORGOTTEN = "acmi-bus:forgotten"  # hash: sorted set -> how many of its members have been forgotten


def is_all_logged(timeline: str) -> Read[bool]:
    """Whether a timeline has as many events as were posted to it or adopted from it."""
    in_set = reads.number("ZCARD", timeline).or_else(-1)
    posted = FeedSet(keys.FEEDS).read_head(ids.entity_of(timeline)).then(lambda head: head.size)
    adopted = reads.number("HLEN", digests_key(timeline))
    # Archived posts have left the set but not the feed. Adopted members have left their digests too.
    archived = summary_of(timeline).then(lambda index: index.size - index.adopted if index else 0)
    bridged, forgotten = (reads.position(key, timeline) for key in (BRIDGED, FORGOTTEN))
    return each([in_set, archived, forgotten, posted, adopted, bridged]).then(_adds_up)


def _adds_up(counts: list[int]) -> bool:
    in_set, archived, forgotten, posted, adopted, bridged = counts
    # A bridged post counts as both posted and adopted. `bridged` is -1 once others have removed a member.
    return bridged >= 0 and in_set + archived + forgotten == posted + adopted - bridged


def is_all_posted(timeline: str) -> Read[bool]:
    """Whether a timeline holds just what was posted on the bus: nothing adopted, bridged or unlogged."""
    foreign = [
        reads.number("HLEN", digests_key(timeline)),
        reads.position(BRIDGED, timeline),
        summary_of(timeline).then(lambda index: index.adopted if index else 0),
    ]
    return together(is_all_logged(timeline), each(foreign)).then(lambda found: found[0] and not any(found[1]))
