"""Splits Markdown into points that each make sense alone: list items, paragraphs and the rows of tables."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode as Node

PARSER = MarkdownIt("commonmark").enable("table")
DETAILS = "<sub>id "  # how an export starts the line below each memory

_FRONT_MATTER = re.compile(
    r"\A\s*(---|\+\+\+)[ \t]*\n(?=[\w-]+ *[:=]).*?^\1[ \t]*$", re.DOTALL | re.MULTILINE
)
_COMMENT = re.compile(r"(`+[^`]*`+)|<!--.*?-->", re.DOTALL)
_TAG = re.compile(r"</?[A-Za-z][^<>]*>")
_ONLY_BOLD = re.compile(r"\*\*[^*]+\*\*")
# Another file's name, as CLAUDE.md includes one; or a link within the page, or an image.
_NO_STATEMENT = re.compile(
    r"(?:@\S+\s*)+|\[[^\]]*\]\(#[^)]*\)|(?:\[?!\[[^\]]*\]\([^)]*\)(?:\]\([^)]*\))?\s*)+"
)
_LISTS = ("bullet_list", "ordered_list")
_CODE = ("fence", "code_block")


class Point(NamedTuple):
    headings: tuple[str, ...]  # outermost first
    text: str
    content: str  # the text, after the headings that it needs to make sense


def points_in(markdown: str) -> list[Point]:
    markdown = _FRONT_MATTER.sub("", markdown).replace("\xa0", " ")  # as pasted from a page
    blocks = list(_blocks(Node(PARSER.parse(markdown)).children))
    found: list[Point] = []
    headings: dict[int, str] = {}
    has_title = [block.tag for block in blocks if block.type == "heading"].count("h1") == 1
    lead = ""
    for block, following in zip(blocks, [*blocks[1:], None], strict=False):
        if block.type == "heading":
            level = int(block.tag[1])
            headings = {above: text for above, text in headings.items() if above < level}
            headings[level] = _text(block).rstrip(": ")
        elif following and _introduces(block, following):
            lead = _text(block)
        else:
            path = tuple(filter(None, headings.values()))
            joint = "\n" if block.type in _CODE else " "
            texts = [text for text in _statements(block) if _says_something(text)]
            # The page's title says little once there are other headings.
            label = " / ".join(path[1:] if has_title and 1 in headings and len(path) > 1 else path)
            for text in (f"{lead}{joint}{text}".strip() for text in texts):
                found.append(Point(path, text, f"{label}: {text}" if label else text))
            lead = ""
    return list(dict.fromkeys(found))


def _blocks(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.type == "blockquote":
            yield from _blocks(node.children)
        else:
            yield node


def _introduces(block: Node, following: Node) -> bool:
    if block.type != "paragraph":
        return False
    is_open = _text(block).rstrip("*_").endswith((":", "：")) or bool(_ONLY_BOLD.fullmatch(_text(block)))
    return following.type in _CODE or (is_open and following.type in (*_LISTS, "table"))


def _statements(block: Node) -> list[str]:
    if block.type == "table":
        names, *rows = (
            [_text(cell) for cell in row.children] for part in block.children for row in part.children
        )
        return [
            "; ".join(
                f"{name}: {cell}" if name else cell for name, cell in zip(names, row, strict=True) if cell
            )
            for row in rows
        ]
    return list(map(_text, block.children)) if block.type in _LISTS else [_text(block)]


def _text(node: Node) -> str:
    """As Markdown still, but in one form however its lines were wrapped and indented."""
    if node.type == "inline":
        return "" if node.content.startswith(DETAILS) else _unwrapped(node.content)
    if node.type in _CODE:
        fence, language = (node.markup, node.info.strip()) if node.type == "fence" else ("```", "")
        return "\n".join([fence + language, *map(str.rstrip, node.content.rstrip().split("\n")), fence])
    if node.type == "html_block":
        return _unwrapped(_TAG.sub(" ", _unwrapped(node.content)))
    if node.type in _LISTS:
        markers = (f"{item.info}. " if item.info else "- " for item in node.children)
        return "\n".join(
            marker + _text(item).replace("\n", "\n" + " " * len(marker))
            for marker, item in zip(markers, node.children, strict=True)
        )
    return "\n".join(filter(None, _statements(node) if node.type == "table" else map(_text, node.children)))


def _unwrapped(prose: str) -> str:
    return " ".join(_COMMENT.sub(lambda found: found[1] or "", prose).split())


def _says_something(text: str) -> bool:
    return any(map(str.isalnum, text)) and not _NO_STATEMENT.fullmatch(text)
