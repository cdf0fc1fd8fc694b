"""Counting what ingest found, and previewing one conversation so that a misreading shows."""

from collections import Counter
from dataclasses import dataclass, field

from stemloop.chat.message_formats import as_text
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.formats.scores import is_decisive, is_off_scale, is_user_rating
from stemloop.formats.verdicts import Verdict, reply_verdicts
from stemloop.records import Json
from stemloop.utils import secrets

COUNTED = ("follow_ups", "tool_calls", "corrections", "schemas", "unread_ratings", "off_scale")
MAX_NAMES = 100  # distinct tools, models, scores or fields that are counted
SHOWN_MESSAGES, SHOWN_CHARS = 12, 160


@dataclass
class IngestSummary:
    """Counts for the summary. Each worker fills one for its batch, and they are added in order."""

    counts: Counter[str] = field(default_factory=Counter)
    formats: Counter[str] = field(default_factory=Counter)
    tools: Counter[str] = field(default_factory=Counter)
    models: Counter[str] = field(default_factory=Counter)
    scores: Counter[str] = field(default_factory=Counter)
    unread: str | None = None  # the first rating that can't be read
    example: ParsedChat | None = None
    interest: int = -1  # how good an example it is

    def count(self, chat: ParsedChat, row: Json, feedback: str | None) -> None:
        seen = ["follow_ups" for m in chat.messages[chat.start :] if m["role"] == "user"]
        for index, verdict in _verdicts(chat).items():
            reply = chat.messages[index]
            meta = reply.get("meta", {})
            seen += [verdict.kind, *["tool_calls"] * len(reply.get("tool_calls", ()))]
            if "correction" in meta:
                seen.append("corrections")
            if "response_format" in meta or "response_format" in chat.fields:
                seen.append("schemas")
            scores = meta.get("scores", chat.scores)
            if scores and any(is_off_scale(k, v) and is_user_rating(k) for k, v in scores.items()):
                seen.append("off_scale")
            if verdict.reason == "unread_rating":
                seen.append("unread_ratings")
                self.unread = self.unread or f"{chat.meta['source']}: {verdict.detail}"
            if model := meta.get("model") or chat.meta.get("model"):
                self.models[str(model)] += 1
        if row["scores"].get("feedback") is not None:
            seen.append("with_feedback")
        if feedback in row["scores"]:
            seen.append("named")
        self.counts.update(seen)
        self.scores.update([k for k in row["scores"] if not is_decisive(k) and k != feedback])
        self.formats[str(chat.meta["format"])] += 1
        self.tools.update([tool["function"]["name"] for tool in chat.tools])
        # The example is the conversation with the most kinds of feature that fits on the screen.
        fits = chat.status == "ok" and len(chat.messages) <= SHOWN_MESSAGES
        if (interest := len(set(seen)) + 3 * fits) > self.interest:
            self.example, self.interest = chat, interest

    def add(self, other: "IngestSummary") -> None:
        self.counts.update(other.counts)
        self.formats.update(other.formats)
        add_counts(self.tools, other.tools)
        add_counts(self.models, other.models)
        add_counts(self.scores, other.scores)
        self.unread = self.unread or other.unread
        if other.interest > self.interest:
            self.example, self.interest = other.example, other.interest

    def totals(self) -> Json:
        kinds = ("approved", "bad", "masked", "unrated")
        return {
            "replies": sum(self.counts[kind] for kind in kinds),
            **{name: self.counts[name] for name in (*kinds, *COUNTED)},
            "tools": dict(self.tools.most_common()),
            "other_scores": dict(self.scores.most_common()),
            "models": dict(self.models.most_common()),
        }

    def preview(self) -> Json | None:
        """The example's last messages, each cut to one line, with secrets removed."""
        if (chat := self.example) is None:
            return None
        verdicts, lines = _verdicts(chat), []
        for index, message in enumerate(chat.messages):
            lines.append(line := {"role": message["role"], "text": _one_line(message)})
            verdict = verdicts.get(index)
            if verdict and verdict.kind == "approved" and self.counts["off_scale"]:
                line["verdict"] = "rated"  # how many stars are good is not known yet
            elif verdict:
                line["verdict"] = verdict.kind + (f": {verdict.detail}" if verdict.detail else "")
            elif message["role"] == "assistant":
                line["verdict"] = "context"
            if correction := message.get("meta", {}).get("correction"):
                line["correction"] = _one_line(correction)
        tools = [tool["function"]["name"] for tool in chat.tools]
        earlier = max(len(lines) - SHOWN_MESSAGES, 0)
        about = {"source": chat.meta["source"], "tools": tools, "earlier": earlier}
        preview: Json = secrets.redact(about | {"messages": lines[earlier:]})
        for line in preview["messages"]:
            for key, text in line.items():  # after redaction, which would miss half a key
                line[key] = text if len(text) <= SHOWN_CHARS else text[: SHOWN_CHARS - 3] + "..."
        return preview


def add_counts(total: Counter[str], more: Counter[str]) -> None:
    for name, count in more.items():
        if name in total or len(total) < MAX_NAMES:
            total[name] += count


def _verdicts(chat: ParsedChat) -> dict[int, Verdict]:
    return reply_verdicts(chat.messages, chat.start, chat.scores, {}, chat.passed, chat.status)


def _one_line(message: Json) -> str:
    calls = (call["function"] for call in message.get("tool_calls", ()))
    texts = [message["content"], *(f"-> {f['name']}({as_text(f['arguments'])})" for f in calls)]
    return " ".join(" ".join(text[:2000] for text in texts).split())
