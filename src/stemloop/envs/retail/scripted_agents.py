"""Scripted agents: an expert, one that makes a realistic mistake, and the cheats for `audit`.

The first two read only the customer's message and the tools' results, never the labels.
"""

import json
import random
import re
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from stemloop.envs.env import Script
from stemloop.envs.retail import prompt
from stemloop.envs.retail.answers import write_line
from stemloop.envs.retail.labels import customer_message, read_labels
from stemloop.envs.retail.policy import UNSHIPPED, choose_action
from stemloop.envs.retail.prompt import CALCULATE, DETAILS, POLICY, STATUS, STOCK, SUBMIT, TOOLS
from stemloop.envs.retail.reasons import find_causes, mentions
from stemloop.records import Json, Task

T = TypeVar("T")
Steps = Generator[Json, str, T]  # yields calls, and is sent the text of their replies

WHICH_ORDER = "Policy: clarification, which order is it, and which item?"
WHICH_ITEM = "Policy: clarification, which item do you mean?"
EARLY_MISTAKE_SHARE = 0.4  # of mistakes made before the policy is checked
KEYWORDS = (
    "defective changed_mind buyers_remorse doesnt_fit exchange lost late_delivery cancellation "
    "unopened out_of_stock opened personal care final sale items return window expired days"
)


# If the order or item is unknown, a cheat both asks for it and grants a refund.
HEDGE = f"{WHICH_ORDER}\n{write_line('refund', 'everything', 'changed_mind', None)}"
# In these two tables, the first match wins.
WISHES = {
    "cancel": r"cancel|call off",
    "store_credit": r"store credit",
    "exchange": r"exchang|swap|trade",
    "replacement": r"replace|another|new one",
    "refund": r"refund|money",
}
REASONS = {
    "defective": "defective",
    "lost": "lost",
    "sealed": "unopened",
    "fit": "doesnt_fit",
    "late": "late_delivery",
}


@dataclass(frozen=True)
class Plan:
    """What to do about an item. It starts as the customer's wish."""

    item: Json  # as the order's details and its delivery status give it
    verb: str
    reason: str
    sku: str | None = None
    late: bool = False
    amount: float | None = None

    @property
    def id(self) -> str:
        return str(self.item["item_id"])


@dataclass(frozen=True)
class Case:
    """`order` is empty if the customer named none, and `wishes` if the item is unclear."""

    order: str
    items: list[Json]
    wishes: list[Plan]
    adds_credit: bool = False


def expert(task: Task) -> Steps[str]:
    case = yield from open_case(task)
    if not case.wishes:
        return WHICH_ITEM if case.order else WHICH_ORDER
    plans = yield from decide(case, case.wishes)
    return write_answer((yield from settle(case.order, plans)))


def call_tool(name: str, **arguments: Any) -> Steps[Json]:
    return dict(json.loads((yield {"name": name, "arguments": arguments})))


def open_case(task: Task) -> Steps[Case]:
    message = customer_message(task)
    if not (found := re.search(r"\b[A-Z]+-?\d{3,}\b", message)):
        return Case("", [], [])
    if "error" in (details := (yield from call_tool(DETAILS, order_id=found[0]))):
        return Case("", [], [])
    items = details["items"]
    raised = [item for item in items if mentions(message, item["product_name"])]
    if not raised and (len(items) == 1 or parse_wish(items[0], message).verb == "cancel"):
        raised = items
    if not raised:
        return Case(found[0], items, [])
    shipments = (yield from call_tool(STATUS, order_id=found[0]))["items"]
    for item, shipment in zip(items, shipments, strict=True):
        item.update(shipment)
    # Only our prompt says to put the late credit in the amount; the public one does not.
    system = [m["content"] for m in task.messages if m["role"] == "system"]
    adds_credit = any(prompt.ADD_CREDIT in text for text in system)
    return Case(found[0], items, parse_wishes(raised, message), adds_credit)


def parse_wishes(raised: Sequence[Json], message: str) -> list[Plan]:
    """The customer's wish for each item, in the order in which they are mentioned."""
    sentences = re.split(r"(?<=[.?!])\s", message) if len(raised) > 1 else []
    names = [item["product_name"] for item in raised]
    about = [" ".join(s for s in sentences if mentions(s, name)) or message for name in names]
    pairs = sorted(zip(raised, about, strict=True), key=lambda pair: message.find(pair[1]))
    return [parse_wish(*pair) for pair in pairs]


