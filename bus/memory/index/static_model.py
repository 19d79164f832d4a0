"""The built-in model, from wordllama: a vector for each piece of a word, summed over a text."""

from functools import cache
from importlib.metadata import distribution

import numpy as np
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from acmi_bus.bus.memory.index.arrays import Floats

DIMENSIONS = 256
_READ_CHARACTERS = 4_000


class StaticModel:
    def __init__(self) -> None:
        # Its files are read directly, because importing the package switches on debug logging.
        folder = distribution("wordllama").locate_file("wordllama")
        pieces = Tokenizer.from_file(str(folder / "tokenizers/l2_supercat_tokenizer_config.json"))
        self._tokenizer = pieces.compile()
        self._table = load_file(str(folder / "weights/l2_supercat_256.safetensors"))["embedding.weight"]

    def embed(self, text: str) -> Floats:
        """A unit vector."""
        pieces = self._tokenizer.encode(text[:_READ_CHARACTERS], add_special_tokens=False).ids
        vector = self._table.take(pieces, axis=0).sum(axis=0, dtype=np.float32)
        return np.asarray(vector / (np.linalg.norm(vector) or 1), np.float32)


@cache
def static_model() -> StaticModel:
    """It blocks the first time, for a tenth of a second."""
    return StaticModel()
