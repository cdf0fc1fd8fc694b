"""Generating surrogates: made-up values with the same shape as real ones.

Only a value's shape is used. The rest comes from a random generator that never saw the value.
"""

import importlib
import re
from functools import cache
from random import Random
from string import ascii_lowercase, ascii_uppercase, digits, hexdigits

from stdnum import iban, luhn
from stdnum.us import ssn

from stemloop.data.curate.pii.detect import PiiMatch, only_digits
from stemloop.utils.secret_patterns import key_prefix

# These say nothing about a person, and an agent may treat them differently from a company's.
MAIL_PROVIDERS = re.compile(
    r"(gmail|googlemail|yahoo|hotmail|outlook|live|msn|icloud|me|aol|proton|protonmail|gmx|web"
    r"|yandex|qq|163|126|mail|ymail|mac|pm|fastmail|zoho|tutanota|t-online|freenet|posteo|arcor"
    r"|bluewin|orange|wanadoo|free|laposte|sfr|libero|virgilio|btinternet|sky|eircom|comcast"
    r"|verizon|att|sbcglobal|cox|naver|rediffmail|seznam|wp|uol|bigpond)"
    r"\.((com?\.)?[a-z]{2}|com|net)"
)
SECOND_LEVELS = ("co", "com", "org", "net", "ac", "edu", "gov")  # as in .co.uk
DOMAIN_SUFFIXES = ("", "", "", "mail", "net", "group", "labs", "tech", "-partners", "-online")
LOCALES = ("en_US",) * 7 + ("en_IN", "es_ES", "de_DE")  # mostly common names, as in real mail
SYMBOLS = "!*$"  # these need no escape in JSON or in a URL
_LETTERS = re.compile(r"[^\W\d_]+")
_WORDS = re.compile(r"[^\W\d_]+|\d+")


@cache
def common_names(locale: str, part: str) -> list[str]:
    provider = importlib.import_module(f"faker.providers.person.{locale}").Provider
    names = {name.lower() for name in getattr(provider, f"{part}_names")}
    return sorted(name for name in names if name.isascii() and name.isalpha() and len(name) > 2)


def _name(part: str, rng: Random) -> str:
    """`part` is first or last."""
    return rng.choice(common_names(rng.choice(LOCALES), part))


class SurrogateGenerator:
    """Generates the surrogates of one conversation."""

    def __init__(self) -> None:
        self._domains: dict[str, str] = {}
        self._mailboxes: dict[str, tuple[str, str]] = {}  # its first address and its surrogate

    def draw(self, found: PiiMatch, rng: Random) -> str:
        """A random replacement for `found.value`."""
        if found.kind == "email":
            return self._email(found.value, rng)
        if found.kind == "key":
            return _key(found.value, rng)
        if found.kind == "name":
            return _name(rng.choice(("first", "last")), rng)
        if found.kind == "iban":
            account = _same_shape(found.value[4:], rng)
            check = iban.calc_check_digits(f"{found.value[:2]}00{account}")
            if not iban.is_valid(found.value, check_country=False):  # a reply may point that out
                check = f"{int(check) + 1:02}"
            return f"{found.value[:2]}{check}{account}"
        if found.kind == "id":
            return _same_shape(found.value, rng)
        return _number(found, rng)

    def _email(self, address: str, rng: Random) -> str:
        mailbox, _, domain = address.rpartition("@")
        if domain not in self._domains:
            self._domains[domain] = _domain(domain, rng)
        # The same mailbox at another domain keeps its surrogate. A redraw gets a new one.
        if self._mailboxes.get(mailbox, (address,))[0] == address:
            self._mailboxes[mailbox] = address, _mailbox(mailbox, rng)
        return f"{self._mailboxes[mailbox][1]}@{self._domains[domain]}"


def format_like(found: PiiMatch, value: str) -> str:
    """Write the surrogate `value` with the capitals and separators of `found.text`."""
    text, value = found.text, _fragment(found, value)
    if found.kind == "key":
        return value
    if found.kind in ("email", "mailbox", "name"):
        value = value if text.islower() else value.upper() if text.isupper() else value.capitalize()
        return value.replace("@", "%40") if "@" not in text else value
    # The value is the end of the number; a country code before it stays.
    rest = list(value.lower() if text.islower() else value)
    return "".join([rest.pop() if rest and c.isalnum() else c for c in reversed(text)][::-1])


def _mailbox(mailbox: str, rng: Random) -> str:
    first, last = _name("first", rng), _name("last", rng)
    if len(_LETTERS.findall(mailbox)) == 1:
        names = [rng.choice((first, last, first + last, first[0] + last, first + last[0]))]
    else:
        names = [last, first]

    def word(old: re.Match[str]) -> str:
        if old[0].isdigit():
            return _same_shape(old[0], rng)
        name = names.pop() if names else _name("last", rng)
        return name[0] if len(old[0]) == 1 else name

    return _WORDS.sub(word, mailbox)


def _domain(domain: str, rng: Random) -> str:
    if MAIL_PROVIDERS.fullmatch(domain):
        return domain
    labels = domain.split(".")
    kept = 2 if len(labels) > 2 and labels[-2] in SECOND_LEVELS else 1
    names = [_name("last", rng) for _ in labels[:-kept]]
    return ".".join([*names[:-1], names[-1] + rng.choice(DOMAIN_SUFFIXES), *labels[-kept:]])


def _number(found: PiiMatch, rng: Random) -> str:
    """A card keeps its issuer. A phone number keeps what precedes its last nine digits."""
    whole, count = only_digits(found.text), len(found.value)
    while True:
        drawn = rng.choices(digits, k=count)
        # No part starts with 0, which JSON forbids in a number, or 1, which phone plans do.
        for start in (0, -7, -4):
            drawn[start] = rng.choice("2345678")
        number = whole[:-count] + "".join(drawn)
        if found.kind == "card":
            number = whole[:2] + number[2:-1]
            number += luhn.calc_check_digit(number)
        if found.kind != "ssn" or ssn.is_valid(number) or whole[:-count].strip("0"):
            return number[-count:]


def _same_shape(text: str, rng: Random) -> str:
    """A digit for each digit, and a capital for each letter."""
    return "".join(rng.choice(digits if c.isdigit() else ascii_uppercase) for c in text)


def _key(key: str, rng: Random) -> str:
    """A key with as many capitals, digits and symbols, shuffled. Separators stay in place."""
    prefix = key_prefix(key)
    body = key.removeprefix(prefix)
    characters = [c for c in body if c not in "-_.= "]
    letters = 6 if len(characters) >= 16 and all(c in hexdigits for c in characters) else 26
    numerals = digits[1:] if body.isdigit() else digits  # it may be a number in JSON

    def alphabet(c: str) -> str:
        if c.isalpha():
            return (ascii_uppercase if c.isupper() else ascii_lowercase)[:letters]
        return numerals if c.isdigit() else c if c in "+/" else SYMBOLS

    drawn = [rng.choice(each) for each in sorted(map(alphabet, characters))]
    rng.shuffle(drawn)
    return prefix + "".join(c if c in "-_.= " else drawn.pop() for c in body)


def _fragment(found: PiiMatch, surrogate: str) -> str:
    """The part of a surrogate that replaces a fragment, or all of it for any other match."""
    if found.kind == "account":
        start = found.value.rindex(digits := only_digits(found.text))
        return surrogate[start : start + len(digits)]
    return surrogate.rpartition("@")[0] if found.kind == "mailbox" else surrogate
