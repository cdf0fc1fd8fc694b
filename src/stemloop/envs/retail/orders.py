"""The tables of a generated task's shop: one customer, one order, and the products in it."""

import random
from dataclasses import dataclass
from datetime import timedelta

from stemloop.envs.retail.policy import TODAY, Purchase
from stemloop.records import Json

SIZES = ("S", "M", "L")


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


def make_tables(rng: random.Random, order: str, customer: str, items: list[Item]) -> Json:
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
