"""What ingest found, and one conversation as it was understood, so that a misreading shows."""

from collections import Counter
from dataclasses import dataclass, field

from stemloop.chat.message_formats import as_text
from stemloop.formats.parsed_chat import ParsedChat
from stemloop.formats.scores import is_decisive, is_off_scale, is_user_rating
from stemloop.formats.verdicts import Verdict, reply_verdicts
from stemloop.records import Json
from stemloop.utils import secrets

COUNTED = ("follow_ups", "tool_calls", "corrections", "schemas", "unread_ratings", "off_scale")
MAX_NAMES = 100  # of each kind that are counted
SHOWN_MESSAGES, SHOWN_CHARS = 12, 160


@dataclass
class IngestSummary:
    """Each worker fills one for its batch, and they are added up in order."""

    counts: Counter[str] = field(default_factory=Counter)
    formats: Counter[str] = field(default_factory=Counter)
    tools: Counter[str] = field(default_factory=Counter)
    models: Counter[str] = field(default_factory=Counter)
    scores: Counter[str] = field(default_factory=Counter)
    unread: str | None = None  # the first rating that can't be read
    example: ParsedChat | None = None
    interest: int = -1

    def see(self, chat: ParsedChat, row: Json, feedback: str | None) -> None:
        seen = ["follow_ups" for m in chat.messages[chat.start :] if m["role"] == "user"]
        for index, verdict in _verdicts(chat).items():
            reply = chat.messages[index]
            known = reply.get("meta", {})
            seen += [verdict.kind, *["tool_calls"] * len(reply.get("tool_calls", ()))]
            if "correction" in known:
                seen.append("corrections")
            if "response_format" in known or "response_format" in chat.fields:
                seen.append("schemas")
            scores = known.get("scores", chat.scores)
            if scores and any(
                is_off_scale(*pair) and is_user_rating(pair[0]) for pair in scores.items()
            ):
                seen.append("off_scale")
            if verdict.reason == "unread_rating":
                seen.append("unread_ratings")
                self.unread = self.unread or f"{chat.meta['source']}: {verdict.detail}"
            if model := known.get("model") or chat.meta.get("model"):
                self.models[str(model)] += 1
        if row["scores"].get("feedback") is not None:
            seen.append("with_feedback")
        if feedback in row["scores"]:
            seen.append("named")
        self.counts.update(seen)
        self.scores.update(
            [name for name in row["scores"] if not is_decisive(name) and name != feedback]
        )
        self.formats[str(chat.meta["format"])] += 1
        self.tools.update([tool["function"]["name"] for tool in chat.tools])
        # The conversation that shows the most kinds of thing, and fits on the screen.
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

    def found(self) -> Json:
        kinds = ("approved", "bad", "masked", "unrated")
        return {
            "replies": sum(self.counts[kind] for kind in kinds),
            **{name: self.counts[name] for name in (*kinds, *COUNTED)},
            "tools": dict(self.tools.most_common()),
            "other_scores": dict(self.scores.most_common()),
            "models": dict(self.models.most_common()),
        }

    def shown(self) -> Json | None:
        """The example's last messages, each shortened to a line and without secrets."""
        if (chat := self.example) is None:
            return None
        found, lines = _verdicts(chat), []
        for index, message in enumerate(chat.messages):
            lines.append(line := {"role": message["role"], "text": _one_line(message)})
            verdict = found.get(index)
            if verdict and verdict.kind == "approved" and self.counts["off_scale"]:
                line["verdict"] = "rated"  # how many stars are good is not known yet
            elif verdict:
                line["verdict"] = verdict.kind + (f": {verdict.detail}" if verdict.detail else "")
            elif message["role"] == "assistant":
                line["verdict"] = "context"
            if correction := message.get("meta", {}).get("correction"):
                line["correction"] = _one_line(correction)
        shown: Json = secrets.redact(
            {
                "source": chat.meta["source"],
                "tools": [tool["function"]["name"] for tool in chat.tools],
                "earlier": max(len(lines) - SHOWN_MESSAGES, 0),
                "messages": lines[-SHOWN_MESSAGES:],
            }
        )
        for line in shown["messages"]:
            for key, text in line.items():  # only now: half a key would not be known as one
                line[key] = text if len(text) <= SHOWN_CHARS else text[: SHOWN_CHARS - 3] + "..."
        return shown


def add_counts(own: Counter[str], more: Counter[str]) -> None:
    for name, count in more.items():
        if name in own or len(own) < MAX_NAMES:
            own[name] += count


def _verdicts(chat: ParsedChat) -> dict[int, Verdict]:
    return reply_verdicts(chat.messages, chat.start, chat.scores, {}, chat.passed, chat.status)


def _one_line(message: Json) -> str:
    calls = (call["function"] for call in message.get("tool_calls", ()))
    said = [message["content"], *(f"-> {f['name']}({as_text(f['arguments'])})" for f in calls)]
    return " ".join(" ".join(text[:2000] for text in said).split())
