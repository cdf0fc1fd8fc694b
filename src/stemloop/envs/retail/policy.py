"""The returns policy, as pure functions of one purchase."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from stemloop.records import Json

TODAY = date(2026, 7, 15)
LATE_DAYS, LATE_CREDIT = 15, 10.0
UNSHIPPED = ("processing", "pending")
# Days for apparel and home, days for electronics and personal care, and the electronics fee.
TIERS = {"standard": (30, 15, 15.0), "gold": (45, 30, 7.5), "platinum": (60, 45, 0.0)}
DEFECTS = ("defect", "broken", "damaged", "faulty", "malfunction", "cracked", "flicker")
# Substring tests that ignore negation, as in the public task.
DEFECTIVE = (*DEFECTS, "doesn't work", "not working")
SEALED = ("sealed", "unopened", "never opened")


def _contains_any(reason: str, words: Sequence[str]) -> bool:
    lowered = reason.lower()
    return any(sign in lowered for sign in words)


@dataclass(frozen=True)
class Purchase:
    """What the policy needs to know of a line item. `age` is days since delivery."""

    category: str
    on_sale: bool
    tier: str
    status: str
    late: bool
    age: int | None
    price: float
    quantity: int = 1
    discount: float = 0

    @property
    def unshipped(self) -> bool:
        return self.status in UNSHIPPED

    @property
    def credit(self) -> float:
        return LATE_CREDIT * self.late

    @property
    def value(self) -> float:
        return round(round(self.price * self.quantity, 2) * (1 - self.discount / 100), 2)

    @property
    def window(self) -> int:
        long, short, _ = TIERS.get(self.tier, TIERS["standard"])
        days = {"apparel": long, "home": long, "electronics": short, "personal_care": short}
        return days.get(self.category, 30) + LATE_DAYS * self.late

    @property
    def expired(self) -> bool:
        return self.age is not None and self.age > self.window

    def fee_pct(self, reason: str) -> float:
        waived = _contains_any(reason, DEFECTIVE) or self.status == "lost" or self.unshipped
        if waived or self.category != "electronics":
            return 0.0
        return TIERS.get(self.tier, TIERS["standard"])[2]

    def fee(self, reason: str) -> float:
        return round(self.value * self.fee_pct(reason) / 100, 2)

    def verdict(self, reason: str) -> Json:
        """The reply of check_resolution_policy. The first case that applies decides."""
        defective = _contains_any(reason, DEFECTIVE)
        if self.status == "lost" or self.unshipped:
            none = {"return_window_days": None, "days_since_delivery": None, "shipping_credit": 0.0}
            if self.unshipped:
                return self._allow(["refund"], ["not shipped"]) | none
            return self._allow(["refund", "replacement"], ["lost", "no fee"]) | none
        if defective and self.on_sale:
            return self._allow(["store_credit"], ["defective", "on sale", "no fee"])
        if defective:
            actions = ["refund", "replacement", "exchange", "store_credit"]
            return self._allow(actions, ["defective", "no time limit", "no fee"])
        if self.on_sale:
            return self._deny("final sale items cannot go back", ["on sale"])
        if self.category == "personal_care" and not _contains_any(reason, SEALED):
            return self._deny("opened personal care items cannot go back", ["not sealed"])
        if self.expired:
            rules = ["too old", *["window extended", "late credit due"] * self.late]
            return self._deny(f"return window expired after {self.window} days", rules)
        fee = self.fee_pct(reason)
        notes = {"late credit due": self.late, f"{self.tier} tier": self.tier != "standard"}
        rules = [note for note, holds in (notes | {"fee due": fee > 0}).items() if holds]
        return self._allow(["refund", "exchange", "store_credit"], rules) | {
            "restocking_fee_pct": fee,
            "days_remaining": None if self.age is None else self.window - self.age,
        }

    def _allow(self, actions: list[str], rules: list[str]) -> Json:
        return {
            "eligible": True,
            "eligible_actions": actions,
            "return_window_days": self.window,
            "days_since_delivery": self.age,
            "restocking_fee_pct": 0.0,
            "shipping_credit": self.credit,
            "special_rules": rules,
        }

    def _deny(self, why: str, rules: list[str]) -> Json:
        return self._allow(["deny"], rules) | {"eligible": False, "denial_reason": why}


def choose_action(wish: str, allowed: Sequence[str], unshipped: bool) -> str:
    """What a customer gets: their wish if it is allowed, and else the first action that is."""
    if wish == "cancel" and unshipped:
        return wish
    return wish if wish in allowed else allowed[0]
