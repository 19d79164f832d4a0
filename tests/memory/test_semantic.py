"""With the real model, which the first run downloads."""

import numpy as np
import pytest

from acmi_bus.bus import Bus
from acmi_bus.bus.memory.index.embedder import Embedder
from acmi_bus.bus.memory.index.model_choice import DEFAULT_MODEL
from acmi_bus.bus.memory.index.vectors import Vectors, quantize
from acmi_bus.schemas.errors import InvalidArgument, Unavailable
from support.processes import eventually

NOTES = ["My automobile would not start this morning", "Invoices round half up", "The cat sleeps on the sofa"]


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setenv("ACMI_EMBEDDING_MODEL", DEFAULT_MODEL)


async def found(bus, query):
    reply = await bus.memory.recall(query)
    return [item["content"] for item in reply.items], reply.metadata["mode"]


async def test_recall_goes_by_words_until_the_model_is_there_and_then_by_meaning_too(model, bus):
    await bus.memory.store_many([{"content": note} for note in NOTES])
    assert (await bus.memory.recall("automobile")).metadata["semantic"] == "loading"

    async def is_hybrid():
        return "semantic" not in (await bus.memory.recall("car trouble")).metadata

    await eventually(is_hybrid, timeout_s=150)
    assert await found(bus, "quantum chromodynamics") == ([], "hybrid")
    assert (await bus.memory.recall("car trouble")).items[0]["scoreComponents"]["semantic"] > 0
    await bus.memory.store_many([{"content": f"backlog entry n{number}"} for number in range(200)])
    reply = await bus.memory.recall("n77")
    assert reply.metadata["pendingEmbeddings"] > 0
    assert reply.items[0]["content"] == "backlog entry n77"


async def test_vectors_are_computed_once_for_all_processes_and_go_with_their_memory(
    model, bus, settings, monkeypatch
):
    stored = await bus.memory.store_many([{"content": note} for note in NOTES])
    assert await bus.memory.embed() == 3
    embedded, embed = [], Embedder.embed
    monkeypatch.setattr(Embedder, "embed", lambda self, text: embedded.append(text) or embed(self, text))
    async with Bus.connect(settings=settings) as other:
        await other.memory.embed()
        assert await found(other, "kitten napping") == ([NOTES[2]], "hybrid")
    assert "kitten napping" in embedded
    assert set(embedded).isdisjoint(NOTES)
    await bus.memory.delete(stored[2]["id"])
    assert (await bus.memory.stats())["embedded"] == 2
    assert await found(bus, "kitten napping") == ([], "hybrid")


async def test_a_model_loads_from_a_folder(bus, monkeypatch):
    folder = Embedder(DEFAULT_MODEL)._model.model._model_dir
    monkeypatch.setenv("ACMI_EMBEDDING_MODEL", str(folder))
    await bus.memory.store(NOTES[0])
    await bus.memory.embed()
    assert await found(bus, "car trouble") == ([NOTES[0]], "hybrid")


async def test_a_model_that_cannot_load_is_reported_and_words_still_work(bus, monkeypatch, tmp_path):
    monkeypatch.setenv("ACMI_EMBEDDING_MODEL", str(tmp_path))
    await bus.memory.store(NOTES[0])
    with pytest.raises(Unavailable, match="holds no model"):
        await bus.memory.embed()
    reply = await bus.memory.recall("automobile")
    assert len(reply.items) == 1
    assert "holds no model" in reply.metadata["semantic"]


async def test_embedding_with_the_model_switched_off_says_so(bus, monkeypatch):
    monkeypatch.setenv("ACMI_EMBEDDING_MODEL", "off")
    with pytest.raises(InvalidArgument, match="ACMI_EMBEDDING_MODEL"):
        await bus.memory.embed()


def test_the_nearest_vector_survives_the_narrowing_of_a_large_store():
    rng = np.random.default_rng(1)
    points = rng.normal(size=(6_000, 100))
    vectors = Vectors(100)
    vectors.put(range(1, 6_001), list(map(quantize, points)))
    query = (points[41] + rng.normal(size=100)).astype(np.float32)
    assert vectors.nearest(query / np.linalg.norm(query), np.ones(6_001, bool), 1).tolist() == [42]
