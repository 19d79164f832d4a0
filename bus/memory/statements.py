"""Reads a memory's first sentence as "SUBJECT VERB VALUE", to tell a correction from a fact beside it.

"The staging port is 5433" and "The staging port is now 5434" give one subject two values, and are rivals.
"The production port is 5432" shares as many words with either, and is not. The grammar is English and
rough, and where it is unsure it says no.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from acmi_bus.bus.memory.index.english import FUNCTION_WORDS
from acmi_bus.bus.memory.index.tokenizer import chunk_terms, is_word

Kind = Literal["number", "name", "plain", "function"]

_READ_CHARACTERS, _ROUGH_CHARACTERS = 600, 200
_CHANGED_WORDS = 4

# Scripts without spaces go by characters.
_UNSPACED = "\u0e00-\u0eff\u3041-\u30ff\u3400-\u9fff"
_LETTERS = rf"[^\W{_UNSPACED}]+"
_TOKEN = re.compile(
    rf"[{_UNSPACED}]|(?:[a-z]+-){{1,3}}[0-9]\w*(?:\.[0-9]+)*|"
    rf"{_LETTERS}(?:(?:[./:@'’]|,(?=\d)){_LETTERS})*|[:=;(—]|[,.!?](?!\S)"
)
_LABEL = re.compile(r"\s*(?:\[([^\]\n]{1,40})\]|((?:[^:.`\n]|\.(?=\w)){1,120}):\s)")
_CLAUSE_END = re.compile(r"[,;.!?]\s|[(—\n]| (?:because|since|so|but|which) ")
_ROUGH_WORD = re.compile(rf"[{_UNSPACED}]|[^\W\d{_UNSPACED}]+")

_VERBS = {
    form: verb
    for verb, forms in {
        "be": "is are equals : = 是 为 ist sind es est",
        "use": "use uses prefer prefers",
        "run": "run runs listens",
        "live": "live lives sits",
        "go": "go goes happen happens",
        "own": "owns leads maintains manages",
        "need": "need needs require requires",
        "take": "take takes lasts",
        "expire": "expire expires",
        "default": "defaults",
        "target": "targets",
        "keep": "keeps stores holds",
        "allow": "allows accepts",
        "start": "starts begins opens",
        "end": "ends closes",
        "return": "returns",
        "change": "changed moved switched renamed migrated raised lowered increased reduced bumped upgraded",
    }.items()
    for form in forms.split()
}
_NEWS = {"now", "longer", "anymore", "instead", "currently", "actually", "correction", "update", "henceforth"}
_NEGATIONS = {"not", "no", "never", "don't", "doesn't", "isn't", "aren't", "cannot", "can't"}
_CONDITIONS = {"for", "before", "after", "when", "if", "unless", "during", "while"}
_ASIDES = {",", ";", "(", "—", "because", "since", "so", "but", "which", "instead", "rather"}
_REJECTIONS = {"from", "instead", "not", "longer", "than", "replaces", "replaced"}
_NUMBERS = {"two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "once", "twice"}
_GRAMMAR = FUNCTION_WORDS | _NEWS | _NEGATIONS | _NUMBERS


class Word(NamedTuple):
    written: str  # in lower case
    stem: str
    kind: Kind


class Statement(NamedTuple):
    words: tuple[str, ...]  # the stems of all its sentences, in order
    label: frozenset[str]
    subject: frozenset[str]  # with any condition, as in "… for tests"
    verb: str | None
    value: dict[str, Kind]
    rejected: frozenset[str]  # the X of "instead of X"
    is_news: bool
    is_negated: bool
    numbers: tuple[str, ...]  # those that measure something, and do not just name it

    @property
    def frame(self) -> str:
        """Rivals mostly have the same."""
        return " ".join(sorted(self.subject)) or self.verb or " ".join(self.words[:2])


def read(content: str) -> Statement:
    return _read(content[:_READ_CHARACTERS])


def possible_rivals(contents: Sequence[str]) -> list[tuple[int, int]]:
    """The places of each pair, of texts given newest first, that is worth reading. It costs far less.

    A rival repeats all of some part of the older one's first clause: its label, or a side of its verb.
    """
    rough = [_rough(content[:_ROUGH_CHARACTERS]) for content in contents]
    return [
        (new, old)
        for old, (parts, _) in enumerate(rough)
        for new in range(old)
        if any(map(rough[new][1].issuperset, parts))
    ]


@lru_cache(maxsize=1_024)
def _rough(text: str) -> tuple[list[set[str]], frozenset[str]]:
    text = text.lower()
    start = label.end() if (label := _LABEL.match(text)) else 0
    end = found.start() if (found := _CLAUSE_END.search(text, start)) else len(text)
    before, clause, after = map(_ROUGH_WORD.findall, (text[:start], text[start:end], text[end:]))
    at = next((n for n, word in enumerate(clause) if word in _VERBS), len(clause))
    subject, *others = ({*words} - _GRAMMAR for words in (clause[:at], clause[at + 1 :], before))
    return [subject, *filter(None, others)], frozenset([*before, *clause, *after])


def overlap(one: Statement, other: Statement) -> float:
    """The share of their words that they have in common."""
    return 2 * len({*one.words}.intersection(other.words)) / max(1, len(one.words) + len(other.words))


def replaces(new: Statement, old: Statement) -> bool:
    if old.label and new.label and old.label != new.label:
        return False
    if (
        old.numbers
        and new.numbers
        and {*old.words} ^ {*new.words} == {*old.numbers} ^ {*new.numbers} != set()
    ):
        return len({*old.words} & {*new.words}) > 1
    if not old.value or not new.verb:
        return False
    if old.value.keys() <= new.rejected and not old.is_negated:
        return old.subject <= {*new.words} or (not new.subject and new.verb in ("use", "change"))
    if old.subject != new.subject or (new.verb != old.verb and "change" not in (old.verb, new.verb)):
        return False
    if old.is_negated or new.is_negated:
        return old.is_negated != new.is_negated and old.value.keys() == new.value.keys()
    gone = [kind for stem, kind in old.value.items() if stem not in new.value]
    came = [kind for stem, kind in new.value.items() if stem not in old.value]
    in_common = len(old.subject) + len(old.value) - len(gone)
    if not (gone and came and in_common) or max(len(gone), len(came)) > _CHANGED_WORDS:
        return False
    if old.verb == "need" and {*gone, *came} != {"number"}:
        return False  # a thing may need several others
    if "plain" not in gone and {*gone} & {*came}:
        return "plain" not in came or new.is_news
    is_choice = old.verb == "use" or (old.verb == "run" and bool(old.subject))
    is_one_for_one = len(gone) == len(came) == 1
    return is_one_for_one and (new.is_news or is_choice or (in_common > 1 and gone == came))


@lru_cache(maxsize=512)
def _read(text: str) -> Statement:
    words = list(map(_word, _TOKEN.findall(text)))
    label = _LABEL.match(text)
    start = len(_TOKEN.findall(label[0])) if label else 0
    end = next((n for n in range(start, len(words)) if words[n].written in ".!?"), len(words))
    if not any(word.written in _VERBS for word in words[start:end]):
        start = 0  # as in "Staging port: 5433"
    sentence = words[start:end]
    written = [word.written for word in sentence]
    is_question = end < len(words) and words[end].written == "?"
    at = None if is_question else next((n for n, word in enumerate(written) if word in _VERBS), None)
    subject, value = _sides(sentence, at) if at is not None else ([], [])
    verb = None if at is None else _VERBS[written[at]]
    if at is not None and written[at] == ":" and len(_stems(subject)) < 2 and not _has_number(value):
        verb, subject, value = None, [], []  # a speaker, or a topic
    rejected = _rejected(sentence, is_change=verb == "change")
    return Statement(
        words=tuple(dict.fromkeys(_stems(words))),
        label=frozenset(_stems(words[:start])),
        subject=frozenset(_stems(subject)),
        verb=verb,
        value=_kinds([word for word in value if word.stem not in rejected]),
        rejected=rejected,
        is_news=verb == "change" or any(word.written in _NEWS for word in words[:end]),
        is_negated=not _NEGATIONS.isdisjoint(written[: (at or 0) + 3]),
        numbers=_measures(sentence, at),
    )


def _sides(sentence: list[Word], at: int) -> tuple[list[Word], list[Word]]:
    subject, value = sentence[:at], sentence[at + 1 :]
    value = value[: next((n for n, word in enumerate(value) if word.written in _ASIDES), None)]
    opening = next((word.written for word in value if word.written not in _NEWS), "")
    verb = _VERBS[sentence[at].written]
    is_name = bool(subject) and all(word.kind == "name" or word.written in _NEWS for word in subject)
    if verb == "own" or (verb == "be" and is_name and opening in ("the", "our", "on")):
        return value, subject  # "Dana is the lead" says what "The lead is Dana" does
    for n, word in enumerate(value):
        if word.written == "with" and not _stems(subject):
            return value[:n], value[n:]  # "Run the tests with pytest"
        is_condition = word.written in _CONDITIONS or (word.written in ("to", "in", "on") and verb == "use")
        if is_condition and _stems(value[:n]) and not _has_number(value[n : n + 2]):
            return subject + value[n:], value[:n]
    return subject, value


def _rejected(sentence: list[Word], *, is_change: bool) -> frozenset[str]:
    found, is_open = set(), False
    for n, word in enumerate(sentence):
        if word.written in _REJECTIONS:
            is_denial = word.written == "not" and sentence[n - 1].written != ","
            is_open = not is_denial and (is_change or word.written != "from")
            is_open = is_open and (word.written != "than" or sentence[n - 1].written == "rather")
        elif word.written in _ASIDES | _CONDITIONS or word.written in ("to", "with"):
            is_open = False
        elif is_open and word.kind != "function":
            found.add(word.stem)
    return frozenset(found)


def _measures(sentence: list[Word], verb_at: int | None) -> tuple[str, ...]:
    """The 3 of "Retry payments 3 times", and not that of "Ticket 3 is fixed" or "See note 3"."""
    return tuple(
        word.stem
        for n, word in enumerate(sentence[:-1])
        if word.kind == "number"
        and (len(_stems(sentence[:n])) > 1 if verb_at is None else n > verb_at)
        and sentence[n + 1].kind == "plain"
    )


def _kinds(value: list[Word]) -> dict[str, Kind]:
    """A unit counts as part of its number."""
    return {
        word.stem: "number" if n and value[n - 1].kind == "number" else word.kind
        for n, word in enumerate(value)
        if word.kind != "function"
    }


def _has_number(words: Sequence[Word]) -> bool:
    return any(word.kind == "number" for word in words)


def _stems(words: Sequence[Word]) -> list[str]:
    return [word.stem for word in words if word.kind != "function"]


@lru_cache(maxsize=10_000)
def _word(token: str) -> Word:
    written = token.casefold().replace("’", "'")
    if written in _NUMBERS or any(map(str.isdigit, token)):
        return Word(written, written, "number")
    terms = chunk_terms(written.removesuffix("'s"))
    is_grammar = written in _NEWS or written in _NEGATIONS or _VERBS.get(written) in ("be", "use", "change")
    if is_grammar or not any(map(is_word, terms)):
        return Word(written, written, "function")
    if not written.removesuffix("'s").isalpha():
        return Word(written, written, "name")
    return Word(written, terms[0], "plain" if token == token.lower() else "name")
