"""A conversation's tokens, turn by turn."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

from stemloop.chat.template import ChatFormat
from stemloop.records import Json

EMPTY_REASONING = re.compile(r"^<think>\s*</think>\s*")
Known = list[tuple[str, list[int]]]  # text up to a reply's end, and its tokens


class Conversation:
    """Each prompt is what the template writes, in the very tokens that were sampled before.

    Where the template rewrites an earlier turn, as when it strips reasoning, the prompt follows
    it from there on: the model will be served that way.
    """

    def __init__(self, chat: ChatFormat, tools: list[Json]) -> None:
        self.chat, self.tools = chat, tools
        self.template_refused = False  # whether the template can't write one of the model's replies
        self._text = ""
        self._ids: list[int] = []
        self._known: Known = []

    def prompt(self, messages: list[Json]) -> list[int]:
        self._text = self.chat.text(messages, self.tools)
        self._ids = _continued(self.chat, self._known, self._text)
        return self._ids

    def record_sampled(self, message: Json, tokens: Sequence[int]) -> None:
        """Record the reply to the last prompt."""
        texts = [self.chat.decode(tokens)]
        try:
            texts += _as_written(self.chat, message, self.tools, texts[0])
        except ValueError:
            self.template_refused = True
        ids = [*self._ids, *tokens]
        self._known += [(self._text + text, ids) for text in dict.fromkeys(texts)]

    def record_target(self, message: Json) -> list[int]:
        """Record a given reply to the last prompt, and return the tokens that would make it."""
        text = self.chat.reply_text(message, self.tools)
        tokens = self.chat.encode(text, after=self._ids)
        self._known.append((self._text + text, self._ids + tokens))
        return tokens


class AgentChatFormat(ChatFormat):
    """A model's format for one episode of an agent, which may hold any number of conversations.

    A reply that comes back after the text that it followed is encoded as it was sampled.
    """

    def __init__(self, chat: ChatFormat) -> None:
        vars(self).update(vars(chat))
        self._plain = chat
        self._known: Known = []
        self._calls: list[Json] = []

    def text(self, messages: list[Json], tools: list[Json], open_turn: bool = True) -> str:
        restored = [
            {**m, "tool_calls": [self._original(call) for call in m["tool_calls"]]}
            if m.get("tool_calls")
            else m
            for m in messages
        ]
        return self._plain.text(restored, tools, open_turn)

    def encode(self, text: str, after: Sequence[int] = ()) -> list[int]:
        if after:
            return self._plain.encode(text, after)
        return _continued(self._plain, self._known, text)

    def record_sampled(
        self, messages: list[Json], tools: list[Json], prompt: list[int], tokens: list[int]
    ) -> None:
        """Record a reply, the last of `messages`. `tokens` follow `prompt`."""
        chat, reply = self._plain, messages[-1]
        before, said = self.text(messages[:-1], tools), chat.decode(tokens)
        self._calls += reply.get("tool_calls", [])
        if said:  # or a retry of the same prompt would seem to hold this reply
            self._known.append((before + said, prompt + tokens))
        parsed = chat.parse(prompt, tokens, tools)
        given = reply["content"], [call["function"] for call in reply.get("tool_calls", [])]
        # Of a reply that was cut, the tokens say more or less than the template will.
        if tokens[-1] in chat.stop and given == (parsed.content, parsed.calls):
            with suppress(ValueError):
                texts = dict.fromkeys(_as_written(chat, reply, tools, said))
                self._known += [(before + text, prompt + tokens) for text in texts]
        elif chat.decode(kept := _leading(chat, tokens, reply["content"])):
            self._known.append((before + chat.decode(kept), prompt + kept))

    def _original(self, call: Json) -> Json:
        """A client that parses a call's arguments may write them back in another order."""
        same = [own for own in self._calls if own["function"] == call["function"]]
        same.sort(key=lambda own: own.get("id") == call.get("id"))
        return {**call, "function": same[-1]["function"]} if same else call


def _continued(chat: ChatFormat, known: Known, text: str) -> list[int]:
    fitting = (entry for entry in reversed(known) if text.startswith(entry[0]))
    said, ids = max(fitting, key=lambda entry: len(entry[0]), default=("", []))
    return ids + chat.encode(text[len(said) :], after=ids)


def _as_written(chat: ChatFormat, message: Json, tools: list[Json], said: str) -> list[str]:
    """The template may space a call differently, which is no reason to change its tokens."""
    text = chat.reply_text(message, tools)
    return [text] if "</think>" in said else [text, EMPTY_REASONING.sub("", text)]


def _leading(chat: ChatFormat, tokens: list[int], text: str) -> list[int]:
    """The first tokens, as far as `text` has them."""

    def strays(count: int) -> bool:
        return not text.startswith(chat.decode(tokens[:count]))

    return tokens[: bisect_left(range(1, len(tokens) + 1), True, key=strays)]
