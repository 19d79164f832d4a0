"""A query's terms, as the index knows them: which rows hold each, and how much each says."""

from collections import Counter
from math import log, sqrt
from typing import NamedTuple

import numpy as np

from acmi_bus.bus.memory.index.arrays import Mask
from acmi_bus.bus.memory.index.entry import IN_LABEL, term_hash
from acmi_bus.bus.memory.index.index import Index
from acmi_bus.bus.memory.index.languages import foreign_filler
from acmi_bus.bus.memory.index.tokenizer import fragments, is_character_pair, is_word, plain_words, terms

MAX_TERMS = 32
# Rare words count for more than in plain BM25, since meaning is there to stand in for the common ones.
_RARITY_POWER = 1.5
# A word counts for less as part of another, and for little if some memory holds it whole.
_STAND_IN_WEIGHT, _FRAGMENT_WEIGHT = 0.5, 0.1
_LOOKED_UP_TERMS = 8_000  # more than the longest query has in a script with spaces


def has_meaning(query: str) -> bool:
    """False for hashes, codes and versions alone. To a model, any two of a kind look alike."""
    return any(map(str.isalpha, query.split())) or any(
        word.isalpha() or not word.isascii() for word in plain_words(query)
    )


class Term(NamedTuple):
    text: str
    hashed: int
    weight: float  # in a row's BM25
    share: float  # of what the query asks


class Query:
    def __init__(self, text: str, index: Index, admitted: Mask) -> None:
        self.text = text
        self.population = int(np.count_nonzero(admitted))
        self._admitted = admitted
        filler = foreign_filler(text)
        self.is_english = filler is None
        written, skipped = terms(text), set(terms(" ".join(filler))) if filler else ()
        counts = Counter([term for term in written if is_word(term) and term not in skipped] or written)
        parts = {term: word for term, word in fragments(text) if word not in (filler or ())}
        hashes = {term: term_hash(term) for term in [*counts, *parts][:_LOOKED_UP_TERMS]}
        self.postings = index.postings.of(hashes.values())
        holders = self.postings.holders(admitted)
        found = {term: self._rarity(count) for term in hashes if (count := holders.get(hashes[term]))}

        # What no memory holds counts against them all, unless it is a pair of characters, which may well
        # span two words, or is found as part of something longer.
        unknown = {term for term in counts if term not in found and not is_character_pair(term)}
        emphasis = {term: sqrt(count) for term, count in counts.items()}
        for term, word in parts.items() if unknown else ():
            if term in found and not unknown.isdisjoint(whole := terms(word)):
                unknown.difference_update(whole)
                emphasis[term] = _STAND_IN_WEIGHT
        rarest = self._rarity(1)
        asked = len(unknown) * rarest + sum([found[term] for term in found if term in emphasis])
        # How much it asks, where a word that one memory holds is 1. Only in English is a term about a word.
        self.size = asked / rarest if found and self.is_english else 0.0
        self.terms = [
            Term(
                term,
                hashes[term],
                found[term] ** _RARITY_POWER * emphasis.get(term, _FRAGMENT_WEIGHT),
                found[term] / (asked or found[term]),
            )
            for term in sorted(found, key=found.__getitem__, reverse=True)[:MAX_TERMS]
        ]

    def subject(self) -> str:
        """The text without the words that name a speaker: those pick a source, and blur the meaning."""
        labels = set()
        for term in self.terms:
            rows = self.postings.rows(term.hashed)
            details = self.postings.details([term.hashed], rows[self._admitted[rows]][-64:])
            if np.count_nonzero(details & IN_LABEL) > max(8, len(details) / 3):
                labels.add(term.text)
        kept = " ".join(chunk for chunk in self.text.split() if labels.isdisjoint(terms(chunk)))
        return kept if any(map(is_word, terms(kept))) else self.text

    def _rarity(self, holders: int) -> float:
        return log(1 + (self.population - holders + 0.5) / (holders + 0.5))
