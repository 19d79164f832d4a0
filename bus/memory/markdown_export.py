"""Memories as Markdown for a person to review. A memory cannot hide itself there, or pose as the page."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from acmi_bus.bus.memory import rivals, statements
from acmi_bus.bus.memory.markdown_points import DETAILS, PARSER
from acmi_bus.bus.state.search.words import folded
from acmi_bus.schemas.memory import Memory
from acmi_bus.schemas.times import iso

_HARMLESS = {"paragraph", "inline", "text", "code_inline", "softbreak", "em", "strong"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_PUNCTUATION = re.compile(r"[\\`*_\[\]<>&#!|~]")


def as_markdown(memories: Sequence[Memory]) -> str:
    """By project and context, and within those in the order given, which is the oldest first."""
    outdated = _outdated(memories)
    lines = ["# Memories"]
    in_order = sorted(
        memories, key=lambda memory: (memory.get("project", ""), folded(memory["context"] or ""))
    )
    for project, of_project in groupby(in_order, lambda memory: memory.get("project")):
        lines += ["", f"## {_escaped(project) if project else 'Every project'}"]
        for context, group in groupby(of_project, lambda memory: folded(memory["context"] or "")):
            same = list(group)
            lines += ["", f"### {_escaped(same[0]['context'] or '')}"] if context else []
            for memory in same:
                lines += ["", _item(memory, outdated.get(memory["id"]))]
    text = "\n".join(lines if memories else [*lines, "", "There are none."]) + "\n"
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def _outdated(memories: Sequence[Memory]) -> dict[str, str]:
    return rivals.outdated(
        {**memory, "signs": statements.signs_of(statements.read(memory["content"]))}
        for memory in reversed(memories)
        if not memory["suppressed"]
    )


def _item(memory: Memory, outdated_by: str | None) -> str:
    content = memory["content"].replace("\r\n", "\n").strip()
    if not _is_plain(content):
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", content)), default=0))
        content = f"{fence}\n{content}\n{fence}"
    details = " · ".join(map(_escaped, _details(memory, outdated_by)))
    warning = " · **holds a secret: delete it, then purge**" * ("masked" in memory)
    return "- " + re.sub(r"\n(?=.)", "\n  ", f"{content}\n\n{DETAILS}{details}{warning}</sub>")


def _details(memory: Any, outdated_by: str | None) -> Iterator[str]:
    yield from (memory["id"], memory["class"], memory["author"], iso(memory["createdAt"] * 1000)[:10])
    if isinstance(source := memory["provenance"].get("source"), str):
        yield f"from {source}"
    if memory["confidence"] < 1:
        yield f"confidence {memory['confidence']:g}"
    if successor := memory.get("supersededBy") or memory.get("consolidatedInto"):
        yield f"replaced by {successor}"
    elif memory["suppressed"]:
        yield "withdrawn" if memory.get("withdrawn") else "suppressed"
    if outdated_by:
        yield f"seems outdated by {outdated_by}"
    if gone := memory.get("missingFiles"):
        yield f"gone: {', '.join(gone)}"


def _is_plain(content: str) -> bool:
    definitions: dict[str, Any] = {}
    blocks = PARSER.parse(content, definitions)
    kinds = {token.type for block in blocks for token in [block, *(block.children or ())]}
    is_harmless = {kind.removesuffix("_open").removesuffix("_close") for kind in kinds} <= _HARMLESS
    return is_harmless and not definitions and content.strip("- \t") != ""


def _escaped(text: str) -> str:
    return _PUNCTUATION.sub(r"\\\g<0>", " ".join(text.split()))
