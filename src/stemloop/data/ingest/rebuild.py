"""The conversations of one trace, from its spans in any order."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from stemloop.chat.dialects import first, unpacked
from stemloop.data.ingest.conventions import THREADS, calls_of, kind_of
from stemloop.data.ingest.spans import Span
from stemloop.data.ingest.tool_spans import ToolSpans
from stemloop.errors import Unreadable
from stemloop.formats.feedback import EVALUATION, attach, event_feedback
from stemloop.formats.parts import MALFORMED, Part, complete, extend, preamble, signature
from stemloop.records import Json

DETAILS = "gen_ai.client.inference.operation.details"
MAX_OPEN = 200  # the conversations of one trace that a call is compared with


@dataclass
class _Chain:
    part: Part
    spans: set[str]
    said: list[bytes]
    owners: tuple[Any, Any]  # its thread and its session, where they are known
    gap: bool = False  # a call that came after it was lost
    piecemeal: bool = False  # its calls were logged with only the newest messages


@dataclass
class Rebuilt:
    parts: list[Part] = field(default_factory=list)
    refused: list[tuple[Span, Exception]] = field(default_factory=list)
    # Evaluations of responses that lie in other traces.
    notes: list[tuple[str, Json]] = field(default_factory=list)


def rebuild(pieces: list[Span]) -> Rebuilt:
    return _Trace(pieces).rebuild()


def _merged(pieces: list[Span]) -> dict[str, Span]:
    spans: dict[str, Span] = {}
    for piece in pieces:
        if (span := spans.setdefault(piece.id, piece)) is not piece:
            for key, value in piece.attributes.items():
                old = span.attributes.get(key)
                cut = isinstance(old, str) and isinstance(value, str) and old.startswith(value)
                if value is not None and not cut:
                    span.attributes[key] = value
            span.events += [event for event in piece.events if event not in span.events]
            span.parent, span.error = span.parent or piece.parent, span.error or piece.error
            span.time = min(filter(None, (span.time, piece.time)), default=None)
            span.lossy |= piece.lossy
    for span in spans.values():
        if span.events:
            span.events.sort(key=lambda event: event[0] or 0)
            span.time = span.time or span.events[0][0] or None
            for _, name, attributes in span.events:
                if name == DETAILS:
                    span.attributes |= attributes
    return spans


def _session(spans: list[Span]) -> Any:
    return unpacked(next(filter(None, (s.attributes.get("session.id") for s in spans)), None))


class _Trace:
    def __init__(self, pieces: list[Span]) -> None:
        self.spans = _merged(pieces)
        self.ordered = sorted(self.spans.values(), key=lambda span: span.time or 0)
        self.kinds = {span.id: kind_of(span) for span in self.ordered}
        self.tools = ToolSpans([span for span in self.ordered if self.kinds[span.id] == "tool"])
        self.chains: list[_Chain] = []
        self.result = Rebuilt()

    def rebuild(self) -> Rebuilt:
        for span, calls in self._calls():
            for index, part in enumerate(calls):
                self._add(span, part, alone=index > 0)
            if not calls and self.chains:  # what follows can't be taken to follow the last
                self.chains[-1].gap = True
        for chain in self.chains:
            chain.part.messages += self.tools.results(chain.part.messages)
        self._label()
        if not (self.chains or self.result.refused or self.result.notes):
            error = Unreadable("no_model_call", f"no span of {self.ordered[0].trace} calls a model")
            self.result.refused.append((self.ordered[0], error))
        return self.result

    def _above(self, span: Span, past_tools: bool = False) -> Iterator[Span]:
        """A model that a tool calls is in another conversation than those above the tool."""
        for _ in self.spans:  # ids may form a ring
            if not span.parent or span.parent not in self.spans:
                return
            span = self.spans[span.parent]
            if self.kinds[span.id] == "tool" and not past_tools:
                return
            yield span

    def _calls(self) -> Iterator[tuple[Span, list[Part]]]:
        """Each call once, from the innermost span that holds it. None stand for a lost one."""
        models = [span for span in self.ordered if self.kinds[span.id] == "model"]
        read: dict[str, list[Part]] = {}
        failed: dict[str, Exception] = {}
        for span in models:
            try:
                if calls := calls_of(span, "model"):
                    read[span.id] = calls
            except MALFORMED as error:
                failed[span.id] = error
        if not read and not failed and (agents := list(self._agents())):
            yield from agents
            return
        wrappers = {outer.id for s in models if s.id in read for outer in self._above(s)}
        innermost = read.keys() - wrappers
        for span in models:
            if span.id in wrappers:
                continue
            if span.id in read:
                yield span, read[span.id]
            elif not any(outer.id in innermost for outer in self._above(span)):
                silent = Unreadable("no_content", "a model was called, but no text was captured")
                self.result.refused.append((span, failed.get(span.id, silent)))
                if not span.error:
                    yield span, []

    def _agents(self) -> Iterator[tuple[Span, list[Part]]]:
        """Where no model's span has text, an agent's own input and output are all there is."""
        taken: set[str] = set()
        for span in self.ordered:
            kind = self.kinds[span.id]
            if kind not in ("agent", "step") or any(s.id in taken for s in self._above(span, True)):
                continue
            try:
                if calls := calls_of(span, kind):
                    taken.add(span.id)
                    own = [tool for tool in self.tools.unused if span in self._above(tool)]
                    self.tools.insert(own, calls[0])
                    yield span, calls
            except MALFORMED as error:
                self.result.refused.append((span, error))

    def _add(self, span: Span, part: Part, alone: bool) -> None:
        above = list(self._above(span))
        family = {span.id, *(outer.id for outer in self._above(span, past_tools=True))}
        self._inherit(part, above)
        own = [signature(message) for message in part.messages]
        owners = part.thread, _session([span, *above])
        if alone:
            part.responses = []
        for chain in () if alone else self.chains[: -MAX_OPEN - 1 : -1]:
            others = any(a and b and a != b for a, b in zip(owners, chain.owners, strict=True))
            if others and set(part.responses).isdisjoint(chain.part.responses):
                continue
            if self._repeats(chain, part, own):
                chain.spans |= family
                chain.part.tools = chain.part.tools or part.tools
                return
            if len(chain.said) <= part.start and own[: len(chain.said)] == chain.said:
                if chain.part.start < len(chain.said):  # so its client keeps the history
                    chain.part.thread = None
                chain.said = own
            elif self._follows(chain, part, span):
                if part.start == preamble(part.messages):
                    if not (results := self.tools.results(chain.part.messages)):
                        continue
                    part.messages[part.start : part.start] = results
                    part.start += len(results)
                complete(part, chain.part.messages)
                chain.said, chain.piecemeal = [signature(m) for m in part.messages], True
            else:
                continue
            extend(chain.part, part)
            chain.spans |= family
            chain.gap = False
            return
        if part.start == preamble(part.messages) and not part.previous:
            error = Unreadable("no_prompt", "a reply was captured, but not what it answers")
            self.result.refused.append((span, error))
            return
        part.id = f"{span.trace}/{span.id}" if self.chains else span.trace
        self.chains.append(_Chain(part, family, own, owners))

    def _inherit(self, part: Part, above: list[Span]) -> None:
        """An agent's span may hold the instructions and tools that its model's span leaves out."""
        for outer in above:
            if not str(thread := first(outer.attributes, *THREADS)).startswith("resp_"):
                part.thread = part.thread or thread
            lacks = not preamble(part.messages) or not part.tools
            if lacks and self.kinds[outer.id] in ("agent", "model"):
                try:
                    calls = calls_of(outer, "agent")
                except MALFORMED:
                    continue
                asked = [m for m in part.messages[: part.start] if m["role"] == "user"]
                if calls and asked and asked[-1] in calls[0].messages:
                    part.tools = part.tools or calls[0].tools
                    if not preamble(part.messages):
                        head = preamble(calls[0].messages)
                        part.messages[:0] = calls[0].messages[:head]
                        part.start += head
        if part.thread:
            part.meta["session"] = part.thread
        # Later calls of that conversation lack them too.
        if self.chains and not preamble(part.messages) and part.start:
            known = self.chains[0].part.messages
            head = preamble(known)
            if head and part.messages[0] == known[head] and part.start > 1:
                part.messages[:0] = known[:head]
                part.start += head

    def _repeats(self, chain: _Chain, part: Part, own: list[bytes]) -> bool:
        """Whether a second instrumentation logged a call that the conversation already has."""
        if part.responses and chain.part.responses:
            same = part.responses[0] in chain.part.responses
            return same and part.start < len(own) and own[-1] in chain.said
        return part.start < len(own) and chain.said[: len(own)] == own

    def _follows(self, chain: _Chain, part: Part, span: Span) -> bool:
        """Whether a call that holds only the newest messages, or none, carries on from here."""
        if part.previous and chain.part.responses:
            return part.previous == chain.part.responses[-1]
        history, head = chain.part.messages, preamble(part.messages)
        newest, calls = part.messages[head : part.start], history[-1].get("tool_calls", ())
        ids = {call.get("id") for call in calls}
        if newest and newest[0]["role"] == "tool" and newest[0].get("tool_call_id") in ids - {None}:
            return True
        if chain.gap or not (span.parent is None or span.parent in chain.spans):
            return False
        if not calls:
            same = not head or part.messages[:head] == history[:head]
            return chain.piecemeal and same and [m["role"] for m in newest] == ["user"]
        if newest and newest[0]["role"] == "tool":
            return None in ids or "tool_call_id" not in newest[0]
        return not newest or signature(newest[0]) == chain.said[-1]

    def _label(self) -> None:
        common = _session(self.ordered)
        for chain in self.chains:
            if session := chain.owners[1] or common:
                chain.part.meta["session"] = session
            self.result.parts.append(chain.part)
        for span in self.ordered:
            notes = [attributes for _, name, attributes in span.events if name == EVALUATION]
            if "gen_ai.evaluation.name" in span.attributes:
                notes.append(span.attributes)
            for note in notes:
                if response := note.get("gen_ai.response.id"):
                    chains = [c for c in self.chains if response in c.part.responses]
                    if not chains and not any(span.id in c.spans for c in self.chains):
                        self.result.notes.append((response, note))
                        continue
                else:
                    chains = []
                for chain in (
                    chains or [c for c in self.chains if span.id in c.spans] or self.chains
                ):
                    attach(chain.part, chain.part.replies, event_feedback(note))
