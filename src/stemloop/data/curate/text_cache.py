"""Caches for work on values that recur, such as a system prompt or tool schemas."""

import sys
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
Given = TypeVar("Given")

MAX_BYTES = 2**24
ITEM_BYTES = 400  # an allowance for each entry, and for each item of its result


class TextCache(Generic[T]):
    """A cache that, unlike `lru_cache`, is bounded in bytes. When full, it is emptied."""

    def __init__(self, function: Callable[[str], list[T]]) -> None:
        self._function = function
        self._results: dict[str, list[T]] = {}
        self._bytes = 0

    def __call__(self, text: str) -> list[T]:
        if (result := self._results.get(text)) is None:
            result = self._function(text)
            size = sys.getsizeof(text) + ITEM_BYTES * (1 + len(result))
            if size <= MAX_BYTES:
                if self._bytes + size > MAX_BYTES:
                    self._results, self._bytes = {}, 0
                self._results[text] = result
                self._bytes += size
        return result


def cache_last(function: Callable[[Given], T]) -> Callable[[Given], T]:
    """Reuse the last result if the argument is the same object, which must never be mutated."""
    last: tuple[Given, T] | None = None

    def cached(given: Given) -> T:
        nonlocal last
        if (known := last) is None or known[0] is not given:
            known = last = given, function(given)
        return known[1]

    return cached
