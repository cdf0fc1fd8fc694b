"""Token-exact multi-turn prompts: earlier replies keep the very tokens that were sampled."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress

from stemloop.chat.history import count_calls
from stemloop.chat.template import ChatFormat
from stemloop.records import Json

EMPTY_REASONING = re.compile(r"^<think>\s*</think>\s*")
Prefixes = list[tuple[str, list[int]]]  # the text up to the end of a reply, and its tokens


class Conversation:
    """Builds the prompt of each turn of one conversation.

    A prompt is the template's text, but earlier replies keep their sampled tokens. If the template
    rewrites an earlier turn, for example to strip its reasoning, the prompt is tokenised anew from
    there, because that is what the model will see when served.
    """

    def __init__(self, chat: ChatFormat, tools: list[Json]) -> None:
        self.chat, self.tools = chat, tools
        self.template_refused = False  # whether it failed to render one of the model's replies
        self._text = ""
        self._ids: list[int] = []
        self._calls = 0  # in the last prompt
        self._prefixes: Prefixes = []

    def prompt(self, messages: list[Json]) -> list[int]:
        self._text, self._calls = self.chat.text(messages, self.tools), count_calls(messages)
        self._ids = _encode_with_prefix(self.chat, self._prefixes, self._text)
        return self._ids

    def record_sampled(self, message: Json, tokens: Sequence[int]) -> None:
        """Record the model's reply to the last prompt, and the tokens that it sampled."""
        texts = [self.chat.decode(tokens)]
        try:
            text = self.chat.reply_text(message, self.tools, self._ids, self._calls)
            texts += _renderings(self.chat, text, tokens)
        except ValueError:
            self.template_refused = True
        ids = [*self._ids, *tokens]
        self._prefixes += [(self._text + text, ids) for text in dict.fromkeys(texts)]

    def record_target(self, message: Json) -> list[int]:
        """Record a given reply to the last prompt, as for SFT, and return its tokens."""
        text = self.chat.reply_text(message, self.tools, self._ids, self._calls)
        tokens = self.chat.encode(text, after=self._ids)
        self._prefixes.append((self._text + text, self._ids + tokens))
        return tokens


class AgentChatFormat(ChatFormat):
    """A ChatFormat for one episode of an external agent, which may hold many conversations.

    When the agent sends a reply back as history, it is encoded with the tokens that were sampled.
    """

    def __init__(self, chat: ChatFormat) -> None:
        vars(self).update(vars(chat))
        self._base = chat
        self._prefixes: Prefixes = []
        self._calls: list[Json] = []

    def text(self, messages: list[Json], tools: list[Json], open_turn: bool = True) -> str:
        restored = [
            {**m, "tool_calls": [self._restore_arguments(call) for call in m["tool_calls"]]}
            if m.get("tool_calls")
            else m
            for m in messages
        ]
        return self._base.text(restored, tools, open_turn)

    def encode(self, text: str, after: Sequence[int] = ()) -> list[int]:
        if after:
            return self._base.encode(text, after)
        return _encode_with_prefix(self._base, self._prefixes, text)

    def record_sampled(
        self, messages: list[Json], tools: list[Json], prompt: list[int], tokens: list[int]
    ) -> None:
        """Record the last of `messages` as a reply, sampled as `tokens` after `prompt`."""
        chat, reply = self._base, messages[-1]
        before, decoded = self.text(messages[:-1], tools), chat.decode(tokens)
        self._calls += reply.get("tool_calls", [])
        if decoded:  # an empty reply would match a retry of the same prompt
            self._prefixes.append((before + decoded, prompt + tokens))
        parsed = chat.parse(prompt, tokens, tools)
        given = reply["content"], [call["function"] for call in reply.get("tool_calls", [])]
        # If the reply was cut short, its tokens differ from the message that the agent got.
        if tokens[-1] in chat.stop and given == (parsed.content, parsed.calls):
            with suppress(ValueError):
                written = chat.reply_text(reply, tools, prompt, count_calls(messages[:-1]))
                texts = dict.fromkeys(_renderings(chat, written, tokens))
                self._prefixes += [(before + text, prompt + tokens) for text in texts]
        elif chat.decode(kept := _matching_tokens(chat, tokens, reply["content"])):
            self._prefixes.append((before + chat.decode(kept), prompt + kept))

    def _restore_arguments(self, call: Json) -> Json:
        """A client that parses a call's arguments may write them back in another order."""
        same = [seen for seen in self._calls if seen["function"] == call["function"]]
        same.sort(key=lambda seen: seen.get("id") == call.get("id"))
        return {**call, "function": same[-1]["function"]} if same else call


def _encode_with_prefix(chat: ChatFormat, prefixes: Prefixes, text: str) -> list[int]:
    """Tokenise text, reusing the tokens of the longest recorded prefix of it."""
    matching = (entry for entry in reversed(prefixes) if text.startswith(entry[0]))
    decoded, ids = max(matching, key=lambda entry: len(entry[0]), default=("", []))
    return ids + chat.encode(text[len(decoded) :], after=ids)


def _renderings(chat: ChatFormat, text: str, tokens: Sequence[int]) -> list[str]:
    """The template's texts that a sampled reply may stand for, though their spacing differs."""
    if not (chat.ends.are_alike or text.endswith(chat.decode(tokens[-1:]))):
        return []  # the model's stop token would open another turn than the one that follows
    return [text] if "</think>" in chat.decode(tokens) else [text, EMPTY_REASONING.sub("", text)]


def _matching_tokens(chat: ChatFormat, tokens: list[int], text: str) -> list[int]:
    """The longest prefix of `tokens` that decodes to a prefix of `text`."""

    def differs(count: int) -> bool:
        return not text.startswith(chat.decode(tokens[:count]))

    return tokens[: bisect_left(range(1, len(tokens) + 1), True, key=differs)]
