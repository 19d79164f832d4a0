"""What consumers and webhooks keep outside the log. None of it holds an event's content."""

from acmi_bus.bus.core import keys

CONSUMERS = "acmi-bus:consumers"  # hash: consumer -> its checkpoint, and the failure that it is retrying
WEBHOOKS = "acmi-bus:webhooks"  # hash: name -> URL, secret and feed
NOTIFIERS = "acmi-bus:notifiers"  # hash: name -> URL, and whom it is for

NOTION_DIRTY = "acmi:notion-sync:dirty"  # sorted set: entity -> first position that its row lacks
NOTION_CHANGES = "acmi:notion-sync:changes"  # hash: dirty entity -> mark of its latest change
NOTION_ROWS = "acmi:notion-sync:rows"  # hash: entity -> its page
NOTION_DATABASES = "acmi:notion-sync:databases"  # hash: namespace -> its data source and columns
NOTION_ERROR = "acmi:notion-sync:error"  # string: why the last attempt failed
NOTION = (NOTION_DIRTY, NOTION_CHANGES, NOTION_ROWS, NOTION_DATABASES, NOTION_ERROR)


def parked(consumer: str) -> str:
    return f"acmi-bus:consumer-parked:{consumer}"  # hash: position -> stamp, type and the kind of error


def retries(consumer: str) -> str:
    return f"acmi-bus:consumer-retries:{consumer}"  # sorted set: parked positions to deliver again


def lease_name(consumer: str) -> str:
    return f"consumer:{consumer}"


def lease(consumer: str) -> str:
    return keys.lease(lease_name(consumer))
