"""Ranking for one query: shortlist rows by their words and meaning, then score those in full.

Relevance comes from the text alone. Activation and confidence add a bounded share of it, so they reorder
what is relevant and can neither bury it nor bring in what is not.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from acmi_bus.bus.memory.index import entry, evidence
from acmi_bus.bus.memory.index.arrays import Floats, Ints, Mask, best
from acmi_bus.bus.memory.index.entry import COUNT_MASK, IN_LABEL, IN_QUESTION, context_hash, term_hash
from acmi_bus.bus.memory.index.index import Index
from acmi_bus.bus.memory.index.meaning import Meaning
from acmi_bus.bus.memory.index.postings import ABSENT
from acmi_bus.bus.memory.index.query import Query
from acmi_bus.bus.memory.index.selection import Hit, Ranked, fill
from acmi_bus.bus.memory.index.surroundings import NEAR, PASSAGE, Surroundings
from acmi_bus.bus.memory.index.tokenizer import TIME_TERM
from acmi_bus.bus.memory.index.weights import COMPONENTS
from acmi_bus.bus.memory.periods import Period

BM25_K1 = 1.2
BM25_B = 0.75
SHORTLIST = 48
# A memory with no word of the query needs this much likeness of meaning, and this share of the best.
MIN_LIKENESS, MIN_LIKENESS_SHARE = 0.2, 0.45
# To a model that knows only English, any two texts in another language look alike.
FOREIGN_TRUST = 0.25
# A speaker's name is too common in a conversation to count as a word, yet shows that the query is about it.
SPEAKER_EVIDENCE = 0.25

# What each signal is worth before any feedback, where the query's best BM25 is worth 1.
WORTH = {
    "near": 0.3,
    "answer": 0.55,
    "link": 0.3,
    "time": 0.9,
    "activation": 0.45,
    "confidence": 0.4,
    # These count only in a conversation.
    "coverage": 0.6,
    "passage": 0.5,
    "similar_answer": 0.3,
    "label": 0.9,
    "substance": 0.23,
}

_PARTS = (*COMPONENTS, "inhibition")
_LEXICAL, _SEMANTIC, _NEIGHBORS, _LINKS, _STRUCTURE, _ACTIVATION, _CONFIDENCE, _INHIBITION = range(
    len(_PARTS)
)
# By a term's details in a row: how often the row holds it, and whether it does at all.
_COUNTS = np.array([(details & COUNT_MASK) + 1 for details in range(ABSENT)] + [0], np.float32)
_HELD = np.minimum(_COUNTS, 1)
_ANSWERED = 0.5  # of the best BM25; a question that matches so well brings in the next memory
_SUBSTANTIAL_WORDS = 40
_ASKS_FOR_TIME = re.compile(
    r"\s*(?:since |until )?when\b|.*?\b(?:how long|(?:what|which) (?:year|month|week|day|date|time))\b", re.I
)


class _Matches(NamedTuple):
    """How some rows match the query. The first two have a column for each term."""

    details: Ints
    gains: Floats
    bm25: Floats
    likeness: Floats
    evidence: Floats

    def at(self, places: Ints) -> _Matches:
        taken: list[Any] = [values.take(places, axis=0) for values in self]
        return _Matches(*taken)


@dataclass(slots=True)
class _Candidates:
    rows: Ints
    parts: Floats  # a line for each of _PARTS
    evidence: Floats
    related: Mask  # whether a row may be returned at all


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
        self._own = None if context is None else index["context"] == context_hash(context)
        self.admitted = index.admitted(context, strict, project, period)
        self._query = Query(query, index, self.admitted)
        terms = self._query.terms
        self._terms = [term.hashed for term in terms]
        self._weights = np.array([term.weight for term in terms], np.float32)
        self._shares = np.array([term.share for term in terms], np.float32)
        # A cheap score for every row, from which the shortlist is drawn.
        self._rough = self._query.postings.sums({term.hashed: term.weight for term in terms}, len(index.ids))
        self._rough *= index["prior"]
        self._rough *= self.admitted
        self.matched: Mask = self._rough > 0
        self._best_bm25 = 0.0
        self._meaning: Meaning | None = None
        self._trust = 0.0  # in meaning, from 0 to 1

    def add_meaning(self, meaning: Meaning) -> None:
        self._meaning = meaning
        self._trust = FOREIGN_TRUST if meaning.calibration.english_only and not self._query.is_english else 1

    def select(
        self, weights: Mapping[str, float], limit: int, token_budget: int | None = None, direct: bool = False
    ) -> list[Hit]:
        """The best rows that fit. With `direct`, only those that match the query themselves."""
        count = max(SHORTLIST, 2 * limit)
        hits = fill(self._index, lambda among: self._rank(weights, count, among, direct), limit, token_budget)
        # A reply with little evidence is cut short. With no meaning to go by, `_trust` is 0 and none is.
        if max([hit.evidence for hit in hits], default=0) >= evidence.SLIGHT_SHARE * self._trust:
            return hits
        return [hit for hit in hits if hit.evidence >= evidence.NEGLIGIBLE_SHARE][: evidence.SLIGHT_ITEMS]

    def _shortlist(self, count: int, among: Mask | None) -> tuple[Ints, bool]:
        """The rows worth scoring, ascending, and whether they are all that could match."""
        rough = self._rough if among is None else self._rough * among
        lists = [best(rough, count)]
        exhaustive = len(lists[0]) < count
        # The context's own memories come first, however many unscoped ones match better.
        if self._own is not None and np.count_nonzero(self._own.take(lists[0])) < len(lists[0]):
            lists.append(best(rough * self._own, count))
        if self._meaning:
            admitted = self.admitted if among is None else self.admitted & among
            lists.append(self._meaning.nearest(admitted, count // 2))
        return np.array(sorted({row for rows in lists for row in rows.tolist()}), np.int64), exhaustive

    def _rank(self, weights: Mapping[str, float], count: int, among: Mask | None, direct: bool) -> Ranked:
        index = self._index
        seeds, exhaustive = self._shortlist(count, among)
        if not len(seeds):
            return Ranked(seeds, (), np.zeros((0, 0)), np.zeros(0), exhaustive=True)
        _, cohesion, conversation = index.runs.traits(seeds)
        # Surrounding rows matter only in a cohesive run, or where a matching question has an answer.
        found = None if np.count_nonzero(cohesion) else self._alone(seeds, self._matches(seeds))
        if found is None or np.count_nonzero(found.parts[_LEXICAL][index["asks"][seeds]] >= _ANSWERED):
            found = self._with_surroundings(
                Surroundings(index, seeds, self.admitted, PASSAGE if conversation.any() else NEAR), direct
            )
        keep = found.related if among is None else found.related & among[found.rows]
        rows, parts = found.rows[keep], found.parts.compress(keep, axis=1)
        self.matched[rows] = True

        learned = np.array([weights[name] for name in COMPONENTS], np.float32)
        relevance = np.maximum(0, learned[:_ACTIVATION].dot(parts[:_ACTIVATION]))
        activation, inhibition = index.standing(rows)
        parts[_ACTIVATION] = WORTH["activation"] * activation * relevance
        parts[_CONFIDENCE] = WORTH["confidence"] * index["confidence"][rows] * relevance
        parts[:_INHIBITION] *= learned[:, None]
        parts[_INHIBITION] = -inhibition * np.maximum(0, parts.sum(axis=0))
        ranked = Ranked(rows, _PARTS, parts, found.evidence[keep], exhaustive)
        if self._own is None:
            return ranked.ordered()
        own, strong = self._own[rows], ranked.evidence >= 1
        # The context's own come first, but a vague likeness must not crowd out a strong unscoped match.
        if np.count_nonzero(strong & ~own):
            own &= strong | (parts[_LEXICAL] > 0)
        return ranked.ordered(first=own)

    def _matches(self, rows: Ints) -> _Matches:
        index, query = self._index, self._query
        details = query.postings.details(self._terms, rows)
        counts = _COUNTS.take(details)
        words = index["length"][rows].astype(np.float32)
        damping = words * (BM25_K1 * BM25_B / max(1.0, index.mean_length)) + BM25_K1 * (1 - BM25_B)
        gains = self._weights * counts / (counts + damping[:, None])
        bm25 = gains.sum(axis=1)
        # Later rounds of a token budget keep the first one's scale.
        self._best_bm25 = self._best_bm25 or float(bm25.max())
        scale = self._best_bm25 or 1
        likeness = self._trust * self._meaning.likeness(rows) if self._meaning else np.zeros(len(rows), "f")
        found = evidence.evidence(
            _HELD.take(details).dot(self._shares),
            index["share_power"][rows],
            likeness,
            asked=query.size,
            memories=query.population,
            trust=self._trust,
        )
        return _Matches(details, gains / scale, bm25 / scale, likeness, found)

    def _alone(self, rows: Ints, matches: _Matches) -> _Candidates:
        """Score rows by what they hold themselves."""
        parts = np.zeros((len(_PARTS), len(rows)), np.float32)
        parts[_LEXICAL] = bm25 = matches.bm25
        if self._meaning:
            parts[_SEMANTIC] = self._meaning.calibration.worth * matches.likeness
        self._add_link_support(rows, bm25, parts[_LINKS])
        if _ASKS_FOR_TIME.match(self._query.text):
            dates = [term_hash(TIME_TERM)]
            is_dated = self._index.postings.of(dates).details(dates, rows)[:, 0] != ABSENT
            emphasis = np.maximum(self._index.runs.traits(rows)[2], 0.5)
            parts[_STRUCTURE] = WORTH["time"] * emphasis * is_dated * bm25
        related = bm25 > 0
        if self._meaning:
            likest = float(matches.likeness.max())
            related |= matches.likeness >= max(MIN_LIKENESS, MIN_LIKENESS_SHARE * likest)
        return _Candidates(rows, parts, matches.evidence, related)

    def _with_surroundings(self, around: Surroundings, direct: bool) -> _Candidates:
        """Score rows by what they hold, and by what their neighbours add to that."""
        index, rows = self._index, around.rows
        seen = self._matches(around.seen)
        mine = seen.at(around.own)
        found = self._alone(rows, mine)
        proven, cohesion, conversation = index.runs.traits(rows)
        near = around.supplied(seen.gains, NEAR).sum(axis=1)
        asked = (seen.gains * (seen.details & IN_QUESTION > 0)).sum(axis=1)[around.before]
        neighbors = WORTH["near"] * cohesion * near + WORTH["answer"] * np.maximum(cohesion, 0.5) * asked
        if self._meaning:
            worth, share, *_ = self._meaning.calibration
            neighbors += worth * share * cohesion * around.supplied(seen.likeness, NEAR)
            question = (seen.likeness * index["asks"][around.seen])[around.before]
            neighbors += WORTH["similar_answer"] * worth * conversation * question
        if conversation.any():
            neighbors += WORTH["passage"] * conversation * around.supplied(seen.gains, PASSAGE).sum(axis=1)
            words = np.minimum(index["length"][rows], _SUBSTANTIAL_WORDS)
            labelled = (mine.details & IN_LABEL).any(axis=1)
            substance = np.log((1 + words) / (1 + evidence.USUAL_WORDS))
            found.parts[_STRUCTURE] += conversation * (
                WORTH["label"] * labelled + WORTH["substance"] * substance
            )
            found.evidence += SPEAKER_EVIDENCE * conversation * labelled
            coverage = _HELD.take(mine.details).sum(axis=1) / max(1, len(self._shares))
            found.parts[_LEXICAL] += WORTH["coverage"] * conversation * coverage
        found.parts[_NEIGHBORS] = neighbors
        # An answer has the evidence of its question, and a turn that of the exchange around it.
        answers = index["asks"][around.seen][around.before] & (asked >= _ANSWERED)
        found.evidence += np.maximum(conversation, answers) * around.supplied(seen.evidence, NEAR)
        if not direct:
            found.related |= (proven * near > 0) | answers
        return found

    def _add_link_support(self, rows: Ints, bm25: Floats, support: Floats) -> None:
        """The best match among the candidates that each one is linked with, in either direction."""
        for slot in range(entry.LINK_SLOTS):
            targets = self._index[f"link_{slot}"][rows]
            if not np.count_nonzero(targets):
                break
            linking = np.flatnonzero(targets)
            found, linked = np.nonzero(targets[linking, None] == self._index["name"][rows])
            np.maximum.at(support, linking[found], WORTH["link"] * bm25[linked])
            np.maximum.at(support, linked, WORTH["link"] * bm25[linking[found]])
