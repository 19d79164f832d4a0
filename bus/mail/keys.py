"""Where the fan-out keeps feeds, subscriptions and read marks."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from acmi_bus.bus.core import keys
from acmi_bus.bus.core.feeds import FeedSet

# A row of an entity's feed, or of a lane, has the numbers of its sender and recipients. A row of a direct
# feed has the first position of its timeline, which tells that timeline from a later one of the same name.
# The hash also holds the numbers and the marks of deleted timelines. Only an entity's fields have a colon.
FEEDS = FeedSet(keys.FEEDS)
LAST_NUMBER = "#"
OUT_OF_ORDER = -1
# hash: agent -> [direct position, broadcast position, then each later direct position that is read]
READ_MARKS = "acmi-bus:read-marks"
JOINED = "acmi-bus:joined"  # set: agents that have bootstrapped


class Turns(NamedTuple):
    """The notes of an entity's feed or a lane, by which a reader passes over its own posts at no cost."""

    sender: int = 0  # of the last post
    last_of_others: int = 0  # the last position of any other sender
    in_a_row: int = 0  # posts since then
    # The last long run of posts by one sender: its number, the position before the run, and the run's last.
    monologue: Sequence[int] = ()
    unlaned: Sequence[int] = ()  # once it has lanes: its last position until then, `sender`, `last_of_others`
    projects: Sequence[str | None] = ()  # of its lanes
    latest_ts: float = 0  # of an entity's last post; OUT_OF_ORDER once one was dated before the one before

    def reaches(self, project: str) -> bool:
        """Whether any of an entity's posts is of this project, or of none."""
        return not self.unlaned or self.unlaned[0] > 0 or project in self.projects or None in self.projects


def inbox_name(agent: str) -> str:
    """An agent's or a person's direct feed. It has no colon, so it is never an entity's."""
    return "@" + agent.replace(":", "\t")


@lru_cache(maxsize=4096)
def authored_name(agent: str) -> str:
    """The feed of what an agent posted on other entities."""
    return ">" + agent.replace(":", "\t")


def lane(entity: str, project: str | None) -> str:
    """Once a post on an entity has a project, each later post is also in the feed of its project, or of none.

    So a reader with a project never has to pass over the posts of others.
    """
    return f"{entity}\t{project or ''}"


@lru_cache(maxsize=4096)
def number_field(name: str) -> str:
    """Holds a sender's or recipient's number. A purge may change that, so read it along with the rows."""
    return "=" + name.replace(":", "\t")


def deleted_field(first_position: int) -> str:
    """Exists if the timeline that began there has been deleted."""
    return f"-{first_position}"


def subscriptions_key(agent: str) -> str:
    return f"acmi-bus:subscriptions:{agent}"  # hash: entity -> position of joining
