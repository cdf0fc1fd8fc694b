"""Each model family's way of marking its reasoning, translated to and from <think> tags.

In Stemloop's messages, reasoning is always in <think> tags at the start of the content, or in
`reasoning_content`. So rewards, graders and the server need to know only that one form.
"""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from stemloop.records import Json, split_reasoning

OPEN, CLOSE = "<think>", "</think>"
PREFILL_TOKENS = 32  # enough of a prompt's end to hold an empty block of reasoning


def reasoning_and_answer(text: str) -> tuple[str, str]:
    """Split a reply, or its start. Only a reply that opens with the tag has reasoning."""
    if not text.lstrip().startswith(OPEN):
        return "", text
    reasoning, answer = split_reasoning(text)
    return reasoning.lstrip().removeprefix(OPEN).removesuffix(CLOSE).strip(), answer.lstrip()


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning between an opening and a closing tag.

    `markers` are the tokens that `read` looks for. The same text in plain tokens is no marker.
    """

    name: str
    opening: str
    closing: str
    markers: tuple[str, ...] = ()
    layout: str = "{}{}{}"  # the usual whitespace around the tags

    def write(self, reasoning: str) -> str:
        return self.layout.format(self.opening, reasoning, self.closing)

    def read(self, pieces: Iterable[str]) -> str:
        """A reply, or its start, with <think> tags. `pieces` are its text, marker, text, ..."""
        thoughts, answer, is_open = list[str](), "", False
        label = self.opening.removeprefix(self.markers[0])
        for marker, text in _sections(pieces):
            if marker == self.markers[0]:
                thoughts.append("" if label.startswith(text) else text.removeprefix(label))
            else:  # a closing tag with no opening one also ends reasoning
                answer += CLOSE * bool(marker and answer and not is_open) + text
            is_open = marker == self.markers[0]
        return _in_think_tags(thoughts, answer, is_open)

    def read_text(self, text: str) -> str:
        """Like `read`, for a format without markers."""
        return text

    def split(self, message: Json) -> tuple[str, str]:
        """The reasoning that has to be put in this format, and the rest of the content."""
        if self.opening != OPEN and not message.get("reasoning_content"):
            reasoning, answer = reasoning_and_answer(message["content"])
            return (reasoning, answer) if reasoning else ("", message["content"])
        return message.get("reasoning_content") or "", message["content"]

    def for_template(self, message: Json, field: str | None) -> Json:
        """The reply with its reasoning in the `field` that the template reads, or else inline."""
        reasoning, answer = self.split(message)
        if not reasoning:
            return message
        rest = {key: value for key, value in message.items() if key != "reasoning_content"}
        if field:
            return rest | {"content": answer, field: reasoning}
        return rest | {"content": self.write(reasoning) + answer}

    def prefill(self, prompt: str) -> str:
        """The tags at the end of a prompt, with which a template turns reasoning on or off."""
        opening, closing = re.escape(self.opening), re.escape(self.closing)
        found = re.search(rf"(?:{opening}\s*)?(?:{closing}\s*)?\Z", prompt[-100:])
        return found[0] if found else ""

    def is_open(self, prefill: str) -> bool:
        return bool(prefill) and self.closing not in prefill

    def restore(self, text: str, message: Json) -> str:
        """A reply as the template wrote it, with the reasoning put back if it was dropped."""
        reasoning, content = self.split(message)
        block = self.write(reasoning)
        if not reasoning and self.opening == OPEN:
            tagged, answer = split_reasoning(content)
            reasoning, block = (
                re.sub("</?think>", "", tagged),
                content.removesuffix(answer.lstrip()),
            )
        has_tags = self.opening in text or self.closing in text
        if not reasoning.strip() or (has_tags and reasoning.strip() in text):
            return text
        return block + self._without_empty_block(text)

    def after_prefill(self, text: str, prefill: str) -> str:
        """What is left for the model to write of a reply, after a prompt that ends in `prefill`."""
        if text.startswith(prefill) and (self.closing in text or not prefill):
            return text.removeprefix(prefill)
        if self.is_open(prefill):
            text = re.sub(rf"^\s*{re.escape(self.opening)}\s*", "", text)
            return text if self.closing in text else self.closing + text
        if (text := self._without_empty_block(text)).lstrip().startswith(self.opening):
            raise ValueError(
                "the reply has reasoning, but the template's prompt turns that off. Remove it, or "
                "set template_args.enable_thinking=true"
            )
        return text

    def _without_empty_block(self, text: str) -> str:
        opening, closing = re.escape(self.opening), re.escape(self.closing)
        return re.sub(rf"^\s*(?:{opening}\s*)?{closing}\s*", "", text)


class Harmony(ReasoningFormat):
    """gpt-oss writes several messages, each with a header that names a channel or a recipient."""

    def read(self, pieces: Iterable[str]) -> str:
        thoughts, answers, calls = list[str](), list[str](), list[str]()
        header, is_open = "", False
        for marker, text in _sections(pieces):
            if marker != "<|message|>":
                if not marker and not " to=".startswith(text[:4]):
                    answers.append(text)  # a reply with no header at all
                else:
                    header += marker + text
                continue
            channel = re.search(r"<\|channel\|>\s*(\w*)", header)
            is_public = not channel or channel[1] in ("final", "commentary")
            recipient, header = re.search(r"to=([^\s<]*)", header), ""
            if recipient and (is_public or recipient[1].startswith("functions.")):
                calls.append(f"{HARMONY_CALL}{recipient[1]}<|message|>{text}")
                is_open = False
            else:
                (answers if is_public else thoughts).append(text)
                is_open = not is_public
        return _in_think_tags(thoughts, "\n".join(answers + calls), is_open)

    def for_template(self, message: Json, field: str | None) -> Json:
        reasoning, answer = self.split(message)
        if reasoning and message.get("tool_calls"):  # the template takes either, as analysis
            message = message | {
                "content": "",
                "reasoning_content": f"{reasoning}\n\n{answer}".strip(),
            }
        return super().for_template(message, field)

    def prefill(self, prompt: str) -> str:
        return ""


@dataclass(frozen=True)
class Probed(ReasoningFormat):
    """A format that is not known here, as a template's sample replies show it."""

    header: str = ""  # what comes before an answer that has no reasoning

    @classmethod
    def of(cls, with_reasoning: str, without: str) -> "Probed | None":
        found = re.match("(.*?)probe-thought(.*?)probe-reply", with_reasoning, re.DOTALL)
        if not (found and found[1].strip() and found[2].strip()):
            return None
        return cls("its own", found[1], found[2], header=without.partition("probe-reply")[0])

    def read_text(self, text: str) -> str:
        if self.opening.startswith(text) or self.header.startswith(text):
            return ""
        if not text.startswith(self.opening):
            return text.removeprefix(self.header)
        thought, closed, answer = text.removeprefix(self.opening).partition(self.closing)
        if not closed:  # the end may be the start of the closing text
            cut = next(i for i in range(len(thought) + 1) if self.closing.startswith(thought[i:]))
            thought = thought[:cut]
        return _in_think_tags([thought], answer, not closed)


