"""Finding many keywords in one pass, to decide which regular expressions are worth running."""

from collections.abc import Iterable

from ahocorasick_rs import AhoCorasick, Implementation


class KeywordSet:
    """ASCII keywords, searched for with the Aho-Corasick algorithm."""

    def __init__(self, keywords: Iterable[str]) -> None:
        self.keywords = tuple(keywords)
        automaton = AhoCorasick(self.keywords, implementation=Implementation.DFA)
        self._find = automaton.find_matches_as_strings

    def find_in(self, text: str) -> set[str]:
        return set(self._find(text if text.isascii() else in_ascii(text), overlapping=True))


def in_ascii(text: str) -> str:
    """Replace each non-ASCII character with ?, which keeps the offsets."""
    return text if text.isascii() else text.encode("ascii", "replace").decode()
