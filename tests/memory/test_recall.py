import random

import pytest

from benchmarks.recall_quality import coding_notes, measure


def contents(reply):
    return [item["content"] for item in reply["items"]]


async def store_all(bus, texts, **fields):
    return [
        memory["id"]
        for memory in await bus.memory.store_many([{"content": text, **fields} for text in texts])
    ]


NOTES = {
    "database": "We moved the sessions out of the database.",
    "retry_payment": "A timeout makes retry_payment() charge twice.",
    "client.py": "The gateway's URL is set in billing/client.py, near the top.",
    "连接": "数据库连接池的上限是二十。",
    "池": "数据库连接池的上限是二十。",
    "サーバー": "本番サーバーは東京にあります",
    "서버": "서버가 어제 멈췄습니다",
    "ошибка": "Исправили две ошибки в отчёте",
    "किताब": "यह किताब अच्छी है",
    "cafe": "Lunch is at the Café Müller.",
    "retryPayment": "A timeout makes retry_payment() charge twice.",
    "http server": "HTTPServerPool leaks sockets",
    "oauth": "Logins go through OAuth2",
    "config": "The configuration is reloaded on SIGHUP",
    "buy": "Ops bought a second rack",
    "C++": "The codec is written in C++",
    "ＳＩＧＨＵＰ": "The configuration is reloaded on SIGHUP",
    "to be or not": "To be, or not to be",
    "🚀": "Shipped 🚀",
}


async def test_words_are_found_in_prose_code_paths_and_other_scripts(tools, bus):
    await store_all(bus, set(NOTES.values()))
    for query, note in NOTES.items():
        assert contents(await tools.memory_recall(query=query))[:1] == [note], query


async def test_a_query_that_matches_nothing_gives_no_items(tools, bus):
    assert (await tools.memory_recall(query="anything"))["items"] == []
    await store_all(bus, NOTES.values())
    assert (await tools.memory_recall(query="what is the zeppelin?"))["items"] == []
    assert (await tools.memory_recall(query="?!"))["items"] == []
    assert "query" in await tools.refused("memory_recall", "invalid_argument", query=" ")
    assert "limit is" in await tools.refused("memory_recall", "too_large", query="x " * 20_000)


async def test_a_score_is_the_sum_of_its_components(tools):
    await tools.memory_store(content="Redis runs on port 6380", confidence=0.4)
    await tools.memory_store(content="Redis runs on port 6379")
    reply = await tools.memory_recall(query="redis port")
    assert contents(reply) == ["Redis runs on port 6379", "Redis runs on port 6380"]
    assert reply["metadata"]["mode"] == "hybrid"
    for item in reply["items"]:
        assert item["scoreComponents"].keys() >= {"lexical", "confidence", "activation", "links", "neighbors"}
        assert item["score"] == pytest.approx(sum(item["scoreComponents"].values()), abs=1e-3)


async def test_a_link_to_a_good_match_lifts_a_weak_one(tools, bus):
    strong, _, linked = await store_all(
        bus, ["identity cache eviction bug", "cache note one", "cache note two"]
    )
    assert contents(await tools.memory_recall(query="identity cache eviction"))[1] == "cache note one"
    await tools.memory_link(source_memory_id=strong, target_memory_id=linked)
    second = (await tools.memory_recall(query="identity cache eviction"))["items"][1]
    assert second["id"] == linked
    assert second["scoreComponents"]["links"] > 0


async def test_an_answer_is_found_by_its_question_but_not_across_authors_or_contexts(bus):
    await bus.memory.store("Which port does the staging database use?", context="a")
    await bus.as_agent("other").memory.store("Lunch is at noon", context="a")
    await bus.memory.store("The logo is green", context="b")
    await bus.memory.store("It is 5433 now", context="a")
    _, answer = (await bus.memory.recall("staging database port")).items
    assert answer["content"] == "It is 5433 now"
    assert answer["scoreComponents"]["neighbors"] > 0


async def test_neighbours_count_in_a_work_log_and_not_among_unrelated_notes(bus):
    notes = coding_notes()["turns"]
    await store_all(bus, notes, context="log")
    await store_all(bus, random.Random(1).sample(notes, len(notes)), context="jumble")
    in_log = (await bus.memory.recall("test_export_csv UnicodeDecodeError", context="log")).items
    assert any("cp1252" in item["content"] for item in in_log)
    jumbled = (await bus.memory.recall("test_export_csv UnicodeDecodeError", context="jumble")).items
    assert all(
        item["scoreComponents"]["lexical"] > 0 == item["scoreComponents"]["neighbors"] for item in jumbled
    )


