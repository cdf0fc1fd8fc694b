"""Generating tasks from a seed, each with its own small shop.

The outcomes take turns. For each task, requests and purchases are drawn at random until the policy
gives that outcome. So outcomes are balanced, and the wording does not give the outcome away.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

from stemloop.envs.retail import prompt, templates
from stemloop.envs.retail.answers import write_line
from stemloop.envs.retail.policy import TIERS, TODAY, UNSHIPPED, Purchase, choose_action
from stemloop.envs.retail.prompt import CALCULATE, DETAILS, POLICY, STATUS, STOCK, SUBMIT
from stemloop.records import Json, Task

# Eleven and three have no common factor, so every pair comes up once in 33 tasks.
OUTCOMES = (
    *("refund", "refund_with_fee", "exchange", "out_of_stock", "replacement", "store_credit"),
    *("cancel", "deny_sale", "deny_opened", "deny_window", "clarification"),
)
DIFFICULTIES = ("easy", "medium", "hard")
ORDER_NUMBERS = {"train": (0, 1, 2, 3, 4), "dev": (5,), "test": (6,)}  # remainders by 7
CATALOGUE = {
    "apparel": ["Coat", "Shirt", "Dress", "Hoodie", "Vest", "Skirt"],
    "electronics": ["Radio", "Camera", "Printer", "Router", "Tablet", "Drone"],
    "home": ["Rug", "Vase", "Pillow", "Mirror", "Blanket", "Clock"],
    "personal_care": ["Lotion", "Shampoo", "Perfume", "Razor", "Soap", "Cream"],
}
SIZES = ("S", "M", "L")
NAMES = ("Ada", "Ben", "Cleo", "Dan", "Eve", "Finn", "Gus", "Ida", "Jon", "Kai", "Leo", "Mia")
# The wish, the reason, and the category to which it is limited, if any.
REQUESTS: dict[str, tuple[str, str, str | None]] = {
    "return": ("refund", "changed_mind", None),
    "sealed": ("refund", "unopened", "personal_care"),
    "misfit": ("refund", "doesnt_fit", "apparel"),
    "credit": ("store_credit", "changed_mind", None),
    "swap": ("exchange", "exchange", "apparel"),
    "cancel": ("cancel", "cancellation", None),
    "broken": ("refund", "defective", None),
    "replace": ("replacement", "defective", None),
    "missing": ("replacement", "lost", None),
}


@dataclass(frozen=True)
class Item:
    """A line of an order, and what the customer would ask for it."""

    id: str
    name: str
    purchase: Purchase
    request: str
    size: str
    new_size: str
    in_stock: bool  # in the new size

    @property
    def product(self) -> str:
        return self.name.upper()

    @property
    def new_sku(self) -> str:
        return f"{self.product}-{self.new_size}"


@dataclass(frozen=True)
class Ruling:
    outcome: str
    verb: str
    reason: str
    amount: float | None = None


def generate(split: str, seed: int, index: int) -> Task:
    rng = random.Random(f"retail {split} {seed} {index}")
    outcome, difficulty = OUTCOMES[index % len(OUTCOMES)], DIFFICULTIES[index % len(DIFFICULTIES)]
    order = f"R{7 * rng.randrange(143, 1428) + rng.choice(ORDER_NUMBERS[split])}"
    customer, tier = rng.choice(NAMES), rng.choice(list(TIERS))
    if outcome == "refund_with_fee" and not TIERS[tier][2]:
        tier = rng.choice([name for name, terms in TIERS.items() if terms[2]])
    unclear = outcome == "clarification"
    # A hard task has two requests, or else a late delivery, whose credit goes into the amount.
    payable = not (unclear or outcome == "cancel" or outcome.startswith("deny"))
    late = difficulty == "hard" and payable and rng.random() < 0.4
    draw = partial(_draw_item, rng, tier, difficulty == "easy")
    items = [_draw_until(partial(draw, late), None if unclear else outcome, [])]
    if difficulty != "easy":
        items.append(_draw_until(partial(draw, late=False), None, items))
    raised = items[: 2 if difficulty == "hard" and not (late or unclear) else 1]
    # An unnamed item is unclear only if the order has several, which the wording does not show.
    vague = difficulty != "easy" if unclear else difficulty == "easy" and rng.random() < 0.3
    numbered = not unclear or difficulty == "hard"
    rng.shuffle(raised)
    rng.shuffle(items)
    message = _write_message(rng, split, customer, order if numbered else None, raised, vague)
    info = {
        "outcome": outcome,
        "difficulty": difficulty,
        "order_id": order,
        **(_clarification_labels(numbered, vague) if unclear else _action_labels(raised)),
        "shop": _make_tables(rng, order, customer, items),
    }
    messages = [{"role": "system", "content": prompt.SYSTEM}, {"role": "user", "content": message}]
    return Task(f"{split}-{index}", messages, info=info)


def _draw_until(draw: Callable[[], Item], outcome: str | None, others: list[Item]) -> Item:
    while True:
        item = draw()
        clash = any(item.id == other.id or item.name == other.name for other in others)
        # "Cancel the item" would mean the whole order, and leave nothing to ask.
        whole = outcome is None and not others and item.request == "cancel"
        if not (clash or whole) and outcome in (None, _apply_policy(item).outcome):
            return item


def _draw_item(rng: random.Random, tier: str, plain: bool, late: bool) -> Item:
    request = rng.choice(list(REQUESTS))
    category = REQUESTS[request][2] or rng.choice(list(CATALOGUE))
    statuses = {"missing": ["lost", "lost", *UNSHIPPED], "cancel": ["delivered"] * 4 + [*UNSHIPPED]}
    status = rng.choice(statuses.get(request, ["delivered"]))
    purchase = Purchase(
        category=category,
        on_sale=rng.random() < 0.25,
        tier=tier,
        status=status,
        late=late and status == "delivered",
        age=None,
        price=float(rng.randrange(12, 100)),
        quantity=1 if plain else rng.choice([1, 1, 2]),
        discount=0 if plain else rng.choice([0, 0, 10, 25]),
    )
    if status == "delivered":
        at_the_edge = not plain and rng.random() < 0.3
        days = (purchase.window, purchase.window + 1) if at_the_edge else (1, purchase.window + 15)
        purchase = replace(purchase, age=rng.randint(*days))
    size, new_size = rng.sample(SIZES, 2)
    name, in_stock = rng.choice(CATALOGUE[category]), rng.random() < 0.5
    return Item(f"L{rng.randrange(10, 100)}", name, purchase, request, size, new_size, in_stock)


def _apply_policy(item: Item) -> Ruling:
    """The right resolution of a request, by the policy and the system prompt's rules."""
    purchase, (wish, reason, _) = item.purchase, REQUESTS[item.request]
    verdict = purchase.verdict(reason)
    outcome = verb = choose_action(wish, verdict["eligible_actions"], purchase.unshipped)
    if verb == "deny":
        why = verdict["denial_reason"]
        ground = next(word for word in ("sale", "opened", "window") if word in why)
        return Ruling(f"deny_{ground}", verb, why)
    if verb == "cancel":
        return Ruling(outcome, verb, reason)
    if verb == "exchange" and not item.in_stock:
        outcome, verb, reason = "out_of_stock", "refund", "out_of_stock"
    fee = purchase.fee(reason)
    paid = 0.0 if verb == "exchange" else purchase.value - fee
    outcome = "refund_with_fee" if outcome == "refund" and fee else outcome
    return Ruling(outcome, verb, reason, round(paid + purchase.credit, 2))


