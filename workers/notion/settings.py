"""Whether the mirror is on, and where it writes."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qs, urlsplit
from uuid import UUID

from acmi_bus.schemas.errors import InvalidArgument

_PAGE_ID = re.compile(r"(?:^|[/-])([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})/?$", re.IGNORECASE)


@dataclass(frozen=True)
class NotionSettings:
    token: str = field(repr=False)
    parent: str
    api_url: str = "https://api.notion.com"
    interval_s: float = 10  # the least time between two updates of one row
    requests_per_minute: int = 180
    request_timeout_s: float = 15
    doubt_s: float = 120  # how long an unanswered request may still take effect; Notion allows one 60 s

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ) -> NotionSettings | None:
        token, parent, api_url, interval = (
            environ.get(f"ACMI_NOTION_{name}", "").strip()
            for name in ("TOKEN", "PARENT_PAGE", "API_URL", "INTERVAL_SECONDS")
        )
        if not token and not parent:
            return None
        if not token or not parent:
            raise InvalidArgument("set both ACMI_NOTION_TOKEN and ACMI_NOTION_PARENT_PAGE, or neither")
        if not re.fullmatch(r"[\w.-]+", token, re.ASCII):
            raise InvalidArgument("give the token alone, with no quotes or spaces", field="ACMI_NOTION_TOKEN")
        if api_url and not re.fullmatch(r"https?://\S+", api_url):
            raise InvalidArgument(f"write it as {cls.api_url}", field="ACMI_NOTION_API_URL")
        if interval and not (re.fullmatch(r"[0-9]*\.?[0-9]+", interval) and 0 < float(interval) <= 86_400):
            raise InvalidArgument(
                "must be a number over 0, at most 86400", field="ACMI_NOTION_INTERVAL_SECONDS"
            )
        return cls(
            token, _page_id(parent), api_url.rstrip("/") or cls.api_url, float(interval or cls.interval_s)
        )


def _page_id(link_or_id: str) -> str:
    try:
        link = urlsplit(link_or_id)
    except ValueError:
        link = urlsplit("")
    peeked = parse_qs(link.query).get("p")  # a page opened over a database
    if not (found := _PAGE_ID.search(peeked[0] if peeked else link.path)):
        raise InvalidArgument(
            "give the page's link (Share, Copy link) or its 32-character id", field="ACMI_NOTION_PARENT_PAGE"
        )
    return str(UUID(found[1]))
