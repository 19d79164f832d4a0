"""The embeddings of an index's rows, at a byte for each dimension."""

from collections.abc import Sequence

import numpy as np

from acmi_bus.bus.memory.index.arrays import Floats, Ints, Mask, best, grown

# Up to this many rows are compared exactly; more are first narrowed to it by the signs of their components.
_EXACT_ROWS = 2_048


def quantize(vector: Floats) -> bytes:
    return np.round(vector * (127 / (np.abs(vector).max() or 1))).astype(np.int8).tobytes()


class Vectors:
    def __init__(self, dimensions: int) -> None:
        self.dimensions = dimensions
        self._components = np.zeros((1, dimensions), np.int8)
        self._inverse_norms = np.zeros(1, np.float32)
        self._signs = np.zeros((1, -(-dimensions // 64)), np.uint64)

    def present(self, size: int) -> Mask:
        """Which of the first `size` rows have a vector."""
        arrays = self._components, self._inverse_norms, self._signs
        self._components, self._inverse_norms, self._signs = (grown(array, size) for array in arrays)
        return self._inverse_norms[:size] > 0

    def put(self, rows: Sequence[int], quantized: Sequence[bytes]) -> None:
        if not rows:
            return
        self.present(max(rows) + 1)
        components = np.frombuffer(b"".join(quantized), np.int8).reshape(len(rows), self.dimensions)
        places = np.array(rows)
        self._components[places] = components
        self._inverse_norms[places] = 1 / np.maximum(1, np.linalg.norm(components.astype(np.float32), axis=1))
        self._signs[places] = self._signs_of(components > 0)

    def nearest(self, query: Floats, admitted: Mask, count: int) -> Ints:
        eligible = admitted & self.present(len(admitted))
        rows = np.flatnonzero(eligible)
        if len(rows) > _EXACT_ROWS:
            agreement = np.full(len(admitted), self.dimensions + 1, np.float32)
            for word, signs in enumerate(self._signs_of(query[None] > 0)[0]):
                agreement -= np.bitwise_count(self._signs[: len(admitted), word] ^ signs)
            rows = best(agreement * eligible, _EXACT_ROWS // 2)
        return rows[best(self.similarity(query, rows), count)]

    def similarity(self, query: Floats, rows: Ints) -> Floats:
        """The cosine of a unit query with each row; 0 for a row with no vector."""
        products = np.vecdot(self._components.take(rows, axis=0).astype(np.float32), query)
        return np.asarray(products * self._inverse_norms.take(rows))

    def _signs_of(self, positive: Mask) -> np.ndarray:
        padded = np.pad(positive, ((0, 0), (0, -self.dimensions % 64)))
        return np.packbits(padded, axis=1).view(np.uint64)
