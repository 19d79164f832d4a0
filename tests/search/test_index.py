"""The index only ever saves reading: it hides no match, and keeps nothing that was erased."""

import asyncio
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from acmi_bus.bus import Bus, Entry
from acmi_bus.bus.state.search import builder, index, lookup
from acmi_bus.bus.state.search.index import INDEX, SearchIndex
from acmi_bus.bus.state.search.segment import BLOCK, SIZES, Segment, grams_of
from acmi_bus.bus.state.search.words import folded, sieve, text_of
from support.processes import eventually


def blocks_of(word, segment, shards):
    found = segment.every_block
    for gram in grams_of(word):
        found &= segment.blocks_with(gram, shards[segment.shard_of(gram)])
    return found


def shards_of(segment, summaries):
    made = builder.Builder(segment)
    for position, summary in summaries.items():
        data = {"key": "acmi:thread:t:timeline", "event": {"source": "s", "kind": "k", "summary": summary}}
        made.add([Entry(position, 0, "0", "timeline.appended", 1, None, data)])
    return made.shards()


def stored_blocks(server, word):
    segment = Segment(0, SIZES[-1])
    return blocks_of(word, segment, server.client.hmget(INDEX, segment.fields()))


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    st.text(st.sampled_from("abfgzZß09-:/ \nяΣİ支付ก😀") | st.characters(), max_size=24), st.integers(1, 512)
)
def test_every_part_of_every_word_leads_to_its_block(text, position):
    segment = Segment(0, 512)
    shards = shards_of(segment, {position: text})
    for word in text.casefold().split():
        for part in {word[start:end] for end in range(len(word) + 1) for start in range(end)}:
            assert blocks_of(part, segment, shards) >> (position - 1) // BLOCK & 1, part


TEXTS = st.text(
    st.sampled_from('anteZß09-:/"\\ \n\t\u0303\u0301ΣİK支😀') | st.characters(codec="utf-8"), max_size=12
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(TEXTS | st.floats() | st.integers() | st.booleans(), max_size=3))
def test_the_sieve_passes_every_part_of_every_word_however_the_json_is_spelt(values):
    spellings = [to_json(values), json.dumps(values).replace("/", "\\/").encode()]
    for word in folded(text_of(values)).split():
        for part in {word[start:end] for end in range(len(word) + 1) for start in range(end)}:
            assert all(map(sieve([part]), spellings)), part


def test_the_sieve_stops_an_event_that_lacks_a_word():
    stored = to_json({"summary": 'The "Otter" is in src/支付.py'})
    assert sieve(['"otter"', "src/支付"])(stored)
    assert not sieve(["otter", "walrus"])(stored)
    assert not sieve(["网关"])(stored)


async def test_adopted_bytes_that_the_log_keeps_in_base64_are_found(bus, server, find):
    server.client.zadd("acmi:thread:old:timeline", {b"\xff an otter": 1})
    await bus.custody.adopt()
    assert [kind for kind, _ in await find("otter")] == ["post"]


async def test_a_search_of_memories_reads_no_post_that_came_after_them(bus, server, find, pad):
    memory = await bus.memory.store("hay")
    await pad(500)
    await bus.timeline.size("thread:chatter")
    sent = server.client.info()["total_net_output_bytes"]
    assert await find("hay", types=["memory"]) == [("memory", memory["id"])]
    assert (
        server.client.info()["total_net_output_bytes"] - sent < server.client.memory_usage("acmi-bus:log") / 2
    )


def test_a_full_segment_tells_each_run_of_four_blocks_apart():
    segment, chance = Segment(SIZES[0], SIZES[0]), random.Random(1)
    words = [chance.randbytes(6).hex() for _ in range(segment.blocks)]
    summaries = {segment.after + (block + 1) * BLOCK: f"always {word}" for block, word in enumerate(words)}
    shards = shards_of(segment, summaries)
    assert [blocks_of(word, segment, shards) for word in words] == [
        0b1111 << block // 4 * 4 for block in range(256)
    ]
    assert blocks_of("always", segment, shards) == segment.every_block


@pytest.mark.parametrize(
    ("rare", "common"),
    [
        ("unregistered", "unregister, unregister. registered"),
        ("authentications", "authentication notifications"),
        ("vertically", "vertical automatically"),
        ("affects", "affect effects"),
    ],
)
def test_a_rare_word_made_of_common_parts_leads_to_no_other_block(rare, common):
    segment = Segment(0, 512)
    assert blocks_of(rare, segment, shards_of(segment, {1: common, 512: rare})) == 0b1000


def test_a_block_too_varied_to_index_is_always_read():
    segment = Segment(0, 512)
    shards = shards_of(
        segment, {1: "otter", 200: random.Random(1).randbytes(200_000).hex() + "-" * 2_000_000}
    )
    assert (blocks_of("otter", segment, shards), blocks_of("walrus", segment, shards)) == (0b11, 0b10)


