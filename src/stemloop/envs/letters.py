"""Finding which option a reply chose."""

import re
from collections.abc import Mapping

from stemloop.chat.messages import split_reasoning

# A capital alone is a choice unless it opens a sentence as "A" or "I" does. A small letter
# needs a bracket, a stop or the end of the line after it.
_LETTER = (
    r"(?:(?![AI][ ]+(?!(?:or|and|is|because)\b)[a-z]|I['\u2019])[A-Z](?![\w-]|\.\w)"
    r"|[a-z](?=[ ]*(?:[).:,/\]]|$|or\b))(?!\.\w))"
)
_OPEN = r"[\s(\[\"']*(?:(?i:option|choice|letter)\s+[(\[]?)?"
_FINAL = re.compile(rf"(?i:final\s+answer)\s*(?i:is\b)?\s*[:=-]?{_OPEN}(?={_LETTER})", re.M)
_CUE = re.compile(
    r"(?i:\b(?:answer|ans|(?:correct|best|right)\s+(?:option|choice))"
    rf"\s*(?:(?:is|would\s+be)\b\s*:?|[:=.-])){_OPEN}(?={_LETTER})"
    rf"|\\boxed\{{{_OPEN}(?={_LETTER})"
    r"|\b(?i:option|choice)\s+\(?(?=[A-Z]\)?\s+is\s+(?:the\s+)?(?:correct|right|best))",
    re.M,
)
_LABEL = re.compile(
    rf"^[ >#-]*{_OPEN}(?=[A-Za-z][ ]*(?:[):\]]|\.(?!\w)|-[ ]|[\"']?$|[,/&]|or\b|and\b)"
    r"|[A-Z][ ]+(?:[A-Z]\b|is[ ]+(?:the[ ]+)?(?:correct|right|best)))"
    r"|(?<!\w)\((?=[A-Za-z]\))",
    re.M,
)
_START = re.compile(rf"^(?={_LETTER})", re.M)
_ANOTHER = re.compile(
    r"^(?:[\s).\],;/&|+]|\b(?:and|or)\b)+\(?([A-Z]\b(?![ ]+(?!or\b|and\b)[a-z])|[a-z](?=[).,]|$))"
    r"|\b(?:or|maybe|possibly|perhaps|alternatively)\b(?:[ ,]+\w+){0,3}?[ ,]+\(?"
    r"([A-Z]\b(?![ ]+(?!or\b)[a-z])|[a-z](?=\)))"
    r"|(?:[,;/]|\band)\s*\(?([A-Z])[.)]"
)


def chosen(reply: str, options: Mapping[str, str]) -> str | None:
    """The one letter that the reply commits to. `options` maps letters to their text, or to ""."""
    reasoning, answer = split_reasoning(reply)
    tagged = _tagged(answer) or _tagged(reply)
    if tagged:
        found = {letter for text in tagged for letter in _picks(text, options, whole=True)}
        found |= _after(_FINAL, _plain(answer), options)
        found = found or _picks(answer, options)
    else:
        found = _picks(answer, options)
    found = found or _after(_FINAL, _plain(reasoning), options)
    return found.pop() if len(found) == 1 else None


def _tagged(text: str) -> list[str]:
    return re.findall(r"<answer>(.*?)(?=</?answer>|\Z)", text, re.DOTALL | re.IGNORECASE)


def _plain(text: str) -> str:
    """Without markup. Bold letters become bracketed ones, which count anywhere in a line."""
    text = re.sub(r"\*\*([A-Z])(?:[.)][^*\n]*)?\*\*", lambda m: f"({m[1]}){m[0][4:-2]}", text)
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"</?(?:think|answer)>", "\n", re.sub(r"[*_`$]", "", text))
    return "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())


def _picks(text: str, options: Mapping[str, str], whole: bool = False) -> set[str]:
    """The clearest kind of statement decides. `whole` says that the text is only an answer."""
    text = _plain(text)
    for cue in (_FINAL, _CUE, _LABEL):
        if found := _after(cue, text, options):
            if whole and cue is _LABEL:
                inline = re.findall(r"\s\(?([A-Z])[.)]\s", _without(text, options[min(found)]))
                found |= set(inline) & set(options)
            return found
    if not whole:
        return set()
    named = {
        k for k, option in options.items() if _same(text, option) or _same(text, f"{k} {option}")
    }
    return named or _after(_START, text, options)


def _same(text: str, option: str) -> bool:
    return bool(option) and text.rstrip(".").casefold() == _plain(option).rstrip(".").casefold()


def _without(text: str, option: str) -> str:
    """An option's own text may name letters: "Both A and B", "Vitamin D"."""
    words = _plain(option).rstrip(".")
    return (
        re.sub(rf"(?<!\w){re.escape(words)}(?!\w)", "~", text, count=1, flags=re.I)
        if words
        else text
    )


def _after(cue: re.Pattern[str], text: str, options: Mapping[str, str]) -> set[str]:
    """The letter after each cue, and any that the same line offers as alternatives."""
    found: set[str] = set()
    for match in cue.finditer(text):
        line = text[match.end() :].partition("\n")[0][:400]
        if (letter := line[0].upper()) in options:
            others = _ANOTHER.findall(_without(line[1:], options[letter]))
            found |= {letter} | {"".join(other).upper() for other in others} & set(options)
    return found
