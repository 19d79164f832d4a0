"""Reads a memory's first sentence as "SUBJECT VERB VALUE", to tell a correction from a fact beside it.

"The staging port is 5433" and "The staging port is now 5434" give one subject two values, and are rivals.
"The production port is 5432" shares as many words with either, and is not. Nor are "The cart uses Redis" and
"The cart uses Stripe", since both can be true. The grammar is English and rough, and where it is unsure it
says no.
"""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import Literal, NamedTuple
from zlib import crc32

from acmi_bus.bus.memory.index.tokenizer import chunk_terms, is_word

Kind = Literal["number", "name", "plain", "function"]

READ_CHARACTERS = 600
_CHANGED_WORDS = 4
_NONE = frozenset[str]()

# Scripts without spaces go by characters.
_UNSPACED = "\u0e00-\u0eff\u3041-\u30ff\u3400-\u9fff"
_LETTERS = rf"[^\W{_UNSPACED}]+"
_TOKEN = re.compile(
    rf"[{_UNSPACED}]|(?:[a-z]+-){{1,3}}[0-9]\w*(?:\.[0-9]+)*|"
    rf"{_LETTERS}(?:(?:[./:@'’]|,(?=\d)){_LETTERS})*|[:=;(—\n]|[,.!?](?!\S)"
)
_LABEL = re.compile(r"\s*(?:\[([^\]\n]{1,40})\]|((?:[^:.`\n]|\.(?=\w)){1,120}+):\s)")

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
# A subject has one value with these verbs, but may use, hold or return many things at once.
_ONE_VALUE = {"be", "live", "go", "own", "take", "expire", "default", "target", "start", "end", "change"}
# It is stored in one place, but may be tested in many.
_ONE_WAY = frozenset(
    """assigned based built called capped deployed handled held hosted kept led limited located maintained
    managed named owned pinned planned scheduled served set stored written""".split()  # noqa: SIM905
)
# Each note that speaks of "the bug" may mean another.
_ONE_OF_MANY = {"bug", "issue", "error", "failure", "problem", "cause", "fix", "workaround", "test", "step"}
_PREPOSITIONS = {"on", "in", "at", "to", "with", "by", "via", "every"}
_NEWS = {"now", "longer", "anymore", "instead", "currently", "actually", "henceforth", "jetzt", "ahora"}
_NEWS_LABELS = {"correction", "update"}
_ADDITIONS = {"also", "too", "additionally", "another"}
_NEGATIONS = {"not", "no", "never", "don't", "doesn't", "isn't", "aren't", "cannot", "can't"}
_CONDITIONS = {"for", "before", "after", "when", "if", "unless", "during", "while"}
_ASIDES = {",", ";", "(", "—", "because", "since", "so", "but", "which", "instead", "rather"}
_ENDS_OF_REJECTION = _ASIDES | _CONDITIONS | {"to", "with"}
_REJECTIONS = {"from", "instead", "not", "longer", "than", "replaces", "replaced"}
_NUMBERS = {"two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "once", "twice"}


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
    is_exclusive: bool  # whether a second value would contradict this one
    numbers: tuple[str, ...]  # those that measure something, and do not just name it


class Signs(NamedTuple):
    """One statement can replace another only if it is `against` something that the other is `about`."""

    about: list[str]
    against: list[str]


def read(content: str) -> Statement:
    return _read(content[:READ_CHARACTERS])


def signs_of(statement: Statement) -> Signs:
    """One for each way in which `replaces` can be true."""
    shared = [_sign(statement.subject)] if statement.subject else []
    if statement.numbers:
        shared.append(_sign({*statement.words}.difference(statement.numbers)))
    value = [_value_sign(min(statement.value))] if 0 < len(statement.value) <= _CHANGED_WORDS else []
    return Signs(shared + value, shared + list(map(_value_sign, sorted(statement.rejected))))


def _value_sign(stem: str) -> str:
    return _sign(["", stem])  # unlike that of the same word as a subject


def _sign(stems: Iterable[str]) -> str:
    return f"{crc32(' '.join(sorted(stems)).encode()):x}"


def overlap(one: Statement, other: Statement) -> float:
    """The share of their words that they have in common."""
    return 2 * len({*one.words}.intersection(other.words)) / max(1, len(one.words) + len(other.words))


def replaces(new: Statement, old: Statement) -> bool:
    if old.label and new.label and old.label != new.label:
        return False
    if old.numbers and new.numbers and {*old.numbers} != {*new.numbers}:
        rest = {*old.words}.difference(old.numbers)
        if rest == {*new.words}.difference(new.numbers):
            return len(rest) > 1
    if not old.value or not new.verb:
        return False
    if old.value.keys() <= new.rejected and len(old.value) <= _CHANGED_WORDS and not old.is_negated:
        is_general = not new.subject and new.verb in ("use", "change") and old.verb not in _PREPOSITIONS
        return is_general or old.subject <= {*new.words}
    if not old.subject or old.subject != new.subject:
        return False
    if new.verb != old.verb and "change" not in (old.verb, new.verb):
        return False
    if old.is_negated or new.is_negated:
        return old.is_negated != new.is_negated and old.value.keys() == new.value.keys()
    return _is_another_value(new, old)


def _is_another_value(new: Statement, old: Statement) -> bool:
    gone = [kind for stem, kind in old.value.items() if stem not in new.value]
    came = [kind for stem, kind in new.value.items() if stem not in old.value]
    if not (gone and came) or max(len(gone), len(came)) > _CHANGED_WORDS:
        return False
    if not new.rejected.isdisjoint(old.value):
        return True  # "cargo nextest run", then "cargo test instead of nextest"
    kept = len(old.value) - len(gone)
    if {*gone, *came} == {"number"} and kept and old.verb not in _PREPOSITIONS:
        return True  # "needs Python 3.11", then "needs Python 3.12"
    # "Now works in Safari", and then "now works in Firefox", are two additions.
    is_correction = new.is_news and (old.is_exclusive or not old.is_news)
    if old.verb == "need" or not (is_correction or (old.is_exclusive and new.is_exclusive)):
        return False
    if kept and new.is_news and old.is_exclusive:
        return True  # "lives in the S3 bucket tf-prod", then "moved to the GCS bucket tf-main"
    if "plain" not in gone and {*gone} & {*came}:
        return "plain" not in came or new.is_news
    is_specific = len(old.subject) + kept > 1 and gone == came  # unlike "The API is slow", then "… is public"
    return len(gone) == len(came) == 1 and (new.is_news or is_specific or old.verb in ("use", "run"))


@lru_cache(maxsize=512)
def _read(text: str) -> Statement:
    words = list(map(_word, _TOKEN.findall(text)))
    label = _LABEL.match(text)
    start = len(_TOKEN.findall(label[0])) if label else 0
    end = next((n for n in range(start + 1, len(words)) if words[n].written in ".!?\n"), len(words))
    if start and not any(word.written in _VERBS for word in words[start:end]):
        start = 0  # as in "Staging port: 5433"
    sentence = words[start:end]
    written = [word.written for word in sentence]
    is_question = end < len(words) and words[end].written == "?"
    at = None if is_question or _ADDITIONS.intersection(written) else _verb_at(written)
    subject, value = _sides(sentence, at) if at is not None else ([], [])
    verb = None if at is None else _VERBS.get(written[at], written[at])
    if at is not None and written[at] == ":" and (";" in written or _is_topic(subject, value)):
        verb, subject, value = None, [], []  # a table's row, a speaker or a heading
    rejected = _rejected(sentence, is_change=verb == "change") if _REJECTIONS.intersection(written) else _NONE
    return Statement(
        words=tuple(dict.fromkeys(_stems(words))),
        label=frozenset(_stems(words[:start])),
        subject=frozenset(_stems(subject)) - rejected,
        verb=verb,
        value=_kinds([word for word in value if word.stem not in rejected]),
        rejected=rejected,
        is_news=verb == "change" or _is_news([word.written for word in words[:end]]),
        is_negated=not _NEGATIONS.isdisjoint(written[: (at or 0) + 3]),
        is_exclusive=at is not None and _is_exclusive(written, at, has_purpose=len(subject) > at),
        numbers=_measures(sentence, None if verb in _PREPOSITIONS else at),
    )


def _verb_at(written: list[str]) -> int | None:
    """For a verb that is not known, the preposition after it stands in, as in "We deploy on Fridays"."""
    main_clause = list(takewhile(lambda word: word not in ("which", "that", "who"), written))
    for known in (_VERBS, _PREPOSITIONS):
        for n, word in enumerate(main_clause):
            if word in known:
                return n
    return None


def _is_topic(before_colon: list[Word], after: list[Word]) -> bool:
    """Unlike "Staging port: 5433" or "Timeout: 30 seconds"."""
    count = len(_stems(after))
    return count > _CHANGED_WORDS or (len(_stems(before_colon)) < 2 and not _has_number(after[:2]))


def _is_news(written: list[str]) -> bool:
    return not _NEWS.isdisjoint(written) or (written[1:2] == [":"] and written[0] in _NEWS_LABELS)


def _is_exclusive(written: list[str], at: int, *, has_purpose: bool) -> bool:
    verb = _VERBS.get(written[at])
    first, second, *_ = [*written[at + 1 : at + 3], "", ""]
    if at and written[at - 1] in _ONE_OF_MANY:
        return False
    if verb == "be":
        is_passive = first.endswith("ed") and second in _PREPOSITIONS
        return first not in ("a", "an") and (first in _ONE_WAY or not is_passive)
    if verb == "run":
        return first in _PREPOSITIONS or "with" in written[at:]
    return verb in _ONE_VALUE or (verb == "use" and has_purpose)  # as in "use npm for installs"


def _sides(sentence: list[Word], at: int) -> tuple[list[Word], list[Word]]:
    subject, value = sentence[:at], sentence[at + 1 :]
    value = value[: next((n for n, word in enumerate(value) if word.written in _ASIDES), None)]
    opening = next((word.written for word in value if word.written not in _NEWS), "")
    verb = _VERBS.get(sentence[at].written)
    is_name = bool(subject) and all(word.kind == "name" or word.written in _NEWS for word in subject)
    if verb == "own" or (verb == "be" and is_name and opening in ("the", "our", "on")):
        return value, subject  # "Dana is the lead" says what "The lead is Dana" does
    for n, word in enumerate(value):
        if word.written == ("to" if verb == "change" else "with") and not _stems(subject):
            return value[:n], value[n:]  # "Run the tests with pytest", "Moved the standup to 10:00"
        is_condition = word.written in _CONDITIONS or (word.written in ("to", "in", "on") and verb == "use")
        if is_condition and _stems(value[:n]) and not _has_number(value[n : n + 2]):
            return subject + value[n:], value[:n]
    return subject, value


def _rejected(sentence: list[Word], *, is_change: bool) -> frozenset[str]:
    found, is_open = set(), False
    written = [word.written for word in sentence]
    for n, word in enumerate(sentence):
        if word.written in _REJECTIONS:
            is_open = _rejects_what_follows(written, n, is_change=is_change)
        elif word.written in _ENDS_OF_REJECTION:
            is_open = False
        elif is_open and word.kind != "function":
            found.add(word.stem)
    return frozenset(found)


def _rejects_what_follows(written: list[str], at: int, *, is_change: bool) -> bool:
    match written[at]:
        case "not":
            return written[at - 1] == ","
        case "than":
            return written[at - 1] == "rather"
        case "instead":
            return written[at + 1 : at + 2] == ["of"]
        case "from":
            return is_change
    return True


def _measures(sentence: list[Word], verb_at: int | None) -> tuple[str, ...]:
    """The 3 of "Retry payments 3 times", and not that of "Ticket 3 is fixed" or "See note 3"."""
    return tuple(
        word.stem
        for n, word in enumerate(sentence[:-1])
        if word.kind == "number"
        and (word.written[0].isdigit() or word.written in _NUMBERS)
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
    bare = written.removesuffix("'s")
    if len(bare) > 1 and not bare.replace("'", "").isalpha():
        return Word(written, written, "name")
    terms = chunk_terms(bare)
    is_grammar = written in _NEWS or written in _NEGATIONS or _VERBS.get(written) in ("be", "use", "change")
    if is_grammar or written in _NEWS_LABELS or not any(map(is_word, terms)):
        return Word(written, written, "function")
    return Word(written, terms[0], "plain" if token == token.lower() else "name")
