"""The end of a command's output, made fit to be stored."""

import re
from collections.abc import Mapping

from acmi_bus.schemas.masking import MASK, masked

_SHOWN_CHARACTERS = 1_600  # with the words before it, a post that the next brief shows whole
_KEPT_BYTES = 16_384  # far more than is shown, so that a secret is seen whole before any cut
_TERMINAL_CODES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?$|_KEY$", re.IGNORECASE)
_SHORTEST_SECRET = 8
_CUT_WORD = re.compile(r"\A\S{0,500}")  # it may be the rest of a secret


class Tail:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._kept = b""
        self._total = 0

    def add(self, chunk: bytes) -> None:
        self._kept = (self._kept + chunk[-_KEPT_BYTES:])[-_KEPT_BYTES:]
        self._total += len(chunk)

    def text(self) -> str:
        text = _TERMINAL_CODES.sub("", re.sub(r"\r\n?", "\n", self._kept.decode(errors="replace")))
        secrets = (value for name, value in self._environment.items() if _SECRET_NAME.search(name))
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, MASK) if len(secret) >= _SHORTEST_SECRET else text
        is_cut = self._total > len(self._kept)
        text = masked(_CUT_WORD.sub("", text) if is_cut else text).strip()
        if is_cut or len(text) > _SHOWN_CHARACTERS:
            return f"[the end of {self._total:,} bytes of output]\n{text[-_SHOWN_CHARACTERS:]}"
        return text
