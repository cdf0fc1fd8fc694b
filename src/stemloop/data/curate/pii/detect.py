"""Finding e-mail addresses, phone, card, bank and social security numbers, and secrets."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from stdnum import iban, luhn
from stdnum.us import ssn

from stemloop.data.curate.boilerplate import SPACELESS
from stemloop.data.curate.text_cache import TextCache
from stemloop.records import Json
from stemloop.utils.prefilter import KeywordSet
from stemloop.utils.secret_patterns import Span, find_logins, find_secrets

_LETTER = rf"[^\W{SPACELESS}]"  # Chinese has no space before an address
_NAME = rf"{_LETTER}(?:{_LETTER}|[.%+-]){{0,63}}"
_MAILBOX = re.compile(rf"{_NAME}(?:'{_NAME})?$")
_DOMAIN = re.compile(
    r"@(?!\d+\.\d)(?:[^\W_][\w-]{0,62}\.){1,8}(?!(?:png|jpe?g|gif|svg|webp)\b)[a-zA-Z]{2,24}"
)
_DOMAIN_IN_URL = re.compile(_DOMAIN.pattern.replace("@", "(?:@|%40)"))  # slower
# Searched after all digits are made 0, since `re` finds one character much faster than a class.
_DIGIT_RUN = re.compile(rb"0(?=[0 ]{6})(?: {0,3}+0){6,}+")
_SHAPES = bytes.maketrans(b"123456789()./-", b"000000000     ")
# Models and word processors write these within numbers.
_SEPARATORS = dict.fromkeys("\u2010\u2011\u2012\u2013", "-")
_SEPARATORS |= dict.fromkeys("\xa0\u2009\u202f", " ")
_NUMBER = re.compile(
    r"""(?<![0-9A-Za-z_$€£])(?<![0-9][.-])(?<![A-Za-z]-)(?:
      (?P<card>[2-6]\d{3}(?P<gap>[ .-])(?:\d{4}(?P=gap)\d{4}(?P=gap)\d{3,4}|\d{6}(?P=gap)\d{4,5})
        |[2-6]\d{12,18})
    | (?P<phone>(?:\+[1-9]\d{0,2}|00[1-9]\d{0,2}(?=[ ][\d ()/-]{9}))
         (?:[ .-]?\(\d{1,4}\)|[ ]\d{2,4}[ ]?/)?(?:[ .-]?\d){6,12}
        |(?:1[ .-]?)?\(\d{2,4}\)[ .-]?\d{3,5}[ .-]?\d{4}
        |(?:1[ .-])?\d{3}(?P<dash>[.-])\d{3}(?P=dash)\d{4}
        |(?:1[ ])?[2-9]\d\d[ ]\d{3}[ -]\d{4}
        |(?<![a-z]/)0[1-9]\d{1,3}(?:[ /-]|[ ][/-][ ])(?:\d{3,4}[ ]?\d{3,4}|\d{2,3}(?:[ ]\d\d){2,3})
        |07\d{9}|01[5-7]\d{8,9}  # British and German mobiles
        |0[1-9]\d?-\d{4}-\d{4}
        |0[1-9](?:[ .]\d\d){4})
    | (?P<ssn>\d{3}(?P<space>[ -])\d\d(?P=space)\d{4})
    | (?!\d{4}-\d\d-\d\d)\d(?:[ -]?\d){6,14}
    )(?=x\d{1,5}\b|(?![0-9A-Za-z_]|[.-]\d))""",
    re.VERBOSE | re.ASCII,
)
# Times of day, as in 0900 0930: four or more, or fewer that are all round.
_HOUR = r"(?:[01]\d|2[0-3])[0-5]"
_TIMES = re.compile(
    rf"(?:(?:{_HOUR}\d[ /-]+){{3,}}{_HOUR}\d|(?:{_HOUR}[05][ /-]+)+{_HOUR}[05])(?!\d)"
)
_NO_DIGIT = re.compile(r"\D")
_SIGNED_AMOUNT = re.compile(r"\+(?:\d{1,9}|\d+\.\d{1,8})")
_CARD_ISSUERS = re.compile(r"4(\d{12}|\d{15}|\d{18})|(5[0-8]|2[2-7]|35|6\d)\d{14,17}|3\d{13,14}")
_LINK = r"""[\s"'\\:\uff1a=#_.*`\[-]|number|num|no|is"""
_PHONE_CUE = re.compile(
    r"(?:(?<![a-z])(?:(?:t[eé]l[eé]|cell)?phones?|tel[eé]fon[eo]?|mobile|whatsapp|tel|cell|fax"
    r"|msisdn|landline|mob|handy|(?:telefon|handy|ruf)nummer|my number|caller.?id"
    r"|(?:contact|caller|callback|sms).?(?:number|num|no)|(?:emergency|alt[a-z]*).?contact"
    r"|(?:call|text|reach|ring|contact|whatsapp|sms|message|phone) (?:me|us|her|him|them)"
    r"|(?:call|dial)(?= $))|(?-i:(?<=[a-z])(?:Phone|Mobile))|телефон|电话|手机|電話)"
    rf"""(?:{_LINK}|'s|at|on|back|home|work|e164|\d(?=\\*["':])|[号码是])*$""",
    re.IGNORECASE,
)
# After these words, a short number is just as likely to be a record's id.
_WEAK_PHONE_CUE = re.compile(rf"(?:contacts?|caller)(?:{_LINK})*$", re.IGNORECASE)
_SSN_CUE = re.compile(
    rf"(?<![a-z])(?:ssn|itin|social(?:.?security)?|tax(?:payer)?.?id)(?:{_LINK}|'s)*$",
    re.IGNORECASE,
)
# An ASCII match of any of the three cue patterns contains one of these words.
_CUE_WORDS = (
    "phone tel mob whatsapp cell fax msisdn landline handy nummer number call contact sms text "
    "reach ring message dial ssn itin social tax"
)
_CUE_SIGNS = KeywordSet(_CUE_WORDS.split())
_ID_WORDS = (
    "order|invoice|tracking|ticket|ref|reference|sku|item|product|serial|isbn|imei|amount|total"
    "|price|timestamp|transaction|confirmation|booking|shipment|id"
    "|(?:rechnung|bestell(?:ung)?|auftrag|artikel|kunden)(?:s?-?(?:nummer|nr))?"
)
_ID_CUE = re.compile(rf"(?:(?<![a-z])(?:{_ID_WORDS})s?|(?-i:Id))(?:{_LINK})*$", re.IGNORECASE)
# "For this order: ..." introduces a card as readily as an id. "Order id: ..." does not.
_PAYMENT_CUE = re.compile(
    r"(?:order|invoice|transaction|booking|ticket|shipment|item|product|amount|total|price"
    r"""|confirmation|ref|reference)s?[\s"'\\*`]*(?:[:\uff1a=-]|is)[\s"'\\*`\[]*$|card""",
    re.IGNORECASE,
)
_NEXT_IN_LIST = re.compile(r"""(?:[\s"'\\,/]|and|or|oder|ou){1,24}""")
_OPENS_LIST = re.compile(r"""\[[\s"'\\]*$""")
_COUNTRY_CODE = re.compile(r"[17]|2[07]|3[0-469]|4[013-9]|5[1-8]|6[0-6]|8[1246]|9[0-58]|\d{3}")
_IBAN = re.compile(
    r"(?<![A-Za-z0-9])(?=([A-Za-z]{2}\d\d(?:[A-Za-z0-9]{11,30}|(?:[ -][A-Za-z0-9]{1,30}){1,8})))"
)
_IBAN_START = re.compile(r"[A-Za-z][A-Za-z]\d\d")
IBAN_LENGTHS = range(15, 35)
# An assistant's question shows what a bare value in the user's answer is.
_ASKS_PHONE = re.compile(
    r"(?:phone|mobile|cell|contact|call-?back|whatsapp|best|good) (?:number|no\b|#)"
    r"|your number|your (?:tele|cell ?)?(?:phone|mobile|cell)(?:\?|,| please| and| or)"
    r"|(?:reach|call|text|ring|contact) you|number .{0,20}(?:reach|call|text|sms)"
    r"|t[eé]l[eé][fp]h?on[eo]?(?:nummer|\?)|handynummer|телефон|电话|手机号|電話",
    re.IGNORECASE,
)
_ASKS_SSN = re.compile(r"\bssn\b|social security", re.IGNORECASE)
_ASKS_PASSWORD = re.compile(
    r"(?:what(?:'s| is)|enter|type|provide|tell me|give me|share|confirm|choose)"
    r"(?: \w+){1,3} (?:pass(?:word|code|phrase)|pin|cv[vc]2?|security code)\b",
    re.IGNORECASE,
)
_PINS = {
    word: re.compile(rf"{word}(?<!\w...)(?:{_LINK}|code){{1,8}}(\d{{4,8}})\b")
    for word in ("PIN", "pin")
}
_CVV = re.compile(
    rf"(?:cv[vc]2?|security.?code)(?:{_LINK}|code){{1,8}}(\d{{3,4}})\b", re.IGNORECASE
)
_CVV_SIGNS = ("cv", "Cv", "CV", "ecurity", "ECURITY")
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\r": "\r"}
_UNICODE_ESCAPE = re.compile(r"\\\\?u([0-9a-fA-F]{4})")
_SIGNS = KeywordSet([*_PINS, *_CVV_SIGNS, *_ESCAPES, "\\u"])
_LONE_WORD = re.compile(r"(?i:it's |it is )?(?=\S*(?:\d|\w[!@#$%^&*]+\w))(\S{3,64}?)\.?")
DELIMITERS = ",;\t|"
FRAGMENT_KINDS = ("mailbox", "account")  # these have the `value` of the whole
MIN_MAILBOX_CHARS = 5
_USERNAME = r"""(?i:user ?name|login|handle)(?:[\s"'\\:=*`]|is){1,8}"""


class PiiMatch(NamedTuple):
    kind: str  # empty for a number that nothing nearby marks as private
    text: str
    value: str  # normalized, so the same for every way of writing it


def find_pii(text: str) -> list[PiiMatch]:
    """Find secrets and contacts in a text, which may be JSON at any depth of quoting."""
    secrets = [text[start:end] for start, end in find_secrets(text)]
    if signs := _SIGNS.find_in(text):
        for escape in filter(signs.__contains__, _ESCAPES):
            text = text.replace(escape, _ESCAPES[escape])
        secrets += [pin for word in _PINS if word in signs for pin in _PINS[word].findall(text)]
        secrets += _CVV.findall(text) if not signs.isdisjoint(_CVV_SIGNS) else []
        if "\\u" in signs:
            text = _UNICODE_ESCAPE.sub(lambda escape: chr(int(escape[1], 16)), text)
    keys = [PiiMatch("key", s, _unescape(raw)) for raw in secrets for s in (_unescape(raw), raw)]
    return keys + find_contacts(text)


def find_contacts(text: str) -> list[PiiMatch]:
    """Find e-mail addresses and numbers."""
    return [*_emails(text), *_numbers(text)]


def _is_cue(words: str) -> bool:
    """Whether a number after these words is private, as after "Phone" or "SSN"."""
    cues, words = (_PHONE_CUE, _WEAK_PHONE_CUE, _SSN_CUE), words[-32:]
    return _may_hold_cue(words) and any(cue.search(words) for cue in cues)


def _may_hold_cue(text: str) -> bool:
    """A quick test that rules most texts out."""
    return not text.isascii() or bool(_CUE_SIGNS.find_in(text.lower()))


def only_digits(text: str) -> str:
    return text if text.isdecimal() else _NO_DIGIT.sub("", text)


def find_answers(messages: Sequence[Json]) -> Iterator[PiiMatch]:
    """Find values that only the assistant's question shows to be private."""
    question = ""
    for message in messages:
        if message["role"] == "assistant":
            question = message["content"][-300:]
        elif message["role"] == "user" and question:
            yield from _answers(question, message["content"])


def _answers(question: str, answer: str) -> Iterator[PiiMatch]:
    if _digit_runs(answer):
        ssn_kind = "ssn" if _ASKS_SSN.search(question) else ""
        phone = "phone" if _ASKS_PHONE.search(question) else ""
        yield from _numbers(answer, {ssn_kind, phone}) if ssn_kind or phone else ()
    if (word := _LONE_WORD.fullmatch(answer.strip())) and _ASKS_PASSWORD.search(question):
        yield PiiMatch("key", word[1], word[1])


def _unescape(secret: str) -> str:
    """Remove the escapes of the JSON that a secret was found in."""
    if "\\" not in secret:
        return secret
    secret = re.sub(r"\\+u(?!d[89a-f])([0-9a-f]{4})", lambda m: chr(int(m[1], 16)), secret)
    while "\\" in secret and "\\" not in re.sub(r'\\[\\"]', "", secret):
        secret = re.sub(r'\\([\\"])', r"\1", secret)
    return secret


def _emails(text: str) -> Iterator[PiiMatch]:
    in_url = "%" in text and "%40" in text  # one character is found many times faster
    if "@" not in text and not in_url:
        return
    logins = {end for (_, end), _ in find_logins(text)}
    for domain in (_DOMAIN_IN_URL if in_url else _DOMAIN).finditer(text):
        at = domain.start()
        # Search only the last word before the @, which is much faster.
        begin = max(at - 130, 0)
        begin = max(begin, text.rfind(" ", begin, at), text.rfind('"', begin, at))
        mailbox = _MAILBOX.search(text, begin, at)
        if mailbox and mailbox[0] != "git" and at not in logins:
            address = text[mailbox.start() : domain.end()]
            yield PiiMatch("email", address, address.lower().replace("%40", "@"))


def _digit_runs(text: str) -> list[Span]:
    """The spans of seven or more digits, with up to three separators between any two."""
    shapes = text.encode("ascii", "replace").translate(_SHAPES)  # a byte for each character
    return [run.span() for run in _DIGIT_RUN.finditer(shapes)]


def _numbers(original: str, expected: Collection[str] = ()) -> Iterator[PiiMatch]:
    """`expected` holds the kinds of number that the assistant asked for."""
    text = original
    if not text.isascii():
        for odd, plain in _SEPARATORS.items():
            text = text.replace(odd, plain)
    last_end, last_length, before, done = 0, 0, "", 0
    for begin, end in _digit_runs(text):
        if end - begin == 10 and text[begin + 4] == text[begin + 7] == "-":  # a date
            continue
        if begin >= done and (account := _iban_around(text, begin)):
            start, done = account
            yield PiiMatch("iban", original[start:done], iban.compact(text[start:done]))
        for number in _NUMBER.finditer(text, max(begin - 1, done), end + 7):
            start, stop = number.span()
            if start >= end:
                break
            digits = only_digits(number[0])
            # The words before a list apply to each of its items.
            alike = len(digits) == last_length or _OPENS_LIST.search(before)
            if not (alike and _NEXT_IN_LIST.fullmatch(text, last_end, start)):
                before = text[max(start - 32, 0) : start]
            last_end, last_length = stop, len(digits)
            kind = _number_kind(number, digits, before, expected)
            times = kind == "phone" and _TIMES.match(text, begin)
            if not (times and stop <= times.end()):
                yield PiiMatch(kind, original[start:stop], _canonical_number(number[0], digits))


def _iban_around(text: str, digit: int) -> tuple[int, int] | None:
    if not _IBAN_START.search(text, max(digit - 24, 0), digit + 4):
        return None
    for candidate in _IBAN.finditer(text, max(digit - 24, 0), digit + 44):
        start = candidate.start()
        if start > digit:
            break
        # Words may follow its last group, so each group's end is tried.
        before, named_end = text[max(start - 32, 0) : start], 0
        for group in re.finditer(r"[A-Za-z0-9]+", candidate[1]):
            if len(account := iban.compact(candidate[1][: group.end()])) not in IBAN_LENGTHS:
                continue
            # One with a mistyped digit is private too. In lower case, it may be a hash.
            if candidate[1][:2].isupper() and not _ID_CUE.search(before):
                account = account[:2] + iban.calc_check_digits(account) + account[4:]
            if iban.is_valid(account, check_country=False):
                return start, start + group.end()
            # After the word IBAN, one with a missing or extra digit is private too.
            if "iban" in before.lower() and account[8:].isdigit():
                named_end = start + group.end()
        if named_end:
            return start, named_end
    return None


def _number_kind(number: re.Match[str], digits: str, before: str, expected: Collection[str]) -> str:
    """Classify a number. The words before it tell PII from an id or an amount."""
    has_cue = _may_hold_cue(before)
    if not (has_cue or expected or number.lastgroup):  # nothing marks it, not even its layout
        return ""
    is_id = bool(_ID_CUE.search(before) or before.endswith("#"))
    if len(digits) == 9 and (_SSN_CUE.search(before) or ("ssn" in expected and not is_id)):
        return "ssn"
    if has_cue and len(digits) <= 15 and _PHONE_CUE.search(before):
        return "phone"
    if has_cue and 10 <= len(digits) <= 15 and _WEAK_PHONE_CUE.search(before):
        return "phone"
    if number["phone"] and not _SIGNED_AMOUNT.fullmatch(number[0]):
        return "phone" if number[0][0] in "+(" or not is_id else ""
    if number["card"] and _CARD_ISSUERS.fullmatch(digits) and luhn.is_valid(digits):
        return "card" if not is_id or number["gap"] or _PAYMENT_CUE.search(before) else ""
    if number["ssn"] and not is_id and (number["space"] == "-" or ssn.is_valid(digits)):
        return "ssn"
    return "phone" if "phone" in expected and len(digits) <= 15 and not is_id else ""


def _canonical_number(number: str, digits: str) -> str:
    """The last digits, which all spellings share: +33 6 12 34 56 78 is 06 12 34 56 78."""
    if number.startswith(("+", "00")) and (code := _COUNTRY_CODE.match(digits.lstrip("0"))):
        national = digits.lstrip("0")[code.end() :]
        digits = national if len(national) > 6 else digits
    elif len(digits) > 13:
        return digits
    return (digits.lstrip("0") if len(digits.lstrip("0")) > 6 else digits)[-9:]


@TextCache  # system prompts recur
def find_in_columns(text: str) -> list[PiiMatch]:
    return list(_in_columns(text))


def _in_columns(text: str) -> Iterator[PiiMatch]:
    """Find numbers in a pasted table that only their column's heading shows to be private.

    Columns are counted from the right, since a sentence may come before the first heading.
    """
    delimiter, width, headings = "", 0, dict[int, str]()
    for line in text.splitlines():
        if headings:
            cells = _cells(line, delimiter)
            for i, heading in headings.items():
                yield from find_contacts(f"{heading}: {cells[i]}") if i < len(cells) else ()
            if len(cells) == width:
                continue
        has_cue = _may_hold_cue(line.replace('"', ""))
        if has_cue and (likely := max(DELIMITERS, key=line.count)) in line:
            cells = _cells(line, likely)
            if marked := {i: cell for i, cell in enumerate(cells) if _is_cue(cell)}:
                delimiter, width, headings = likely, len(cells), marked


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):  # a cell of over 128 kB
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter))][::-1]
    return []


def find_fragments(
    private: Sequence[PiiMatch], unknown: Sequence[PiiMatch], text: str
) -> Iterator[PiiMatch]:
    """Find repeated parts of private values: an address's mailbox, an IBAN's account number.

    `unknown` has the numbers in the row's `text` that are not private by themselves.
    """
    for whole in private:
        if whole.kind == "email":
            yield from _mailboxes(whole, text)
        elif whole.kind == "iban":
            inside = (one for one in unknown if only_digits(one.text) in whole.value[4:])
            yield from (PiiMatch("account", one.text, whole.value) for one in inside)


def _mailboxes(address: PiiMatch, text: str) -> Iterator[PiiMatch]:
    written = address.text.replace("%40", "@").rpartition("@")[0]
    if len(written) < MIN_MAILBOX_CHARS:
        return
    for name in dict.fromkeys((written, written.lower())):
        if text.count(name) == text.count(f"{name}@"):
            continue
        # A plain word, such as "sales", has other uses.
        if not name.isalpha() or re.search(_USERNAME + name, text):
            yield PiiMatch("mailbox", name, address.value)