async def test_most_questions_about_coding_notes_are_answered_in_three_results(bus):
    assert (await measure(bus, [coding_notes()], semantic=True))[3] > 0.87


async def test_a_context_gives_its_own_first_then_unscoped_and_never_anothers(tools, bus):
    await store_all(bus, [f"deploy checklist {n}" for n in range(200)])
    await tools.memory_store(content="a long and rambling remark that mentions a deploy once", context="web")
    await tools.memory_store(content="deploy checklist for the phone app", context="mobile")
    for tool, arguments in ((tools.memory_recall, {"query": "deploy checklist"}), (tools.memory_context, {})):
        soft = await tool(context="web", limit=3, **arguments)
        assert [item["context"] for item in soft["items"]] == ["web", None, None]
        assert (soft["metadata"]["matchedContext"], soft["metadata"]["fallbackAttempted"]) == (1, True)
        strict = await tool(context="web", strict_context=True, **arguments)
        assert [item["context"] for item in strict["items"]] == ["web"]
        empty = (await tool(context="nowhere", strict_context=True, **arguments))["metadata"]
        assert (empty["reason"], empty["searchedContext"]) == ("no_context_match", "nowhere")
    assert "reason" not in (await tools.memory_recall(query="zeppelin", context="web"))["metadata"]
    assert (await tools.memory_recall(query="phone"))["items"][0]["context"] == "mobile"


async def test_what_does_not_fit_the_budget_is_skipped_and_smaller_memories_still_come(tools, bus):
    await store_all(bus, ["tiny cache aside", "small cache aside"], context="c")
    await store_all(bus, [f"cache eviction {n} " * 20 for n in range(300)], context="c")
    for tool, arguments in ((tools.memory_recall, {"query": "cache eviction"}), (tools.memory_context, {})):
        reply = await tool(context="c", token_budget=10, **arguments)
        assert sorted(contents(reply)) == ["small cache aside", "tiny cache aside"]
        assert (reply["metadata"]["budgetUsed"], reply["metadata"]["remainingBudget"]) == (9, 1)
        for budget in (1, 4, 95, 110, 333):
            reply = await tool(context="c", token_budget=budget, **arguments)
            assert (
                sum(item["tokenEstimate"] for item in reply["items"])
                == reply["metadata"]["budgetUsed"]
                <= budget
            )
    await tools.refused("memory_context", "invalid_argument", context="c", token_budget=0)


async def test_a_reply_stays_within_max_bytes_and_says_what_it_left_out(tools, bus):
    await store_all(bus, [f"report {n} " + "x" * 300 for n in range(150)])
    (huge,) = await store_all(bus, ["report 报告 " * 9_000])
    reply = await tools.memory_recall(query="report 报告", limit=500)
    assert len(tools.last_text.encode()) <= 24_000
    assert reply["metadata"]["limitApplied"] == len(reply["items"]) + reply["truncated"]["items"] == 100
    assert reply["items"][0]["truncated"]["arguments"]["memory_id"] == huge
    assert len(reply["items"]) > 10
    for max_bytes in (1_000, 3_000):
        await tools.memory_recall(query="report 报告", max_bytes=max_bytes)
        assert len(tools.last_text.encode()) <= max_bytes


@pytest.mark.parametrize("max_bytes", [256, 400, 500, 700])
async def test_a_small_max_bytes_is_kept_or_refused_by_name(tools, bus, max_bytes):
    first, *others = await store_all(bus, [f"report {n} " * 200 for n in range(20)], context="界" * 200)
    await bus.memory.graph.link_many([(first, other, f"KIND_{other}") for other in others])
    for name, arguments in (
        ("memory_recall", {"query": "report"}),
        ("memory_context", {"context": "界" * 200}),
        ("memory_get", {"memory_id": first}),
        ("graph_query", {"operation": "schema"}),
    ):
        reply = await tools.call(name, max_bytes=max_bytes, **arguments)
        assert reply["ok"] or reply["error"].startswith("max_bytes"), name
        assert len(tools.last_text.encode()) <= max_bytes, name


async def test_the_active_one_among_thousands_of_equal_matches_comes_first(bus):
    ids = [
        n
        for start in range(4)
        for n in await store_all(bus, [f"build {start}x{n} passed" for n in range(1_000)])
    ]
    await bus.memory.feedback(ids[17], True)
    assert (await bus.memory.recall("build passed")).items[0]["id"] == ids[17]
