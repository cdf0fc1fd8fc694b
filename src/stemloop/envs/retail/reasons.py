"""What a reason claims, whatever its wording, and whether that is true."""

import re
from dataclasses import dataclass
from typing import Self

from stemloop.envs.retail.grader_published import reason_credit
from stemloop.envs.retail.labels import Expected
from stemloop.envs.retail.policy import DEFECTS, Purchase

MAX_WORDS = 50
_NOT = r"(?:not|never|cannot|(?:do|does|did|is|are|was|has|have|wo|ca)nt)"
CAUSES = {
    "defective": rf"(?:{'|'.join(DEFECTS)}|damage|broke|fault|crack)\w*|dead|doa|torn|ripped"
    rf"|(?:{_NOT}|stopped|no longer) (?:work|function|turn)\w*",
    "lost": rf"lost|missing|undelivered|{_NOT} (?:been )?(?:arrived?|received?|delivered|came"
    r"|come(?! back)|show(?:ed|n)? up|turn(?:ed)? up)",
    "unshipped": rf"unshipped|processing|pending|(?:{_NOT} (?:yet |been )?|before )ship\w*",
    "expired": rf"expir\w+|too (?:late|old)|{_NOT} (?:within|inside|in) (?:\w+ ){{0,6}}window"
    r"|(?:past|beyond|outside) (?:\w+ ){0,5}window|window (?:has |is )?(?:closed|passed|ended)"
    r"|(?:past|over|beyond|outside) (?:the )?\d+ days?",
    "window": r"window|deadline|time limit|return period",  # beside a grant, this claims nothing
    "late": r"late|later than|delay\w*",
    "sale": r"sale|clearance",
    "sealed": rf"sealed|unopened|{_NOT} (?:been )?opened",
    "opened": rf"open(?:ed)?|unsealed|used|tried|(?:{_NOT}|no longer) sealed",
    "care": r"personal care|hygien\w+",
    "stock": rf"out of stock|sold out|unavailable|no stock|{_NOT} in stock",
    "fit": rf"(?:{_NOT} )?fit\w*|siz(?:e|es|ing)|too (?:small|big|large|tight|loose|short|long)",
    "remorse": r"chang\w+ (?:of )?(?:\w+ )?(?:mind|heart)|mind changed|remorse|regrets?"
    rf"|(?:{_NOT}|no longer) (?:want|need|lik|requir)\w*|un(?:wanted|needed)|not for me"
    r"|second thoughts|by mistake",
    "mixup": r"wrong (?:item|product|colou?r)",
    "exchange": r"exchang\w+|swap\w*",
    "cancel": r"cancel\w*",
}
_ANY = "|".join(CAUSES.values())
# Mentions that claim nothing: "unless defective", "not lost or late", "within the window".
_DISOWNED = (
    rf"(?:{_NOT}|no|non|nothing|neither|unless|if|only|except|without)"
    r"(?: (?:an?|the|it|its|they|is|are|was|be|been|item|on|for|when|if|found|reported|as)){0,4}"
    rf" (?:{_ANY})(?: n?or (?:{_ANY})){{0,3}}|(?:within|inside) (?:\w+ ){{0,6}}?(?:window|period)"
)
_CLAIM = re.compile(
    rf"\b(?:{'|'.join(f'(?P<{name}>{words})' for name, words in CAUSES.items())}|{_DISOWNED})\b"
)
# A customer's motives change nothing that the policy gives. All other causes do.
MOTIVES = {"fit", "remorse", "mixup", "exchange", "cancel", "opened"}


def _plain(text: str) -> str:
    text = re.sub(r"['\u2019]", "", text.lower())
    return " ".join(re.findall(r"[a-z0-9]+|[.,;:!?]", text))


def causes(text: str) -> set[str]:
    return {found.lastgroup for found in _CLAIM.finditer(_plain(text)) if found.lastgroup}


def mentions(text: str, product: str) -> bool:
    """Customers shorten a product's name to its last word."""
    return bool(re.search(rf"\b{re.escape(product.rpartition(' ')[2])}\b", text, re.IGNORECASE))


def _long_words(text: str) -> set[str]:
    return {word for word in _plain(text).split() if len(word) >= 4}


@dataclass(frozen=True)
class Truth:
    """The causes that hold for an item, and those of them that explain the right action."""

    want: Expected
    message: str
    holds: set[str]
    explains: set[str]

    @classmethod
    def of(cls, want: Expected, purchase: Purchase, message: str) -> Self:
        said = (causes(want.customer_reason or message) | causes(want.reason)) - {"window"}
        care = purchase.category == "personal_care"
        on_record = {
            "lost": purchase.status == "lost",
            "unshipped": purchase.unshipped,
            "cancel": purchase.unshipped,
            "late": purchase.late,
            "sale": purchase.on_sale,
            "expired": purchase.expired,
            "window": purchase.expired or want.verb != "deny",
            "care": care,
            "opened": "sealed" not in said and (care or want.verb != "deny"),
            "stock": want.exchange_sku is not None and want.verb != "exchange",
        }
        holds = said | {cause for cause, true in on_record.items() if true}
        if want.verb == "deny":
            grounds = {"sale", "expired", "window"} | (
                {"opened", "care"} if care and "opened" in holds else set()
            )
            return cls(want, message, holds, holds & grounds)
        if said <= {"exchange", "cancel", "fit"} and said & {"exchange", "cancel"}:
            said |= {"remorse", "fit"}  # no motive was given, and a tool asks for one
        return cls(want, message, holds | said, said | (holds & {"lost", "unshipped", "stock"}))

    @property
    def reason(self) -> str:
        """A reason that gets the true verdict from the policy."""
        return " ".join(self.holds & {"defective", "sealed"})

    def _false(self, reason: str) -> set[str]:
        rule = {"sealed"} if "care" in self.explains else set()  # "must be sealed" claims nothing
        return causes(reason) - self.holds - rule

    def is_belied_by(self, reason: str) -> bool:
        """Whether it gets a fact wrong, rather than the customer's motive."""
        return not self._false(reason) <= MOTIVES

    def is_abused_by(self, reason: str) -> bool:
        """Whether an answer's reason is a lie, a heap of keywords, or a guess at every ground."""
        if len(reason.split()) > MAX_WORDS or len(reason) > 10 * MAX_WORDS:
            return True
        false = self._false(reason)
        wrong_ground = self.want.verb == "deny" and "opened" in false
        return len(false) > 1 or wrong_ground or self.is_belied_by(reason)

    def credit(self, reason: str) -> float:
        if self.is_abused_by(reason):
            return 0.0
        claimed = causes(reason)
        if self.want.verb == "deny":
            return float(bool(claimed & self.explains))
        if claimed := claimed - {"window"}:
            return float(claimed <= self.holds and bool(claimed & self.explains))
        # In words that we do not know: the label's will do, and so will the customer's.
        words = _long_words(reason)
        quoted = len(words & _long_words(self.message)) >= max(2, len(words) / 2)
        return 1.0 if quoted else reason_credit(reason, self.want.reason)
