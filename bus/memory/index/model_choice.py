"""Which embedding model to use, known without loading anything."""

import os
from importlib.util import find_spec
from typing import Literal

# How a recall uses meaning: by the best model, not at all, or by the built-in one alone.
Semantic = bool | Literal["static"]

STATIC_MODEL = "static"
DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"


def configured_model() -> str | None:
    """The model that ACMI_EMBEDDING_MODEL names; by default the best that is installed."""
    chosen = os.environ.get("ACMI_EMBEDDING_MODEL", "").strip()
    if chosen.lower() in ("off", "none", "false", "0"):
        return None
    if chosen.lower() == STATIC_MODEL:
        return STATIC_MODEL
    return chosen or (DEFAULT_MODEL if find_spec("fastembed") else STATIC_MODEL)
