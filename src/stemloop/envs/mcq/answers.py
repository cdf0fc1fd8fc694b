"""Finding which option a reply chose."""

import re
from collections.abc import Mapping
from functools import cache, partial

from stemloop.records import split_reasoning

Options = Mapping[str, str]

# A lone capital is a choice, unless it is the pronoun "I". A lower-case letter must be followed by
# a bracket, punctuation or the end of the line.
_LETTER = (
    r"(?:(?!I[ ]+(?!or\b)[a-z]|I['\u2019])[A-Z](?!\w|-[a-z]|\.[a-z])"
    r"|[a-z](?=[ ]*(?:[).:,/\]]|$|or\b))(?!\.\w))"
)
_NOT_ARTICLE = r"(?![AI][ ]+(?!(?:or|and|is)\b)[a-z])"
# Bounded, or a reply that loops on brackets would be scanned to its end from every line.
_OPEN = r"[\s(\[\"']{0,20}+(?:(?i:option|choice|letter)\s+[(\[]?)?"
_IS_RIGHT = r"[A-Z]\)?\s+is\s+(?:the\s+)?(?:correct|right|best|answer)"
_RULED_OUT = r"[)\]]?\s+(?:is|are)\s+(?:not|wrong|incorrect|false)\b"

# Ways to state a choice, clearest first. Each match ends just before the letter.
_FINAL = re.compile(rf"(?i:final\s+answer)\s*(?i:is\b)?\s*[:=-]?{_OPEN}(?={_LETTER})", re.M)
_CUE = re.compile(
    r"(?i:\b(?:answer|ans|(?:correct|best|right)\s+(?:option|choice))"
    rf"\s*(?:(?:is|would\s+be)\b\s*:?|[:=.-])){_OPEN}(?={_LETTER})"
    rf"|\bI(?: would| will|'d|'ll)? (?:choose|pick|select|go with) {_OPEN}(?={_LETTER})"
    rf"|\\boxed\{{{_OPEN}(?={_LETTER})"
    rf"|(?<![\w.])(?<!(?i:vitamin) )(?={_IS_RIGHT})",
    re.M,
)
_LABEL = re.compile(
    rf"^[ >#-]*{_OPEN}(?=[A-Z]\.[A-Z][a-z]|[A-Z][ ]+[A-Z]\b"
    r"|[A-Za-z][ ]*(?:[):\]]|\.(?!\w)|-[ ]|[\"']?$|[,/&]|or\b|and\b))"
    r"|(?<!\w)(?<!not )\((?=[A-Za-z]\))",
    re.M,
)
_START = re.compile(rf"^{_OPEN}{_NOT_ARTICLE}(?={_LETTER})", re.M)

_OTHER = rf"[(\[]?{_NOT_ARTICLE}([A-Z](?![\w-])|[a-z](?=[).,]|$))(?!{_RULED_OUT})"
_ALTERNATIVE = re.compile(
    rf"^(?:[\s).\],;/&|+-]|\b(?i:and|or|option|choice)\b)+{_OTHER}(?![ ]+(?!or\b|and\b)[a-z])"
    rf"|\b(?:or|maybe|possibly|perhaps|alternatively|could|might)\b(?:[ ,]+\w+){{0,3}}?"
    rf"[ ,]+{_OTHER}"
    rf"|(?:[,;/]|\band)\s*{_OTHER}(?=[.)]|$)"
)
_LISTED = re.compile(r"\s\(?([A-Z])[.)]\s")


def parse_choice(reply: str, options: Options) -> str | None:
    """The letter that the reply chose, or None if it names none or several.

    `options` maps each letter to its text, which may be "".
    """
    answer = split_reasoning(reply)[1]
    found = _choices_in_tags(answer, options)
    found |= _final_answers(answer, options) if found else _find_choices(answer, options)
    return found.pop() if len(found) == 1 else None


def _final_answers(text: str, options: Options) -> set[str]:
    return _letters_after(_FINAL, _strip_markup(text), options)


def _choices_in_tags(text: str, options: Options) -> set[str]:
    tagged = re.findall(r"<answer>(.*?)(?=</?answer>|\Z)", text, re.DOTALL | re.IGNORECASE)
    return {letter for tag in set(tagged) for letter in _find_choices(tag, options, whole=True)}


def _strip_markup(text: str) -> str:
    """Without markup. Bold letters become bracketed ones, which count anywhere in a line."""
    text = re.sub(r"\*\*([A-Z])(?:[.)][^*\n]*)?\*\*", lambda m: f"({m[1]}){m[0][4:-2]}", text)
    text = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"</?(?:think|answer)>", "\n", re.sub(r"[*_`$]", "", text))
    text = "\n".join(" ".join(line.split()) for line in text.splitlines() if line.strip())
    return re.sub(r"\n(?i:or)\b\s*", " or ", text)


def match_option_text(text: str, options: Options) -> set[str]:
    """The letters of the options whose text equals this text."""

    def key(words: str) -> str:
        return _strip_markup(words).rstrip(".").casefold()

    wanted = key(text)
    return {letter for letter, option in options.items() if option and key(option) == wanted}


def _find_choices(text: str, options: Options, whole: bool = False) -> set[str]:
    """`whole` says that the text is nothing but an answer."""
    # "C. difficile" may be the text of option B.
    if len(text.strip(" \n.()*")) > 1 and (found := match_option_text(text, options)):
        return found
    text = _strip_markup(text)
    for cue in (_FINAL, _CUE, *((_START, _LABEL) if whole else (_LABEL,))):
        if found := _letters_after(cue, text, options):
            if whole and cue in (_START, _LABEL):
                found |= options.keys() & _LISTED.findall(_mask_option(text, options[min(found)]))
            return found
    return match_option_text(text[1:], options) & set(text[:1]) if whole else set()


def _mask_option(text: str, option: str) -> str:
    """Replace the option's text with ~, since it may contain letters, as "Both A and B" does."""
    if not (words := _strip_markup(option).rstrip(".")):
        return text
    return re.sub(rf"(?<!\w){re.escape(words)}(?!\w)", "~", text, count=1, flags=re.I)


def _letters_after(cue: re.Pattern[str], text: str, options: Options) -> set[str]:
    """The letter after each cue, and any that the same line offers as alternatives."""
    found: set[str] = set()
    skip_to = 0
    read = cache(partial(_read_line, options=options))  # a looping reply repeats its lines
    for match in cue.finditer(text):
        line = text[match.end() : match.end() + 400].partition("\n")[0]
        if match.end() >= skip_to:
            letters, length = read(line)
            found |= letters
            skip_to = match.end() + length
    return found


def _read_line(line: str, options: Options) -> tuple[set[str], int]:
    """The letters that a line offers, and the end of the option's text if it follows the letter."""
    letter = line[0].upper()
    if letter not in options or re.match(_RULED_OUT, line[1:]):
        return set(), 0
    rest = _mask_option(line[1:], options[letter])
    length = len(line) - len(rest.partition("~")[2]) if re.match(r"\W*~", rest) else 0
    others = {"".join(other).upper() for other in _ALTERNATIVE.findall(rest)}
    return {letter} | others & set(options), length
