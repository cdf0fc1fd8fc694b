"""Telling a person's contact details from the company's, by their form and the words nearby."""

import re
from functools import cache

from stemloop.data.curate.pii.detect import PiiMatch
from stemloop.data.curate.pii.surrogates import LOCALES, MAIL_PROVIDERS, common_names

_ROLE = re.compile(
    r"(support|help|helpdesk|info|contact|hello|sales|billing|service|care|returns|orders|privacy"
    r"|security|legal|press|feedback|no-?reply|customer[._-]?(service|care|support))@"
)
_US = re.compile(
    r"\b(us|uns|nous|our|support|helpline|hotline|help ?desk|customer (service|care))\b",
    re.IGNORECASE,
)
_INVITATION = re.compile(
    r"(^|please|can|or|,)\W*\b(contact|call|dial|e-?mail|write to|reach( out to)?)( \w+){0,3} \W*$",
    re.IGNORECASE,
)
_THEIRS = re.compile(
    r"\b(your|his|her|their)( [\w-]+){0,3}(?<! to)(?<! at)(?<! call)(?<! contact)\W*$"
    r"|\b(you|him|them) (back )?(at|on|via)\W*$|\b(on file|records?|registered|sent|have)\b[^,]*$",
    re.IGNORECASE,
)
_TITLES = ("Mr", "Mrs", "Ms", "Miss", "Dr", "Herr", "Frau", "Mme", "Sr", "Sra")
_PERSON = re.compile(
    rf"\b(?:{'|'.join(_TITLES)})\.? \w"
    r"|\b[A-Z][a-z]+ [A-Z][a-z]+ ?[,(\u2013-] ?$"  # any name, as in a list of people
    r"|(?i:(?:logged|signed) in|(?:talking|speaking|chatting) (?:to|with)"
    r"|\b(?:user|customer|patient|caller|client|member|guest)"
    r"""(?:'s|"?:|[ _]?(?:e-?mail|phone|mobile|iban|id|name|profile|details|info|is)\b))"""
)
_PERSONA = re.compile(r"(?:[Yy]ou are|[Yy]our name is|I am|I'm) [A-Z]\w+")
_SENTENCE_END = re.compile(r"[.!?]\s" + "".join(rf"(?<!\b{title}\. )" for title in _TITLES))
_CAPITALISED = re.compile(r"\b[A-Z][a-z]{2,}\b")
_DOMAIN = re.compile(r"@([\w.-]+\w)")
# The layout counts too: as bare digits, 8001234567 may be a mobile in India.
_TOLL_FREE = re.compile(
    r"(\+1\D*|1\D+|(?=.{3,4}\D))\(?8(00|33|44|55|66|77|88)\D*\d{3}\D?\d{4}"
    r"|(0|(\+|00)(3[1239]|4[1349]) ?(\(0\))? ?)800\D.*|\+(4[49]800|44 ?808|800)\D?\d.*"
    r"|\+\d{2,3} ?116 ?\d{3}"
)


def is_toll_free(found: PiiMatch) -> bool:
    """Whether it is toll-free or a European 116 helpline. Emergency numbers are never matched."""
    return found.kind == "phone" and bool(_TOLL_FREE.fullmatch(found.text))


def words_around(found: PiiMatch, text: str) -> tuple[str, str]:
    """The text just before and just after a match, within its sentence."""
    at = max(text.find(found.text), 0)
    end = at + len(found.text)
    before, after = text[max(at - 80, 0) : at], text[end : end + 60]
    return _SENTENCE_END.split(before)[-1], _SENTENCE_END.split(after)[0].partition("\n")[0]


def is_personal(found: PiiMatch, before: str, after: str) -> bool:
    """Whether it is a consumer mailbox, is called someone's, or is next to a person's name."""
    if _ROLE.match(found.value):
        return bool("your" in before.lower() and _THEIRS.search(before))
    # In "Dear Ann, call us on ...", the name is not the owner's.
    near = _PERSONA.sub("", _US.split(before)[-1])
    if _THEIRS.search(before) or _PERSON.search(near):
        return True
    beside = f"{near} {found.text} {'' if mentions_company(before) else after}"
    return any(
        MAIL_PROVIDERS.fullmatch(domain.lower()) for domain in _DOMAIN.findall(beside)
    ) or any(word.lower() in _first_names() for word in _CAPITALISED.findall(beside))


def mentions_company(before: str) -> bool:
    return bool(_US.search(before))


def is_offered(found: PiiMatch, before: str) -> bool:
    """Whether it is a mailbox such as support@, or follows words such as "contact us"."""
    return bool(_ROLE.match(found.value) or mentions_company(before) or _INVITATION.search(before))


@cache
def _first_names() -> frozenset[str]:
    return frozenset(name for locale in LOCALES for name in common_names(locale, "first"))
