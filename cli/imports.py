"""Imports without the garbage collector, which would walk the new modules many times and find nothing."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """What exists at the end of the block is left out of every later collection too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
