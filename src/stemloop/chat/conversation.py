"""A conversation's tokens, turn by turn."""

import re
from collections.abc import Sequence

from stemloop.chat.template import ChatFormat
from stemloop.records import Json

EMPTY_REASONING = re.compile(r"^<think>\s*</think>\s*")


class Conversation:
    """Each prompt is what the template writes, in the very tokens that were sampled before.

    Where the template rewrites an earlier turn, as when it strips reasoning, the prompt follows
    it from there on: the model will be served that way.
    """

    def __init__(self, chat: ChatFormat, tools: list[Json]) -> None:
        self.chat, self.tools = chat, tools
        self.refused = False  # whether the template can't write one of the model's replies
        self._text = ""
        self._ids: list[int] = []
        self._known: list[tuple[str, list[int]]] = []  # text up to a reply's end, and its tokens

    def prompt(self, messages: list[Json]) -> list[int]:
        text = self.chat.text(messages, self.tools)
        said, ids = next((k for k in reversed(self._known) if text.startswith(k[0])), ("", []))
        self._text, self._ids = text, ids + self.chat.encode(text[len(said) :], after=ids)
        return self._ids

    def sampled(self, message: Json, tokens: Sequence[int]) -> None:
        """Record the reply to the last prompt."""
        texts = [self.chat.decode(tokens)]
        try:
            # The template may space a call differently, which is no reason to change its tokens.
            texts.append(self.chat.reply_text(message, self.tools))
            if "</think>" not in texts[0]:
                texts.append(EMPTY_REASONING.sub("", texts[1]))
        except ValueError:
            self.refused = True
        ids = [*self._ids, *tokens]
        self._known += [(self._text + text, ids) for text in dict.fromkeys(texts)]

    def taught(self, message: Json) -> list[int]:
        """Record a given reply to the last prompt, and return the tokens that would make it."""
        text = self.chat.reply_text(message, self.tools)
        tokens = self.chat.encode(text, after=self._ids)
        self._known.append((self._text + text, self._ids + tokens))
        return tokens
