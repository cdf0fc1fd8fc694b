"""Rebuilding the conversations of one trace from its spans, which may come in any order."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stemloop.chat.message_formats import first_value, parse_if_json
from stemloop.data.ingest.spans.attributes import THREAD_KEYS, read_span_call, request_parameters
from stemloop.data.ingest.spans.feedback import Reply, TraceFeedback, find_evaluations, is_output
from stemloop.data.ingest.spans.span import Span
from stemloop.data.ingest.spans.tool_results import ToolSpans
from stemloop.data.ingest.spans.tree import SpanTree
from stemloop.errors import Unreadable
from stemloop.formats.feedback import EVALUATION_EVENT
from stemloop.formats.parsed_chat import (
    PARSE_ERRORS,
    ParsedChat,
    count_system,
    extend_chat,
    message_meta,
    prepend_history,
    signature,
)
from stemloop.records import Json

MAX_OPEN_CHAINS = 200  # each call is compared with this many of its trace's conversations
UNFINISHED = "the call that came next in its trace could not be read"
CallResult = list[ParsedChat] | Exception  # a chat for each choice, or why it can't be read


@dataclass
class _Chain:
    """A conversation that is being built from successive model calls."""

    chat: ParsedChat
    spans: set[str]  # the ids of its calls' spans and of their ancestors
    signatures: list[bytes]
    owners: tuple[Any, Any]  # its thread and its session, where they are known
    last: Span  # of its latest call
    # The spans that logged each reply, by the reply's index after the system messages.
    reply_spans: dict[int, list[Span]] = field(default_factory=dict)
    gap: bool = False  # a call that came after it was lost
    incremental: bool = False  # its calls were logged with only the newest messages


def _first_attribute(spans: list[Span], name: str) -> Any:
    return parse_if_json(next(filter(None, (span.attributes.get(name) for span in spans)), None))


def _record_reply_spans(chain: _Chain, call: ParsedChat, span: Span) -> None:
    known, head = chain.chat.messages, count_system(call.messages)
    shift = 0 if known is call.messages else count_system(known) - head
    for index in range(call.start, min(len(call.messages), len(known) - shift)):
        if known[index + shift]["role"] == "assistant":
            chain.reply_spans.setdefault(index - head, []).append(span)


class RebuiltTrace:
    """The `chats` of one trace, and the spans that were `refused`, each with its error."""

    def __init__(self, pieces: list[Span]) -> None:
        self.tree = SpanTree(pieces)
        self.tools = ToolSpans(self.tree.of_kind("tool"))
        self.chains: list[_Chain] = []
        self.lost: list[Span] = []
        self.refused: list[tuple[Span, Exception]] = []
        self.notes: list[tuple[str, Json]] = []  # evaluations for other traces, by response id

        for span, calls in _read_calls(self.tree, self.tools):
            if isinstance(calls, Exception):
                self._set_aside(span, calls)
                if self.chains and not span.error:  # the next call can't be assumed to follow it
                    self.chains[-1].gap = True
            else:
                for index, chat in enumerate(calls):
                    self._add(span, chat, is_extra_choice=index > 0)
        self._mark_unfinished()
        session = _first_attribute(self.tree.ordered, "session.id")
        user = _first_attribute(self.tree.ordered, "user.id")
        for chain in self.chains:
            chat = chain.chat
            chat.messages += self.tools.results(chat.messages)
            chat.user = chat.user or user
            if chain.owners[1] or session:
                chat.meta["session"] = chain.owners[1] or session
        self._attach_feedback()
        if not (self.chains or self.refused or self.notes):
            span = self.tree.ordered[0]
            error = Unreadable("no_model_call", f"no span of {span.trace} calls a model")
            self.refused.append((span, error))
        self.chats = [chain.chat for chain in self.chains]

    def _set_aside(self, span: Span, error: Exception) -> None:
        self.refused.append((span, error))
        self.lost.append(span)

    def _mark_unfinished(self) -> None:
        """If a later call was lost, "Let me look that up" must not count as a final answer."""
        tree = self.tree
        order = {span.id: index for index, span in enumerate(tree.ordered)} if self.lost else {}
        for span in self.lost:
            peers = [c for c in self.chains if tree.caller(c.last) == tree.caller(span)]
            if not peers:
                continue
            chain = max(peers, key=lambda chain: order[chain.last.id])
            last_message = chain.chat.messages[-1]
            if order[chain.last.id] < order[span.id] and not is_output(tree, last_message):
                chain.chat.status = "error"
                chain.chat.meta.setdefault("error", UNFINISHED)

    def _attach_feedback(self) -> None:
        if not (found := list(find_evaluations(self.tree))):
            return
        replies = [
            Reply(chain.chat, count_system(chain.chat.messages) + place, spans)
            for chain in self.chains
            for place, spans in chain.reply_spans.items()
        ]
        replies.sort(key=lambda reply: reply.spans[0].time or 0)
        found.sort(key=lambda pair: pair[1].get("time") or 0)
        found.sort(key=lambda pair: "expected" in pair[1])  # ratings before corrections
        feedback = TraceFeedback(self.tree, replies, self.lost)
        for span, note in found:
            try:
                if not feedback.give(span, note):
                    self.notes.append((note["gen_ai.response.id"], note))
            except PARSE_ERRORS as error:
                # Only the evaluation is set aside, so the span's thread has no gap.
                bare = Span(span.trace, span.id, format=span.format, where=span.where)
                bare.events.append([0, EVALUATION_EVENT, note])
                self.refused.append((bare, error))

    def _add(self, span: Span, chat: ParsedChat, is_extra_choice: bool) -> None:
        """Add a call to the conversation that it repeats or continues, or start a new one."""
        above = list(self.tree.above(span))
        family = {span.id, *(outer.id for outer in self.tree.above(span, past_tools=True))}
        family.add(span.parent or span.id)  # which may not have been exported
        self._inherit(chat, above)
        signatures = [signature(message) for message in chat.messages]
        owners = chat.thread, _first_attribute([span, *above], "session.id")
        if is_extra_choice:
            chat.responses = []
        for chain in () if is_extra_choice else self.chains[: -MAX_OPEN_CHAINS - 1 : -1]:
            others = any(a and b and a != b for a, b in zip(owners, chain.owners, strict=True))
            if others and set(chat.responses).isdisjoint(chain.chat.responses):
                continue
            if self._repeats(chain, chat, signatures):
                chain.spans |= family
                chain.chat.tools = chain.chat.tools or chat.tools
                _record_reply_spans(chain, chat, span)
                return
            known = len(chain.signatures)
            if known <= chat.start and signatures[:known] == chain.signatures:
                if chain.chat.start < len(chain.signatures):  # so its client keeps the history
                    chain.chat.thread = None
                chain.signatures = signatures
            elif self._follows(chain, chat, span):
                if chat.start == count_system(chat.messages):
                    if not (results := self.tools.results(chain.chat.messages)):
                        continue
                    chat.messages[chat.start : chat.start] = results
                    chat.start += len(results)
                prepend_history(chat, chain.chat.messages)
                chain.signatures, chain.incremental = list(map(signature, chat.messages)), True
            else:
                continue
            extend_chat(chain.chat, chat)
            _record_reply_spans(chain, chat, span)
            chain.spans |= family
            chain.last, chain.gap = span, False
            return
        if chat.start == count_system(chat.messages) and not chat.previous:
            error = Unreadable("no_prompt", "a reply was captured, but not what it answers")
            self._set_aside(span, error)
            return
        chat.id = f"{span.trace}/{span.id}" if self.chains else span.trace
        self.chains.append(_Chain(chat, family, signatures, owners, span))
        _record_reply_spans(self.chains[-1], chat, span)

    def _inherit(self, chat: ParsedChat, above: list[Span]) -> None:
        """Copy the instructions and tools from an agent's span if the model's span lacks them."""
        for outer in above:
            if not str(thread := first_value(outer.attributes, *THREAD_KEYS)).startswith("resp_"):
                chat.thread = chat.thread or thread
            if "ai.schema" in outer.attributes and chat.replies:
                response_format = request_parameters(outer.attributes).get("response_format")
                message_meta(chat.replies[-1]).setdefault("response_format", response_format)
            lacks = not count_system(chat.messages) or not chat.tools
            if lacks and self.tree.kinds[outer.id] in ("agent", "model"):
                try:
                    calls = read_span_call(outer, "agent")
                except PARSE_ERRORS:
                    continue
                questions = [m for m in chat.messages[: chat.start] if m["role"] == "user"]
                if calls and questions and questions[-1] in calls[0].messages:
                    chat.tools = chat.tools or calls[0].tools
                    if not count_system(chat.messages):
                        head = count_system(calls[0].messages)
                        chat.messages[:0] = calls[0].messages[:head]
                        chat.start += head
        if chat.thread:
            chat.meta["session"] = chat.thread
        # Later calls of the same conversation lack the instructions too.
        if self.chains and chat.start and chat.messages[0]["role"] != "system":
            known = self.chains[0].chat.messages
            head = count_system(known)
            if head and chat.messages[0] == known[head] and chat.start > 1:
                chat.messages[:0] = known[:head]
                chat.start += head

    def _repeats(self, chain: _Chain, chat: ParsedChat, signatures: list[bytes]) -> bool:
        """Whether a second instrumentation logged a call that the conversation already has."""
        if chat.responses and chain.chat.responses:
            same = chat.responses[0] in chain.chat.responses
            return same and chat.start < len(signatures) and signatures[-1] in chain.signatures
        return chat.start < len(signatures) and chain.signatures[: len(signatures)] == signatures

    def _follows(self, chain: _Chain, chat: ParsedChat, span: Span) -> bool:
        """Whether a call that has only the newest messages, or none, continues this chain."""
        if chat.previous and chain.chat.responses:
            return chat.previous == chain.chat.responses[-1]
        history, head = chain.chat.messages, count_system(chat.messages)
        newest, calls = chat.messages[head : chat.start], history[-1].get("tool_calls", ())
        ids = {call.get("id") for call in calls}
        if newest and newest[0]["role"] == "tool" and newest[0].get("tool_call_id") in ids - {None}:
            return True
        if chain.gap or not (span.parent is None or span.parent in chain.spans):
            return False
        if not calls:
            same = not head or chat.messages[:head] == history[:head]
            return chain.incremental and same and [m["role"] for m in newest] == ["user"]
        if newest and newest[0]["role"] == "tool":
            return None in ids or "tool_call_id" not in newest[0]
        return not newest or signature(newest[0]) == chain.signatures[-1]


def _read_calls(tree: SpanTree, tools: ToolSpans) -> Iterator[tuple[Span, CallResult]]:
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
