"""Reads JSON with comments and trailing commas, and edits its text only where the data changes."""

import json
import re
from typing import Any, NamedTuple

_STRING = r'("[^"\\]*(?:\\.[^"\\]*)*")'
_COMMENT = re.compile(_STRING + r"|//[^\r\n]*|/\*[\s\S]*?\*/")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[\]}])")
_PUNCTUATION = re.compile(r"[\s,:]*")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


class _Member(NamedTuple):
    """An object's key and value, or an array's item, by its offsets in the text."""

    key: str | int
    start: int
    value_start: int
    end: int


def loads(text: str) -> Any:
    """A text with no value counts as an empty object. Raises ValueError."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError:
        code = _blank(_TRAILING_COMMA, _blank(_COMMENT, text))
        return _DECODER.decode(code) if code.strip() else {}


def edit(text: str, wanted: Any) -> str:
    """`text`, changed so that it holds `wanted`."""
    if not _blank(_COMMENT, text).strip():
        newline = _newline(text)
        text += f"{newline if text.strip() and not text.endswith(newline) else ''}{{}}{newline}"
    while (found := loads(text)) != wanted:
        source = _Source(text)
        text = source.next_edit(len(text) - len(source.code.lstrip()), found, wanted)
    return text


def _blank(pattern: re.Pattern[str], text: str) -> str:
    """Spaces in place of each match outside strings, so that offsets and line numbers stay."""
    return pattern.sub(lambda match: match[1] or re.sub(r"[^\n]", " ", match[0]), text)


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"


class _Source:
    def __init__(self, text: str) -> None:
        self.text = text
        self.code = _blank(_COMMENT, text)
        self._plain = _blank(_TRAILING_COMMA, self.code)
        indent = re.search(r'^[ \t]+(?=")', text, re.MULTILINE)
        self._step = indent[0] if indent else "  "

    def next_edit(self, start: int, found: Any, wanted: Any) -> str:
        """The text with one difference less between `wanted` and `found`, the value at `start`."""
        if type(found) is not type(wanted) or not isinstance(found, dict | list):
            end = _DECODER.raw_decode(self._plain, start)[1]
            return self.text[:start] + self._dump(wanted, self._indent_at(start)) + self.text[end:]
        members, close = self._members(start)
        wanted_keys = list(wanted) if isinstance(wanted, dict) else range(len(wanted))
        by_key = {member.key: member for member in members}  # of two with one key, the last counts
        for key, member in by_key.items():
            if key not in wanted_keys:
                return self._remove(members, member, close)
            if found[key] != wanted[key]:  # type: ignore[index]
                if isinstance(found, list) and len(found) > len(wanted):
                    return self._remove(members, member, close)
                return self.next_edit(member.value_start, found[key], wanted[key])  # type: ignore[index]
        key = next(key for key in wanted_keys if key not in by_key)
        return self._append(start, members, close, key, wanted[key])

    def _members(self, start: int) -> tuple[list[_Member], int]:
        """Of the object or array at `start`, with the offset of its closing bracket."""
        members: list[_Member] = []
        at = self._skip(start + 1)
        while self._plain[at] not in "]}":
            key, value_start = len(members), at
            if self._plain[start] == "{":
                key, key_end = _DECODER.raw_decode(self._plain, at)
                value_start = self._skip(key_end)
            members.append(_Member(key, at, value_start, _DECODER.raw_decode(self._plain, value_start)[1]))
            at = self._skip(members[-1].end)
        return members, at

    def _append(self, start: int, members: list[_Member], close: int, key: str | int, value: Any) -> str:
        label = f"{json.dumps(key, ensure_ascii=False)}: " if isinstance(key, str) else ""
        head, newline = self.text[:close].rstrip(), _newline(self.text)  # the head keeps a last comment
        tail = self.text[len(head) :]
        if members and "\n" not in self.text[start:close]:
            added = f" {label}{json.dumps(value, ensure_ascii=False)}"
        else:
            outer = self._indent_at(start)
            indent = self._indent_at(members[-1].start) if members else outer + self._step
            added = f"{newline}{indent}{label}{self._dump(value, indent)}"
            if not members and "\n" not in self.text[len(head) : close]:
                tail = newline + outer + self.text[close:]
        if members and "," in self.code[members[-1].end : close]:
            added += ","
        elif members:
            head = f"{head[: members[-1].end]},{head[members[-1].end :]}"
        return head + added + tail

    def _remove(self, members: list[_Member], member: _Member, close: int) -> str:
        start = len(self.text[: member.start].rstrip())
        comma = self.code.find(",", member.end, self._skip(member.end))
        if comma >= 0:
            head, tail = self.text[:start], self.text[member.end : comma] + self.text[comma + 1 :]
        elif len(members) > 1:
            comma = self.code.index(",", members[-2].end)
            head, tail = self.text[:comma] + self.text[comma + 1 : start], self.text[member.end :]
        else:
            head, tail = self.text[:start], self.text[member.end :]
            if head[-1] == self.code[start - 1] and not self.text[member.end : close].strip():
                tail = self.text[close:]
        if self.code[start - 1] == " " and not tail.lstrip(" \t").startswith(("\r", "\n")):
            head += self.text[start : member.start]  # or the comment before would swallow what follows
        return head + tail

    def _skip(self, at: int) -> int:
        match = _PUNCTUATION.match(self._plain, at)
        assert match
        return match.end()

    def _indent_at(self, at: int) -> str:
        line = self.text[self.text.rfind("\n", 0, at) + 1 : at]
        return line[: len(line) - len(line.lstrip())]

    def _dump(self, value: Any, indent: str) -> str:
        text = json.dumps(value, indent=self._step, ensure_ascii=False)
        return text.replace("\n", _newline(self.text) + indent)
