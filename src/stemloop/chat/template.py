"""Rendering prompts with a model's chat template, and parsing the model's replies."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product, takewhile
from typing import Any

from jinja2 import TemplateError

from stemloop.chat import fallback_templates as fallback
from stemloop.chat import history
from stemloop.chat.messages import call_message, split_parallel_calls
from stemloop.chat.probes import CALL, CALLING, REPLY, RESULT, SYSTEM, TOOLS, USER
from stemloop.chat.reasoning import CLOSE, OPEN, PREFILL_TOKENS, THINK, Probed, find_format
from stemloop.chat.tool_parsers import (
    SYNTAXES,
    ParsedReply,
    Syntax,
    ToolParser,
    parse_hermes,
    parse_reply,
)
from stemloop.chat.tool_parsers.response_template import parse_by_response_template
from stemloop.chat.turn_ends import find_turn_ends
from stemloop.errors import first_line
from stemloop.records import Json

log = logging.getLogger("stemloop")

UNREADABLE = "this model's chat template marks reasoning in a way that Stemloop can't read"
FROM_TOKENIZER = Syntax("response template", ("",))  # any text may start one of its calls


class ChatFormat:
    """A tokenizer and its chat template: renders prompts, encodes them and parses replies.

    Some templates silently drop what they don't support, so this one is probed with sample
    messages. If it lacks a system prompt or tool calls, a fallback is added to the tokenizer's
    template, and is saved with the model.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop: Iterable[int] = (),
        template_args: Json | None = None,
        uses_tools: bool = True,
        vocabulary: float = math.inf,
        built_in_tools: bool = False,  # even if the template has calls of its own
    ) -> None:
        self.vocabulary = vocabulary
        self.parallel_calls = True  # whether the template can write several calls in one turn
        self._rewrites: list[Callable[[list[Json]], list[Json]]] = []  # that the template needs
        self._reasoning_field: str | None = None
        self._encode = lru_cache(16)(self._tokenize)  # a group's episodes share a prompt
        self.tokenizer, self.template_args = tokenizer, template_args or {}
        special = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self._special_tokens = re.compile("|".join(map(re.escape, special)) or "(?!)")
        if not (template := tokenizer.chat_template):
            log.warning("this model has no chat template; using a plain built-in one")
            template = fallback.PLAIN
        elif isinstance(template, dict):
            template = tokenizer.get_chat_template(tools=TOOLS if uses_tools else None)
        tokenizer.chat_template = fallback.with_defaults(template, self.template_args)
        added = {token.content: i for i, token in tokenizer.added_tokens_decoder.items()}
        known = find_format(tokenizer.chat_template, added)
        # Any model can be taught <think> tags, whether or not its template knows of reasoning.
        self.reasoning, self.has_reasoning = known or THINK, known is not None
        self._markers = {added[marker]: marker for marker in self.reasoning.markers}
        if "probe-rule" not in self._probe([SYSTEM, USER], []):
            tokenizer.chat_template = fallback.SYSTEM + tokenizer.chat_template
        self.stop = frozenset(stop_tokens(tokenizer, stop))
        self._reasoning_field = self._find_reasoning_field()
        if self._reasoning_field and not known:
            replies = REPLY | {"reasoning_content": "probe-thought"}, REPLY
            if probed := Probed.of(*(self._probe_reply(reply, []) for reply in replies)):
                self.reasoning, self.has_reasoning = probed, True
            else:
                log.warning("%s, so it would count as the answer", UNREADABLE)
        self._starts_with_newline = self._probe_reply(REPLY, []).startswith("\n")  # as GLM's do
        # Nemotron Nano 2 takes a last reply for the start of one, and puts <think> before it.
        thinking = self._probe([USER, REPLY | {"content": f"{OPEN}a{CLOSE}b"}], [], False)
        self._continues_last_reply = bool(re.search(rf"{OPEN}\s*{OPEN}a", thinking))
        self.tool_parser: ToolParser = parse_hermes
        if uses_tools:
            self._set_up_tools(built_in_tools)
        self.ends = find_turn_ends(tokenizer)

    @property
    def syntax(self) -> Syntax:
        return SYNTAXES.get(self.tool_parser, FROM_TOKENIZER)

    @property
    def call_syntax_name(self) -> str:
        is_added = fallback.TOOLS_MARK in self.tokenizer.chat_template
        return "built-in" if is_added else self.syntax.name

    @property
    def reasoning_name(self) -> str | None:
        return self.reasoning.name if self.has_reasoning else None

    def replace_stop(self, old: int, new: int) -> bool:
        """Make the template end replies with the stop token `new`. Returns whether it worked.

        Other turns still end with `old`, because a model ignores what precedes an end-of-text
        token.
        """
        old_text, new_text = self.decode([old]), self.decode([new])
        before = self._probe([USER, REPLY, USER], []).partition("probe-reply")[0]
        if not (header := before.rpartition("probe-question")[2].rpartition(old_text)[2].strip()):
            return False
        template = self.tokenizer.chat_template
        self.tokenizer.chat_template = fallback.with_reply_end(template, header, old_text, new_text)
        self.ends = find_turn_ends(self.tokenizer)
        return self.reply_text(REPLY, []).endswith(new_text)

    def text(self, messages: list[Json], tools: list[Json], open_turn: bool = True) -> str:
        """Render a conversation. `open_turn` adds the generation prompt.

        Raises ValueError if the template rejects the conversation.
        """
        return self.excerpt(messages, tools, 0, open_turn)

    def excerpt(
        self, messages: list[Json], tools: list[Json], calls_before: int, open_turn: bool = True
    ) -> str:
        """Render part of a conversation, numbering its tool calls from `calls_before`."""
        if not self.parallel_calls:
            messages = [message for _, message in split_parallel_calls(messages)]
        numbered = [self._sanitize(m) for m in history.with_call_ids(messages, calls_before)]
        for rewrite in self._rewrites:
            numbered = rewrite(numbered)
        try:
            return self._render(numbered, tools, open_turn)
        except ValueError:
            merged, complete = history.merge_orphan_results(numbered), list(map(_complete, tools))
            if (merged, complete) == (numbered, tools):
                raise
        return self._render(merged, complete, open_turn)

    def _sanitize(self, message: Json) -> Json:
        """The message without our metadata, and with special tokens in its text broken up.

        A reply keeps its special tokens, and gets its reasoning in the template's format.
        """
        if "meta" in message or "weight" in message:
            message = {key: v for key, v in message.items() if key not in ("meta", "weight")}
        if message["role"] == "assistant" and self.shows_reasoning():
            return self.reasoning.for_template(message, self._reasoning_field)
        if message["role"] not in ("user", "tool"):
            return message
        # With a zero-width space inside, it is tokenised as plain text.
        text = self._special_tokens.sub(lambda m: f"{m[0][0]}\u200b{m[0][1:]}", message["content"])
        return {**message, "content": text}

    def _render(self, messages: list[Json], tools: list[Json], open_turn: bool) -> str:
        tools = list(map(_without_strict, tools))
        options = {"tools": tools or None, "add_generation_prompt": open_turn, "tokenize": False}
        try:
            text = self.tokenizer.apply_chat_template(messages, **options, **self.template_args)
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it: {first_line(error)}") from error
        return str(text)

    def prompt(self, messages: list[Json], tools: list[Json]) -> list[int]:
        return self.encode(self.text(messages, tools))

    def encode(self, text: str, after: Sequence[int] = ()) -> list[int]:
        """Tokenise text. Pass the tokens before it as `after`, or it may gain a leading space."""
        prefix = self.decode(after[-4:]) if after else ""
        head, ids = self._encode(prefix), self._encode(prefix + text)
        ids = ids[len(head) :] if ids[: len(head)] == head else self._encode(text)
        if not (ids or after) or max(ids, default=0) >= self.vocabulary:
            raise ValueError("the tokenizer gives no tokens, or ones that the model does not have")
        return list(ids)

    def reply_text(
        self, message: Json, tools: list[Json], after: Sequence[int] = (), calls_before: int = 0
    ) -> str:
        """The text that the model must generate to produce `message`, including the stop token.

        `after` is the prompt, which may have opened or closed the reasoning. By default it is one
        that ends with a user's message.
        """
        calls = [call["function"] for call in message.get("tool_calls") or []]
        if len(calls) > 1 and not self.parallel_calls:
            raise ValueError("the chat template can't write several calls in one reply")
        stops = [text for token in sorted(self.stop) if (text := self.decode([token]))]
        content = message["content"]
        for stop in stops:
            content = content.rstrip().removesuffix(stop) if stop in content else content
        whole = f"{message.get('reasoning_content')}{content}{calls!a}"
        if inside := [stop for stop in stops if stop in whole]:
            raise ValueError(f"a reply holds {inside[0]}, at which the model would stop")
        message = {**message, "content": content}
        if not self.shows_reasoning():
            message.pop("reasoning_content", None)
        elif message.get("reasoning_content") and not self.has_reasoning:
            raise ValueError(f"{UNREADABLE}: remove reasoning_content")
        prompt = self.text([USER], tools)
        prefill = self.reasoning.prefill(prompt)
        turns = [USER, message, *[USER] * (self._continues_last_reply and bool(self.ends.answer))]
        rendered = self.excerpt(turns, tools, calls_before, open_turn=False)
        if not rendered.startswith(prompt := prompt.removesuffix(prefill)):
            raise ValueError("the chat template can't write this reply after its prompt")
        text = self.reasoning.restore(rendered.removeprefix(prompt), message)
        read = self.tool_parser(text, tools).calls if calls and self.syntax.may_garble else calls
        if read[-len(calls) :] != calls:
            raise ValueError("an argument would be misread: the chat template does not escape it")
        if calls and not self._markers and CLOSE in text:
            bare = re.split("|".join(map(re.escape, stops)), text)[0]
            if not parse_reply(bare, tools, self.tool_parser).calls:
                raise ValueError("the chat template would write the call inside the reasoning")
        text = self.reasoning.after_prefill(text, self.prefill(after) if after else prefill)
        return self._with_end(text, stops, self.ends.call if calls else self.ends.answer)

    def _with_end(self, text: str, stops: list[str], end: str) -> str:
        """Cut a reply at its stop token. Prefer `end`, which it will have in the next prompt."""
        end = end if end in stops else ""
        if not (found := [(text.index(stop), stop) for stop in stops if stop in text]):
            return text.rstrip() + (end or str(self.tokenizer.eos_token))
        index, stop = min(found)
        return text[:index] + (end if end and stop == self.ends.last else stop)

    def prefill(self, prompt: Sequence[int]) -> str:
        """The tags of reasoning with which a prompt ends."""
        return self.reasoning.prefill(self.decode(prompt[-PREFILL_TOKENS:]))

    def without_stop(self, tokens: Sequence[int]) -> Sequence[int]:
        return tokens[:-1] if tokens and tokens[-1] in self.stop else tokens

    def decode_reply(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        """The text of a sampled reply, with its reasoning in <think> tags and no stop token."""
        tokens, prefill = self.without_stop(tokens), self.prefill(prompt)
        is_open = self.reasoning.is_open(prefill)
        if self._markers:
            pieces = self._split_at_markers(tokens)
            if is_open:
                marker = self.reasoning.markers[0]
                pieces[:1] = ["", marker, prefill.removeprefix(marker) + pieces[0]]
            return self.reasoning.read(pieces)
        text = self.decode(tokens)
        text = self.reasoning.read_text(prefill * is_open + text)  # a reply should have both tags
        if is_open:
            return text
        return text.removeprefix("\n") if self._starts_with_newline else text

    def _split_at_markers(self, tokens: Sequence[int]) -> list[str]:
        pieces, start = [], 0
        for i, token in enumerate(tokens):
            if token in self._markers:
                pieces += [self.decode(tokens[start:i]), self._markers[token]]
                start = i + 1
        return [*pieces, self.decode(tokens[start:])]

    def parse(self, prompt: Sequence[int], tokens: Sequence[int], tools: list[Json]) -> ParsedReply:
        return parse_reply(self.decode_reply(prompt, tokens), tools, self.tool_parser)

    def call_opening(self, name: str | None, tools: list[Json]) -> str:
        """The text that starts a call to the tool `name`, or to any tool if it is None."""
        before, _, after = self.reply_text(CALLING, tools).partition("probe_tool")
        if name is None:  # the space and the quote would be part of the name's first token
            return before.removesuffix('"').rstrip()
        return before + name + re.split(r"(?<=:)|(?=[{<])", after)[0]

    def shows_reasoning(self) -> bool:
        """Whether a message's `reasoning_content` has a place in the model's replies."""
        return self.has_reasoning or self._reasoning_field is not None

    def _tokenize(self, text: str) -> list[int]:
        text = re.sub("[\ud800-\udfff]", "\ufffd", text)  # lone surrogates, from cut-off logs
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def _probe(self, messages: list[Json], tools: list[Json], open_turn: bool = True) -> str:
        try:
            return self.text(messages, tools, open_turn)
        except ValueError:
            return ""

    def _probe_reply(self, message: Json, tools: list[Json]) -> str:
        """What the template writes for a reply, between the prompt and the stop token."""
        prompt, rendered = self._probe([USER], tools), self._probe([USER, message], tools, False)
        prefill = self.reasoning.prefill(prompt)
        pairs = zip(prompt.removesuffix(prefill), rendered, strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        reply = rendered[shared:].removeprefix(prefill)
        for stop in filter(None, (self.decode([token]) for token in self.stop)):
            reply = reply.partition(stop)[0]
        return reply

    def _find_reasoning_field(self) -> str | None:
        """The field from which the template takes reasoning. Some show it only beside a call."""
        for field, message in product(("reasoning_content", "thinking"), (REPLY, CALLING)):
            messages = history.with_call_ids([USER, message | {field: "probe-thought"}], 0)
            with suppress(ValueError):
                if "probe-thought" in self._render(messages, [], open_turn=False):
                    return field
        return None

    def _set_up_tools(self, built_in: bool) -> None:
        if built_in and fallback.TOOLS_MARK not in self.tokenizer.chat_template:
            self.tokenizer.chat_template = fallback.TOOLS + self.tokenizer.chat_template
        if found := self._detect_tool_parser():
            self.tool_parser = found
        else:
            log.warning(
                "this model's chat template has no tool calls that Stemloop can read; "
                "using the built-in format, which a trained model keeps"
            )
            self.tokenizer.chat_template = fallback.TOOLS + self.tokenizer.chat_template
        second = {**CALL, "arguments": {"word": "probe-second", "count": 7}}
        both = [USER, call_message("", [CALL, second])]
        self.parallel_calls = "probe-second" in self._probe(both, TOOLS, open_turn=False)
        if "probe-result" not in self._probe([USER, REPLY, RESULT], TOOLS):
            self._rewrites.append(history.merge_orphan_results)
        # Gemma 4 writes the text beside a call after the call's result, and ends its turn there.
        step = [USER, call_message("probe-text", [CALL]), RESULT]
        if "probe-text" in self._probe(step, TOOLS).partition("probe-result")[2]:
            rest = self._probe(history.split_preambles(step), TOOLS).partition("probe-text")[2]
            joins = rest.startswith(self.syntax.openers)
            self._rewrites.append(history.split_preambles if joins else history.drop_preambles)

    def _detect_tool_parser(self) -> ToolParser | None:
        """Render a tool call with the template, and find the parser that reads it back."""
        if "probe-purpose" not in self._probe([USER], TOOLS):
            return None
        reply = self.decode_reply((), self._tokenize(self._probe_reply(CALLING, TOOLS)))
        parsers: list[ToolParser] = [*SYNTAXES, partial(parse_by_response_template, self.tokenizer)]
        return next((p for p in parsers if parse_reply(reply, TOOLS, p).calls == [CALL]), None)


def stop_tokens(tokenizer: Any, listed: Iterable[int]) -> list[int]:
    """The stop tokens `listed` in a model's config, plus the EOS and end-of-turn tokens."""
    of_template = tokenizer.convert_tokens_to_ids(list(filter(None, find_turn_ends(tokenizer))))
    ends = [*listed, tokenizer.eos_token_id, *of_template]
    return [token for token in dict.fromkeys(ends) if token is not None]


def _without_strict(tool: Json) -> Json:
    """`strict` is for the sampler. Logs often lack it, so the prompt must not depend on it."""
    if "strict" not in tool.get("function", ()):
        return tool
    return tool | {"function": {k: v for k, v in tool["function"].items() if k != "strict"}}


def _complete(tool: Json) -> Json:
    """The tool with the optional fields that some templates require."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": tool["function"] | (defaults | tool["function"])}
