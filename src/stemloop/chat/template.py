"""A model's own chat template: what it can express, and how it writes a tool call."""

import json
import logging
import math
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from stemloop.chat import fallback_templates as fallback
from stemloop.chat.messages import call_message, split_parallel_calls, split_reasoning
from stemloop.chat.tool_parsers import (
    TOOL_PARSERS,
    ParsedReply,
    ToolParser,
    parse_hermes,
    parse_reply,
)
from stemloop.errors import first_line
from stemloop.records import Json

log = logging.getLogger("stemloop")

OPENED = re.compile(r"<think>\s*$")
_ASK = {"role": "user", "content": "probe-question"}
_CALL = {"name": "probe_tool", "arguments": {"word": "7", "count": 7}}
_FIELDS = {"word": "string", "count": "integer"}
_SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind, "description": name} for name, kind in _FIELDS.items()},
    "required": list(_FIELDS),
}
_TOOLS = [
    {
        "type": "function",
        "function": {"name": "probe_tool", "description": "probe-purpose", "parameters": _SCHEMA},
    }
]


class ChatFormat:
    """Renders prompts and parses replies.

    The template is tried out, not trusted, since some drop what they don't know in silence.
    What it lacks is added to the tokenizer's template, so a saved model carries it.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop: Iterable[int] = (),
        template_args: Json | None = None,
        uses_tools: bool = True,
        vocabulary: float = math.inf,
    ) -> None:
        self.vocabulary = vocabulary
        self.parallel_calls = True  # whether the template can write several calls in one turn
        self._encode = lru_cache(16)(self._tokenize)  # a group's episodes start alike
        self.tokenizer, self.template_args = tokenizer, template_args or {}
        special = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self._controls = re.compile("|".join(map(re.escape, special)) or "(?!)")
        if not tokenizer.chat_template:
            log.warning("this model has no chat template; using a plain built-in one")
            tokenizer.chat_template = fallback.PLAIN
        if isinstance(tokenizer.chat_template, dict):
            tokenizer.chat_template = tokenizer.get_chat_template(
                tools=_TOOLS if uses_tools else None
            )
        tokenizer.chat_template = fallback.with_defaults(
            tokenizer.chat_template, self.template_args
        )
        if "probe-rule" not in self._try([{"role": "system", "content": "probe-rule"}, _ASK]):
            tokenizer.chat_template = fallback.SYSTEM + tokenizer.chat_template
        self.stop = frozenset(stop_tokens(tokenizer, stop))
        found = self._find_dialect() if uses_tools else parse_hermes
        self.tool_parser: ToolParser = found or parse_hermes
        if found is None:
            log.warning(
                "this model's chat template has no tool calls that Stemloop can read; "
                "using the built-in format, which a trained model keeps"
            )
            tokenizer.chat_template = fallback.TOOLS + tokenizer.chat_template
        if uses_tools:
            second = {**_CALL, "arguments": {"word": "probe-second", "count": 7}}
            both = [_ASK, call_message("", [_CALL, second])]
            self.parallel_calls = "probe-second" in self._try(both, _TOOLS, open_turn=False)

    def replace_stop(self, old: int, new: int) -> bool:
        """Make the template end replies with the stop token `new`. Returns whether it now does.

        Other turns keep `old`: after the end of a document, a model disregards what came before.
        """
        was, now = self.decode([old]), self.decode([new])
        reply = {"role": "assistant", "content": "probe-reply"}
        before = self._try([_ASK, reply, _ASK]).partition("probe-reply")[0]
        if not (header := before.rpartition("probe-question")[2].rpartition(was)[2].strip()):
            return False
        template = self.tokenizer.chat_template
        self.tokenizer.chat_template = fallback.with_reply_end(template, header, was, now)
        return self.reply_text(reply, []).endswith(now)

    def text(self, messages: list[Json], tools: list[Json], open_turn: bool = True) -> str:
        """Raises ValueError if the template refuses the conversation."""
        return self.excerpt(messages, tools, 0, open_turn)

    def excerpt(
        self, messages: list[Json], tools: list[Json], calls_before: int, open_turn: bool = True
    ) -> str:
        """The text of part of a conversation, whose tool calls keep their numbers."""
        if not self.parallel_calls:
            messages = [message for _, message in split_parallel_calls(messages)]
        numbered = [self._shown(message) for message in _with_call_ids(messages, calls_before)]
        try:
            return self._render(numbered, tools, open_turn)
        except ValueError:
            if (mended := _without_stray_results(numbered)) == numbered:
                raise
        return self._render(mended, tools, open_turn)

    def _shown(self, message: Json) -> Json:
        """The message as the template gets it, without our own notes on it."""
        if "meta" in message or "weight" in message:
            message = {key: v for key, v in message.items() if key not in ("meta", "weight")}
        if message["role"] not in ("user", "tool"):
            return message
        # A zero-width space keeps a user's or a tool's text from spelling a control token.
        text = self._controls.sub(lambda m: f"{m[0][0]}\u200b{m[0][1:]}", message["content"])
        return {**message, "content": text}

    def _render(self, messages: list[Json], tools: list[Json], open_turn: bool) -> str:
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    messages,
                    tools=tools or None,
                    add_generation_prompt=open_turn,
                    tokenize=False,
                    **self.template_args,
                )
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses it: {first_line(error)}") from error

    def prompt(self, messages: list[Json], tools: list[Json]) -> list[int]:
        return self.encode(self.text(messages, tools))

    def encode(self, text: str, after: Sequence[int] = ()) -> list[int]:
        """`after` precedes the text: some tokenizers would otherwise start it with a space."""
        lead = self.decode(after[-4:]) if after else ""
        own, ids = self._encode(lead), self._encode(lead + text)
        ids = ids[len(own) :] if ids[: len(own)] == own else self._encode(text)
        if not (ids or after) or max(ids, default=0) >= self.vocabulary:
            raise ValueError("the tokenizer gives no tokens, or ones that the model does not have")
        return list(ids)

    def reply_text(self, message: Json, tools: list[Json]) -> str:
        """What the model has to write after a prompt to say `message`, stop token included."""
        if len(message.get("tool_calls") or []) > 1 and not self.parallel_calls:
            raise ValueError("the chat template can't write several calls in one reply")
        stops = [self.decode([token]) for token in sorted(self.stop)]
        content = message["content"]
        for stop in stops:
            content = content.rstrip().removesuffix(stop) if stop in content else content
        if inside := [stop for stop in stops if stop in content + ascii(message.get("tool_calls"))]:
            raise ValueError(f"a reply holds {inside[0]}, at which the model would stop")
        asked = self.text([_ASK], tools)
        said = self.text([_ASK, {**message, "content": content}], tools, open_turn=False)
        opened = None if said.startswith(asked) else OPENED.search(asked)
        if not said.startswith(asked := asked[: opened.start()] if opened else asked):
            raise ValueError(
                "the template can't write this reply after its prompt. If the reply has reasoning, "
                "remove that, or set template_args.enable_thinking=true"
            )
        text, reasoning = said[len(asked) :], split_reasoning(content)[0]
        if re.sub("</?think>", "", reasoning).strip() not in text:  # some never show reasoning
            text = content[: len(content) - len(content[len(reasoning) :].lstrip())] + text
        if opened:
            text = re.sub(r"^\s*<think>\s*", "", text) if "</think>" in text else f"</think>{text}"
        ends = [text.index(stop) + len(stop) for stop in stops if stop in text]
        return text[: min(ends)] if ends else text.rstrip() + str(self.tokenizer.eos_token)

    def decode_reply(self, prompt: Sequence[int], tokens: Sequence[int]) -> str:
        text = self.decode(tokens[:-1] if tokens and tokens[-1] in self.stop else tokens)
        # Some templates open the reasoning themselves; the reply should hold both tags.
        opened = OPENED.search(self.decode(prompt[-8:]))
        return opened[0] + text if opened else text

    def parse(self, prompt: Sequence[int], tokens: Sequence[int], tools: list[Json]) -> ParsedReply:
        return parse_reply(self.decode_reply(prompt, tokens), tools, self.tool_parser)

    def call_opening(self, name: str | None, tools: list[Json]) -> str:
        """How a reply starts that calls this tool or, with None, any."""
        before, _, after = self.reply_text(call_message("", [_CALL]), tools).partition("probe_tool")
        if name is None:  # a tokenizer joins the space and the quote to what follows
            return before.removesuffix('"').rstrip()
        return before + name + re.split(r"(?<=:)|(?=[{<])", after)[0]

    def shows_reasoning(self) -> bool:
        reply = {"role": "assistant", "content": "", "reasoning_content": "probe-reasoning"}
        return "probe-reasoning" in self._try([_ASK, reply], open_turn=False)

    def _tokenize(self, text: str) -> list[int]:
        text = re.sub("[\ud800-\udfff]", "\ufffd", text)  # logs cut emoji in half
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def _try(self, messages: list[Json], tools: Sequence[Json] = (), open_turn: bool = True) -> str:
        try:
            return self.text(messages, list(tools), open_turn)
        except ValueError:
            return ""

    def _find_dialect(self) -> ToolParser | None:
        """The parser that reads back a call which the template has written."""
        asked = self._try([_ASK], _TOOLS)
        said = self._try([_ASK, call_message("", [_CALL])], _TOOLS, open_turn=False)
        if "probe-purpose" not in asked:
            return None
        differences = (
            i for i, pair in enumerate(zip(asked, said, strict=False)) if len({*pair}) > 1
        )
        reply = said[next(differences, len(asked)) :]
        # A template may open the reasoning with the same bracket that opens a call.
        reply = "<" + reply if reply.startswith("tool_call>") else reply
        for token in self.stop:
            reply = reply.partition(self.decode([token]))[0]
        readers = (*TOOL_PARSERS, self._declared)
        return next((d for d in readers if parse_reply(reply, _TOOLS, d).calls == [_CALL]), None)

    def _declared(self, text: str, tools: list[Json]) -> ParsedReply:
        """Parse by the tokenizer's own `response_template`, where it has one."""
        if not getattr(self.tokenizer, "response_template", None):
            return ParsedReply(text)
        try:
            message = self.tokenizer.parse_response(text, prefix="", tools=tools)
            found = [call["function"] for call in message.get("tool_calls") or []]
            calls = [{"name": str(c["name"]), "arguments": dict(c["arguments"])} for c in found]
            json.dumps(calls, allow_nan=False)
        except (ValueError, KeyError, TypeError, RecursionError):
            return ParsedReply(text, broken=1)
        return ParsedReply(message.get("content") or "", calls) if calls else ParsedReply(text)


