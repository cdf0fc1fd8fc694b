"""Reading each model call of a trace once, although several nested spans may have logged it."""

from collections import Counter
from collections.abc import Iterator

from stemloop.data.ingest.spans.attributes import read_span_call
from stemloop.data.ingest.spans.span import Span
from stemloop.data.ingest.spans.tool_results import ToolSpans
from stemloop.data.ingest.spans.tree import SpanTree
from stemloop.errors import Unreadable
from stemloop.formats.parsed_chat import PARSE_ERRORS, ParsedChat

CallResult = list[ParsedChat] | Exception  # a chat for each choice, or why it can't be read


def read_calls(tree: SpanTree, tools: ToolSpans) -> Iterator[tuple[Span, CallResult]]:
    """Yield the calls in order of time, each from the innermost span that has all of it."""
    models = tree.of_kind("model")
    results = {span.id: _read(span, "model") for span in models}
    has_no_text = all(read == [] for read in results.values())
    if has_no_text and (agents := list(_read_agent_spans(tree, tools))):
        yield from agents
        return
    outer = {span.id: [s.id for s in tree.above(span) if s.id in results] for span in models}
    readable = {name for name, read in results.items() if read and isinstance(read, list)}
    wrappers = {name for inner in readable for name in outer[inner]}
    # A span around several unreadable calls is not itself a call: it leaves out their steps.
    around = Counter(names[0] for name, names in outer.items() if names and results[name] != [])
    wrappers |= {name for name, count in around.items() if count > 1}
    innermost = readable - wrappers
    flattened: list[object] = []
    for span in models:
        read = results[span.id]
        if span.id in wrappers or not innermost.isdisjoint(outer[span.id]):
            continue
        if isinstance(read, Unreadable) and read.reason == "flattened":
            read = _read(span, "model", split=True)
        prompt = span.attributes.get("gen_ai.input.messages")
        if isinstance(read, Unreadable) and read.reason == "flattened":
            flattened.append(prompt)
        elif prompt and prompt in flattened:
            # A logger that prints a tool call as text also leaves it out of the next prompt.
            read = Unreadable("flattened", "its prompt lacks the tool calls that came before it")
        yield span, read or Unreadable("no_content", "a model was called, but no text was captured")


def _read(span: Span, kind: str, split: bool = False) -> CallResult:
    try:
        return read_span_call(span, kind, split)
    except PARSE_ERRORS as error:
        return error


def _read_agent_spans(tree: SpanTree, tools: ToolSpans) -> Iterator[tuple[Span, CallResult]]:
    """Fall back on agents' inputs and outputs, for a trace in which no model span has text."""
    taken: set[str] = set()
    for span in tree.ordered:
        kind = tree.kinds[span.id]
        if kind not in ("agent", "step") or any(s.id in taken for s in tree.above(span, True)):
            continue
        read = _read(span, kind)
        if read and isinstance(read, list):
            taken.add(span.id)
            try:
                tools.insert([tool for tool in tools.unused if tree.is_within(tool, span)], read[0])
            except PARSE_ERRORS as error:
                read = error
        if read:
            yield span, read
