"""Where the fan-out keeps feeds, subscriptions and read marks."""

from typing import NamedTuple

from acmi_bus.bus.core import keys

# hash: feed -> FeedHead.
# One read of it tells which of an agent's feeds have news, even on a thread where only that agent talks.
FEED_HEADS = "acmi-bus:feed-heads"
# hash: agent -> [direct position, broadcast position, then each later direct position that is read]
READ_MARKS = "acmi-bus:read-marks"
LANES = "acmi-bus:feed-lanes"  # hash: entity -> its FeedHead from before it had lanes, and their projects
JOINED = "acmi-bus:joined"  # set: agents that have bootstrapped


class FeedHead(NamedTuple):
    last: int = 0
    sender: str = ""
    last_of_others: int = 0  # the last position of any other sender

    def newest_for(self, reader: str) -> int:
        return self.last_of_others if self.sender == reader else self.last


def inbox_name(agent: str) -> str:
    """An agent's or a person's direct feed. It has no colon, so it is never an entity's."""
    return "@" + agent.replace(":", "\t")


def lane(entity: str, project: str | None) -> str:
    """Once a post on an entity has a project, each later post is also in the feed of its project, or of none.

    So a reader with a project never has to pass over the posts of others.
    """
    return f"{entity}\t{project or ''}"


def feed_key(feed: str) -> str:
    """A row of an entity's feed notes its sender and recipients; a row of a direct feed, its timeline."""
    return keys.feed(feed)


def subscriptions_key(agent: str) -> str:
    return f"acmi-bus:subscriptions:{agent}"  # hash: entity -> position of joining
