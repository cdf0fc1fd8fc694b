"""A shop's tables, and the six tools that read them. No tool changes anything."""

import hashlib
import json
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from stemloop.chat.message_formats import decode_json
from stemloop.envs.retail.policy import TODAY, Purchase
from stemloop.envs.retail.prompt import TOOLS
from stemloop.envs.retail.validation import TABLES, check_tables
from stemloop.errors import InputError, first_line, unknown
from stemloop.formats.readers import read_text
from stemloop.records import Json


@dataclass(frozen=True)
class Shop:
    """A shop's tools and its `tables`: customers, products, inventory and orders, by id."""

    tables: Json

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a shop from a JSON file. Raises InputError if its tables are malformed."""
        text = read_text(Path(path).expanduser())
        try:
            return cls(check_tables(decode_json(text, "the file")))
        except ValueError as error:
            raise InputError(f"{path}: {error}") from error

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.tables).encode()).hexdigest()[:16]

    def call(self, name: str, arguments: Json) -> Json:
        """Run a tool and return its result. A bad call returns {"error": text}."""
        if name not in TOOLS:
            return {"error": unknown("tool", str(name)[:100], TOOLS)}
        needed = TOOLS[name][1]
        try:
            if missing := [key for key in needed if key not in arguments]:
                return {"error": f"missing {', '.join(missing)}"}
            if "order_id" in needed and arguments["order_id"] not in self.tables["orders"]:
                return {"error": "no such order"}
            reply: Json = getattr(self, f"_{name}")(*(arguments[key] for key in needed))
        except (TypeError, AttributeError, ValueError) as error:
            return {"error": f"wrong arguments: {first_line(error)}"}
        return reply

    def items(self, order_id: str | None) -> dict[str, Json]:
        order = self.tables["orders"].get(order_id, {})
        return {item["item_id"]: item for item in order.get("line_items", [])}

    def purchase(self, order_id: str | None, item_id: str) -> Purchase | None:
        if order_id is None or (item := self.items(order_id).get(item_id)) is None:
            return None
        shipment = self.tables["orders"][order_id]["fulfillment"][item_id]
        return Purchase(
            category=item["category"],
            on_sale=self._on_sale(item),
            tier=self._customer(order_id).get("loyalty_tier", "standard"),
            status=shipment["status"],
            late=bool(shipment.get("late_delivery")),
            age=_days(shipment.get("delivery_date"), TODAY.isoformat()),
            price=item["unit_price"],
            quantity=item["qty"],
            discount=item.get("discount_pct") or 0,
        )

    def _customer(self, order_id: str) -> Json:
        customer_id = self.tables["orders"][order_id]["customer_id"]
        return dict(self.tables["customers"].get(customer_id, {}))

    def _on_sale(self, item: Json) -> bool:
        return bool(self.tables["products"].get(item["product_id"], {}).get("on_sale"))

    def _get_order_details(self, order_id: str) -> Json:
        order = self.tables["orders"][order_id]
        if not (customer := self._customer(order_id)):
            return {"error": "the order has no customer"}
        items = [
            {
                "item_id": item["item_id"],
                "product_id": item["product_id"],
                "product_name": item["name"],
                "category": item["category"],
                "sku": item["sku"],
                "quantity": item["qty"],
                "unit_price": item["unit_price"],
                "discount_pct": item.get("discount_pct") or 0,
                "on_sale": self._on_sale(item),
                "variant": item.get("variant", ""),
            }
            for item in order["line_items"]
        ]
        return {
            "order_id": order_id,
            "customer": {"id": order["customer_id"], **_pick(customer, *TABLES["customers"])},
            **_pick(order, "order_date", "promised_delivery"),
            "items": items,
            **_pick(order, "subtotal", "tax", "total", "payment_method"),
        }

    def _get_fulfillment_status(self, order_id: str) -> Json:
        items = []
        for item_id in self.items(order_id):
            shipment = self.tables["orders"][order_id]["fulfillment"][item_id]
            late, came = bool(shipment.get("late_delivery")), shipment.get("delivery_date")
            item = {
                "item_id": item_id,
                **_pick(shipment, "status", "ship_date", "delivery_date", "carrier"),
                "late_delivery": late,
                "days_late": _days(shipment.get("promised_delivery_date"), came) if late else None,
                "days_since_delivery": _days(came, TODAY.isoformat()),
            }
            items.append(item)
        return {"order_id": order_id, "today": TODAY.isoformat(), "items": items}

    def _check_resolution_policy(self, order_id: str, item_id: str, reason: str) -> Json:
        purchase = self.purchase(order_id, item_id)
        return purchase.verdict(reason) if purchase else {"error": "no such item in the order"}

    def _check_inventory(self, sku: str) -> Json:
        stock, product = self.tables["inventory"], _product_of(sku)
        siblings = {
            k: _pick(v, "in_stock", "quantity") for k, v in stock.items() if k.startswith(product)
        }
        if sku not in stock:
            return {"error": "no such SKU"} | ({"available_variants": siblings} if siblings else {})
        reply: Json = {"sku": sku, **siblings[sku]}
        if not reply["in_stock"]:
            reply["restock_date"] = stock[sku].get("restock_date")
            reply["alternatives"] = [
                {"sku": k, "quantity": v["quantity"]} for k, v in siblings.items() if v["in_stock"]
            ]
        return reply

    def _calculate_resolution(self, order_id: str, items: Any) -> Json:
        breakdown, warnings = [], []
        for step in decode_json(items, "items"):
            named = {key: step.get(key, "") for key in ("item_id", "action")}
            if isinstance(figures := self._price_step(order_id, step), str):
                warnings.append(figures)
            elif figures:
                breakdown.append(named | figures)
        refund, fees, credit = (
            round(sum((entry.get(key, 0) for entry in breakdown), 0.0), 2)
            for key in ("net_refund", "restocking_fee", "amount")
        )
        return {
            "order_id": order_id,
            "breakdown": breakdown,
            "summary": {
                "total_refund": refund,
                "total_restocking_fees": fees,
                "total_shipping_credit": credit,
                "total_resolution_amount": round(refund + credit, 2),
            },
            "refund_method": self.tables["orders"][order_id].get("payment_method"),
        } | ({"warnings": warnings} if warnings else {})

    def _price_step(self, order_id: str, step: Json) -> Json | str:
        """One entry of a calculation, or a warning. An unknown action has neither."""
        item_id, action, reason = (step.get(key, "") for key in ("item_id", "action", "reason"))
        if action == "deny":
            return _without_fee(0.0) | {"reason": reason}
        if (purchase := self.purchase(order_id, item_id)) is None:
            return "no such item in the order"
        value = purchase.value
        if action == "shipping_credit":
            return {"amount": purchase.credit, "reason": "late"} if purchase.late else "not late"
        if action in ("refund", "store_credit"):
            return {
                "refund_amount": value,
                "restocking_fee_pct": purchase.fee_pct(reason),
                "restocking_fee": purchase.fee(reason),
                "net_refund": round(value - purchase.fee(reason), 2),
            }
        if action == "replacement":
            return _without_fee(value) | {"note": "free"}
        if action == "exchange":
            sku = step.get("exchange_sku") or self.items(order_id)[item_id]["sku"]
            return self._exchange(purchase.price, sku)
        return {}

    def _exchange(self, paid: float, sku: str) -> Json:
        products = self.tables["products"]
        price = (products.get(sku) or products.get(_product_of(sku)) or {"price": paid})["price"]
        difference = round(price - paid, 2)
        entry = {
            "original_price": paid,
            "exchange_sku": sku,
            "exchange_price": price,
            "price_difference": difference,
            "restocking_fee": 0.0,
            "net_refund": max(0.0, -difference),
        }
        owed = "customer_owes" if difference > 0 else "customer_credit"
        return entry | {owed: abs(difference)} if difference else entry

    def _submit_resolution(self, order_id: str, summary: str) -> Json:
        customer = self._customer(order_id)
        digest = hashlib.md5(f"{order_id}-{summary}".encode(), usedforsecurity=False).hexdigest()
        return {
            "confirmation_id": f"RES-{digest[:8].upper()}",
            "order_id": order_id,
            "status": "submitted",
            "summary": summary,
            "customer_notification": {
                "to": customer.get("email", ""),
                "name": customer.get("name", "Customer"),
                "subject": "Resolved",
            },
            "estimated_processing": "a week",
        }


def _pick(record: Json, *keys: str) -> Json:
    return {key: record.get(key) for key in keys}


def _without_fee(refund: float) -> Json:
    return {"refund_amount": refund, "restocking_fee": 0.0, "net_refund": refund}


def _days(start: str | None, end: str | None) -> int | None:
    return (date.fromisoformat(end) - date.fromisoformat(start)).days if start and end else None


def _product_of(sku: str) -> str:
    return sku.rsplit("-", 1)[0]