def _action_labels(raised: list[Item]) -> Json:
    actions: dict[str, Json] = {}
    amounts, lines, tools = {}, [], {DETAILS, STATUS, POLICY}
    for item in raised:
        ruling = _apply_policy(item)
        action: Json = {"action": ruling.verb, "reason": ruling.reason}
        actions[item.id] = action
        action["customer_reason"] = REQUESTS[item.request][1]
        if ruling.outcome in ("exchange", "out_of_stock"):
            action["exchange_sku"] = item.new_sku
            tools.add(STOCK)
        if item.purchase.late:
            action["late_credit"] = True
        if ruling.verb != "deny":
            tools |= {CALCULATE, SUBMIT}
        if ruling.amount is not None:
            amounts[f"{item.id}_refund"] = ruling.amount
        lines.append(write_line(ruling.verb, item.id, ruling.reason, ruling.amount))
    return {
        "expected_actions": actions,
        "expected_amounts": amounts,
        "expected_tools": [name for name in prompt.TOOLS if name in tools],
        "expected_resolution": "\n".join(lines),
    }


def _clarification_labels(numbered: bool, vague: bool) -> Json:
    asks = ["which order"] * (not numbered) + ["which item"] * vague
    return {
        "expected_actions": {},
        "expected_amounts": {},
        "expected_tools": [DETAILS] * numbered,
        "expected_resolution": f"Policy: clarification, {' and '.join(asks)}?",
    }


