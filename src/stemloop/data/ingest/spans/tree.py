"""The spans of one trace as a tree, after merging the pieces of each span."""

from collections.abc import Iterator

from stemloop.data.ingest.spans.app_insights import join_content
from stemloop.data.ingest.spans.attributes import span_kind
from stemloop.data.ingest.spans.span import Span

# Events whose attributes are really the span's: OpenTelemetry's, and OpenLIT's older two.
ATTRIBUTE_EVENTS = {
    "gen_ai.client.inference.operation.details",
    "gen_ai.content.prompt",
    "gen_ai.content.completion",
}


class SpanTree:
    def __init__(self, pieces: list[Span]) -> None:
        self.spans = _merge_pieces(pieces)
        self.ordered = sorted(self.spans.values(), key=lambda span: span.time or 0)
        self.kinds = {span.id: span_kind(span) for span in self.ordered}

    def of_kind(self, kind: str) -> list[Span]:
        return [span for span in self.ordered if self.kinds[span.id] == kind]

    def above(self, span: Span, past_tools: bool = False) -> Iterator[Span]:
        """A span's ancestors. They stop at a tool, whose calls are a separate conversation."""
        for _ in self.spans:  # bounded, since ids may form a cycle
            if not span.parent or span.parent not in self.spans:
                return
            span = self.spans[span.parent]
            if self.kinds[span.id] == "tool" and not past_tools:
                return
            yield span

    def is_within(self, span: Span, outer: Span) -> bool:
        return any(found is outer for found in self.above(span))

    def caller(self, span: Span) -> str | None:
        """The id of the nearest agent or tool above it."""
        outer = self.above(span, past_tools=True)
        return next((s.id for s in outer if self.kinds[s.id] in ("agent", "tool")), None)


def _merge_pieces(pieces: list[Span]) -> dict[str, Span]:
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
            span.end = span.end or piece.end
            span.lossy |= piece.lossy
    if any(span.format == "appinsights" for span in spans.values()):
        join_content(spans)
    for span in spans.values():
        if span.events:
            span.events.sort(key=lambda event: event[0] or 0)
            span.time = span.time or span.events[0][0] or None
            for _, name, attributes in span.events:
                if name in ATTRIBUTE_EVENTS:
                    span.attributes |= attributes
    return spans
