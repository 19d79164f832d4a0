import asyncio

import pytest


@pytest.fixture
def pad(bus):
    """Posts that no test looks for, so that what came before is in the index and not in its tail."""

    async def pad(count=512, entity="thread:chatter"):
        await asyncio.gather(
            *(bus.timeline.append(entity, source="filler", summary="hay") for _ in range(count))
        )

    return pad


@pytest.fixture
def find(bus):
    """Every hit of every page, as its type and id."""

    async def find(words, on=bus, **options):
        hits, cursor = [], None
        while True:
            found = await on.search(words, cursor=cursor, **options)
            hits += [(hit["type"], hit["id"]) for hit in found.rows]
            if (cursor := found.next_cursor) is None:
                return hits

    return find
