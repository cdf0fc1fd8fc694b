"""The rules for tool calls, in each syntax that chat/tool_parsers/ reads."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from stemloop.chat import tool_parsers
from stemloop.chat.reasoning import HARMONY_CALL
from stemloop.chat.template import ChatFormat
from stemloop.model.grammar.json_rules import (
    COLON,
    COMMA,
    SPACE,
    JsonRules,
    bracketed,
    json_string,
)
from stemloop.model.grammar.lark import ANY, Lark, either, holding, quote
from stemloop.model.grammar.literal_rules import GemmaRules, PythonRules
from stemloop.model.grammar.schema import Schema
from stemloop.model.grammar.xml_rules import GlmRules, QwenRules
from stemloop.records import split_reasoning

GAP = r"/[ \n]{1,3}/"  # what templates put around reasoning, calls and answers
Functions = Sequence[tuple[str, str]]  # each one's name, and the rule for its arguments


def _repeated(item: str, separator: str, several: bool) -> str:
    return f"{item} ({separator} {item})*" if several else item


class CallSyntax(ABC):
    """A reply's calls are `opening()` and then `rest(...)`. The opening starts with `marker`."""

    marker: str
    reads_arguments = True

    def __init__(self, lark: Lark) -> None:
        self.lark = lark

    def arguments(self, schema: Schema) -> str:
        return JsonRules(self.lark, schema).rule(schema.root)

    def opening(self) -> str:
        return self.lark.literal(self.marker)

    def opening_after(self, text: str) -> str:
        """The opening, after as much of `text`, a terminal, as the syntax allows."""
        return self.lark.until(self.marker, text)

    def with_call(self) -> str:
        """For a terminal: the texts in which the parser would see a call."""
        return holding(self.marker)

    def rest(self, functions: Functions, several: bool) -> str:
        return _repeated(self._any_call(functions), f"{GAP}? {self.opening()}", several)

    def _any_call(self, functions: Functions) -> str:
        return self.lark.rule(either(self._call(*function) for function in functions))

    @abstractmethod
    def _call(self, name: str, arguments: str) -> str:
        """One call, after its opening."""

    def _members(self, name: str, key: str, arguments: str) -> str:
        """What follows `"name"` in a call that is a JSON object."""
        return f"{COLON} {json_string(name)} {COMMA} {json_string(key)} {COLON} {arguments}"

    def _object(self, name: str, arguments: str, more: str = "") -> str:
        members = f"{json_string('name')} {self._members(name, 'arguments', arguments)} {more}"
        return bracketed("{", members, "}")


class Hermes(CallSyntax):
    marker = "<tool_call>"

    def _call(self, name: str, arguments: str) -> str:
        return f"{GAP}? {self._object(name, arguments)} {GAP}? {self.lark.literal('</tool_call>')}"


class QwenXml(CallSyntax):
    marker = "<tool_call>"

    def arguments(self, schema: Schema) -> str:
        return QwenRules(self.lark, schema).arguments()

    def _call(self, name: str, arguments: str) -> str:
        start, end = f"\n<function={name}>\n", "</function>\n</tool_call>"
        return f"{quote(start)} {arguments} {self.lark.literal(end)}"


class Mistral(CallSyntax):
    """Newer models name each call, and older ones write a JSON list."""

    marker = "[TOOL_CALLS]"

    def rest(self, functions: Functions, several: bool) -> str:
        call_id = rf"({COMMA} {json_string('id')} {COLON} /\"[a-zA-Z0-9]{{9}}\"/)?"
        item = self.lark.rule(either(self._object(*each, call_id) for each in functions))
        listed = bracketed("[", _repeated(item, COMMA, several), "]")
        return either([super().rest(functions, several), f"{GAP}? {listed}"])

    def _call(self, name: str, arguments: str) -> str:
        call_id = f"({self.lark.literal('[CALL_ID]')} /[a-zA-Z0-9]{{9}}/)?"
        return f"{quote(name)} {call_id} {self.lark.literal('[ARGS]')} {arguments}"


class Llama(CallSyntax):
    """A call is a bare JSON object, and the whole reply."""

    marker = "<|python_tag|>"
    _START = f'"{{" {SPACE}? {json_string("name")}'

    def opening(self) -> str:
        return f"({super().opening()})? {self._START}"

    def opening_after(self, text: str) -> str:
        tagged = [f"{super().opening()} {self._START}"] if self.marker in self.lark.special else []
        return either([self.lark.lazy(f"{GAP}? {self._START}"), *tagged])

    def with_call(self) -> str:
        gap = r"[\s\x1c-\x1f]*"  # what Python takes for whitespace
        like_call = rf'/(?s:(.*<\/think>)?{gap}\{{({gap}"name"|.*"(parameters|arguments)").*)/'
        return either([like_call, super().with_call()])

    def rest(self, functions: Functions, several: bool) -> str:
        return _repeated(self._any_call(functions), f"/; ?/ {self.opening()}", several)

    def _call(self, name: str, arguments: str) -> str:
        return f'{self._members(name, "parameters", arguments)} {SPACE}? "}}"'


