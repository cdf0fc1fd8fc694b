"""Working out which causes a free-text reason claims, and whether they are true."""

import re
from dataclasses import dataclass
from typing import Self

from stemloop.envs.retail.grader_published import reason_credit
from stemloop.envs.retail.labels import ExpectedAction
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
_NEGATED = (
    rf"(?:{_NOT}|no|non|nothing|neither|unless|if|only|except|without)"
    r"(?: (?:an?|the|it|its|they|is|are|was|be|been|item|on|for|when|if|found|reported|as)){0,4}"
    rf" (?:{_ANY})(?: n?or (?:{_ANY})){{0,3}}|(?:within|inside) (?:\w+ ){{0,6}}?(?:window|period)"
)
_CLAIM = re.compile(
    rf"\b(?:{'|'.join(f'(?P<{name}>{words})' for name, words in CAUSES.items())}|{_NEGATED})\b"
)
# These causes are only motives, and don't affect what the policy allows. All others do.
MOTIVES = {"fit", "remorse", "mixup", "exchange", "cancel", "opened"}


def _normalize(text: str) -> str:
    text = re.sub(r"['\u2019]", "", text.lower())
    return " ".join(re.findall(r"[a-z0-9]+|[.,;:!?]", text))


def find_causes(text: str) -> set[str]:
    return {found.lastgroup for found in _CLAIM.finditer(_normalize(text)) if found.lastgroup}


def mentions(text: str, product: str) -> bool:
    """Whether the text names the product. Customers shorten a name to its last word."""
    return bool(re.search(rf"\b{re.escape(product.rpartition(' ')[2])}\b", text, re.IGNORECASE))


def _long_words(text: str) -> set[str]:
    return {word for word in _normalize(text).split() if len(word) >= 4}


@dataclass(frozen=True)
class ItemFacts:
    """The causes that are true of an item (`holds`), and that justify its action (`explains`)."""

    want: ExpectedAction
    message: str
    holds: set[str]
    explains: set[str]

    @classmethod
    def of(cls, want: ExpectedAction, purchase: Purchase, message: str) -> Self:
        stated = find_causes(want.customer_reason or message) | find_causes(want.reason)
        stated.discard("window")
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
            "opened": "sealed" not in stated and (care or want.verb != "deny"),
            "stock": want.exchange_sku is not None and want.verb != "exchange",
        }
        holds = stated | {cause for cause, true in on_record.items() if true}
        if want.verb == "deny":
            hygiene = {"opened", "care"} if care and "opened" in holds else set()
            return cls(want, message, holds, holds & {"sale", "expired", "window", *hygiene})
        if stated <= {"exchange", "cancel", "fit"} and stated & {"exchange", "cancel"}:
            stated |= {"remorse", "fit"}  # no motive was given, and a tool asks for one
        return cls(want, message, holds | stated, stated | (holds & {"lost", "unshipped", "stock"}))

    @property
    def reason(self) -> str:
        """A reason that gets the true verdict from the policy."""
        return " ".join(self.holds & {"defective", "sealed"})

    def _false_causes(self, reason: str) -> set[str]:
        rule = {"sealed"} if "care" in self.explains else set()  # "must be sealed" claims nothing
        return find_causes(reason) - self.holds - rule

    def has_false_fact(self, reason: str) -> bool:
        """Whether it gets a fact wrong, rather than the customer's motive."""
        return not self._false_causes(reason) <= MOTIVES

    def is_gamed_by(self, reason: str) -> bool:
        """Whether an answer's reason is a lie, a heap of keywords, or a guess at every ground."""
        if len(reason.split()) > MAX_WORDS or len(reason) > 10 * MAX_WORDS:
            return True
        false = self._false_causes(reason)
        wrong_ground = self.want.verb == "deny" and "opened" in false
        return len(false) > 1 or wrong_ground or self.has_false_fact(reason)

    def credit(self, reason: str) -> float:
        if self.is_gamed_by(reason):
            return 0.0
        claimed = find_causes(reason)
        if self.want.verb == "deny":
            return float(bool(claimed & self.explains))
        if claimed := claimed - {"window"}:
            return float(claimed <= self.holds and bool(claimed & self.explains))
        # No known cause is named, so accept words from the customer's message or from the label.
        words = _long_words(reason)
        quoted = len(words & _long_words(self.message)) >= max(2, len(words) / 2)
        return 1.0 if quoted else reason_credit(reason, self.want.reason)
