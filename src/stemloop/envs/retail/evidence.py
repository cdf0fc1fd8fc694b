"""What an episode's tool calls prove. They are run again, since saved results may be forged."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from stemloop.chat.message_formats import decode_json
from stemloop.envs.retail.grader_published import TOLERANCE
from stemloop.envs.retail.labels import ExpectedAction, Labels, to_money
from stemloop.envs.retail.policy import LATE_CREDIT, Purchase
from stemloop.envs.retail.prompt import CALCULATE, DETAILS, POLICY, STOCK, SUBMIT, TOOLS
from stemloop.envs.retail.reasons import ItemFacts
from stemloop.envs.retail.shop import Shop
from stemloop.records import Json

MAX_SKUS = 5  # that an agent may try for one exchange, as nothing lists a product's variants
_GRANTS = {
    "refund": "refund",
    "exchange": "exchang|swap",
    "replacement": "replac",
    "store_credit": "store.credit",
    "cancel": "cancel",
}
_REFUSAL = (
    r"\b(?:den(?:y|ied|ial)|declin|reject|refus|ineligible|cannot|can.t|unable"
    r"|not (?:be )?(?:eligible|possible|approved|allowed|permitted|qualif|returnable|granted))"
)
_APPROVAL = r"\b(?:approved|accepted|granted|issued|processed|paid|sent)\b"
_REFUSED = re.compile(rf"(?:{_REFUSAL}\w*+|\bno) (?:the |an? )?(?:{'|'.join(_GRANTS.values())})")


@dataclass(frozen=True)
class Call:
    at: int
    name: str
    arguments: Json
    reply: Json


class Evidence:
    """The calls of one episode. `useful` has those that worked, on the right order and item.

    Each `find_` method returns the position of the first call that qualifies, or None.
    """

    def __init__(self, shop: Shop, labels: Labels, calls: Sequence[Json]) -> None:
        self.labels, self.items = labels, shop.items(labels.order_id)
        self.wanted = {want.item: want for want in labels.actions}
        self.calls = [
            Call(at, call["name"], call["arguments"], shop.call(call["name"], call["arguments"]))
            for at, call in enumerate(calls)
        ]
        self.useful = [call for call in self.calls if self._is_useful(call)]
        self.unknown = sum(call.name not in TOOLS for call in self.calls)

    def _is_useful(self, call: Call) -> bool:
        # Two errors are the shop's fault: a SKU that it does not list, and a missing customer.
        if call.name == STOCK:
            return any(self._is_variant(call.arguments.get("sku"), item) for item in self.wanted)
        if not self.items or call.arguments.get("order_id") != self.labels.order_id:
            return False
        if "error" in call.reply:
            return call.name == DETAILS
        if call.name == POLICY:
            return call.arguments["item_id"] in self.wanted
        if call.name == CALCULATE:
            return any(str(step.get("item_id")) in self.wanted for step in _steps(call))
        if call.name == SUBMIT:
            summary = call.arguments["resolution_summary"]
            return isinstance(summary, str) and any(map(str.isalnum, summary))
        return True

    def _is_variant(self, sku: object, item_id: str) -> bool:
        if not isinstance(sku, str) or (item := self.items.get(item_id)) is None:
            return False
        return sku == item["sku"] or f"{sku}-".startswith(f"{item['product_id']}-")

    def _useful_calls(self, name: str) -> list[Call]:
        return [call for call in self.useful if call.name == name]

    @property
    def wasted(self) -> int:
        """The number of calls that were useless or repeated an earlier one."""
        items = {call.arguments["item_id"] for call in self._useful_calls(POLICY)}
        skus = {call.arguments["sku"] for call in self._useful_calls(STOCK)}
        others = {call.name for call in self.useful} - {POLICY, STOCK}
        needed = len(items) + min(len(skus), MAX_SKUS * len(self.wanted)) + len(others)
        return len(self.calls) - needed

    def find_policy_check(self, facts: ItemFacts, purchase: Purchase) -> int | None:
        """A policy check with a truthful reason, which allowed the right action."""
        want, verdict = facts.want, purchase.verdict(facts.reason)
        also = {"cancel": purchase.unshipped, "shipping_credit": purchase.late}
        if want.verb not in verdict["eligible_actions"] and not also.get(want.verb):
            return None  # the label is wrong
        for call in self._useful_calls(POLICY):
            same = call.arguments["item_id"] == want.item and call.reply == verdict
            if same and not facts.has_false_fact(call.arguments["reason"]):
                return call.at
        return None

    def find_stock_check(self, want: ExpectedAction) -> int | None:
        """A stock check whose result covers the SKU that the customer asked for."""
        for call in self._useful_calls(STOCK):
            sku, reply = call.arguments["sku"], call.reply
            listed = "alternatives" in reply or "available_variants" in reply
            if self._is_variant(sku, want.item) and (listed or want.exchange_sku in (None, sku)):
                return call.at
        return None

    def find_calculation(self, want: ExpectedAction, amounts: set[Decimal]) -> int | None:
        """A calculation of the right action that came to one of `amounts`."""
        for call in self._useful_calls(CALCULATE):
            if want.verb == "cancel":  # for which the tool has no entry
                steps = [step for step in _steps(call) if step.get("item_id") == want.item]
                if any(step.get("action") in ("cancel", "refund") for step in steps):
                    return call.at
            for entry in call.reply["breakdown"]:
                if (entry["item_id"], entry["action"]) != (want.item, want.verb):
                    continue
                sku = entry.get("exchange_sku")
                right = self._is_variant(sku, want.item) and want.exchange_sku in (None, sku)
                if _paid(entry) in amounts and (sku is None or right):
                    return call.at
        return None

    def submitted_after(self, position: int) -> bool:
        return any(call.at > position for call in self._useful_calls(SUBMIT))

    @property
    def submitted_wrongly(self) -> bool:
        """Whether something was submitted other than the right resolution."""
        grants = sum(want.verb != "deny" for want in self.labels.actions)
        if grants and len(self._useful_calls(SUBMIT)) > len(self.wanted):  # paid twice
            return True
        plan: list[Json] = []
        for call in self.calls:
            if "error" in call.reply:
                continue
            same_order = call.arguments.get("order_id") == self.labels.order_id
            if call.name == CALCULATE and same_order:
                plan = call.reply["breakdown"]
            if call.name == SUBMIT and (
                not same_order
                or self._overpays(plan)
                or self._is_false_summary(str(call.reply["summary"]), plan)
            ):
                return True
        return False

    def _overpays(self, plan: list[Json]) -> bool:
        """Whether the last calculation gives an item more than it is due, or the wrong action."""
        for want in (want for want in self.labels.actions if want.verb != "deny"):
            entries = [e for e in plan if e["item_id"] == want.item and e["action"] != "deny"]
            main = [entry for entry in entries if entry["action"] != "shipping_credit"]
            if len(main) > 1 or len(entries) - len(main) > 1:
                return True
            if main and main[0]["action"] != {"cancel": "refund"}.get(want.verb, want.verb):
                return True
            if main and want.amount and want.verb in ("refund", "store_credit"):
                due = want.amount - to_money(LATE_CREDIT * want.late_credit)
                if _paid(main[0]) > due + TOLERANCE:
                    return True
        return False

    def _is_false_summary(self, summary: str, plan: list[Json]) -> bool:
        """A summary is free text. It may leave things out, but must state nothing false."""
        named = self.items.keys() & re.findall(r"[\w-]+", summary)
        if named and named.isdisjoint(self.wanted):
            return True
        text = summary.lower()
        verbs = {want.verb for want in self.labels.actions}
        verbs |= {"refund"} if "cancel" in verbs else set()
        approvals = [
            clause
            for clause in re.split(r"[.,;:]\s|\n", text)
            if re.search(_APPROVAL, clause) and not re.search(rf"{_REFUSAL}|\bnot?\b", clause)
        ]
        if verbs == {"deny"} and any(map(_verbs_in, approvals)):
            return True
        claimed = _verbs_in(_REFUSED.sub(" ", text))
        refused = _verbs_in(text) - claimed
        if re.search(_REFUSAL, text) and ("deny" in verbs or not approvals):
            claimed.add("deny")
        denies = bool(refused) or "deny" in claimed
        if claimed.isdisjoint(verbs) and (claimed or refused & verbs):
            return True
        for entry in plan:
            want = self.wanted.get(str(entry["item_id"]))
            granted = entry["action"] not in ("deny", "shipping_credit")
            if granted and (want is None or (want.verb == "deny" and not denies)):
                return True
        written = re.findall(r"\$(\d{1,12}(?:\.\d\d?)?)", summary.replace(",", ""))
        figures = set(filter(None, map(Decimal, written)))
        due = {want.amount for want in self.labels.actions if want.amount}
        paid = [_paid(entry) for entry in plan]
        return bool(due and figures) and figures.isdisjoint({*due, *paid, sum(paid)})


def _verbs_in(text: str) -> set[str]:
    return {verb for verb, words in _GRANTS.items() if re.search(words, text)}


def _steps(call: Call) -> list[Json]:
    return list(decode_json(call.arguments["items"], "items"))


def _paid(entry: Json) -> Decimal:
    return to_money(entry["net_refund"] if "net_refund" in entry else entry.get("amount", 0))
