"""The grammar of a whole reply: its reasoning, then text, JSON or tool calls, then a stop token."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from stemloop.chat.reasoning import HARMONY
from stemloop.chat.template import ChatFormat
from stemloop.chat.tool_choice import ToolChoice, parse_tool_choice
from stemloop.model.grammar.calls import GAP, CallSyntax, Harmony, call_syntax
from stemloop.model.grammar.json_rules import JsonRules
from stemloop.model.grammar.lark import ANY, Lark, either, quote
from stemloop.model.grammar.matchers import GrammarError, matchers_of
from stemloop.model.grammar.schema import Schema, parse_schema
from stemloop.records import Json

ANY_OBJECT = {"type": "object"}


class UnsupportedSchema(ValueError):
    """A request that can't be enforced. `param` is response_format, tools or tool_choice."""

    def __init__(self, param: str, cause: str) -> None:
        super().__init__(f"{param}: {cause}")
        self.param = param


def reply_grammar(
    chat: ChatFormat, prompt: Sequence[int], tools: list[Json], fields: Json
) -> str | None:
    """The grammar for `SamplingParams`, or None if nothing constrains the reply.

    `fields` may have `response_format`, `tool_choice` and `parallel_tool_calls`, as Chat
    Completions does. `prompt` shows whether the reply starts inside its reasoning.
    """
    with _blaming("tool_choice"):
        choice = parse_tool_choice(fields.get("tool_choice"), tools)
    with _blaming("response_format"):
        schema = _response_schema(fields.get("response_format"))
    functions = [tool["function"] for tool in tools if tool["function"]["name"] in choice.names]
    just_one = fields.get("parallel_tool_calls") is False
    is_strict = any(function.get("strict") for function in functions)
    limits_calls = choice.is_forced or is_strict or just_one or len(functions) < len(tools)
    if not (schema or (tools and limits_calls)):
        return None
    with _blaming("tools" if functions or not schema else "response_format"):
        matchers = matchers_of(chat.tokenizer)
        lark = Lark(matchers.special)
        reasoning = _reasoning(lark, chat, prompt)
        several = chat.parallel_calls and not (just_one or choice.is_named)
        text = rf"{ANY} & ~/\s*<think>(?s:.*)/" if reasoning else ANY
        answer = _answer(lark, chat, schema, functions, choice, several, text)
        # llguidance itself allows the tokenizer's EOS wherever a grammar may end.
        stop = f"<[{','.join(map(str, sorted(chat.stop)))}]>?"
        matchers.start(grammar := lark.text(f"{reasoning} {answer} {stop}"))
    return grammar


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, GrammarError) as error:
        raise UnsupportedSchema(param, str(error)) from error


def _response_schema(given: object) -> Schema | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return parse_schema(ANY_OBJECT)
        case {"type": "json_schema", "json_schema": dict(spec)}:
            return parse_schema(ANY_OBJECT if spec.get("schema") is None else spec["schema"])
    raise ValueError("its type must be text, json_object, or json_schema with a json_schema")


def _reasoning(lark: Lark, chat: ChatFormat, prompt: Sequence[int]) -> str:
    """A model may think first if its template knows of that, and has not turned it off."""
    tags, prefill = chat.reasoning, chat.prefill(prompt)
    if tags is HARMONY:
        return f"({lark.literal(tags.opening)} {ANY} {lark.literal(tags.closing)})?"
    if tags.is_open(prefill):
        return lark.until(tags.closing)
    if prefill or not chat.has_reasoning:
        return ""
    if (opening := (tags.markers or [tags.opening])[0]) in lark.special:
        return f"({GAP}? {lark.literal(opening)} {lark.until(tags.closing)})?"
    start = lark.lazy(f"{GAP}? {quote(opening)}")
    return f"({start} {lark.until(tags.closing)})?"


def _answer(
    lark: Lark,
    chat: ChatFormat,
    schema: Schema | None,
    functions: list[Json],
    choice: ToolChoice,
    several: bool,
    text: str,
) -> str:
    """`text` is the terminal for what the model may write freely."""
    texts, calls = [], []
    if schema and not choice.is_forced:
        texts.append(JsonRules(lark, schema).rule(schema.root))
    syntax = call_syntax(lark, chat)
    named = [(function["name"], _arguments(syntax, function)) for function in functions]
    rest = syntax.rest(named, several) if named else ""
    is_free = not (schema or choice.is_forced)
    if is_free:
        texts.append(lark.terminal(f"{text} & /(?s:.+)/ & ~{syntax.with_call()}"))
    if named:
        opening = syntax.opening_after(text) if is_free else syntax.opening()
        calls.append(f"{opening} {rest}" + f" {GAP}?" * is_free)
    if chat.reasoning is HARMONY:
        return _in_channels(lark, texts, calls, isinstance(syntax, Harmony))
    return f"{either(texts + calls)}?" if is_free else f"{GAP}? {either(texts + calls)} {GAP}?"


def _in_channels(lark: Lark, texts: list[str], calls: list[str], calls_have_headers: bool) -> str:
    """In Harmony, an answer is a message in the final channel."""
    headers = (f"<|channel|>final{kind}<|message|>" for kind in ("", " <|constrain|>json"))
    final = either(map(lark.literal, headers))
    own = calls if calls_have_headers else [f"{final} {call}" for call in calls]
    return either([*(f"{final} {text}" for text in texts), *own])


def _arguments(syntax: CallSyntax, function: Json) -> str:
    """A tool that is not strict keeps to its schema too, but only if that can be enforced."""
    given = function.get("parameters") or {}
    if function.get("strict"):
        try:
            if not syntax.reads_arguments:
                raise ValueError("strict can't be enforced in this model's syntax for tool calls")
            return syntax.arguments(_parameters(given or {"additionalProperties": False}))
        except ValueError as error:
            raise ValueError(f"{function['name'][:100]}: {error}") from error
    with suppress(ValueError):
        return syntax.arguments(_parameters(given))
    return syntax.arguments(_parameters({}))


def _parameters(given: Json) -> Schema:
    if given.get("type", "object") != "object":
        raise ValueError("the keyword type at # must be object")
    return parse_schema(given if given.keys() == {"$ref", "$defs"} else given | ANY_OBJECT)