class Glm(CallSyntax):
    marker = "<tool_call>"

    def arguments(self, schema: Schema) -> str:
        return GlmRules(self.lark, schema).arguments()

    def _call(self, name: str, arguments: str) -> str:
        return f"{quote(name)} {GlmRules.gap} {arguments} {self.lark.literal('</tool_call>')}"


class Gemma(CallSyntax):
    marker = "<|tool_call>"

    def arguments(self, schema: Schema) -> str:
        return GemmaRules(self.lark, schema).rule(schema.root)

    def _call(self, name: str, arguments: str) -> str:
        return f"{quote(f'call:{name}')} {arguments} {self.lark.literal('<tool_call|>')}"


class Harmony(CallSyntax):
    """A call is a message of its own. The recipient comes before or after the channel."""

    marker = HARMONY_CALL

    def opening(self) -> str:
        return ""

    def opening_after(self, text: str) -> str:
        header, end = "<|channel|>commentary<|message|>", "<|end|><|start|>assistant"
        preamble = self.lark.terminal(f"{text} & ~{self.with_call()}")
        return f"({self.lark.literal(header)} {preamble} {self.lark.literal(end)})?"

    def _call(self, name: str, arguments: str) -> str:
        to, channel = f" to=functions.{name}", "<|channel|>commentary"
        kinds = ("", " json", " <|constrain|>json", "<|constrain|>json")
        headers = (
            f"{start}{kind}<|message|>" for start in (to + channel, channel + to) for kind in kinds
        )
        return f"{either(map(self.lark.literal, headers))} {arguments}"


class Nemotron(CallSyntax):
    marker = "<TOOLCALL>"

    def rest(self, functions: Functions, several: bool) -> str:
        calls = bracketed("[", _repeated(self._any_call(functions), COMMA, several), "]")
        return f"{calls} {self.lark.literal('</TOOLCALL>')}"

    def _call(self, name: str, arguments: str) -> str:
        return self._object(name, arguments)


class Pythonic(CallSyntax):
    """All calls are in one block, as Python would write them."""

    start: str
    separator: str
    end: str

    def arguments(self, schema: Schema) -> str:
        return PythonRules(self.lark, schema).arguments()

    def rest(self, functions: Functions, several: bool) -> str:
        calls = _repeated(self._any_call(functions), self.separator, several)
        return f"{self.lark.literal(self.start)} {calls} {self.lark.literal(self.end)}"

    def _call(self, name: str, arguments: str) -> str:
        return f'{quote(name + "(")} {arguments} ")"'


class Lfm(Pythonic):
    marker, start, separator, end = "<|tool_call_start|>", "[", COMMA, "]<|tool_call_end|>"


class Olmo(Pythonic):
    marker, start, separator, end = "<function_calls>", "", quote("\n"), "</function_calls>"


class FromTemplate(CallSyntax):
    """A syntax that only the tokenizer can parse. We know how a call starts, up to its name."""

    reads_arguments = False

    def __init__(self, lark: Lark, chat: ChatFormat) -> None:
        super().__init__(lark)
        self._chat, opening = chat, split_reasoning(chat.call_opening(None, []))[1].lstrip()
        self.marker = next((token for token in lark.special if opening.startswith(token)), opening)

    def rest(self, functions: Functions, several: bool) -> str:
        special = f"<[{','.join(map(str, self.lark.special.values()))}]>"
        return f"{super().rest(functions, several=False)} ({ANY} {special})* {ANY}"

    def _call(self, name: str, arguments: str) -> str:
        return self.lark.literal(self._chat.call_opening(name, []).partition(self.marker)[2])


_SYNTAXES: dict[object, Callable[[Lark], CallSyntax]] = {
    tool_parsers.parse_hermes: Hermes,
    tool_parsers.parse_qwen_xml: QwenXml,
    tool_parsers.parse_mistral: Mistral,
    tool_parsers.parse_llama: Llama,
    tool_parsers.parse_glm: Glm,
    tool_parsers.parse_gemma: Gemma,
    tool_parsers.parse_harmony: Harmony,
    tool_parsers.parse_nemotron: Nemotron,
    tool_parsers.parse_lfm: Lfm,
    tool_parsers.parse_olmo: Olmo,
}


def call_syntax(lark: Lark, chat: ChatFormat) -> CallSyntax:
    syntax = _SYNTAXES.get(chat.tool_parser)
    return syntax(lark) if syntax else FromTemplate(lark, chat)
