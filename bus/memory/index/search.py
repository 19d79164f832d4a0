"""Ranking for one query: shortlist rows by their words and meaning, then score those in full.

Relevance comes from the text alone. Activation and confidence add a bounded share of it, so they reorder
what is relevant and can neither bury it nor bring in what is not.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import log

import numpy as np

from acmi_bus.bus.memory.index import entry
from acmi_bus.bus.memory.index.activation import HOUR_MS
from acmi_bus.bus.memory.index.arrays import Floats, Ints, Mask, best
from acmi_bus.bus.memory.index.entry import COUNT_MASK, IN_LABEL, IN_QUESTION, context_hash, term_hash
from acmi_bus.bus.memory.index.index import Index
from acmi_bus.bus.memory.index.postings import TermPostings
from acmi_bus.bus.memory.index.selection import Hit, Ranked, fill
from acmi_bus.bus.memory.index.tokenizer import TIME_TERM, is_word, terms
from acmi_bus.bus.memory.index.vectors import Vectors
from acmi_bus.bus.memory.periods import Period

BM25_K1 = 0.9
BM25_B = 0.4
MAX_QUERY_TERMS = 32
SHORTLIST = 48
# A memory that shares no word with the query needs this much likeness of meaning to be returned.
MIN_SIMILARITY = 0.3

# What each signal is worth before any feedback.
WORTH = {
    "bm25": 0.6,
    "coverage": 0.3,
    "similarity": 0.55,
    "near": 0.12,
    "passage": 0.24,
    "before": 0.18,
    "second_before": 0.09,
    "answer": 0.24,
    "similar_near": 0.5,
    "similar_answer": 0.16,
    "link": 0.2,
    "label": 0.3,
    "time": 0.3,
    "substance": 0.07,
    "activation": 0.45,
    "confidence": 0.4,
}

_NEIGHBOR_SIGNALS = ("near", "passage", "before", "second_before", "answer", "similar_near", "similar_answer")

_LOOKED_UP_TERMS = 8_000  # more than the longest query has in a script with spaces
_NEAR = 2
_PASSAGE = 6
_REACH = _NEAR + _PASSAGE
_SAME_SITTING_MS = 6 * HOUR_MS
_SUBSTANTIAL_WORDS = 40
_ASKS_FOR_TIME = re.compile(
    r"\s*(?:since |until )?when\b|.*?\b(?:how long|(?:what|which) (?:year|month|week|day|date|time))\b", re.I
)


@dataclass(frozen=True)
class _Term:
    text: str
    postings: TermPostings
    idf: float


class Search:
    """One query over the rows that its context admits. Use it before the index changes again."""

    def __init__(
        self,
        index: Index,
        query: str,
        context: str | None = None,
        strict: bool = False,
        project: str | None = None,
        period: Period | None = None,
    ) -> None:
        self._index = index
        self._query = query
        self._context = context
        self.admitted = index.admitted(context, strict, project, period)
        self._population = int(np.count_nonzero(self.admitted))
        self._terms = self._look_up(query)
        self._rough = np.zeros(len(self.admitted), np.float32)
        for term in self._terms:
            np.add.at(self._rough, term.postings.rows, np.float32(term.idf))
        self._rough *= index["prior"]
        self._rough *= self.admitted
        self.matched: Mask = self._rough > 0
        self._mean_length = max(1.0, index.mean_length)
        self._best_bm25 = 0.0
        self._meaning: tuple[Vectors, Floats] | None = None

    def subject(self) -> str:
        """The query without the words that name a label: those pick a source, and blur the meaning."""
        labels = set()
        for term in self._terms:
            sample = term.postings.rows[self.admitted[term.postings.rows]][-64:]
            if np.count_nonzero(term.postings.details(sample) & IN_LABEL) > max(8, len(sample) / 3):
                labels.add(term.text)
        kept = [chunk for chunk in self._query.split() if labels.isdisjoint(terms(chunk))]
        return " ".join(kept) if any(map(is_word, terms(" ".join(kept)))) else self._query

    def add_meaning(self, vectors: Vectors, query_vector: Floats) -> None:
        self._meaning = vectors, query_vector

    def select(
        self, weights: Mapping[str, float], limit: int, token_budget: int | None = None, direct: bool = False
    ) -> list[Hit]:
        """The best rows that fit. With `direct`, only those that match the query themselves."""
        count = max(SHORTLIST, 2 * limit)
        hits = fill(self._index, lambda among: self._rank(weights, count, among, direct), limit, token_budget)
        return [replace(hit, strong=self._is_strong(self._index.rows[hit.memory_id])) for hit in hits]

    def _is_strong(self, row: int) -> bool:
        rows = np.array([row])
        held = sum(term.postings.details(rows)[0] >= 0 for term in self._terms)
        share = held / max(1, len(set(filter(is_word, terms(self._query)))))
        likeness = self._meaning[0].similarity(self._meaning[1], rows)[0] if self._meaning else share
        return bool(share + likeness >= 0.7)

    def _look_up(self, query: str) -> list[_Term]:
        written = list(dict.fromkeys(terms(query)))
        found = []
        for text in ([term for term in written if is_word(term)] or written)[:_LOOKED_UP_TERMS]:
            postings = self._index.postings.of(term_hash(text))
            if holders := np.count_nonzero(self.admitted.take(postings.rows)):
                idf = log(1 + (self._population - holders + 0.5) / (holders + 0.5))
                found.append(_Term(text, postings, idf))
        return sorted(found, key=lambda term: -term.idf)[:MAX_QUERY_TERMS]

    def _shortlist(self, count: int, among: Mask | None) -> Ints:
        rough = self._rough if among is None else self._rough * among
        lists = [best(rough, count)]
        if self._context is not None:
            # The context's own memories come first, however many unscoped ones match better.
            own = self._index["context"] == context_hash(self._context)
            if not own[lists[0]].all():
                lists.append(best(rough * own, count))
        if self._meaning:
            vectors, query = self._meaning
            admitted = self.admitted if among is None else self.admitted & among
            lists.append(vectors.nearest(query, admitted, count // 2))
        return np.concatenate(lists)

    def _rank(self, weights: Mapping[str, float], count: int, among: Mask | None, direct: bool) -> Ranked:
        index = self._index
        seeds = self._shortlist(count, among)
        if not len(seeds):
            return Ranked(seeds, {}, exhaustive=True)
        strips = index.runs.around(seeds, _REACH)
        created_ms = index["created_ms"][strips]
        strips *= self.admitted[strips] & (np.abs(created_ms - created_ms[_REACH]) <= _SAME_SITTING_MS)

        # Candidates are the seeds and their near neighbours; each gets the window of rows around it.
        rows, places = np.unique(strips[_PASSAGE:-_PASSAGE], return_index=True)
        rows, places = rows[rows > 0], places[rows > 0]
        seen, cells = np.unique(strips, return_inverse=True)
        windows = cells.ravel()[places + len(seeds) * np.arange(2 * _PASSAGE + 1)[:, None]]
        signals, related = self._signals(rows, seen, windows)
        keep = related["itself"] if direct else related["itself"] | related["by_neighbor"]
        if among is not None:
            keep = keep & among[rows]
        self.matched[rows[keep]] = True

        def worth(*names: str) -> Floats:
            return np.asarray(sum(WORTH[name] * signals[name][keep] for name in names if name in signals))

        components = {
            "lexical": worth("bm25", "coverage"),
            **({"semantic": worth("similarity")} if self._meaning else {}),
            "neighbors": worth(*_NEIGHBOR_SIGNALS),
            "links": worth("link"),
            "structure": worth("label", "time", "substance"),
        }
        rows = rows[keep]
        relevance = sum(weights[name] * values for name, values in components.items())
        activation, inhibition = index.standing(rows)
        components["activation"] = WORTH["activation"] * activation * relevance
        components["confidence"] = WORTH["confidence"] * index["confidence"][rows] * relevance
        components = {name: weights[name] * values for name, values in components.items()}
        components["inhibition"] = -inhibition * sum(components.values())
        return Ranked(rows, components, exhaustive=len(seeds) < count // 2).ordered(index, self._context)

    def _signals(self, rows: Ints, seen: Ints, windows: Ints) -> tuple[dict[str, Floats], dict[str, Mask]]:
        """Each signal for each candidate. `windows` holds places in `seen`, with the candidates midway."""
        index = self._index
        own, before = windows[_PASSAGE], windows[_PASSAGE - 1]
        details = np.array([term.postings.details(seen) for term in self._terms], np.int64)
        details = details.reshape(len(self._terms), len(seen))
        held = details >= 0
        flags = details * held
        gains = self._bm25((flags & COUNT_MASK) + held, seen)
        by_window = gains.T[windows]
        mine = by_window[_PASSAGE]
        bm25 = mine.sum(axis=1)
        proven, cohesion = index.runs.cohesion(rows)

        def supplied(first: int, last: int) -> Floats:
            """What some rows of the window hold of the query that the candidate itself lacks."""
            offered = by_window[_PASSAGE + first : _PASSAGE + last + 1].max(axis=0)
            return np.asarray(np.maximum(offered - mine, 0).sum(axis=1))

        asked = (gains * (flags & IN_QUESTION > 0)).sum(axis=0)[before]
        near = supplied(-_NEAR, _NEAR)
        signals = {
            "bm25": bm25,
            "coverage": held.sum(axis=0)[own] / max(1, len(self._terms)),
            "near": cohesion * near,
            "passage": cohesion * supplied(-_PASSAGE, _PASSAGE),
            "before": cohesion * supplied(-1, -1),
            "second_before": cohesion * supplied(-2, -2),
            "answer": np.maximum(cohesion, 0.5) * asked,
            "link": self._link_support(rows, bm25),
            "label": (flags[:, own] & IN_LABEL).any(axis=0) * np.maximum(cohesion, 0.5),
            "substance": cohesion * np.log1p(np.minimum(index["length"][rows], _SUBSTANTIAL_WORDS)),
        }
        if _ASKS_FOR_TIME.match(self._query):
            dated = index.postings.of(term_hash(TIME_TERM)).details(rows) >= 0
            signals["time"] = dated * np.minimum(1, bm25 + signals["near"])
        itself = bm25 > 0
        if self._meaning:
            vectors, query = self._meaning
            likeness = np.maximum(0, vectors.similarity(query, seen))
            itself |= likeness[own] >= MIN_SIMILARITY
            # Until it is embedded, a memory's match by words stands in for its similarity.
            embedded = vectors.present(len(self.admitted))[seen]
            likeness = np.where(embedded, likeness, 0.5 * np.minimum(1, gains.sum(axis=0)))
            nearby = likeness[windows[_PASSAGE - _NEAR : _PASSAGE + _NEAR + 1]].max(axis=0)
            signals["similarity"] = likeness[own]
            signals["similar_near"] = cohesion * nearby
            signals["similar_answer"] = cohesion * (likeness * index["asks"][seen])[before]
        return signals, {"itself": itself, "by_neighbor": (proven * near > 0) | (asked >= 0.5)}

    def _bm25(self, counts: Ints, rows: Ints) -> Floats:
        """Each term's gain in each row, scaled so that the query's best row totals 1."""
        damping = BM25_K1 * (1 - BM25_B + BM25_B * self._index["length"][rows] / self._mean_length)
        gains = np.array([term.idf for term in self._terms])[:, None] * counts / (counts + damping)
        self._best_bm25 = self._best_bm25 or float(gains.sum(axis=0).max())
        return np.asarray(gains / (self._best_bm25 or 1), np.float32)

    def _link_support(self, rows: Ints, bm25: Floats) -> Floats:
        """The best match among the candidates that each one is linked with, in either direction."""
        support = np.zeros(len(rows))
        names = self._index["name"][rows]
        for slot in range(entry.LINK_SLOTS):
            targets = self._index[f"link_{slot}"][rows]
            linking = np.flatnonzero(targets)
            if not len(linking):
                break
            found, linked = np.nonzero(targets[linking, None] == names)
            np.maximum.at(support, linking[found], bm25[linked])
            np.maximum.at(support, linked, bm25[linking[found]])
        return support
