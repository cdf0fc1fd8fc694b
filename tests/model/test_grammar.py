import functools
import json
import random

import jsonschema
import numpy as np
import pytest
from support import CHATML, byte_tokenizer, chat_of
from transformers import AutoTokenizer

from stemloop.chat.messages import call_message
from stemloop.chat.template import ChatFormat
from stemloop.chat.tool_schemas import clean_tools
from stemloop.model.grammar import UnsupportedSchema, reply_grammar
from stemloop.model.grammar.matchers import matchers_of
from stemloop.records import split_reasoning

ASK = [{"role": "user", "content": "Go."}]
TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
CHATS = {
    "built-in": ("smollm2", ()),
    "hermes": ("qwen2_5", TAGS[:2]),
    "thinking": ("qwen3", TAGS),
    "thinking in plain tokens": ("qwen3", ()),
    "thinking already": ("qwen3_thinking_2507", TAGS),
    "xml": ("qwen3_coder", TAGS[:2]),
    "xml in plain tokens": ("qwen3_6", ()),
    "llama": ("llama3_1", ("<|eot_id|>", "<|python_tag|>")),
    "mistral": ("mistral_medium_3_5", ("</s>", "[TOOL_CALLS]", "[ARGS]")),
}
every_syntax = pytest.mark.parametrize("name", CHATS)


