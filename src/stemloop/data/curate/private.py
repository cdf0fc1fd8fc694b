"""Finding e-mail addresses, phone, card, bank and social security numbers, and secrets."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from stdnum import iban, luhn
from stdnum.us import ssn

from stemloop.data.curate.wording import SPACELESS
from stemloop.records import Json
from stemloop.store.secret_patterns import find_logins, find_secrets


class Found(NamedTuple):
    kind: str  # empty for a number that is private only if it is known from elsewhere
    text: str
    value: str  # the same for every spelling


_LETTER = rf"[^\W{SPACELESS}]"  # no space parts an address from the Chinese before it
_NAME = rf"{_LETTER}(?:{_LETTER}|[.%+-]){{0,63}}"
_MAILBOX = re.compile(rf"{_NAME}(?:'{_NAME})?$")
_DOMAIN = re.compile(
    r"(?:@|%40)(?!\d+\.\d)(?:[^\W_][\w-]{0,62}\.){1,8}(?!(?:png|jpe?g|gif|svg|webp)\b)[a-zA-Z]{2,24}"
)

_DIGITS = re.compile(r"[0-9](?:[ ().-]{0,2}[0-9]){6,}")
_NUMBER = re.compile(
    r"""(?<![0-9A-Za-z_$€£])(?<![0-9][.-])(?<![A-Za-z]-)(?:
      (?P<card>[2-6]\d{3}(?P<gap>[ .-])(?:\d{4}(?P=gap)\d{4}(?P=gap)\d{3,4}|\d{6}(?P=gap)\d{4,5})
        |[2-6]\d{12,18})
    | (?P<phone>\+[1-9]\d{0,2}(?:[ .-]?\(\d{1,4}\))?(?:[ .-]?\d){6,12}
        |(?:1[ .-]?)?\(\d{2,4}\)[ .-]?\d{3,5}[ .-]?\d{4}
        |(?:1[ .-])?\d{3}(?P<dash>[.-])\d{3}(?P=dash)\d{4}
        |(?:1[ ])?[2-9]\d\d[ ]\d{3}[ -]\d{4}
        |0[1-9]\d{1,3}[ ]\d{3,4}[ ]?\d{3,4}
        |0[1-9]\d?-\d{4}-\d{4}
        |0[1-9](?:[ .]\d\d){4})
    | (?P<ssn>\d{3}(?P<space>[ -])\d\d(?P=space)\d{4})
    | (?!\d{4}-\d\d-\d\d)\d(?:[ -]?\d){6,14}
    )(?=x\d{1,5}\b|(?![0-9A-Za-z_]|[.-]\d))""",
    re.VERBOSE | re.ASCII,
)
_SIGNED_AMOUNT = re.compile(r"\+(?:\d{1,9}|\d+\.\d{1,8})")
_CARD_ISSUERS = re.compile(r"4(\d{12}|\d{15}|\d{18})|(5[0-8]|2[2-7]|35|6\d)\d{14,17}|3\d{13,14}")
_LINK = r"""[\s"'\\:\uff1a=#_.*`\[-]|number|num|no|is"""
_PHONE_CUE = re.compile(
    r"(?:(?<![a-z])(?:(?:t[eé]l[eé]|cell)?phones?|tel[eé]fon[eo]?|mobile|whatsapp|tel|cell|fax"
    r"|my number|contact.number|(?:call|text|reach|ring|contact) (?:me|us|her|him|them)"
    r"|(?:call|dial)(?= $))|(?-i:(?<=[a-z])Phone)|телефон|电话|手机|電話)"
    rf"(?:{_LINK}|'s|at|on|back|[号码是])*$",
    re.IGNORECASE,
)
_SSN_CUE = re.compile(
    rf"(?<![a-z])(?:ssn|itin|social(?:.?security)?|tax(?:payer)?.?id)(?:{_LINK}|'s)*$",
    re.IGNORECASE,
)
_ID_WORDS = (
    "order|invoice|tracking|ticket|ref|reference|sku|item|product|serial|isbn|imei|amount|total"
    "|price|timestamp|transaction|confirmation|booking|shipment|id"
)
_ID_CUE = re.compile(rf"(?:(?<![a-z])(?:{_ID_WORDS})s?|(?-i:Id))(?:{_LINK})*$", re.IGNORECASE)
# "For this order: ..." introduces a card as readily as an id. "Order id: ..." does not.
_PAYMENT_CUE = re.compile(
    r"(?:order|invoice|transaction|booking|ticket|shipment|item|product|amount|total|price"
    r"""|confirmation|ref|reference)s?[\s"'\\*`]*(?:[:\uff1a=-]|is)[\s"'\\*`\[]*$|card""",
    re.IGNORECASE,
)
_NEXT_IN_LIST = re.compile(r"""(?:[\s"'\\,]|and|or){1,12}""")
_COUNTRY_CODE = re.compile(r"[17]|2[07]|3[0-469]|4[013-9]|5[1-8]|6[0-6]|8[1246]|9[0-58]|\d{3}")
_IBAN = re.compile(
    r"(?<![A-Za-z0-9])(?=([A-Za-z]{2}\d\d(?:[A-Za-z0-9]{11,30}|(?:[ -][A-Za-z0-9]{1,30}){1,8})))"
)
IBAN_LENGTHS = range(15, 35)

# What an assistant asks for, which tells what a bare value in the answer is.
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
    r"(?: \w+){1,3} (?:pass(?:word|code|phrase)|pin)\b",
    re.IGNORECASE,
)
_PIN = re.compile(rf"\b(?:PIN|pin)(?:{_LINK}|code){{1,8}}(\d{{4,8}})\b")
_LONE_WORD = re.compile(r"(?i:it's |it is )?(?=\S*(?:\d|\w[!@#$%^&*]+\w))(\S{4,64}?)\.?")


