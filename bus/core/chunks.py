"""Splits a long run of items into chunks that one round trip can carry."""

from collections.abc import Callable, Iterable, Iterator, Sequence


def slices[T](items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def chunks[T](
    items: Iterable[T], size_of: Callable[[T], int], max_items: int, max_bytes: int
) -> Iterator[list[T]]:
    """In order, and none empty. An item larger than `max_bytes` is a chunk of its own."""
    chunk: list[T] = []
    chunk_bytes = 0
    for item in items:
        size_bytes = size_of(item)
        if chunk and (len(chunk) == max_items or chunk_bytes + size_bytes > max_bytes):
            yield chunk
            chunk, chunk_bytes = [], 0
        chunk.append(item)
        chunk_bytes += size_bytes
    if chunk:
        yield chunk