HARMONY_CALL = "<|channel|>commentary to="  # how `read` writes the header of every call
THINK = ReasoningFormat("<think>", OPEN, CLOSE, layout="{}\n{}\n{}\n\n")
MISTRAL = ReasoningFormat("[THINK]", "[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))
GEMMA = ReasoningFormat(
    "thought channel", "<|channel>thought\n", "<channel|>", ("<|channel>", "<channel|>"), "{}{}\n{}"
)
HARMONY = Harmony(
    "analysis channel",
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    ("<|channel|>", "<|message|>", "<|end|>", "<|start|>"),
)


def find_format(template: str, added_tokens: Collection[str]) -> ReasoningFormat | None:
    """The format whose tags the template writes or looks for."""
    for found in (HARMONY, GEMMA, MISTRAL):
        if all(marker in template and marker in added_tokens for marker in found.markers):
            return found
    return THINK if OPEN in template or CLOSE in template else None


def _sections(pieces: Iterable[str]) -> Iterable[tuple[str, str]]:
    """Each marker with the text after it. The first text has the marker ""."""
    items = iter(["", *pieces])
    return zip(items, items, strict=True)


def _in_think_tags(thoughts: list[str], answer: str, is_open: bool) -> str:
    if thoughts and answer.lstrip().startswith(OPEN):  # a prompt may ask for these tags as well
        is_open, (more, answer) = CLOSE not in answer, reasoning_and_answer(answer)
        thoughts = [*thoughts, more]
    # With a zero-width space inside, a tag in the reasoning's own text can't end it.
    reasoning = "\n".join(thoughts).replace(CLOSE, "<\u200b/think>")
    if is_open and not answer.strip():
        return OPEN + reasoning
    return f"{OPEN}{reasoning}{CLOSE}{answer}" if reasoning.strip() else answer