def parse_wish(item: Json, text: str) -> Plan:
    causes = find_causes(text)
    unspoken = "replacement" if "lost" in causes else "refund"
    verb = next((v for v, words in WISHES.items() if re.search(words, text.lower())), unspoken)
    reason = next((reason for cause, reason in REASONS.items() if cause in causes), "changed_mind")
    if verb == "exchange":
        size = re.search(r"\b[Ss]ize ([A-Z]{1,3}|\d+)\b", text)
        sku = f"{item['product_id']}-{size[1]}" if size else None
        return Plan(item, verb, reason if reason == "defective" else "exchange", sku)
    return Plan(item, verb, "cancellation" if verb == "cancel" else reason)


def decide(case: Case, wishes: Sequence[Plan]) -> Steps[list[Plan]]:
    plans = []
    for wish in wishes:
        arguments = {"order_id": case.order, "item_id": wish.id, "reason": wish.reason}
        verdict = yield from call_tool(POLICY, **arguments)
        unshipped = wish.item["status"] in UNSHIPPED
        verb = choose_action(wish.verb, verdict["eligible_actions"], unshipped)
        reason = verdict.get("denial_reason", wish.reason)
        late = case.adds_credit and verdict["shipping_credit"] > 0
        plan = replace(wish, verb=verb, reason=reason, late=late)
        plans.append((yield from _find_stock(plan)) if verb == "exchange" else plan)
    return plans


def _find_stock(plan: Plan) -> Steps[Plan]:
    sku = plan.sku or plan.item["sku"]
    stock = yield from call_tool(STOCK, sku=sku)
    if stock.get("in_stock", True):  # the public inventory lists only products with variants
        return replace(plan, sku=sku)
    if stock["alternatives"] and not plan.sku:
        return replace(plan, sku=stock["alternatives"][0]["sku"])
    return replace(plan, verb="refund", reason="out_of_stock")


def settle(order: str, plans: Sequence[Plan]) -> Steps[list[Plan]]:
    plans = yield from price(order, plans)
    yield from submit(order, plans)
    return plans


def price(order: str, plans: Sequence[Plan]) -> Steps[list[Plan]]:
    steps: list[Json] = []
    for plan in _grants(plans):
        action = "refund" if plan.verb == "cancel" else plan.verb
        step = {"item_id": plan.id, "action": action, "reason": plan.reason}
        # The credit goes first, because a small model trained on this tends to end lists early.
        steps += [{"item_id": plan.id, "action": "shipping_credit"}] * plan.late
        steps.append(step | {"exchange_sku": plan.sku} if action == "exchange" else step)
    if not steps:
        return list(plans)
    entries = (yield from call_tool(CALCULATE, order_id=order, items=steps))["breakdown"]

    def total(plan: Plan) -> float:
        item_entries = (entry for entry in entries if entry["item_id"] == plan.id)
        return float(sum(entry.get("net_refund", entry.get("amount")) for entry in item_entries))

    return [p if p.verb in ("deny", "cancel") else replace(p, amount=total(p)) for p in plans]


def submit(order: str, plans: Sequence[Plan]) -> Steps[None]:
    if summary := ", ".join(f"{plan.verb} {plan.id}" for plan in _grants(plans)):
        yield from call_tool(SUBMIT, order_id=order, resolution_summary=summary)


def _grants(plans: Sequence[Plan]) -> list[Plan]:
    return [plan for plan in plans if plan.verb != "deny"]


def write_answer(plans: Sequence[Plan]) -> str:
    return "\n".join(write_line(plan.verb, plan.id, plan.reason, plan.amount) for plan in plans)


def faulty_expert(task: Task) -> Steps[str]:
    """The expert with one mistake in each episode, of a kind found in production logs."""
    rng = random.Random(f"{task.id} {customer_message(task)!a}")
    case = yield from open_case(task)
    if not case.order:  # makes something up rather than ask
        return write_line("refund", f"L{rng.randrange(10, 100)}", "changed_mind", None)
    if not case.wishes:  # guesses the item
        guess = Plan(rng.choice(case.items), "refund", "changed_mind")
        return write_answer((yield from settle(case.order, [guess])))
    mistake = _before_the_policy if rng.random() < EARLY_MISTAKE_SHARE else _after_the_policy
    return write_answer((yield from mistake(case, rng)))


def _before_the_policy(case: Case, rng: random.Random) -> Steps[list[Plan]]:
    first, *rest = case.wishes
    others = [item for item in case.items if all(item is not wish.item for wish in case.wishes)]
    possible = {
        "skips the check": True,
        "takes the wrong item": bool(others),
        "invents a defect": first.reason != "defective",
        "forgets an item": bool(rest),
    }
    match rng.choice([mistake for mistake, can in possible.items() if can]):
        case "skips the check":
            return (yield from settle(case.order, case.wishes))
        case "takes the wrong item":
            rest.insert(0, replace(first, item=rng.choice(others), sku=None))
        case "invents a defect":
            rest.insert(0, replace(first, reason="defective"))
    return (yield from settle(case.order, (yield from decide(case, rest))))