def _write_message(
    rng: random.Random, split: str, name: str, order: str | None, raised: list[Item], vague: bool
) -> str:
    sentences = [
        rng.choice(templates.REQUESTS[item.request][split]).format(
            item=rng.choice(templates.VAGUE[split]) if vague else item.name.lower(),
            size=item.new_size,
        )
        for item in raised
    ]
    if order:
        place = rng.choice([0, len(sentences)])
        sentences.insert(place, rng.choice(templates.ORDERS[split]).format(order))
    return " ".join([rng.choice(templates.GREETINGS[split]).format(name), *sentences]).strip()


def _make_tables(rng: random.Random, order: str, customer: str, items: list[Item]) -> Json:
    """The shop of one task: a customer, an order, and the products in it."""
    products, inventory, lines = {}, {}, []
    for item in items:
        bought, sized = item.purchase, item.purchase.category == "apparel"
        shared = {"name": item.name, "category": bought.category}
        products[item.product] = {**shared, "price": bought.price, "on_sale": bought.on_sale}
        for size in SIZES if sized else ():
            there = item.in_stock if size == item.new_size else rng.random() < 0.7
            stock: Json = {"in_stock": there, "quantity": rng.randint(1, 9) * there}
            restock = {} if there else {"restock_date": _days_ago(-rng.randint(20, 60))}
            inventory[f"{item.product}-{size}"] = stock | restock
        lines.append(
            {
                "item_id": item.id,
                "product_id": item.product,
                "sku": f"{item.product}-{item.size}" if sized else item.product,
                **shared,
                "qty": bought.quantity,
                "unit_price": bought.price,
                "discount_pct": bought.discount,
                "variant": item.size * sized,
            }
        )
    shipments = {item.id: _shipment(item.purchase) for item in items}
    placed = max(item.purchase.age or 10 for item in items) + 10
    subtotal = round(sum(item.purchase.value for item in items), 2)
    tax = round(subtotal * 0.05, 2)
    person = {"name": customer, "email": f"{customer.lower()}@a.test"}
    return {
        "customers": {"C1": person | {"loyalty_tier": items[0].purchase.tier}},
        "products": products,
        "inventory": inventory,
        "orders": {
            order: {
                "customer_id": "C1",
                "order_date": _days_ago(placed),
                "promised_delivery": max(s["promised_delivery_date"] for s in shipments.values()),
                "line_items": lines,
                "subtotal": subtotal,
                "tax": tax,
                "total": round(subtotal + tax, 2),
                "payment_method": "card",
                "fulfillment": shipments,
            }
        },
    }


def _shipment(purchase: Purchase) -> Json:
    promised = (purchase.age or (-3 if purchase.unshipped else 10)) + 5 * purchase.late
    return {
        "status": purchase.status,
        "ship_date": None if purchase.unshipped else _days_ago(promised + 3),
        "delivery_date": None if purchase.age is None else _days_ago(purchase.age),
        "promised_delivery_date": _days_ago(promised),
        "carrier": None if purchase.unshipped else "post",
        "late_delivery": purchase.late,
    }


def _days_ago(days: int) -> str:
    return (TODAY - timedelta(days)).isoformat()
