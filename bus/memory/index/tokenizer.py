"""Text to index terms: prose, code identifiers, paths, and scripts that are written without spaces.

Terms never span whitespace, so each distinct chunk of text needs analysing once.
"""

import re
import unicodedata
from functools import cache, lru_cache
from itertools import pairwise

import Stemmer

from acmi_bus.bus.memory.index.english import BASE_FORMS, FUNCTION_WORDS, TIME_WORDS

# Markers begin with a space, which no word can.
FUNCTION_MARK = " ~"
TIME_TERM = " time"
MAX_TERM_CHARS = 80
CACHED_CHUNK_CHARS = 48
# A long word also counts by its start, which joins config to configuration and does for the endings of
# languages that get no stemmer of their own.
ROOT_CHARS = 6
# A word whose stem is this long may be a compound, so the words inside it can find it too.
_COMPOUND_CHARS = 8
_PART_CHARS = 4
_INNER_MARK = " <"
_HASH_MARK = " #"

# `\w` leaves out combining marks, and would cut a Hindi or Tamil word at each vowel.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x1E00)) if unicodedata.category(c).startswith("M"))
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\U00020000-\U000323af"
)
_UNSPACED_RUN = re.compile(f"([{_UNSPACED}]+)")
_LETTER = f"(?:[^\\W_]|[{_MARKS}])"
_NAME = re.compile(f"{_LETTER}+(?:[_-]+{_LETTER}+)*")
_DOTTED = re.compile(r"(?<![\w-])[\w-]+(?:\.[\w-]+)+")
_PART_BREAK = re.compile(r"[_-]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_TWO_CAPITALS = re.compile(r"[A-Z]{2}[a-z]{2,}")
_LETTERS_THEN_DIGITS = re.compile(r"([a-z]{2,})(\d+)")
_HASH = re.compile(r"(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{7,}", re.I)
_FRAGMENT = re.compile(rf"\b(?:([0-9a-f]{{{ROOT_CHARS},}})|[^\W\d_{_UNSPACED}]{{{_PART_CHARS},}})\b")
_SIGNED_NAME = re.compile(r"(?<!\w)[A-Za-z](?:\+\+|#)(?!\w)")
_DATE = re.compile(r"\b(?:19|20)\d\d\b|\b\d\d?:\d\d\b")
_OPTIONAL_MARKS = re.compile("[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]")
# Normalising takes time with the square of a run of combining marks, so one that no language has is cut up.
_RUN_OF_MARKS = re.compile(r"([\W\uff9e\uff9f]{64})")
_STEMMER_BY_SCRIPT = {"LATIN": "english", "CYRILLIC": "russian", "GREEK": "greek", "ARABIC": "arabic"}


def terms(text: str) -> list[str]:
    """Every term of a text, in order."""
    return [
        term
        for chunk in text.split()
        for term in (_cached_chunk_terms if len(chunk) <= CACHED_CHUNK_CHARS else chunk_terms)(chunk)
    ]


def chunk_terms(chunk: str) -> list[str]:
    """The terms of a piece of text that holds no whitespace."""
    if chunk.isascii():
        return _spaced_terms(chunk)
    chunk = normalized(chunk)
    found: list[str] = []
    for index, run in enumerate(_UNSPACED_RUN.split(chunk)):
        # With no dictionary, characters and their pairs are what finds a word of any length.
        found += [*run, *map("".join, pairwise(run))] if index % 2 else _spaced_terms(run)
    return found + [symbol for symbol in chunk if unicodedata.category(symbol) == "So"]


_cached_chunk_terms = lru_cache(maxsize=2_000)(chunk_terms)


def normalized(text: str) -> str:
    if text.isascii():
        return text
    return "".join(unicodedata.normalize("NFKC", piece) for piece in _RUN_OF_MARKS.split(text))


def fragments(query: str) -> list[tuple[str, str]]:
    """The terms under which a query's words are found as part of a compound or a hash, each with its word."""
    found = []
    for match in _FRAGMENT.finditer(normalized(query).casefold()):
        if (word := match[0]) not in FUNCTION_WORDS:
            is_hash = match[1] and not word.isalpha()
            found.append(((_HASH_MARK if is_hash else _INNER_MARK) + word[:ROOT_CHARS], word))
    return found


def plain_words(text: str) -> list[str]:
    """A text's words in lower case, with identifiers taken apart."""
    return [part.lower() for name in _NAME.findall(normalized(text)) for part in _parts(name)]


def _parts(name: str) -> list[str]:
    return [name] if (name.isalpha() and name.islower()) or _HASH.fullmatch(name) else _PART_BREAK.split(name)


def _spaced_terms(text: str) -> list[str]:
    found: list[str] = []
    for name in _NAME.findall(text):
        parts = _parts(name)
        for part in parts:
            word = part.casefold()
            term = _term(word)
            found.append(term)
            if len(term) > ROOT_CHARS and term.isalpha():
                found.append(term[:ROOT_CHARS])
                if len(term) >= _COMPOUND_CHARS:
                    starts = range(3, min(len(word), MAX_TERM_CHARS // 2) - _PART_CHARS + 1)
                    found += [_INNER_MARK + word[start : start + ROOT_CHARS] for start in starts]
            if word in TIME_WORDS:
                found.append(TIME_TERM)
            elif versioned := _LETTERS_THEN_DIGITS.fullmatch(word):
                found += map(_term, versioned.groups())
        if _HASH.fullmatch(name):
            found.append(_HASH_MARK + name[:ROOT_CHARS].lower())
        if len(parts) > 1:
            # One spelling for retry_payment, retryPayment and retry-payment.
            found.append(_term("".join(parts).casefold()))
            # The oauth in OAuth2Token, which the split takes for a letter and a word.
            if (opening := _TWO_CAPITALS.match(name)) and opening[0] != name:
                found.append(_term(opening[0].casefold()))
    if not text.isalpha():
        found += [name.casefold()[:MAX_TERM_CHARS] for name in _DOTTED.findall(text)]
        found += map(str.casefold, _SIGNED_NAME.findall(text))
        if _DATE.search(text):
            found.append(TIME_TERM)
    return found


def _term(word: str) -> str:
    if word in FUNCTION_WORDS:
        return FUNCTION_MARK + word
    word = word[:MAX_TERM_CHARS]
    if word.isascii():
        return str(_stemmer("english").stemWord(BASE_FORMS.get(word, word)))
    language = _STEMMER_BY_SCRIPT.get(unicodedata.name(word[0], "").partition(" ")[0])
    if language != "russian":  # there the stemmer needs й, which decomposes into и and a mark
        word = _OPTIONAL_MARKS.sub("", unicodedata.normalize("NFD", word))
    return str(_stemmer(language).stemWord(word)) if language else word


@cache
def _stemmer(language: str) -> Stemmer.Stemmer:
    return Stemmer.Stemmer(language, 0)


def is_character_pair(term: str) -> bool:
    return len(term) == 2 and bool(_UNSPACED_RUN.match(term))


def is_word(term: str) -> bool:
    """False for function words and markers, which say little about a text's subject."""
    return not term.startswith(" ")