def find(text: str) -> list[Found]:
    """JSON may be searched as it stands, however deeply it is quoted."""
    secrets = [text[start:end] for start, end in find_secrets(text)]
    secrets += _PIN.findall(text) if "PIN" in text or " pin" in text or '"pin' in text else []
    keys = [Found("key", own, _unquoted(raw)) for raw in secrets for own in (_unquoted(raw), raw)]
    return [*keys, *find_contacts(_unescaped(text) if "\\" in text else text)]


def find_contacts(text: str) -> list[Found]:
    """Addresses and numbers."""
    return [*_emails(text), *_numbers(text)]


def find_answers(messages: Sequence[Json]) -> Iterator[Found]:
    """Values that are known only by the question before them."""
    question = ""
    for message in messages:
        if message["role"] == "assistant":
            question = message["content"][-300:]
        elif message["role"] == "user" and question:
            yield from _answers(question, message["content"])


def _answers(question: str, answer: str) -> Iterator[Found]:
    if _DIGITS.search(answer):
        asked = "ssn" if _ASKS_SSN.search(question) else ""
        phone = "phone" if _ASKS_PHONE.search(question) else ""
        yield from _numbers(answer, {asked, phone}) if asked or phone else ()
    if (word := _LONE_WORD.fullmatch(answer.strip())) and _ASKS_PASSWORD.search(question):
        yield Found("key", word[1], word[1])


def _unescaped(text: str) -> str:
    text = text.replace("\\n", "\n").replace("\\t", "\t").replace("\\r", "\r")
    if "\\u" in text:
        return re.sub(r"\\\\?u([0-9a-fA-F]{4})", lambda m: chr(int(m[1], 16)), text)
    return text


def _unquoted(secret: str) -> str:
    """Without the escapes of the JSON that it was found in."""
    if "\\" not in secret:
        return secret
    secret = re.sub(r"\\+u(?!d[89a-f])([0-9a-f]{4})", lambda m: chr(int(m[1], 16)), secret)
    while "\\" in secret and "\\" not in re.sub(r'\\[\\"]', "", secret):
        secret = re.sub(r'\\([\\"])', r"\1", secret)
    return secret


