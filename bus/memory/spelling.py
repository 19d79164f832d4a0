"""Which differences of spelling make no difference."""

import re

from acmi_bus.bus.state.search.words import folded

# In code, case and spacing carry meaning: `ls -r` is not `ls -R`.
_CODE = re.compile(r"(`+[^`]+`+|-(?<![\w-]-)[A-Za-z]+)")
_FULL_STOP = re.compile(r"[.!。！](?<=[^\s./].)[.!。！]{0,2}\Z")
_FULL_STOP_CHARACTERS = 3
_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")


def same_context(one: str | None, other: str | None) -> bool:
    return one == other or folded(one or "") == folded(other or "")


def plain_sentence(content: str) -> str:
    """Without what varies when one sentence is typed twice: case, spacing and the full stop."""
    text = content.strip()
    if full_stop := _FULL_STOP.search(text, max(0, len(text) - _FULL_STOP_CHARACTERS)):
        text = text[: full_stop.start()]
    parts = _CODE.split(text) if "`" in text or "-" in text else [text]
    parts[::2] = map(_plain_prose, parts[::2])
    return " ".join(filter(None, parts))


def _plain_prose(prose: str) -> str:
    spaced = " ".join(folded(prose).split())
    return spaced if spaced.isascii() else spaced.translate(_STRAIGHT_QUOTES)