def record(required=None, **properties):
    required = list(properties) if required is None else required
    closed = {"required": required, "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 1, "maximum": 30}
TRIP = record(
    ["city", "days", "unit"],
    city=TEXT,
    days=COUNT,
    unit={"enum": ["°C", "7"]},
    note={"type": ["string", "null"], "maxLength": 5},
    zip={"type": "string", "pattern": r"^\d{5}$"},
    on={"type": "string", "format": "uuid"},
    either={"anyOf": [TEXT, COUNT]},
    wet={"type": "boolean"},
    stops={"type": "array", "items": record(at=TEXT), "maxItems": 2},
)
TOOLS = clean_tools(
    [
        {"name": "plan.trip", "parameters": TRIP, "strict": True},
        {"name": "plan", "parameters": record(), "strict": True},
    ]
)
ARGUMENTS = {"unit": "°C", "wet": True, "city": 'a "b"\nc', "stops": [{"at": "x"}], "days": 3}
CALL, OTHER = {"name": "plan.trip", "arguments": ARGUMENTS}, {"name": "plan", "arguments": {}}
NAMED = {"type": "function", "function": {"name": "plan"}}
TREE = record(["name"], name=TEXT, children={"type": "array", "items": {"$ref": "#"}})
PET = [record(kind={"const": kind}, **{kind: COUNT}) for kind in ("cat", "dog")]
SCHEMAS = [
    TRIP,
    TREE,
    {"type": "object"},
    {"type": "object", "additionalProperties": COUNT},
    {"type": "array", "items": {"type": "number"}, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [TEXT, COUNT], "items": False, "minItems": 2},
    record(pet={"oneOf": PET}, tag={"type": ["string", "null"], "enum": ["a", None]}),
    record(pet={"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]})
    | {"$defs": dict(zip(("cat", "dog"), PET, strict=True))},
    record(a={"$ref": "#/definitions/n"}, b={"$ref": "#/properties/a", "maximum": 3})
    | {"definitions": {"n": COUNT}},
    {"anyOf": [record(a=TEXT), {"type": "object", "minProperties": 1, "maxProperties": 1}]},
    {"allOf": [{"properties": {"a": COUNT}, "required": ["a"]}, {"type": "object"}]},
    record(**{"not": TEXT, 'q"\\/\n\x7f': {"enum": [1, "x", None]}, "$ref": {}}),
    record(**{f"k{i}": {"type": "null"} for i in range(64)}),
    record([], **{f"k{i}": {"type": "null"} for i in range(65)}),
]


@functools.cache
def chat_named(name):
    return chat_of(*CHATS[name])


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def start(chat, tools, fields):
    prompt = chat.prompt(ASK, tools)
    return prompt, matchers_of(chat.tokenizer).start(reply_grammar(chat, prompt, tools, fields))


def allowed(matcher):
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    assert not matcher.is_error(), matcher.get_error()
    return np.unpackbits(bits, bitorder="little").nonzero()[0].tolist()


def accepts(chat, reply, tools=(), **fields):
    """Whether the masks allow each token of a text, or of a message as SFT teaches it."""
    prompt, matcher = start(chat, list(tools), fields)
    is_text = isinstance(reply, str)
    text = reply + chat.tokenizer.eos_token if is_text else chat.reply_text(reply, list(tools))
    tokens = chat.encode(text, after=prompt)
    return all(token in allowed(matcher) and matcher.consume_token(token) for token in tokens)


def random_replies(chat, tools, fields, count=12):
    """Random walks through the masks, which lean towards ending whatever is open."""
    closing = {token for text in '"}]\n' for token in chat.encode(text)} | chat.stop
    tags = [chat.encode(text) for text in (*TAGS, "\n</parameter>\n", "[TOOL_CALLS]", '{"name"')]
    rng, finished = random.Random(0), 0
    for _ in range(count):
        (prompt, matcher), tokens, pending = start(chat, tools, fields), [], []
        while len(tokens) < 1500 and not chat.stop.intersection(tokens[-1:]):
            options = allowed(matcher)
            if not (pending and pending[0] in options):
                ends = sorted(closing.intersection(options)) if rng.random() < 0.2 else []
                pending = rng.choice(tags) if rng.random() < 0.3 else []
                pending = pending if pending and pending[0] in options else []
                pending = pending or [rng.choice(ends or options)]
            tokens.append(pending[0])
            assert matcher.consume_token(pending[0])
            pending = pending[1:]
        if tokens[-1] in chat.stop:
            finished += 1
            yield chat.parse(prompt, tokens, tools)
    assert finished >= count / 2


def check_calls(parsed):
    assert not parsed.broken, parsed
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    for call in parsed.calls:
        jsonschema.validate(call["arguments"], schemas[call["name"]])


@pytest.mark.parametrize("schema", SCHEMAS)
def test_whatever_the_masks_allow_fits_the_schema(schema):
    for reply in random_replies(chat_named("built-in"), [], as_format(schema)):
        jsonschema.validate(json.loads(reply.content), schema)


@every_syntax
def test_forced_calls_fit_their_tools(name):
    replies = list(random_replies(chat_named(name), TOOLS, {"tool_choice": "required"}))
    for reply in replies:
        check_calls(reply)
        assert reply.calls and not split_reasoning(reply.content)[1].strip()
    assert {call["name"] for reply in replies for call in reply.calls} == {"plan", "plan.trip"}


@every_syntax
def test_a_strict_tool_leaves_text_free_and_its_calls_valid(name):
    for reply in random_replies(chat_named(name), TOOLS, {}, count=24):
        check_calls(reply)
    for reply in random_replies(chat_named(name), TOOLS, {"tool_choice": "none"}):
        assert not reply.calls and not reply.broken


@every_syntax
def test_each_choice_allows_just_the_replies_that_it_should(name):
    chat = chat_named(name)
    answer = '{"name": "Ann"}'
    replies = {
        "text": call_message("It is <b>dry</b>.", []),
        "json": call_message(answer, []),
        "call": call_message("", [CALL]),
        "other": call_message("", [OTHER]),
        "invalid": call_message("", [{"name": "plan.trip", "arguments": ARGUMENTS | {"days": 31}}]),
        "unknown": call_message("", [{"name": "plant", "arguments": {}}]),
    } | ({"two": call_message("", [OTHER, OTHER])} if chat.parallel_calls else {})
    subset = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [NAMED]}}
    text = "text" if name == "llama" else "text json"  # there, that is how a call starts
    for fields, expected in [
        ({}, f"{text} call other two"),
        ({"parallel_tool_calls": False}, f"{text} call other"),
        ({"tool_choice": "none"}, text),
        ({"tool_choice": "required"}, "call other two"),
        ({"tool_choice": NAMED}, "other"),
        ({"tool_choice": subset}, f"{text} other two"),
        (as_format(TREE), "json call other two"),
        (as_format(TREE) | {"tool_choice": "none"}, "json"),
        (as_format(TREE) | {"tool_choice": "required"}, "call other two"),
    ]:
        found = {key for key, reply in replies.items() if accepts(chat, reply, TOOLS, **fields)}
        assert found == set(expected.split()) & replies.keys(), fields
    assert not chat.parse([], chat.encode(answer), TOOLS).calls
    if name != "llama":
        assert accepts(chat, call_message("Let me look.", [CALL]), TOOLS)


@every_syntax
def test_tags_inside_an_answers_strings_stay_text(name):
    chat = chat_named(name)
    answer = json.dumps(
        {"name": "</think> <tool_call><function=plan></function></tool_call> [TOOL_CALLS]"}
    )
    parsed = chat.parse([], chat.encode(answer), TOOLS)
    assert (split_reasoning(parsed.content), parsed.calls, parsed.broken) == (("", answer), [], 0)


def test_mistrals_older_list_of_calls():
    listed = "[TOOL_CALLS] " + json.dumps([CALL | {"id": "call00000"}, OTHER])
    assert accepts(chat_named("mistral"), listed, TOOLS, tool_choice="required")
    assert not accepts(chat_named("mistral"), listed, TOOLS, parallel_tool_calls=False)


@pytest.mark.parametrize("real", [False, True])
def test_any_usual_spacing_and_key_order_is_allowed(real, request):
    tokenizer = AutoTokenizer.from_pretrained(request.getfixturevalue("smol")) if real else None
    chat = ChatFormat(tokenizer or byte_tokenizer())
    value = ARGUMENTS | {"note": None, "city": "Zürich 🙂"}
    styles = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": "\t", "sort_keys": True}]
    for style in [*styles, {"indent": 4, "ensure_ascii": False}]:
        for fields in (as_format(TRIP), {"response_format": {"type": "json_object"}}):
            assert accepts(chat, json.dumps(value, **style), **fields), style
    text = json.dumps(value)
    for wrong in (
        text.replace(", ", ",\n\n", 1),
        text.replace("{", "{" + " " * 60, 1),
        text + " " * 9,
        text.replace("{", '{"days": 3, ', 1),
        json.dumps({"city": "", "days": 1}),
        text[:-1],
    ):
        assert not accepts(chat, wrong, **as_format(TRIP)), wrong


def test_a_model_thinks_first_only_if_its_template_lets_it():
    fields, thought = as_format(TREE), '<think>\nSay {"a": 1}?\n</think>\n\n{"name": "a"}'
    for name in ("thinking", "thinking in plain tokens"):
        assert accepts(chat_named(name), thought, **fields)
        assert accepts(chat_named(name), '{"name": "a"}', **fields)
        assert not accepts(chat_named(name), "<think>a</think>b", **fields)
    assert accepts(chat_named("thinking already"), thought.removeprefix("<think>\n"), **fields)
    assert not accepts(chat_named("thinking already"), '{"name": "a"}', **fields)
    turned_off = chat_of("qwen3", TAGS, template_args={"enable_thinking": False})
    assert not accepts(turned_off, thought, **fields)
    assert not accepts(chat_named("built-in"), thought, **fields)


def test_a_request_without_constraints_has_no_grammar():
    chat, loose = chat_named("hermes"), clean_tools([{"name": "f"}])
    assert reply_grammar(chat, [], loose, {"response_format": {"type": "text"}}) is None
    assert (
        reply_grammar(chat, [], [], {"tool_choice": "none", "parallel_tool_calls": False}) is None
    )


@pytest.mark.parametrize("name", ["hermes", "xml"])
def test_a_tool_that_is_not_strict_is_never_refused(name):
    odd = {"name": "odd", "parameters": record(a={"type": "array", "uniqueItems": True})}
    never = record([], tree={"$ref": "#"}, a={"type": "array", "enum": ["x"]})
    schemas = {
        "never": never,
        "anchors": record(a={"type": "string", "pattern": "^a$|^b$"}),
        "many": record(a={"type": "array", "maxItems": 2**53}),
        "long": record(a={"type": "string", "maxLength": 2**53}),
        "large": record(a={"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}),
        "plan.trip": TRIP,
    }
    tools = clean_tools([odd, *({"name": key, "parameters": v} for key, v in schemas.items())])
    for call, fits in [
        ({"name": "odd", "arguments": {"b": [1, 1]}}, True),
        ({"name": "plan.trip", "arguments": {}}, False),
    ]:
        reply = call_message("", [call])
        assert accepts(chat_named(name), reply, tools, tool_choice="required") == fits


LINKS = [record(a={"$ref": f"#/properties/a/$defs/{i}"}) for i in range(600)]
CHAIN = LINKS[0] | {"$defs": dict(enumerate([*LINKS[1:], TEXT]))}


def nested(depth):
    return record(a=nested(depth - 1)) if depth else TEXT


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems at #/properties/a "),
        ({"not": TEXT}, "keyword not at"),
        ({"if": TEXT, "then": TEXT}, "keyword if at"),
        ({"type": "string", "pattern": "(?=a)b"}, "keyword pattern at #/properties/a "),
        ({"type": "string", "minLength": 1, "format": "phone"}, "keyword format at .*phone"),
        ({"oneOf": [TEXT, {"type": "string", "maxLength": 3}]}, "keyword oneOf at"),
        ({"$ref": "http://127.0.0.1:1/s.json"}, r"keyword \$ref at"),
        ({"$ref": "#/$defs/gone"}, r"there is no #/\$defs/gone"),
        ({"type": "text"}, "keyword type at"),
        ({"type": "integer", "minimum": 3, "maximum": 2}, "keyword minimum at"),
        ({"type": "object", "required": "b"}, "keyword required at"),
        ({"type": "array", "minItems": "2"}, "keyword minItems at"),
        (CHAIN, r"keyword \$ref .* more than 250 levels"),
        ({"type": "string", "pattern": "a?" * 600}, "keyword pattern .* longer than 1,000"),
        (nested(40), "nested more than 64"),
        ({"enum": ["x" * 300_000]}, "more than 200,000 characters"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(part, cause):
    chat, schema = chat_named("hermes"), record(a=part)
    strict = clean_tools([{"name": "f", "parameters": schema, "strict": True}])
    for tools, fields, param in [([], as_format(schema), "response_format"), (strict, {}, "tools")]:
        with pytest.raises(UnsupportedSchema, match=cause) as refusal:
            reply_grammar(chat, [], tools, fields)
        assert refusal.value.param == param


def test_a_schema_cannot_loosen_the_grammar():
    chat, lenient = chat_named("built-in"), {"x-guidance": {"lenient": True}}
    with pytest.raises(UnsupportedSchema, match="format"):
        reply_grammar(chat, [], [], as_format({"type": "string", "format": "phone"} | lenient))


def test_a_tool_choice_must_name_an_offered_tool():
    with pytest.raises(UnsupportedSchema, match="plan") as refusal:
        reply_grammar(chat_named("hermes"), [], TOOLS[:1], {"tool_choice": NAMED})
    assert refusal.value.param == "tool_choice"


def test_strict_does_not_show_in_the_prompt():
    loose = clean_tools([{"name": "f", "parameters": TRIP}])
    strict = clean_tools([{"type": "function", "strict": True, "name": "f", "parameters": TRIP}])
    chat = ChatFormat(byte_tokenizer(CHATML))
    assert strict[0]["function"]["strict"] and chat.text(ASK, strict) == chat.text(ASK, loose)


def test_a_grammar_is_compiled_once(monkeypatch):
    chat = chat_named("hermes")
    start(chat, TOOLS, as_format(TREE))
    monkeypatch.setattr("stemloop.model.grammar.matchers.LLMatcher", None)
    monkeypatch.setattr("stemloop.model.grammar.schema.LLMatcher", None)
    assert accepts(chat, '{"name": ""}', TOOLS, **as_format(TREE))


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        ("date", "2024-02-29", "2023-02-29"),
        ("date", "2000-02-29", "1900-02-29"),
        ("date", "0001-12-31", "0000-12-31"),
        ("time", "07:46:59.5+02:00", "07:46:60+02:00"),
        ("date-time", "2023-02-28T07:46:59Z", "2023-02-28T07:46:60Z"),
    ],
)
def test_a_date_or_time_is_one_that_exists(name, kind, good, bad):
    schema = record(on={"type": "string", "format": kind})
    tools = clean_tools([{"name": "f", "parameters": schema, "strict": True}])
    for text in (good, bad):
        reply = call_message("", [{"name": "f", "arguments": {"on": text}}])
        assert accepts(chat_named(name), reply, tools) == (text == good)


@pytest.mark.parametrize("never", [{"not": {}}, {"$ref": "#/$defs/never"}])
def test_zods_optional_values_are_enforced(never):
    schema = record(note={"anyOf": [{"anyOf": [never, TEXT]}, {"type": "null"}]})
    fields, chat = as_format(schema | {"$defs": {"never": {"not": {}}}}), chat_named("built-in")
    fits = [accepts(chat, f'{{"note": {value}}}', **fields) for value in ('"a"', "null", "1")]
    assert fits == [True, True, False]