async def test_small_segments_give_way_to_a_large_one_and_a_new_process_reads_little(
    bus, server, pad, settings
):
    await bus.timeline.append("thread:t", source="a", summary="otter")
    for count, fields in ((1_100, 8), (3_000, 32)):
        await pad(count)
        assert len((await bus.search("otter")).rows) == 1
        assert server.client.hlen(INDEX) == 1 + fields
    sent = server.client.info()["total_net_output_bytes"]
    async with Bus.connect(settings=settings) as another:
        assert len((await another.search("otter")).rows) == 1
    assert (
        server.client.info()["total_net_output_bytes"] - sent < server.client.memory_usage("acmi-bus:log") / 8
    )


async def test_posts_leave_it_alone_and_a_worker_builds_it(bus, server, pad, monkeypatch):
    await pad()
    await bus.timeline.size("thread:chatter")
    assert not server.client.exists(INDEX)
    monkeypatch.setattr(index, "_WORKER_PAUSE_S", 0.01)
    worker = asyncio.create_task(bus.log.index())
    try:
        await eventually(lambda: server.client.hlen(INDEX) == 5)
        await pad()
        await eventually(lambda: server.client.hlen(INDEX) == 9)
    finally:
        worker.cancel()
        await asyncio.wait([worker])


async def test_deletion_hides_a_word_and_a_purge_takes_it_out_of_the_index(bus, server, find, pad):
    await bus.timeline.append("thread:secret", source="a", summary="xylophone")
    await bus.profile.set("work:secret", {"title": "xylophone"})
    memory = await bus.memory.store("xylophone")
    await pad()
    assert len(await find("xylophone")) == 3
    await bus.keys.delete("acmi:thread:secret:timeline")
    await bus.keys.delete("acmi:work:secret:profile")
    await bus.memory.delete(memory["id"])
    assert (await find("xylophone"), await find("secret"), stored_blocks(server, "xylophone")) == ([], [], 1)
    await bus.custody.purge()
    assert not server.client.exists(INDEX)
    assert (await find("xylophone"), stored_blocks(server, "xylophone")) == ([], 0)


async def test_a_segment_begun_before_a_purge_is_not_stored_after_it(bus, server, find, pad, monkeypatch):
    await bus.timeline.append("thread:secret", source="a", summary="xylophone")
    await pad()
    build = SearchIndex._build

    async def overtaken(self, *arguments):
        monkeypatch.setattr(SearchIndex, "_build", build)
        built = await build(self, *arguments)
        await bus.keys.delete("acmi:thread:secret:timeline")
        await bus.custody.purge()
        return built

    monkeypatch.setattr(SearchIndex, "_build", overtaken)
    assert (await find("xylophone"), stored_blocks(server, "xylophone")) == ([], 0)


@pytest.mark.parametrize(
    "damage", ["lost shards", "garbage", "another log's", "another type", "wrong shards"]
)
async def test_verify_notices_damage_and_rebuild_mends_it(bus, server, find, pad, damage):
    await bus.timeline.append("thread:t", source="a", summary="otter")
    await pad()
    expected, client, fields = await find("otter"), server.client, Segment(0, 512).fields()
    assert not (await bus.custody.verify()).differences
    if damage == "lost shards":
        client.hdel(INDEX, *fields)
    elif damage == "garbage":
        client.hset(INDEX, mapping=dict.fromkeys(fields, "garbage"))
    elif damage == "another log's":
        client.hset(INDEX, "state", "abc 512 another")
    elif damage == "another type":
        client.set(INDEX, "text")
    else:
        client.hset(INDEX, mapping=dict(zip(fields, shards_of(Segment(0, 512), {1: "walrus"}), strict=True)))
    assert (await bus.custody.verify()).differences == [(INDEX, "changed")]
    if damage != "wrong shards":  # the one kind that a search cannot notice
        assert await find("otter") == expected
    await bus.custody.rebuild()
    assert (await bus.custody.verify()).differences == []
    assert stored_blocks(server, "otter") == 1


async def test_a_full_redis_is_searched_without_the_index(bus, server, find, pad):
    await bus.timeline.append("thread:t", source="a", summary="otter")
    await pad()
    server.client.config_set("maxmemory", 1)
    try:
        assert await find("otter") == [("post", "1")]
    finally:
        server.client.config_set("maxmemory", 0)
    assert not server.client.exists(INDEX)


async def test_a_project_reads_no_block_that_holds_only_the_posts_of_others(bus, find, monkeypatch):
    async def bury():
        posts = (
            bus.timeline.append("thread:t", source="a", summary="hay", project="blog") for _ in range(300)
        )
        await asyncio.gather(*posts)

    shop = bus.as_agent("a").in_project("shop")
    for write in (
        lambda: bus.timeline.append("thread:t", source="a", summary="hay", project="Shop"),
        lambda: bus.timeline.append("thread:t", source="a", summary="hay"),
        lambda: shop.memory.store("Make hay"),
        lambda: bus.as_agent("a").memory.store("Sell all the hay in spring"),
        bury,
    ):
        await write()
        await bury()
    read, log_between = [], lookup.log_between
    monkeypatch.setattr(lookup, "log_between", lambda *span: read.append(span[1]) or log_between(*span))

    found = await find("hay", on=shop, types=["post", "memory"])

    assert [kind for kind, _ in found] == ["memory", "memory", "post", "post"]
    assert len([after for after in read if after < 3 * SIZES[-1]]) == 4