def _emails(text: str) -> Iterator[Found]:
    if "@" not in text and "%40" not in text:
        return
    logins = {end for (_, end), _ in find_logins(text)}
    for domain in _DOMAIN.finditer(text):
        at = domain.start()
        # Most of a search's time would go on the words before the last.
        begin = max(at - 130, text.rfind(" ", max(at - 130, 0), at), 0)
        mailbox = _MAILBOX.search(text, begin, at)
        if mailbox and mailbox[0] != "git" and at not in logins:
            address = text[mailbox.start() : domain.end()]
            yield Found("email", address, address.lower().replace("%40", "@"))


def _numbers(given: str, asked: Collection[str] = ()) -> Iterator[Found]:
    """`asked` has the kinds that the text answers a question for."""
    text = given
    if not text.isascii():  # models and word processors write these within numbers
        text = re.sub("[\u2010-\u2013]", "-", re.sub("[\xa0\u2009\u202f]", " ", text))
    id_end, id_length, done = 0, 0, 0
    for run in _DIGITS.finditer(text):
        begin, end = run.span()
        if end - begin == 10 and text[begin + 4] == text[begin + 7] == "-":  # a date
            continue
        if begin >= done and (account := _iban_around(text, begin)):
            start, done = account
            yield Found("iban", given[start:done], iban.compact(text[start:done]))
        for number in _NUMBER.finditer(text, max(begin - 1, done), end + 7):
            start, stop = number.span()
            if start >= end:
                break
            digits = re.sub(r"\D", "", number[0])
            before = text[max(start - 32, 0) : start]
            listed = len(digits) == id_length and _NEXT_IN_LIST.fullmatch(text, id_end, start)
            is_id = bool(listed or _ID_CUE.search(before) or before.endswith("#"))
            kind = _kind(number, digits, before, is_id, asked)
            if is_id and not kind:
                id_end, id_length = stop, len(digits)
            yield Found(kind, given[start:stop], _identity(number[0], digits))


def _iban_around(text: str, digit: int) -> tuple[int, int] | None:
    for candidate in _IBAN.finditer(text, max(digit - 24, 0), digit + 44):
        start = candidate.start()
        if start > digit:
            break
        # Words may follow its last group, so each group's end is tried.
        for group in re.finditer(r"[A-Za-z0-9]+", candidate[1]):
            account = iban.compact(candidate[1][: group.end()])
            if len(account) in IBAN_LENGTHS and iban.is_valid(account, check_country=False):
                return start, start + group.end()
    return None


def _kind(
    number: re.Match[str], digits: str, before: str, is_id: bool, asked: Collection[str]
) -> str:
    """Ids and amounts can look like any of these, and are told apart by the words before them."""
    if len(digits) == 9 and (_SSN_CUE.search(before) or ("ssn" in asked and not is_id)):
        return "ssn"
    if len(digits) <= 15 and _PHONE_CUE.search(before):
        return "phone"
    if number["phone"] and not _SIGNED_AMOUNT.fullmatch(number[0]):
        return "phone" if number[0][0] in "+(" or not is_id else ""
    if number["card"] and _CARD_ISSUERS.fullmatch(digits) and luhn.is_valid(digits):
        return "card" if not is_id or number["gap"] or _PAYMENT_CUE.search(before) else ""
    if number["ssn"] and not is_id and (number["space"] == "-" or ssn.is_valid(digits)):
        return "ssn"
    return "phone" if "phone" in asked and len(digits) <= 15 and not is_id else ""


def _identity(number: str, digits: str) -> str:
    """The digits that every spelling ends with: +33 6 12 34 56 78 is 06 12 34 56 78."""
    if number.startswith(("+", "00")) and (code := _COUNTRY_CODE.match(digits.lstrip("0"))):
        national = digits.lstrip("0")[code.end() :]
        digits = national if len(national) > 6 else digits
    elif len(digits) > 13:
        return digits
    return (digits.lstrip("0") if len(digits.lstrip("0")) > 6 else digits)[-9:]
