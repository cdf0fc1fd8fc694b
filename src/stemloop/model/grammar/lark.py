"""Writing a grammar in Lark syntax. Rules are in lower case, and terminals in upper case.

llguidance's lexer is greedy and never goes back. So where two terminals can start alike, and the
shorter must be able to go on with what the longer would take, they have to be one terminal.
"""

import json
import re
from collections.abc import Iterable, Mapping

from stemloop.records import MAX_GRAMMAR_CHARS

ANY = "/(?s:.*)/"


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(dict.fromkeys(options))})"


def holding(*texts: str) -> str:
    """For a terminal: any text that has one of `texts` in it."""
    return f"({ANY} {either(map(quote, texts))} {ANY})"


class Lark:
    """Collects definitions. `special` has the ids of the tokenizer's special tokens."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self.special = special
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._count = self._size = 0

    def new_name(self, prefix: str = "r") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self._size += len(self._lines[-1]) + 1
        if self._size > MAX_GRAMMAR_CHARS:
            raise ValueError(f"the grammar would have more than {MAX_GRAMMAR_CHARS:,} characters")

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def lazy(self, body: str) -> str:
        """A terminal that ends at its first match, even if another could go on."""
        return self._named("l", body, "[lazy]")

    def literal(self, text: str) -> str:
        """For a rule: the text, with any special tokens in it by their ids."""
        inside = sorted((token for token in self.special if token in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, inside))})", text) if inside else [text]
        return " ".join(f"<[{self.special[p]}]>" if p in inside else quote(p) for p in parts if p)

    def until(self, marker: str, text: str = ANY) -> str:
        """For a rule: `text`, up to and including the first `marker`.

        Parsers read decoded text, so a special token must not be spelt out in plain ones either.
        """
        before = f"{text} & ~{holding(marker)}"
        if marker in self.special:
            return f"{self.terminal(f'{before} & /(?s:.+)/')}? {self.literal(marker)}"
        return self.lazy(f"({before}) {quote(marker)}")

    def ending_with(self, closing: str, text: str) -> str:
        """For a rule: exactly `text`, a terminal, and then `closing`."""
        if closing in self.special:
            return f"{self.terminal(text)} {self.literal(closing)}"
        return self.terminal(f"({text}) {quote(closing)}")

    def text(self, start: str) -> str:
        self.define("start", start)
        return "\n".join(self._lines)

    def _named(self, prefix: str, body: str, options: str = "") -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body] + options, body)
        return self._names[prefix, body]
