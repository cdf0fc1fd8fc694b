import json

import pytest

from stemloop.chat import tool_parsers as calls
from stemloop.chat.tool_schemas import clean_tools

TEXT = {"type": "string"}


def tools(**fields):
    definitions = {"Code": {"enum": ["1", "2"]}, "Loop": {"$ref": "#/$defs/Loop"}}
    return clean_tools([{"name": "f", "parameters": {"properties": fields, "$defs": definitions}}])


def xml(body):
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def parameter(name, value):
    return f"<parameter={name}>\n{value}\n</parameter>\n"


def read(text, **fields):
    parsed = calls.parse_reply(text, tools(**fields), calls.parse_any_format)
    return [call["arguments"] for call in parsed.calls], parsed.broken


WRITERS = {
    "hermes": lambda a: f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': a})}\n</tool_call>",
    "xml": lambda a: xml("".join(parameter(*pair) for pair in a.items())),
    "mistral": lambda a: f"[TOOL_CALLS]f[ARGS]{json.dumps(a)}",
    "llama": lambda a: json.dumps({"name": "f", "parameters": a}) + "; ",
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize(
    "value",
    [
        "Close it with </tool_call>, then stop.",
        "</tool_call> comes after <tool_call>",
        'Say "[TOOL_CALLS]" \\ or }; {',
        "Stop at </think> please",
        "Use <parameter=a> and </parameter> inside </function>",
        xml(parameter("b", "quoted")),
        WRITERS["hermes"]({"a": "quoted"}),
    ],
)
def test_an_argument_may_hold_any_formats_tags(write, value):
    both = [{"a": value, "b": "x"}, {"a": "y"}]
    assert read("".join(map(write, both)), a=TEXT, b=TEXT) == (both, 0)


def test_a_broken_call_does_not_swallow_the_next():
    text = '<tool_call>{"name": "f</tool_call>' + WRITERS["hermes"]({"a": 1})
    assert read(text) == ([{"a": 1}], 1)


def test_a_call_before_the_end_of_reasoning_that_the_prompt_opened_is_no_call():
    assert read(WRITERS["hermes"]({"a": 1}) + "</think>No need.") == ([], 0)


@pytest.mark.parametrize("gap", ["; ", ";", "\n", ", ", "<|python_tag|>"])
def test_llama_makes_several_calls(gap):
    text = gap.join(json.dumps({"name": "f", "parameters": {"a": n}}) for n in (1, 2))
    assert read(text) == ([{"a": 1}, {"a": 2}], 0)
    assert read(text[:-1]) == read(f"{text} and so on") == ([], 1)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [TEXT, {"type": "null"}]}, "10115", "10115"),
        ({"anyOf": [TEXT, {"type": "null"}]}, "true", "true"),
        ({"anyOf": [TEXT, {"type": "null"}]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        (TEXT, "null", "null"),
        (TEXT, '"quoted"', '"quoted"'),
        ({"oneOf": [TEXT, {"type": "array"}]}, "[1]", [1]),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "7", 7),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "2", "2"),
        ({"$ref": "#/$defs/Loop"}, "2", 2),
    ],
)
def test_the_schema_gives_an_xml_value_its_type(schema, text, value):
    assert read(xml(parameter("a", text)), a=schema) == ([{"a": value}], 0)


@pytest.mark.parametrize(
    "body",
    [
        "<parameter=a>\nx\n" + parameter("b", "y"),
        parameter("a", "x") + "<parameter=b>\ny\n",
        "<parameter=a>x<parameter=b>y",
    ],
)
def test_an_xml_parameter_may_lack_its_closing_tag(body):
    assert read(xml(body), a=TEXT, b=TEXT) == ([{"a": "x", "b": "y"}], 0)


@pytest.mark.parametrize(
    "body",
    [
        '{"a": "x"}',
        parameter("a", "x") + "<parameter b>y",
        parameter("a", "x") + parameter("a", "y"),
        parameter("a", "x") + "<tool_call>\n<function=f>\n" + parameter("b", "y"),
    ],
)
def test_an_xml_call_that_would_lose_an_argument_is_broken(body):
    assert read(xml(body), a=TEXT, b=TEXT) == ([], 1)


def test_an_xml_call_may_have_no_arguments():
    assert read(xml("") + xml("")) == ([{}, {}], 0)


Q = '<|"|>'


def gemma(body):
    return f"<|tool_call>{body}<tool_call|>"


def lfm(body):
    return f"<|tool_call_start|>{body}<|tool_call_end|>"


def glm(*pairs):
    tagged = (f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>" for key, value in pairs)
    return f"<tool_call>f\n{''.join(tagged)}</tool_call>"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (gemma(f'call:f{{a:{Q}x,b:"{{<tool_call|>{Q}}}'), [{"a": 'x,b:"{<tool_call|>'}]),
        (
            gemma(f"call:f{{my key: None, b:{{{Q}c{Q}:[-1e3]}}}}"),
            [{"my key": None, "b": {"c": [-1e3]}}],
        ),
        (lfm("[f(a='x)', b=[True, null],), f()]"), [{"a": "x)", "b": [True, None]}, {}]),
        (lfm(r"""[f(a='\x41\d\'"', b="\ud83d\ude42")]"""), [{"a": "A\\d'\"", "b": "🙂"}]),
        (lfm("[f(a='<|tool_call_end|>')]"), [{"a": "<|tool_call_end|>"}]),
        (lfm('[{"name": "f", "arguments": {"a": 1}}]'), [{"a": 1}]),
        ("<function_calls>\nf(a=1)\n\nf(\n  a=2\n)\n</function_calls>", [{"a": 1}, {"a": 2}]),
        (glm(("a", " 7</tool_call>\n"), ("b", "7")), [{"a": " 7</tool_call>\n", "b": 7}]),
        ('[TOOL_CALLS]f{"a": 1}', [{"a": 1}]),
        ('<TOOLCALL>[{"name": "f", "arguments": {"a": 1}}]</TOOLCALL>', [{"a": 1}]),
    ],
)
def test_each_syntax_is_read_as_a_model_may_write_it(text, arguments):
    assert read(text, a=TEXT) == (arguments, 0)


@pytest.mark.parametrize(
    "text",
    [
        f"<|tool_call>call:f{{a:{Q}x{Q}}}",
        gemma(":f{}"),
        gemma("call:f"),
        gemma("call:f{a:bare}"),
        gemma(f"call:f{{a:{Q}x}}"),
        lfm("[f('positional')]"),
        lfm("[f(a=name)]"),
        lfm("[f(a=g())]"),
        lfm("[f(a=1 2)]"),
        lfm("[f(a='x' b='y')]"),
        lfm("[f(a=1e999)]"),
        lfm("[]"),
        "<function_calls>f(a=1)",
        glm(("a", "x"), ("a", "y")),
        glm(("a", "x")).replace("</arg_value>", ""),
        "<tool_call>nonsense</tool_call>",
        '[TOOL_CALLS]f[ARGS]{"a": 1} and so on',
        "<|channel|>commentary to=f<|message|>{}",
        "<|channel|>commentary to=functions.f<|message|>",
    ],
)
def test_a_sloppy_call_is_broken(text):
    assert read(text) == ([], 1)
