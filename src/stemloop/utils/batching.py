"""Grouping a stream of items into lists."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def batched(
    items: Iterable[T], limit: int, size: Callable[[T], int] | None = None
) -> Iterator[list[T]]:
    """Close each batch once the sizes of its items reach `limit`. By default an item counts 1."""
    batch, total = [], 0
    for item in items:
        batch.append(item)
        if (total := total + (size(item) if size else 1)) >= limit:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch
