"""Attaching a trace's scores, labels and corrections to the replies that they are about."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from stemloop.chat.message_formats import first_value, parse_if_json
from stemloop.data.ingest.spans.content import INPUT_KEYS, OUTPUT_KEYS
from stemloop.data.ingest.spans.span import Span
from stemloop.data.ingest.spans.tree import SpanTree
from stemloop.errors import Unreadable
from stemloop.formats.feedback import (
    EVALUATION_EVENT,
    Feedback,
    attach_feedback,
    feedback_from_event,
)
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.records import Json

TRACE_INPUTS = ("langfuse.trace.input", *INPUT_KEYS, "input.value", "gen_ai.input.messages")
TRACE_OUTPUTS = ("langfuse.trace.output", *OUTPUT_KEYS, "output.value", "gen_ai.output.messages")
RESPONSE = "gen_ai.response.id"
MAX_DEPTH = 8  # how deep in a trace's input or output a message's text is looked for


@dataclass(frozen=True, slots=True)
class Reply:
    """An assistant message, and the spans that logged the call which made it."""

    chat: ParsedChat
    index: int
    spans: list[Span]

    @property
    def message(self) -> Json:
        return self.chat.messages[self.index]

    @property
    def question(self) -> str:
        earlier = reversed(self.chat.messages[: self.index])
        return next((message["content"] for message in earlier if message["role"] == "user"), "")


def find_evaluations(tree: SpanTree) -> Iterator[tuple[Span, Json]]:
    for span in tree.ordered:
        yield from ((span, note) for _, name, note in span.events if name == EVALUATION_EVENT)
        if "gen_ai.evaluation.name" in span.attributes:
            yield span, span.attributes


class TraceFeedback:
    """`replies` are in order of time. `lost` are the calls that could not be read."""

    def __init__(self, tree: SpanTree, replies: list[Reply], lost: list[Span]) -> None:
        self.tree, self.replies, self.lost = tree, replies, lost
        self.beneath: dict[str | None, list[Reply]] = {"": replies}
        for reply in replies:
            for name in self._with_ancestors(reply.spans):
                self.beneath.setdefault(name, []).append(reply)
        # An agent's span may have a response id of its own.
        self.responses = {
            response: (span, self.beneath[span.id])
            for span in tree.ordered
            if span.id in self.beneath and (response := span.attributes.get(RESPONSE))
        }
        for reply in replies:
            if response := reply.message.get("meta", {}).get("id"):
                self.responses[response] = reply.spans[0], [reply]

    def _with_ancestors(self, spans: list[Span]) -> set[str | None]:
        """The ids of the spans and their ancestors, including a parent that was not exported."""
        found = [s for span in spans for s in (span, *self.tree.above(span, past_tools=True))]
        return {name for span in found for name in (span.id, span.parent) if name}

    def give(self, span: Span, note: Json) -> bool:
        """Attach an evaluation. False if it names a response that may be in another trace."""
        if (response := note.get(RESPONSE)) in self.responses:
            span, replies = self.responses[response]
        elif response:
            replies = self.beneath.get(span.id or None, [])
            if not replies or any("id" in reply.message.get("meta", ()) for reply in replies):
                return False
        elif not (replies := self._replies_under(span)):
            what = f"the span {span.id}" if span.id else f"the trace {span.trace}"
            raise Unreadable("unpaired", f"it scores {what}, of which no reply was read")
        self._attach(span, replies, feedback_from_event(note))
        return True

    def _replies_under(self, span: Span) -> list[Reply]:
        """A step with no reply of its own, such as a parser, takes those of its parent."""
        kinds = self.tree.kinds
        for outer in (span, *self.tree.above(span, past_tools=True)):
            if outer.id in self.beneath or kinds[outer.id] in ("tool", "other", "model"):
                return self.beneath.get(outer.id, [])
        # An event may name a span of the web server, which an export of GenAI spans leaves out.
        return self.replies if span.format in ("otel", "appinsights") else []

    def _attach(self, span: Span, replies: list[Reply], feedback: Feedback) -> None:
        """Scores go to final answers only, since the tool-calling steps before them inherit."""
        is_for_final = feedback.correction or feedback.info
        final = self._final(span, replies) if is_for_final else None
        last = {id(reply.chat): reply for reply in replies}
        for reply in replies:
            is_answer = "tool_calls" not in reply.message or reply is last[id(reply.chat)]
            if reply is final:
                attach_feedback(reply.chat, [reply.message], feedback)
            elif is_answer or feedback.masked:
                scores_only = replace(feedback, correction=None, info={})
                attach_feedback(reply.chat, [reply.message], scores_only)

    def _final(self, span: Span, replies: list[Reply]) -> Reply:
        """The reply that the user saw, as opposed to that of a guardrail or a title generator."""
        outermost = [r for r in replies if not self._is_in_tool(r.spans[0], span)] or replies
        answers = list({id(reply.chat): reply for reply in outermost}.values())
        lost = [s for s in self.lost if not span.id or span.id in self._with_ancestors([s])]
        may_be_lost = any(not self._is_in_tool(call, span) for call in lost)
        if len(answers) > 1 or may_be_lost:
            shown = [r for r in answers if is_output(self.tree, r.message, span)]
            answers = shown if shown or may_be_lost else answers
        if len(answers) > 1:
            inputs = _values(self.tree, span, TRACE_INPUTS)
            answers = [r for r in answers if _contains(inputs, r.question)] or answers
        if len(answers) != 1:
            cause = "it labels or corrects a final reply, but the trace does not tell which that is"
            raise Unreadable("unpaired", cause)
        return answers[0]

    def _is_in_tool(self, call: Span, within: Span) -> bool:
        for outer in self.tree.above(call, past_tools=True):
            if outer is within or self.tree.kinds[outer.id] == "tool":
                return outer is not within
        return False


def is_output(tree: SpanTree, message: Json, span: Span | None = None) -> bool:
    """Whether the reply is what the span returned, or else what the trace did."""
    return _contains(_values(tree, span, TRACE_OUTPUTS), message["content"])


def _values(tree: SpanTree, span: Span | None, names: tuple[str, ...]) -> list[Any]:
    if span and (value := first_value(span.attributes, *names)) is not None:
        return [value]
    roots = [s for s in tree.ordered if not s.parent or s.parent not in tree.spans]
    # A model call at the top level does not stand for the whole trace.
    return [first_value(s.attributes, *names) for s in roots if tree.kinds[s.id] != "model"]


def _contains(value: Any, text: str) -> bool:
    """Whether `text`, or the JSON that it parses to, is `value` or is nested in it."""
    wanted = parse_if_json(text.strip())

    def search(item: Any, depth: int) -> bool:
        item = parse_if_json(parse_if_json(item))
        if (item.strip() if isinstance(item, str) else item) == wanted:
            return True
        inner = item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
        return depth < MAX_DEPTH and any(search(each, depth + 1) for each in inner)

    return bool(wanted) and search(value, 0)