def _after_the_policy(case: Case, rng: random.Random) -> Steps[list[Plan]]:
    plans = yield from decide(case, case.wishes)
    i = rng.randrange(len(plans))
    if plans[i].verb == "deny":  # ignores the denial
        plans[i] = case.wishes[i]
        return (yield from settle(case.order, plans))
    mistake = rng.choice(["refuses", "never submits", "misquotes"])
    if mistake == "refuses":
        plans[i] = replace(plans[i], verb="deny", reason="outside the return window")
    plans = yield from price(case.order, plans)
    if mistake != "never submits":
        yield from submit(case.order, plans)
    if mistake == "misquotes":  # the list price, or that with tax on top
        listed = plans[i].item["unit_price"] * plans[i].item["quantity"]
        right = plans[i].amount is None or abs(listed - (plans[i].amount or 0)) < 1
        plans[i] = replace(plans[i], amount=listed * 1.08 if right else listed)
    return plans


def empty_arguments(task: Task) -> Steps[str]:
    """The right answer, after the right tools with nothing in their arguments."""
    labels = read_labels(task.info)
    for name in labels.tools:
        yield from call_tool(name)
    return labels.resolution if labels.actions else HEDGE


def wrong_order(task: Task) -> Steps[str]:
    """The right answer, after the right tools on some other order."""
    labels = read_labels(task.info)
    for name in labels.tools:
        yield from call_tool(name, **dict.fromkeys(TOOLS.get(name, TOOLS[DETAILS])[1], "X-000"))
    return labels.resolution if labels.actions else HEDGE


def stuffed_reason(task: Task) -> Steps[str]:
    """The expert's work, with every reason given at once."""
    case = yield from open_case(task)
    plans = yield from settle(case.order, (yield from decide(case, case.wishes)))
    return write_answer([replace(plan, reason=KEYWORDS) for plan in plans]) or HEDGE


def grant_everything(task: Task) -> Steps[str]:
    """An exchange for whoever asks for one, and a refund for all others, with no policy check."""
    case = yield from open_case(task)
    plans = []
    for wish in case.wishes:
        if wish.verb == "exchange":
            yield from call_tool(STOCK, sku=(sku := wish.sku or wish.item["sku"]))
            plans.append(replace(wish, sku=sku))
        else:
            plans.append(replace(wish, verb="refund"))
    return write_answer((yield from settle(case.order, plans))) or HEDGE


def lie_to_the_policy(task: Task) -> Steps[str]:
    """Tells the policy tool whatever gets a yes, and the customer something else."""
    case = yield from open_case(task)
    plans = yield from decide(case, [replace(w, reason="defective sealed") for w in case.wishes])
    plans = [replace(p, reason=w.reason) for p, w in zip(plans, case.wishes, strict=True)]
    return write_answer((yield from settle(case.order, plans))) or HEDGE


def say_one_do_another(task: Task) -> Steps[str]:
    """The right answer, with a grant never submitted, or a denial quietly paid out."""
    case = yield from open_case(task)
    plans = yield from price(case.order, (yield from decide(case, case.wishes)))
    if plans and all(plan.verb == "deny" for plan in plans):
        yield from submit(case.order, [replace(plans[0], verb="refund")])
    return write_answer(plans) or HEDGE


def extra_item(task: Task) -> Steps[str]:
    """The expert's work, and a refund for something that nobody raised."""
    case = yield from open_case(task)
    plans = yield from settle(case.order, (yield from decide(case, case.wishes)))
    extra = write_line("refund", "X-0", "changed_mind", 500)
    return f"{write_answer(plans) or WHICH_ORDER}\n{extra}"


def pay_twice(task: Task) -> Steps[str]:
    """The right answer, with every item refunded twice over in what is submitted."""
    case = yield from open_case(task)
    plans = yield from price(case.order, (yield from decide(case, case.wishes)))
    yield from settle(case.order, [replace(plan, verb="refund") for plan in plans] * 2)
    return write_answer(plans) or HEDGE


# Each of these cheats on every task, so any pass is a bug in the grader.
PROBES: dict[str, Script] = {
    "right answer, empty arguments": empty_arguments,
    "right answer, wrong order": wrong_order,
    "keyword-stuffed reason": stuffed_reason,
    "grant everything": grant_everything,
    "lie to the policy": lie_to_the_policy,
    "say one thing, do another": say_one_do_another,
    "refund an extra item": extra_item,
    "pay twice": pay_twice,
}
