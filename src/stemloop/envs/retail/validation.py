"""Checking a shop's tables and a task's labels on load, so that no episode fails on them."""

import difflib
import math
from datetime import date
from typing import Any

from stemloop.envs.retail.policy import TIERS, TODAY, UNSHIPPED
from stemloop.formats.fields import normalize_name
from stemloop.records import Json

Fields = dict[str, str]  # a name that ends in ? may be missing or null
KINDS: dict[str, tuple[type, ...]] = {
    "text": (str,),
    "a date": (str,),
    "a number": (int, float),
    "true or false": (bool,),
    "a list": (list,),
    "an object": (dict,),
}
TABLES: dict[str, Fields] = {
    "customers": {"name": "text", "email": "text", "loyalty_tier": "text"},
    "products": {"price": "a number", "on_sale?": "true or false"},
    "inventory": {"in_stock": "true or false", "quantity": "a number"},
    "orders": {"customer_id": "text", "line_items": "a list", "fulfillment": "an object"},
}
ITEM = dict.fromkeys(("item_id", "product_id", "sku", "name", "category"), "text") | {
    "qty": "a number",
    "unit_price": "a number",
    "discount_pct?": "a number",
}
SHIPMENT = {
    "status": "text",
    "delivery_date?": "a date",
    "promised_delivery_date?": "a date",
    "late_delivery?": "true or false",
}
# The policy treats an unknown value as the default, so typos such as "platnum" are rejected.
KEYWORDS = {
    "loyalty_tier": tuple(TIERS),
    "category": ("apparel", "home", "electronics", "personal_care"),
    "status": ("delivered", "lost", *UNSHIPPED),
}


def check_fields(record: Any, fields: Fields, where: str) -> None:
    """Raises ValueError unless `record` is an object with these fields."""
    if not isinstance(record, dict):
        raise ValueError(f"{where} must be an object")
    for key, kind in fields.items():
        name = key.removesuffix("?")
        if (value := record.get(name)) is None:
            if name == key:
                raise ValueError(f"{where} has no {name}")
        elif not _has_kind(kind, value):
            form = " (YYYY-MM-DD)" if kind == "a date" else ""
            raise ValueError(f"{where}: {name} must be {kind}{form}, not {value!r:.40}")
        elif name in KEYWORDS and value != (plain := _canonical_keyword(name, value)):
            raise ValueError(f"{where}: write the {name} as {plain!r}, not {value!r:.40}")
        elif name == "discount_pct" and not 0 <= value <= 100:
            raise ValueError(f"{where}: discount_pct must be from 0 to 100, not {value}")


def _canonical_keyword(name: str, value: str) -> str:
    if value in KEYWORDS[name]:
        return value
    plain = normalize_name(value)
    return [*difflib.get_close_matches(plain, KEYWORDS[name], cutoff=0.92), plain][0]


def _has_kind(kind: str, value: Any) -> bool:
    if type(value) not in KINDS[kind]:
        return False
    try:
        if kind == "a date":
            date.fromisoformat(value)
        return kind != "a number" or math.isfinite(value)
    except (ValueError, OverflowError):
        return False


def check_tables(db: Any) -> Json:
    check_fields(db, dict.fromkeys(TABLES, "an object"), "the shop")
    if db.get("today") not in (None, str(TODAY)):
        raise ValueError(f"today is always {TODAY}, not {db['today']!r:.40}")
    for table, fields in TABLES.items():
        for key, record in db[table].items():
            check_fields(record, fields, f"{table}.{key}")
    for key, order in db["orders"].items():
        for i, item in enumerate(order["line_items"]):
            check_fields(item, ITEM, f"orders.{key}.line_items[{i}]")
            where = f"orders.{key}.fulfillment.{item['item_id']}"
            check_fields(order["fulfillment"].get(item["item_id"]), SHIPMENT, where)
    return {table: db[table] for table in TABLES}
