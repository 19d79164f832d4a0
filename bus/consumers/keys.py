"""What consumers, webhooks and job queues keep outside the log. None of it holds an event's content."""

from acmi_bus.bus.core import keys

CONSUMERS = "acmi-bus:consumers"  # hash: consumer -> its checkpoint, and the failure that it is retrying
WEBHOOKS = "acmi-bus:webhooks"  # hash: name -> URL, secret and feed

NOTION_DIRTY = "acmi:notion-sync:dirty"  # sorted set: entity -> first position that its row lacks
NOTION_CHANGES = "acmi:notion-sync:changes"  # hash: dirty entity -> mark of its latest change
NOTION_ROWS = "acmi:notion-sync:rows"  # hash: entity -> its page
NOTION_DATABASES = "acmi:notion-sync:databases"  # hash: namespace -> its data source and columns
NOTION_ERROR = "acmi:notion-sync:error"  # string: why the last attempt failed

WEBHOOK_QUEUE, NOTION_QUEUE = "webhooks", "notion"


def parked(consumer: str) -> str:
    return f"acmi-bus:consumer-parked:{consumer}"  # hash: position -> stamp, type and the kind of error


def retries(consumer: str) -> str:
    return f"acmi-bus:consumer-retries:{consumer}"  # sorted set: parked positions to deliver again


def lease_name(consumer: str) -> str:
    return f"consumer:{consumer}"


def lease(consumer: str) -> str:
    return keys.lease(lease_name(consumer))


def jobs(queue: str) -> str:
    """Sorted set: job id -> when it is due. arq keeps each job itself under `arq:*:<this key>:<id>`."""
    return f"acmi-bus:jobs:{queue}"


def hindrance(queue: str) -> str:
    return f"acmi-bus:jobs-hindrance:{queue}"  # string that soon expires: why its jobs cannot run