def stop_tokens(tokenizer: Any, listed: Iterable[int]) -> list[int]:
    """Those that a model's config lists, and those that end a reply but that it may not list."""
    ends = [*listed, tokenizer.eos_token_id, _end_of_turn(tokenizer)]
    return [token for token in dict.fromkeys(ends) if token is not None]


def _end_of_turn(tokenizer: Any) -> int | None:
    """The special token with which the template closes a reply."""
    messages = [_ASK, {"role": "assistant", "content": "probe-reply"}]
    try:
        said = tokenizer.apply_chat_template(messages, tokenize=False)
    except (TemplateError, TypeError, ValueError):
        return None
    after = tokenizer.encode(said.partition("probe-reply")[2].strip(), add_special_tokens=False)
    added = tokenizer.added_tokens_decoder
    return after[0] if after and after[0] in added and added[after[0]].special else None


def _with_call_ids(messages: list[Json], count: int) -> list[Json]:
    """Number calls and their results with nine characters, as Mistral's template demands."""
    numbered: list[Json] = []
    waiting: list[tuple[Any, str]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), f"call{count + i:05}") for i, call in enumerate(calls)]
            count += len(calls)
            fresh = [{**call, "id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            message = {**message, "tool_calls": fresh}
        elif message["role"] == "tool" and waiting:
            own = [i for i, (old, _) in enumerate(waiting) if old == message.get("tool_call_id")]
            message = {**message, "tool_call_id": waiting.pop(own[0] if own else 0)[1]}
        numbered.append(message)
    return numbered


def _without_stray_results(messages: list[Json]) -> list[Json]:
    """The error for an unreadable call answers no call, which strict templates refuse."""
    mended: list[Json] = []
    for message in messages:
        if message["role"] != "tool" or "tool_call_id" in message:
            mended.append(message)
        elif mended and mended[-1]["role"] == "tool":
            mended[-1] = {**mended[-1], "content": f"{mended[-1]['content']}\n{message['content']}"}
        else:
            mended.append({"role": "user", "content": message["content"]})
    return mended
