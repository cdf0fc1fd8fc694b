"""Finding and replacing every occurrence of some private values in a JSON text."""

import json
import re
from collections.abc import Iterator, Mapping

from stemloop.data.curate.pii.detect import PiiMatch
from stemloop.formats.originals import NUMBER_KINDS

MAX_JSON_NESTING = 3  # JSON within a string within JSON, and so on
SHORT_SECRET_CHARS = 12  # a shorter secret may be part of another word by chance
# These are replaced where they are a password's value, but not in ordinary sentences.
COMMON_WORDS = {"password", "pass", "secret", "user", "test", "root", "guest"}
_ESCAPE = re.compile(r"\\(?:[nrtbf]|u[0-9a-fA-F]{4})$")
_ENDING_CUE = re.compile(
    r"""(?:end(?:ing|s)(?: in| with)?|last[ _-]?(?:4|four)(?:[ _-]?digits)?(?: of(?: \w+){1,4})?"""
    r"""(?: are| is)?|[*x\u2022]{2})[\s"'\\:*#-]*$""",
    re.IGNORECASE,
)
# A word that is part of the row's structure must stay: a key, a role, or a URL's scheme.
_AFTER_STRUCTURE = re.compile(r'\\*":|://')
_BEFORE_VALUE = re.compile(r"""[:="'] ?$""")
_BEFORE_STRUCTURE = ('"role":"', '"type":"')


class Occurrences:
    def __init__(self, content: bytes, found: list[PiiMatch]) -> None:
        self.text, self.found = content.decode(), found
        spans = [(*span, one) for one in found for span in self._spans(one)]
        # "The card ending in 1111" must agree with the card's surrogate.
        self.endings: list[PiiMatch] = []
        for value in dict.fromkeys(one.value for one in found if one.kind in NUMBER_KINDS):
            ending = PiiMatch("ending", value[-4:], value)
            if places := [(at, at + 4, ending) for at in self._ends_of_number(ending.text)]:
                self.endings.append(ending)
                spans += places
        self._spans_in_order = sorted(spans, key=lambda span: (span[0], -span[1]))

    def replace(self, values: Mapping[PiiMatch, str]) -> bytes:
        """Replace each occurrence. Of two that overlap, the first or longer one wins."""
        pieces, done = [], 0
        for start, end, one in self._spans_in_order:
            if start >= done:
                same = values[one] == one.text
                pieces += [self.text[done:start], self.text[start:end] if same else values[one]]
                done = end
        return "".join([*pieces, self.text[done:]]).encode()

    def _spans(self, one: PiiMatch) -> Iterator[tuple[int, int]]:
        is_short_key = one.kind == "key" and len(one.text) < SHORT_SECRET_CHARS
        is_word = one.kind in ("name", "id", "mailbox") or is_short_key
        for spelling in _spellings(one):
            for start in self._places(spelling):
                end = start + len(spelling)
                before, after = self._before(start), self.text[end : end + 1]
                if one.kind == "key" and one.text.lower() in COMMON_WORDS:
                    is_value = _BEFORE_VALUE.search(self.text, start - 2, start)
                    fits = bool(is_value) and not (after.isalnum() or self._is_syntax(start, end))
                elif is_word:
                    fits = not (before.isalnum() or after.isalnum() or self._is_syntax(start, end))
                else:  # digits that are part of a longer number are not the same value
                    fits = one.kind not in NUMBER_KINDS or not (before.isdigit() or after.isdigit())
                if fits:
                    yield start, end

    def _ends_of_number(self, digits: str) -> Iterator[int]:
        for at in self._places(digits):
            if not self.text[at + 4].isdigit() and _ENDING_CUE.search(self.text, at - 50, at):
                yield at

    def _places(self, text: str) -> Iterator[int]:
        at = self.text.find(text)
        while at >= 0:
            yield at
            at = self.text.find(text, at + len(text))

    def _before(self, start: int) -> str:
        """The character before, unless it ends an escape such as \\n."""
        before = self.text[start - 1]
        is_escape = before.isalnum() and _ESCAPE.search(self.text, max(start - 6, 0), start)
        return "" if is_escape else before

    def _is_syntax(self, start: int, end: int) -> bool:
        is_fixed = self.text.endswith(_BEFORE_STRUCTURE, 0, start)
        return is_fixed or bool(_AFTER_STRUCTURE.match(self.text, end))


def _spellings(one: PiiMatch) -> set[str]:
    """The ways in which JSON may write a text."""
    text = one.text
    spellings = {text.replace("@", "\\\\u0040")} if one.kind == "email" else set()
    if text.isascii() and text.isprintable() and '"' not in text and "\\" not in text:
        return spellings | {text}
    if not re.search(r'["\\]', re.sub(r'\\[\\"nrtu]', "", text)):
        spellings.add(text)  # it was found with its escapes
    level = {text}
    for _ in range(MAX_JSON_NESTING):
        level = {json.dumps(t, ensure_ascii=a)[1:-1] for t in level for a in (False, True)}
        spellings |= level
    return spellings
