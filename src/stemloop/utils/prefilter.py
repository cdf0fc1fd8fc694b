"""A quick test of which patterns are worth trying on a text."""

from collections.abc import Iterable

from ahocorasick_rs import AhoCorasick, Implementation


class KeywordSet:
    """Short strings in ASCII, all of which are looked for in one pass, by Aho-Corasick."""

    def __init__(self, signs: Iterable[str]) -> None:
        self.keywords = tuple(signs)
        self._find = AhoCorasick(
            self.keywords, implementation=Implementation.DFA
        ).find_matches_as_strings

    def find_in(self, text: str) -> set[str]:
        """Those that the text holds."""
        return set(self._find(text if text.isascii() else in_ascii(text), overlapping=True))


def in_ascii(text: str) -> str:
    """With ? for every other character, so that positions hold."""
    return text if text.isascii() else text.encode("ascii", "replace").decode()
